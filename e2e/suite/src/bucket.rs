//! rclone's S3 server over a directory of the machine, so that a bucket can outlast the local host.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, SECRET};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::{Space, eventually, within};

/// The local host's own network namespace, as its pods reach it.
const GATEWAY: &str = "10.200.0.1";
pub const KEY: &str = "0123456789abcdef0123456789abcdef";
/// For a backup or a restore, each of which runs several Jobs in turn.
pub const PATIENCE: Duration = Duration::from_mins(10);

pub struct Bucket {
    /// Where its objects are files.
    pub directory: PathBuf,
    pub endpoint: String,
    _server: Child,
}

impl Bucket {
    /// Serves the bucket `backups` in `root`, until it is dropped.
    pub async fn serve(root: &Path) -> Result<Self> {
        let (directory, address) = (root.join("backups"), TcpListener::bind((GATEWAY, 0))?.local_addr()?);
        std::fs::create_dir_all(&directory)?;
        let mut rclone = Command::new("rclone");
        rclone.args("serve s3 --config /dev/null --auth-key user,secret --dir-cache-time 50ms".split(' '));
        let server = rclone.arg(format!("--addr={address}")).arg(root).stderr(Stdio::null()).kill_on_drop(true).spawn();
        let server = server.context("cannot start rclone; run `local-host load-restic`")?;
        eventually("rclone listens", async || Ok(TcpStream::connect(address).await?)).await?;
        Ok(Self { directory, endpoint: format!("http://{address}"), _server: server })
    }

    /// Creates the Secrets that it needs in `home`.
    pub async fn destination(&self, home: &Space) -> Result<Value> {
        let credentials = json!({"AWS_ACCESS_KEY_ID": "user", "AWS_SECRET_ACCESS_KEY": "secret"});
        home.create(SECRET, "s3", json!({"stringData": credentials})).await?;
        home.create(SECRET, "backup-key", json!({"stringData": {"key": KEY}})).await?;
        let s3 = json!({"endpoint": self.endpoint, "bucket": "backups", "credentialsSecretName": "s3"});
        Ok(json!({"keySecretName": "backup-key", "s3": s3}))
    }

    /// Each object with its size, the largest last.
    pub fn objects(&self) -> Result<Vec<(u64, PathBuf)>> {
        let (mut objects, mut folders) = (Vec::new(), vec![self.directory.clone()]);
        while let Some(folder) = folders.pop() {
            for entry in std::fs::read_dir(folder)? {
                let path = entry?.path();
                if path.is_dir() { folders.push(path) } else { objects.push((path.metadata()?.len(), path)) }
            }
        }
        objects.sort();
        Ok(objects)
    }

    pub fn size(&self) -> Result<u64> {
        Ok(self.objects()?.iter().map(|(size, _)| size).sum())
    }
}

impl Space {
    /// Backs up a VirtualCluster of this namespace, and returns the backup once it has completed or failed.
    pub async fn back_up(&self, cluster: &str, name: &str) -> Result<Value> {
        self.create(BACKUP, name, json!({"spec": {"clusterName": cluster}})).await?;
        within(PATIENCE, "the backup has finished", async || {
            let backup = self.get(BACKUP, name).await?;
            ensure!(backup.is_condition_true("Ready") || backup.is_condition_true("Stalled"), "{}", backup["status"]);
            Ok(backup)
        })
        .await
    }
}
