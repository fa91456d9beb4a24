//! Runs Karpenter and kwok against the host, as child processes, and removes what they have made.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{DEFINITION, NODE, Resource};
use sublet_runtime::api::{Filter, ignore_not_found};
use tokio::process::Command;

use crate::{Cluster, unique};

pub const NODE_CLAIM: Resource = Resource::new("karpenter.sh/v1", "NodeClaim", "nodeclaims");
/// The KWOK provider gives this to each of its nodes from the start.
pub const KWOK_NODES: &str = "kwok.x-k8s.io/node=fake";
/// How long a pod takes to become Ready. With no delay, evicting all at once might pass for one at a time.
const STARTUP_MILLISECONDS: u32 = 4000;

pub struct Programs<'a> {
    karpenter: &'a str,
    karpenter_module: &'a str,
    kwok: &'a str,
    kwok_module: &'a str,
}

impl<'a> Programs<'a> {
    pub fn parse(loaded: &'a str) -> Result<Self> {
        let lines: Vec<_> = loaded.lines().collect();
        let [karpenter, karpenter_module, kwok, kwok_module] = lines[..] else {
            bail!("expected two programs, each with its module's directory");
        };
        Ok(Self { karpenter, karpenter_module, kwok, kwok_module })
    }

    /// Installs the CRDs, and runs both programs until `work` ends.
    pub async fn during(&self, host: &Cluster, work: impl Future<Output = Result<()>>) -> Result<()> {
        self.on_crds(host, &["apply", "--server-side"]).await?;
        self.on_crds(host, &["wait", "--for=condition=Established"]).await?;
        let directory = std::env::temp_dir().join("sublet-e2e").join(unique("karpenter"));
        fs::create_dir_all(&directory)?;

        let mut karpenter = host.command(self.karpenter);
        karpenter.args(["--disable-leader-election", "--metrics-port=0", "--health-probe-port=0"]);
        // A node that is meant for a pending pod is not consolidated for twice this time.
        karpenter.arg("--batch-max-duration=5s");
        let mut kwok = host.command(self.kwok);
        kwok.arg("--kubeconfig").arg(&host.kubeconfig).arg("--config").arg(self.write_stages(&directory)?);
        kwok.args(["--manage-nodes-with-label-selector", KWOK_NODES, "--node-lease-duration-seconds=40"]);

        let outcome = tokio::select! {
            outcome = work => outcome,
            ended = keep_running(karpenter, directory.join("karpenter.log")) => ended.context("Karpenter failed"),
            ended = keep_running(kwok, directory.join("kwok.log")) => ended.context("kwok failed"),
        };
        outcome.with_context(|| format!("the logs of Karpenter and kwok are in {}", directory.display()))?;
        Ok(fs::remove_dir_all(directory)?)
    }

    /// kwok's own stages, of which the one that makes a pod Ready is delayed.
    fn write_stages(&self, directory: &Path) -> Result<PathBuf> {
        let mut stages = Vec::new();
        for name in [
            "node/fast/node-initialize",
            "node/heartbeat-with-lease/node-heartbeat-with-lease",
            "pod/fast/pod-ready",
            "pod/fast/pod-delete",
        ] {
            let path = format!("{}/kustomize/stage/{name}.yaml", self.kwok_module);
            let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
            let mut stage: Value = serde_saphyr::from_str(&text)?;
            if name.ends_with("pod-ready") {
                stage.set("spec.delay.durationMilliseconds", STARTUP_MILLISECONDS);
            }
            stages.push(format!("---\n{stage}\n"));
        }
        let path = directory.join("stages.yaml");
        fs::write(&path, stages.concat())?;
        Ok(path)
    }

    /// Karpenter does not run now, and after a failure its objects still have their finalizers.
    pub async fn uninstall(&self, host: &Cluster) -> Result<()> {
        let mut left: Vec<_> = nodes(host).await?.iter().map(|node| NODE.of(node)).collect();
        if host.api.get(&DEFINITION.at("", "nodeclaims.karpenter.sh")).await?.is_some() {
            let claims = host.api.list(NODE_CLAIM, "", Filter::ALL).await?;
            left.extend(claims.iter().map(|claim| NODE_CLAIM.of(claim)));
        }
        for address in left {
            ignore_not_found(host.api.merge(&address, &json!({"metadata": {"finalizers": null}})).await)?;
        }
        host.kubectl(&["delete", "nodes", "--selector", KWOK_NODES, "--timeout=1m"]).await?;
        self.on_crds(host, &["delete", "--ignore-not-found", "--timeout=1m"]).await
    }

    async fn on_crds(&self, host: &Cluster, command: &[&str]) -> Result<()> {
        let [core, provider] =
            ["charts", "apis"].map(|part| format!("--filename={}/kwok/{part}/crds", self.karpenter_module));
        let mut arguments = command.to_vec();
        arguments.extend([core.as_str(), provider.as_str()]);
        host.kubectl(&arguments).await.map(drop)
    }
}

/// Karpenter's nodes, or in a tenant their mirrors.
pub async fn nodes(cluster: &Cluster) -> Result<Vec<Value>> {
    Ok(cluster.api.list(NODE, "", Filter::labels(KWOK_NODES)).await?)
}

/// Returns only if the program ends. Dropping it ends the program.
async fn keep_running(mut program: Command, log: PathBuf) -> Result<()> {
    let log = File::create(log)?;
    let status = program.stdout(log.try_clone()?).stderr(log).status().await?;
    bail!("it ended with {status}")
}
