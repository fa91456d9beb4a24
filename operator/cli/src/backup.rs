//! `sublet backup` and `sublet restore`.

mod namespace;

use anyhow::{Context, Result, bail, ensure};
use http::Method;
use serde_json::{Value, json};
use sublet_core::json::{Json, difference, without_nulls};
use sublet_core::resource::{BACKUP, CLASS, STATEFUL_SET};
use sublet_runtime::api::Filter;

use crate::host::{Host, explained};
use crate::wait::{self, Step, Timeout};
use crate::{advice, output};

const REQUEST: &str = "spec.backups.restore";
const RESTORED: &str = "Restored";
/// The reasons of a restore that is over without having been carried out.
const DEAD_ENDS: [&str; 3] = ["BackupRefused", "Failed", "Unsupported"];

#[derive(clap::Args)]
pub struct Save {
    /// The tenant
    #[arg(add = crate::completions::tenants())]
    tenant: String,
    /// The name of the backup's object. Default: the tenant's, with a suffix
    #[arg(long)]
    name: Option<String>,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"])]
    output: Option<String>,
    #[command(flatten)]
    timeout: Timeout,
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").required(true)))]
#[expect(clippy::struct_excessive_bools, reason = "they are flags")]
pub struct Restore {
    /// The tenant whose objects are replaced
    #[arg(add = crate::completions::tenants())]
    tenant: String,
    /// A backup's object in the same namespace
    #[arg(long, group = "source")]
    backup: Option<String>,
    /// A backup's file at the tenant's destination
    #[arg(long, group = "source")]
    file: Option<String>,
    /// The tenant's last complete backup
    #[arg(long, group = "source")]
    latest: bool,
    /// The member of etcd that survived a loss of quorum: 0, 1 or 2
    #[arg(long, group = "source", value_name = "N", value_parser = clap::value_parser!(u32).range(0..3))]
    from_member: Option<u32>,
    /// What was saved before the last restore
    #[arg(long, group = "source")]
    undo: bool,
    /// Do not save the present objects first, so that this cannot be undone
    #[arg(long)]
    skip_save: bool,
    /// Restore only objects, even if the backup has the data of volumes
    #[arg(long, conflicts_with = "only_namespace")]
    skip_volumes: bool,
    /// Give the volumes of the backup's StorageClass OLD this host's NEW. It can be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = pair, conflicts_with = "skip_volumes")]
    storage_class: Vec<(String, String)>,
    /// Restore only this namespace of the tenant, which keeps running. The namespace must not exist
    #[arg(long, value_name = "NAME", conflicts_with_all = ["from_member", "undo", "skip_save"])]
    only_namespace: Option<String>,
    /// Give that namespace this name
    #[arg(long = "into", value_name = "NAME", requires = "only_namespace")]
    as_name: Option<String>,
    #[command(flatten)]
    timeout: Timeout,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(old, new)| (old.to_owned(), new.to_owned())).ok_or("expected OLD=NEW")
}

pub fn saved(backup: &Value) -> Result<Step> {
    ensure!(!backup.is_null(), "the backup was deleted");
    ensure!(!backup.is_condition_true("Stalled"), "{}", wait::cause(backup, "Ready"));
    Ok(if backup.is_condition_true("Ready") { Step::Done } else { Step::Waiting(wait::cause(backup, "Ready")) })
}

