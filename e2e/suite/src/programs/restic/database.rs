//! PostgreSQL under writes, and beside it a volume with files of every sort.

use std::mem::ManuallyDrop;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sublet_core::resource::{PVC, STATEFUL_SET};

use crate::{BUSYBOX, Cluster, Space, Tenant, eventually};

pub const POD_NAME: &str = "db-0";
const NAMESPACE: &str = "shop";
/// It is not the first process, which could not be stopped.
const SERVE: &str = r#"trap 'exit 0' TERM
[ -d "$PGDATA" ] || initdb --auth trust --no-sync
rm -f "$PGDATA/postmaster.pid"
postgres -k /tmp & wait"#;
const WRITE: &str = r#"until psql -qc 'CREATE TABLE IF NOT EXISTS rows (n serial, word text)'; do sleep 1; done
while :; do echo "INSERT INTO rows (word) VALUES (md5(random()::text)); SELECT pg_sleep(0.1);"; done | psql -qo /dev/null"#;
/// Sends the signal `$0` to every process of the server. The local host's CSI snapshots are not atomic.
const SIGNAL: &str = r#"server=$(head -n 1 "$PGDATA/postmaster.pid"); kill -s "$0" "$server"
for child in $(grep -ls "^PPid:.$server$" /proc/[0-9]*/status | cut -d / -f 3); do kill -s "$0" "$child" || true; done"#;
const MAKE_FILES: &str = "cd /files; mkdir -m 2750 folder; echo text > folder/file; chown -R 123:456 folder; \
    chmod 4750 folder/file; ln folder/file hard; ln -s folder/file soft; chown -h 7:8 soft; mkfifo pipe; \
    chown 9:10 .; chmod 751 .";
const LIST_FILES: &str = "cd /files; find . | sort | xargs stat -c '%N %F %u %g %a'; stat -c '%h %Y' hard; cat soft";

/// What a restore has to bring back.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Content {
    /// The number of the last row that was committed.
    pub last: u64,
    /// The count and a hash of the rows up to that one.
    rows: String,
    files: String,
}

pub struct Database(pub ManuallyDrop<Space>);

pub fn hook() -> Value {
    let [pre, post] = ["STOP", "CONT"].map(|signal| ["sh", "-c", SIGNAL, signal]);
    json!({"selector": "app=db", "container": "postgres", "pre": pre, "post": post, "timeoutSeconds": 60})
}

fn claim(labels: &Value, class: &str) -> Value {
    let size = json!({"requests": {"storage": "1Gi"}});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class, "resources": size});
    json!({"metadata": {"labels": labels}, "spec": spec})
}

impl Database {
    /// Waits until it answers. It goes with its tenant.
    pub async fn of(tenant: &Tenant) -> Result<Self> {
        Self::in_namespace(tenant, NAMESPACE).await
    }

    pub async fn in_namespace(tenant: &Tenant, name: &str) -> Result<Self> {
        let database = Self(ManuallyDrop::new(Space { cluster: Cluster::clone(tenant), name: name.into() }));
        database.until_writing().await?;
        Ok(database)
    }

    /// With the PVCs `data` and `files`, `unbound`, and `scratch`, which has the label `backup=no`.
    pub async fn create(tenant: &Tenant, image: &str) -> Result<Self> {
        let space = ManuallyDrop::new(tenant.space_named(NAMESPACE).await?);
        for (name, class) in [("data", "standard"), ("files", "standard"), ("unbound", "late")] {
            space.create(PVC, name, claim(&json!({}), class)).await?;
        }
        space.create(PVC, "scratch", claim(&json!({"backup": "no"}), "standard")).await?;
        let env = json!([{"name": "PGDATA", "value": "/data/pg"}, {"name": "PGHOST", "value": "127.0.0.1"}]);
        let container = |name: &str, image: &str, script: &str, volume: &str| {
            let mounts = json!([{"name": volume, "mountPath": format!("/{volume}")}]);
            json!({"name": name, "image": image, "command": ["sh", "-c", script], "env": env, "volumeMounts": mounts})
        };
        let containers = [
            container("postgres", image, SERVE, "data"),
            container("writer", image, WRITE, "data"),
            container("files", BUSYBOX, "sleep 86400", "files"),
        ];
        let volumes = ["data", "files"].map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
        let pod = json!({"terminationGracePeriodSeconds": 1, "containers": containers, "volumes": volumes});
        let template = json!({"metadata": {"labels": {"app": "db"}}, "spec": pod});
        let spec = json!({"selector": {"matchLabels": {"app": "db"}}, "template": template});
        space.create(STATEFUL_SET, "db", json!({"spec": spec})).await?;
        let database = Self::of(tenant).await?;
        database.shell(MAKE_FILES).await?;
        Ok(database)
    }

    async fn exec(&self, container: &str, command: &[&str]) -> Result<String> {
        let said = self.0.kubectl(&[&["exec", POD_NAME, "--container", container, "--"], command].concat()).await?;
        Ok(said.trim().to_owned())
    }

    pub async fn shell(&self, script: &str) -> Result<String> {
        self.exec("files", &["sh", "-ec", script]).await
    }

    pub async fn query(&self, query: &str) -> Result<String> {
        self.exec("writer", &["timeout", "20", "psql", "-Atc", query]).await
    }

    /// Returns the number of the last row.
    pub async fn until_writing(&self) -> Result<u64> {
        let last = async || anyhow::Ok(self.query("SELECT max(n) FROM rows").await?.parse::<u64>()?);
        let first = crate::within(crate::bucket::PATIENCE, "PostgreSQL has rows", async || last().await).await?;
        eventually("rows are added", async || {
            let now = last().await?;
            ensure!(now > first, "the last is still {now}");
            Ok(now)
        })
        .await
    }

    pub async fn content(&self, last: u64) -> Result<Content> {
        let rows = format!("SELECT count(*), md5(string_agg(word, '' ORDER BY n)) FROM rows WHERE n <= {last}");
        Ok(Content { last, rows: self.query(&rows).await?, files: self.shell(LIST_FILES).await? })
    }

    pub async fn ensure_has(&self, expected: &Content) -> Result<()> {
        let found = self.content(expected.last).await?;
        ensure!(found == *expected, "it has {found:?}, and not {expected:?}");
        println!("It has all {} rows from before the backup, and the files as they were.", found.last);
        Ok(())
    }
}
