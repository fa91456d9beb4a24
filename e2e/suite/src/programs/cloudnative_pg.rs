//! Drains every host node during writes to a database that the operator `cloudnative-pg` runs in a tenant.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names;
use sublet_core::resource::{PDB, POD, PVC, Resource};
use sublet_runtime::cache::{Cache, Keep, Notice};

use crate::disruption::{APP, APP_LABEL, protect};
use crate::nodes::{NODES, Restore};
use crate::{Cluster, Space, Tenant, eventually, pod, within};

const CLUSTER: Resource = Resource::new("postgresql.cnpg.io/v1", "Cluster", "clusters");
const NAME: &str = "db";
const INSTANCES: usize = 3;
const INSTANCE_LABEL: &str = "cnpg.io/podRole=instance";
const ROLE: &str = "cnpg.io/instanceRole";
/// The operator starts one instance after the other.
const STARTUP_TIMEOUT: Duration = Duration::from_mins(6);
/// Two, under a PDB, so that one writes while the other moves.
const WRITERS: usize = 2;
/// Inserts rows named after the pod, and notes each outcome on a PV, which outlasts the pod.
const WRITE: &str = r#"
trap 'exit 0' TERM
while :; do
  row=$HOSTNAME-$((n += 1))
  if timeout 10 psql -qc "INSERT INTO rows VALUES ('$row')"; then outcome=acknowledged; else outcome=failed; fi
  echo "$row" >>"/notes/$HOSTNAME.$outcome"
  sleep 0.2
done"#;

/// `loaded` has the path of the operator's release manifest, and on the next line the database's image.
pub async fn run(loaded: &str) -> Result<()> {
    let (manifest, image) = loaded.trim().split_once('\n').context("expected a manifest and an image")?;
    let tenant = Tenant::own("postgres", json!({})).await?;
    let host = &tenant.host;
    host.until_drainable().await?;
    let healthy = host.healthy().await?;
    install_operator(&tenant, manifest).await?;
    let space = tenant.space_named(APP).await?;
    create_database(&space, image).await?;
    start_writers(&space, image).await?;

    let tally = Arc::new(Mutex::new(Tally::default()));
    let shared = tally.clone();
    let listener = Box::new(move |notice: Notice<'_>| shared.lock().note(notice));
    // The copies, because the tenant's API moves too.
    let labels = format!("{INSTANCE_LABEL},{}={}", names::NAMESPACE, space.name);
    let copies = Cache::new(POD, &tenant.id, &labels, Keep::Whole, listener);
    let work = Box::pin(async {
        copies.synced().await;
        let drains = drain_every_node(host, &space).await?;
        until_healthy(&space).await?;
        anyhow::Ok(drains)
    });
    let drains = tokio::select! {
        drains = work => drains?,
        () = copies.run(&host.api) => bail!("the watch of the copies ended"),
    };
    let Tally { departures, breaches, fewest_ready, .. } = std::mem::take(&mut *tally.lock());
    until_writing(&space).await?;

    // The notes first, since the writers go on.
    let (acknowledged, failed) = (notes(&space, "acknowledged").await?, notes(&space, "failed").await?);
    let stored = in_writer(&space, "psql -Atc 'SELECT name FROM rows'").await?;
    let stored: HashSet<_> = stored.lines().collect();
    let lost: Vec<_> = acknowledged.iter().filter(|row| !stored.contains(row.as_str())).collect();
    let events = space.events(NAME).await?;
    let count = |reason: &str| -> i64 {
        events.iter().filter(|event| event["reason"] == reason).map(|event| event.int("count").unwrap_or(1)).sum()
    };
    let (switchovers, failovers) = (count("SwitchingOver"), count("FailingOver"));

    println!("Drained {}.", drains.join(", "));
    println!("Rows acknowledged: {}, lost: {}. Failed inserts: {}.", acknowledged.len(), lost.len(), failed.len());
    println!("Switchovers: {switchovers}. Failovers: {failovers}.");
    println!("Instances evicted: {departures}, against a PDB: {}.", breaches.len());
    println!("Fewest Ready: {} of {INSTANCES}.", fewest_ready.unwrap_or_default());
    host.until_recovered(&healthy).await?;
    ensure!(lost.is_empty(), "acknowledged rows are lost: {lost:?}");
    ensure!(breaches.is_empty(), "the last Ready instance of a role was evicted: {breaches:?}");
    ensure!(departures >= INSTANCES, "every instance had to move, and only {departures} were seen to");
    ensure!(switchovers > 0, "the operator never switched over from a cordoned node");
    Ok(())
}

async fn install_operator(tenant: &Tenant, manifest: &str) -> Result<()> {
    let text = std::fs::read_to_string(manifest).with_context(|| format!("cannot read {manifest}"))?;
    // The local host reaches no registry.
    let text = text.replace("imagePullPolicy: Always", "imagePullPolicy: IfNotPresent");
    tenant.kubectl_with_input(&["apply", "--server-side", "--filename=-"], &text).await?;
    tenant.kubectl(&["--namespace=cnpg-system", "rollout", "status", "deployment", "--timeout=3m"]).await?;
    Ok(())
}

async fn create_database(space: &Space, image: &str) -> Result<()> {
    let spec = json!({
        "instances": INSTANCES,
        "imageName": image,
        "postgresql": {"synchronous": {"method": "any", "number": 1}},
        // A PV of the StorageClass `late` is tied to its node.
        "storage": {"size": "1Gi", "storageClass": "standard"},
    });
    eventually("the operator's webhooks admit the Cluster", async || {
        space.cluster.create_if_absent(&space.at(CLUSTER, NAME), json!({"spec": spec})).await
    })
    .await?;
    until_healthy(space).await
}

async fn until_healthy(space: &Space) -> Result<()> {
    within(STARTUP_TIMEOUT, "the Cluster is healthy", async || {
        let cluster = space.get(CLUSTER, NAME).await?;
        let status = cluster.at("status").pick(&["phase", "phaseReason", "readyInstances", "currentPrimary"]);
        ensure!(status["phase"] == "Cluster in healthy state" && status["readyInstances"] == INSTANCES, "{status}");
        Ok(())
    })
    .await?;
    space.ready_pods(INSTANCE_LABEL, INSTANCES).await?;
    Ok(())
}

async fn start_writers(space: &Space, image: &str) -> Result<()> {
    let claim = json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "10Mi"}}});
    space.create(PVC, "notes", json!({"spec": claim})).await?;
    protect(space, json!({"maxUnavailable": 1})).await?;
    let env = json!([
        {"name": "PGHOST", "value": format!("{NAME}-rw")},
        {"name": "PGUSER", "value": "app"},
        {"name": "PGPASSWORD", "valueFrom": {"secretKeyRef": {"name": format!("{NAME}-app"), "key": "password"}}},
        {"name": "PGCONNECT_TIMEOUT", "value": "3"},
    ]);
    let changes = json!({
        "spec": {"volumes": [{"name": "notes", "persistentVolumeClaim": {"claimName": "notes"}}]},
        "container": {"image": image, "env": env, "volumeMounts": [{"name": "notes", "mountPath": "/notes"}]},
    });
    let script = format!("until psql -c 'CREATE TABLE IF NOT EXISTS rows (name text)'; do sleep 1; done{WRITE}");
    space.deploy(APP, WRITERS, pod(&script, changes)).await?;
    until_writing(space).await
}