pub async fn save(host: &Host, arguments: Save) -> Result<()> {
    let cluster = host.cluster(&arguments.tenant).await?;
    let tenant = cluster.name().to_owned();
    // A user who may not read the class learns from the backup's status that it has no destination either.
    let class = host.api.get(&CLASS.at("", cluster.at("spec.className").as_str().unwrap_or("default"))).await;
    let both = [Some(cluster), class.ok().flatten()];
    let has_destination = both.iter().any(|one| one.as_ref().is_none_or(|one| one.has("spec.backups.destination")));
    ensure!(has_destination, "{tenant} has nowhere to put a backup: set its spec.backups.destination");
    let metadata = arguments
        .name
        .as_ref()
        .map_or_else(|| json!({"generateName": format!("{tenant}-")}), |name| json!({"name": name}));
    let spec = json!({"clusterName": tenant});
    let wanted = json!({"apiVersion": BACKUP.api_version, "kind": BACKUP.kind, "metadata": metadata, "spec": spec});
    let created = host.api.create(&BACKUP.at(&host.namespace, ""), &wanted).await.map_err(explained)?;
    let backup = output::tidy(arguments.timeout.until(&host.api, &BACKUP.of(&created), saved).await?);
    output::show(arguments.output.as_deref(), &backup, || {
        vec![format!("virtualclusterbackup.sublet.dev/{} created", backup.name())]
    })?;
    if backup.is_condition_true("Ready") {
        output::note(&format!(
            "{}\nIts file is {}.\nNot included: {}",
            backup.condition("Ready").map_or("", |ready| ready.text("message").trim()),
            backup.text("status.file"),
            backup.text("status.notIncluded")
        ));
    }
    Ok(())
}

/// What `spec.backups.restore` is to be. A backup may be another tenant's, at that one's destination.
async fn request_for(host: &Host, name: &str) -> Result<Value> {
    let address = BACKUP.at(&host.namespace, name);
    let backup = host.api.get(&address).await?.with_context(|| format!("{address} does not exist"))?;
    ensure!(backup.is_condition_true("Ready"), "the backup {name} is not complete: {}", wait::cause(&backup, "Ready"));
    let destination = if backup.has("spec.destination") {
        backup.at("spec.destination").clone()
    } else {
        host.find(backup.text("spec.clusterName")).await?.unwrap_or_default().at("spec.backups.destination").clone()
    };
    Ok(without_nulls(json!({"file": backup.at("status.file"), "destination": destination})))
}

fn latest<'a>(backups: &'a [Value], tenant: &str) -> Option<&'a Value> {
    let complete =
        backups.iter().filter(|one| one.text("spec.clusterName") == tenant && one.is_condition_true("Ready"));
    complete.max_by_key(|backup| backup.time("status.completedAt"))
}

async fn request(host: &Host, arguments: &Restore) -> Result<Value> {
    let mut request = if let Some(name) = &arguments.backup {
        request_for(host, name).await?
    } else if arguments.latest {
        let (tenant, backups) = (&arguments.tenant, host.api.list(BACKUP, &host.namespace, Filter::ALL).await?);
        let backup = latest(&backups, tenant)
            .with_context(|| format!("{tenant} has no complete VirtualClusterBackup: name a file with --file"))?;
        output::note(&format!("The last backup is {}, of {}", backup.name(), backup.text("status.completedAt")));
        request_for(host, backup.name()).await?
    } else {
        json!({"file": arguments.file, "fromMember": arguments.from_member, "undo": arguments.undo.then_some(true)})
    };
    request["skipSave"] = json!(arguments.skip_save.then_some(true));
    request["skipVolumes"] = json!(arguments.skip_volumes.then_some(true));
    for (old, new) in &arguments.storage_class {
        request["storageClasses"][old.as_str()] = json!(new);
    }
    Ok(without_nulls(request))
}

/// The operator takes up a request once. It remembers the last that it carried out and the last that it did not, for as
/// long as the spec has any.
async fn must_forget(host: &Host, cluster: &Value, request: &Value) -> bool {
    let reason = cluster.condition(RESTORED).map_or("", |restored| restored.text("reason"));
    let is_same = ["file", "fromMember", "undo"].iter().all(|field| cluster.at(REQUEST)[*field] == request[*field]);
    if reason != RESTORED && !DEAD_ENDS.contains(&reason) {
        return false;
    } else if is_same || reason == RESTORED || cluster.is_condition_true("Ready") {
        return true;
    }
    // A new tenant that waits for its restore has carried out none, and would start empty without a request.
    let set = host.api.get(&STATEFUL_SET.at(&host.namespace, cluster.name())).await.ok().flatten();
    set.is_none_or(|set| set.int("spec.replicas") != Some(0))
}

