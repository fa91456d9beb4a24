//! The programs that run in pods.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use sublet_core::kinds::pod::HOSTS_DIRECTORY;
use sublet_core::settings::Settings;
use sublet_reconciler::Install;
use sublet_runtime::process::{HEALTH_PORT, Process};
use tracing::Level;

#[derive(clap::Subcommand)]
pub enum Program {
    #[command(hide = true)]
    Operator(Operator),
    #[command(hide = true)]
    Syncer(Syncer),
    /// Shows each tenant its own container logs on this node
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    LogAgent {
        #[command(flatten)]
        pod: Pod,
        #[arg(long, env = "NODE_NAME")]
        node: String,
    },
    /// Fails if the host has a VirtualCluster
    #[command(hide = true)]
    CheckUninstall,
    /// Waits until a pod's hosts file has the pod's IP
    #[command(hide = true)]
    AwaitHosts {
        #[arg(long, env = "POD_IP")]
        address: String,
    },
    /// Serves the admission webhook of `sublet doctor --trial`
    #[command(hide = true)]
    TrialWebhook,
    /// Does one container's part of a backup or a restore
    #[command(hide = true)]
    BackupStep {
        #[arg(long, env = "SUBLET_TASK")]
        task: String,
    },
}

#[derive(clap::Args)]
pub struct Pod {
    #[arg(long = "pod", env = "POD_NAME")]
    name: String,
    #[arg(long, env = "SUBLET_LOG_LEVEL", default_value = "info")]
    log_level: Level,
}

#[derive(clap::Args)]
pub struct Operator {
    #[command(flatten)]
    pod: Pod,
    #[arg(long, env = "POD_NAMESPACE")]
    own_namespace: String,
    #[arg(long)]
    image: String,
    #[arg(long, default_value = "IfNotPresent")]
    image_pull_policy: String,
    #[arg(long)]
    image_pull_secret: Vec<String>,
    #[arg(long)]
    run_as_user: Option<u32>,
    #[arg(long, env = "SUBLET_DEFAULT_CLASS", value_parser = |text: &str| text.parse::<Value>())]
    default_class: Option<Value>,
    #[arg(long)]
    host_network: bool,
    #[arg(long)]
    log_agent: bool,
    #[arg(long)]
    webhook_port: Option<u16>,
    #[arg(long)]
    kubelet_insecure_tls: bool,
    #[arg(long, default_value_t = HEALTH_PORT)]
    metrics_port: u16,
}

#[derive(clap::Args)]
pub struct Syncer {
    #[command(flatten)]
    pod: Pod,
    #[arg(long, env = "SUBLET_SETTINGS")]
    settings: String,
    #[arg(long, env = "SUBLET_PAUSED")]
    paused: bool,
    #[arg(long, default_value = "/etc/sublet/keys")]
    keys: PathBuf,
    #[arg(long, env = "POD_IP")]
    pod_ip: Option<String>,
}

impl Program {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Operator(flags) => {
                let process = Process::start_on(flags.pod.log_level, flags.metrics_port).await?;
                let install = Install {
                    namespace: flags.own_namespace,
                    pod: flags.pod.name,
                    image: flags.image,
                    image_pull_policy: flags.image_pull_policy,
                    image_pull_secrets: flags.image_pull_secret,
                    run_as: flags.run_as_user,
                    default_class: flags.default_class,
                    host_network: flags.host_network,
                    log_agent: flags.log_agent,
                    webhook_port: flags.webhook_port,
                    kubelet_insecure_tls: flags.kubelet_insecure_tls,
                };
                Box::pin(sublet_reconciler::run(&process, install)).await
            }
            Self::Syncer(flags) => {
                let process = Process::start(flags.pod.log_level).await?;
                let settings = serde_json::from_str(&flags.settings).context("cannot read the settings")?;
                let settings = Settings { syncer_ip: flags.pod_ip.unwrap_or_default(), ..settings };
                Box::pin(sublet_syncer::run(&process, settings, &flags.keys, &flags.pod.name, flags.paused)).await
            }
            #[cfg(target_os = "linux")]
            Self::LogAgent { pod, node } => {
                Box::pin(sublet_log_agent::run(&Process::start(pod.log_level).await?, &node)).await
            }
            Self::CheckUninstall => Box::pin(crate::uninstall::check()).await,
            Self::TrialWebhook => Box::pin(crate::doctor::serve_webhook()).await,
            Self::BackupStep { task } => Box::pin(sublet_backup::run(&task)).await,
            Self::AwaitHosts { address } => {
                let file = Path::new(HOSTS_DIRECTORY).join("hosts");
                while !std::fs::read_to_string(&file).unwrap_or_default().contains(&format!("\n{address}\t")) {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Ok(())
            }
        }
    }
}
