//! What `cargo xtask` runs on the host besides tests: the benchmark, the fault run, the drain demo and `interop`.

use anyhow::Result;
use clap::Parser;
use sublet_e2e::{Cluster, bench, chaos, conformance, programs, rolling_drain, upgrades};

/// Runs a scenario against the host that `cargo xtask` names.
#[derive(Parser)]
enum Scenario {
    /// Measures Sublet, and writes the figures into the docs.
    Bench(bench::Arguments),
    /// Injects seeded faults under load, and checks that nothing was lost.
    Chaos(chaos::Arguments),
    /// Drains every node under a database that its operator runs in a tenant.
    CloudnativePg { loaded: String },
    /// Has upstream's example DRA driver prepare simulated GPUs for two tenants.
    DraExampleDriver { loaded: String },
    /// Has Flux create a tenant and deploy into it.
    Flux {
        loaded: String,
        /// Leaves out the steps that have nothing to do with sleep.
        #[arg(long)]
        only_sleep: bool,
    },
    /// Has Karpenter add, consolidate and remove nodes under a tenant's pods.
    Karpenter { loaded: String },
    /// Compares the series of kube-state-metrics in a tenant with the tenant's objects and the host's.
    KubeStateMetrics { loaded: String },
    /// Has Kueue queue, place and preempt a tenant's Jobs and pods.
    Kueue { loaded: String },
    /// Runs metrics-server on the host, and in a tenant.
    MetricsServer { loaded: String },
    /// Kills `sublet migrate` in each of its steps, against a stand-in for vcluster.
    Migrate { loaded: String },
    /// Backs up PostgreSQL with its volumes, restores it in every way, and deletes it.
    Restic { loaded: String },
    /// Restores what `restic` has deleted, on any local host.
    ResticRecovery,
    /// Runs virtual-kubelet in a tenant, as a node of the tenant's own.
    VirtualKubelet { loaded: String },
    /// Has an OpenTelemetry Collector read the container logs in each of two tenants on one node.
    Opentelemetry { loaded: String },
    /// Runs upstream's conformance suite.
    Conformance(conformance::Arguments),
    /// Drains every node twice under three tenants, watching their budgets and their clients.
    Drain,
    /// Takes a tenant through these minor versions of Kubernetes, and then to three replicas.
    Upgrades { first: String, later: Vec<String> },
}

#[tokio::main]
async fn main() -> Result<()> {
    match Scenario::parse() {
        Scenario::Bench(arguments) => Box::pin(bench::run(arguments)).await,
        Scenario::Chaos(arguments) => Box::pin(chaos::command(arguments)).await,
        Scenario::Conformance(arguments) => Box::pin(conformance::run(arguments)).await,
        Scenario::CloudnativePg { loaded } => Box::pin(programs::cloudnative_pg::run(&loaded)).await,
        Scenario::DraExampleDriver { loaded } => Box::pin(programs::dra_example_driver::run(&loaded)).await,
        Scenario::KubeStateMetrics { loaded } => Box::pin(programs::kube_state_metrics::run(&loaded)).await,
        Scenario::Kueue { loaded } => Box::pin(programs::kueue::run(&loaded)).await,
        Scenario::Karpenter { loaded } => Box::pin(programs::karpenter::run(&loaded)).await,
        Scenario::Flux { loaded, only_sleep } => Box::pin(programs::flux::run_steps(&loaded, only_sleep)).await,
        Scenario::MetricsServer { loaded } => Box::pin(programs::metrics_server::run(&loaded)).await,
        Scenario::Migrate { loaded } => Box::pin(programs::migrate::run(&loaded)).await,
        Scenario::Restic { loaded } => Box::pin(programs::restic::run(&loaded)).await,
        Scenario::ResticRecovery => Box::pin(programs::restic::recover()).await,
        Scenario::VirtualKubelet { loaded } => Box::pin(programs::virtual_kubelet::run(&loaded)).await,
        Scenario::Opentelemetry { loaded } => Box::pin(programs::opentelemetry::run(&loaded)).await,
        Scenario::Upgrades { first, later } => Box::pin(upgrades::run(&first, &later)).await,
        Scenario::Drain => {
            let host = Cluster::host().await?;
            let report = Box::pin(rolling_drain::run(&host, 2, |line| println!("{line}"))).await?;
            println!("{report}");
            Ok(())
        }
    }
}