async fn ask(host: &Host, cluster: &Value, change: Value) -> Result<Value> {
    let mut patch = json!({"metadata": {"uid": cluster.uid()}});
    patch.set(REQUEST, change);
    // With strict validation, or a Sublet without backups would drop the field silently.
    let target = format!("{}?fieldValidation=Strict", host.address(cluster.name()).path());
    Ok(host.api.call(Method::PATCH, &target, "application/merge-patch+json", &patch).await?)
}

/// A tenant that was rolled back stays Stalled, and is restored all the same.
fn serving(cluster: &Value) -> Result<Step> {
    let is_rolled_back = cluster.condition("Ready").is_some_and(|ready| ready.text("reason") == "RolledBack");
    if !is_rolled_back || cluster.is_terminating() || !cluster.is_observed() {
        return wait::ready(cluster);
    }
    let kind = "ControlPlaneReady";
    Ok(if cluster.is_condition_true(kind) { Step::Done } else { Step::Waiting(wait::cause(cluster, kind)) })
}

/// Fails where the operator would refuse the request. A tenant that has never started waits for its restore instead.
fn ensure_restorable(cluster: &Value) -> Result<()> {
    let reason = cluster.condition("Ready").map_or("", |ready| ready.text("reason"));
    let (reason, why) = if cluster.is("spec.paused") {
        ("Paused", "it is paused".to_owned())
    } else if reason == "Paused" {
        ("", "it is still resuming. Try again in a few seconds".to_owned())
    } else if cluster.is_condition_true("Stalled") && reason != "RolledBack" {
        (reason, format!("it is Stalled by {}", wait::cause(cluster, "Ready")))
    } else {
        return Ok(());
    };
    let advice = advice::on(cluster, reason).unwrap_or_default();
    ensure!(!cluster.has("status.version"), "{} cannot be restored while {why}\n{advice}", cluster.name());
    Ok(())
}

fn forgotten(cluster: &Value) -> Result<Step> {
    serving(cluster)?;
    let is_done = cluster.is_observed() && cluster.condition(RESTORED).is_none();
    Ok(if is_done { Step::Done } else { Step::Waiting("clearing the record of the last restore".into()) })
}

pub fn restored(cluster: &Value) -> Result<Step> {
    let step = serving(cluster)?;
    let reason = cluster.condition(RESTORED).map_or("", |condition| condition.text("reason"));
    if cluster.is_observed() && DEAD_ENDS.contains(&reason) {
        bail!("{}", wait::cause(cluster, RESTORED));
    }
    Ok(if cluster.is_condition_true(RESTORED) { step } else { Step::Waiting(wait::cause(cluster, RESTORED)) })
}