async fn in_writer(space: &Space, script: &str) -> Result<String> {
    let writers = space.ready_pods(APP_LABEL, WRITERS).await?;
    space.exec(writers[0].name(), script).await
}

/// The rows whose insert had this outcome.
async fn notes(space: &Space, outcome: &str) -> Result<Vec<String>> {
    let rows = in_writer(space, &format!("find /notes -name '*.{outcome}' -exec cat {{}} +")).await?;
    Ok(rows.lines().map(str::to_owned).collect())
}

async fn until_writing(space: &Space) -> Result<()> {
    let before = eventually("the notes can be read", async || notes(space, "acknowledged").await).await?.len();
    eventually("another row is acknowledged", async || {
        ensure!(notes(space, "acknowledged").await?.len() > before, "there are still {before}");
        Ok(())
    })
    .await
}

/// Kubernetes does not recount a PDB when a change of labels takes a pod out of it. So on a plain cluster too, the
/// replicas' PDB counts a promoted one until another replica changes, and would let the last one go.
async fn until_recounted(space: &Space) -> Result<()> {
    within(STARTUP_TIMEOUT, "the replicas' PDB no longer counts the primary", async || {
        let mut pods = space.list(POD, INSTANCE_LABEL).await?;
        pods.retain(|pod| pod.is_condition_true("Ready") && !pod.is_terminating());
        let ready = |role: &str| pods.iter().filter(|pod| pod.label(ROLE) == Some(role)).count();
        let (primaries, replicas) = (ready("primary"), ready("replica"));
        ensure!(primaries == 1, "{primaries} primaries are Ready");
        let pdb = space.get(PDB, NAME).await?;
        ensure!(pdb["status"]["currentHealthy"] == replicas, "{replicas} are Ready, and it has {}", pdb["status"]);
        Ok(())
    })
    .await
}

/// Does not wait for an evicted instance to be Ready again: the PDBs must. Returns how long each drain took.
async fn drain_every_node(host: &Cluster, space: &Space) -> Result<Vec<String>> {
    let _restore = Restore::new(host);
    let mut drains = Vec::new();
    for node in NODES {
        until_recounted(space).await?;
        let began = Instant::now();
        // The operator and its instances have emptyDirs, so a plain cluster needs this flag too.
        host.drain(node, &["--delete-emptydir-data", "--timeout=6m"]).await?;
        drains.push(format!("{node} in {} s", began.elapsed().as_secs()));
        host.cordon(node, false).await?;
    }
    Ok(drains)
}

/// Follows the instances. The operator's two PDBs each keep one Ready: a primary, and a replica. It restarts the old
/// primary itself in a switchover, so the number of Ready instances alone shows no breach.
#[derive(Default)]
struct Tally {
    /// By UID, each pod that is not terminating: its role, if it is Ready.
    running: HashMap<String, Option<String>>,
    departures: usize,
    breaches: Vec<String>,
    /// Absent until the first list is complete.
    fewest_ready: Option<usize>,
}

impl Tally {
    fn note(&mut self, notice: Notice<'_>) {
        match notice {
            Notice::Changed(pod) if !pod.is_terminating() => {
                let role = pod.label(ROLE).filter(|_| pod.is_condition_true("Ready"));
                self.running.insert(pod.uid().to_owned(), role.map(str::to_owned));
            }
            Notice::Changed(pod) | Notice::Removed(pod) => self.depart(pod),
            Notice::Listed => self.fewest_ready = self.fewest_ready.or(Some(usize::MAX)),
        }
        let ready = self.running.values().flatten().count();
        self.fewest_ready = self.fewest_ready.map(|fewest| fewest.min(ready));
    }

    fn depart(&mut self, pod: &Value) {
        let Some(role) = self.running.remove(pod.uid()) else { return };
        self.departures += 1;
        if let Some(role) = role.filter(|role| ["primary", "replica"].contains(&role.as_str()))
            && !self.running.values().flatten().any(|other| *other == role)
        {
            self.breaches.push(format!("{}, a {role}", pod.name()));
        }
    }
}