pub async fn restore(host: &Host, mut arguments: Restore) -> Result<()> {
    let mut cluster = host.cluster(&arguments.tenant).await?;
    // The name may have been a claim's.
    cluster.name().clone_into(&mut arguments.tenant);
    let (tenant, timeout) = (&arguments.tenant, &arguments.timeout);
    let address = host.address(tenant);
    ensure_restorable(&cluster)?;
    if let Some(name) = &arguments.only_namespace {
        return namespace::restore(host, &arguments, &cluster, name).await;
    }
    let request = request(host, &arguments).await?;
    if must_forget(host, &cluster, &request).await {
        ask(host, &cluster, Value::Null).await?;
        cluster = timeout.insisting().until(&host.api, &address, forgotten).await?;
    }
    if let Some(change) = difference(cluster.at(REQUEST), &request) {
        ask(host, &cluster, change).await?;
    }
    let cluster = timeout.until(&host.api, &address, restored).await?;
    if timeout.wait {
        output::note(&wait::cause(&cluster, RESTORED));
    }
    output::print(&format!("virtualcluster.sublet.dev/{tenant} {}", if timeout.wait { "restored" } else { "patched" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollback_is_the_one_stall_that_does_not_end_the_wait_for_a_restore() {
        let stalled = |reason: &str, serves: &str| {
            let conditions = json!([
                {"type": "Ready", "status": "False", "reason": reason},
                {"type": "Stalled", "status": "True", "reason": reason},
                {"type": "ControlPlaneReady", "status": serves},
                {"type": RESTORED, "status": "True", "reason": RESTORED},
            ]);
            json!({"metadata": {"generation": 1}, "status": {"observedGeneration": 1, "conditions": conditions}})
        };
        assert_eq!(restored(&stalled("RolledBack", "True")).unwrap(), Step::Done);
        assert_ne!(restored(&stalled("RolledBack", "False")).unwrap(), Step::Done);
        assert!(forgotten(&stalled("RolledBack", "True")).is_ok());
        assert!(restored(&stalled("NotAllowed", "True")).is_err());
    }

    #[test]
    fn a_restore_that_the_operator_would_refuse_fails_with_the_cause() {
        let cluster = |reason: &str, stalled: &str| {
            let conditions = json!([
                {"type": "Ready", "status": "False", "reason": reason, "message": "the cause"},
                {"type": "Stalled", "status": stalled},
            ]);
            json!({"metadata": {"name": "dev"}, "status": {"version": "1.34.3", "conditions": conditions}})
        };
        let refusal = |cluster: &Value| ensure_restorable(cluster).unwrap_err().to_string();
        assert!(refusal(&cluster("NotAllowed", "True")).contains("NotAllowed: the cause"));
        assert!(refusal(&cluster("Paused", "False")).contains("still resuming"));
        let mut just_paused = cluster("Starting", "False");
        just_paused.set("spec.paused", true);
        assert!(refusal(&just_paused).contains("it is paused"));

        let mut never_started = cluster("ClassMissing", "True");
        never_started.unset("status.version");
        for accepted in [never_started, cluster("RolledBack", "True"), cluster("Crashing", "False")] {
            assert!(ensure_restorable(&accepted).is_ok(), "{accepted}");
        }
    }

    #[test]
    fn the_latest_backup_is_the_tenants_own_that_completed_last() {
        let backup = |name: &str, tenant: &str, day: u8, ready: &str| {
            let conditions = json!([{"type": "Ready", "status": ready}]);
            let status = json!({"completedAt": format!("2026-01-0{day}T00:00:00Z"), "conditions": conditions});
            json!({"metadata": {"name": name}, "spec": {"clusterName": tenant}, "status": status})
        };
        let backups = [
            backup("last", "dev", 2, "True"),
            backup("older", "dev", 1, "True"),
            backup("failed", "dev", 3, "False"),
            backup("foreign", "other", 4, "True"),
        ];
        assert_eq!(latest(&backups, "dev").unwrap().name(), "last");
        assert!(latest(&backups, "new").is_none());
    }

    #[test]
    fn an_earlier_restores_result_is_not_taken_for_this_ones() {
        let cluster = |observed: i64, status: &str, reason: &str| {
            let result = json!({"type": RESTORED, "status": status, "reason": reason});
            let conditions = json!([{"type": "Ready", "status": "True"}, result]);
            json!({"metadata": {"generation": 2}, "status": {"observedGeneration": observed, "conditions": conditions}})
        };
        assert_eq!(restored(&cluster(2, "True", RESTORED)).unwrap(), Step::Done);
        assert_ne!(restored(&cluster(1, "True", RESTORED)).unwrap(), Step::Done);
        assert_ne!(restored(&cluster(2, "False", "Verifying")).unwrap(), Step::Done);
        assert!(restored(&cluster(1, "False", "Failed")).is_ok() && restored(&cluster(2, "False", "Failed")).is_err());
    }
}
