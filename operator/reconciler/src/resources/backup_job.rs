//! The Jobs that carry out backups and restores.

use std::collections::BTreeSet;

use k8s_openapi::api::batch::v1::{
    Job, JobSpec, PodFailurePolicy, PodFailurePolicyOnExitCodesRequirement, PodFailurePolicyRule,
};
use k8s_openapi::api::core::v1::{
    Affinity, Container, EnvVar, EnvVarSource, PersistentVolumeClaimVolumeSource, PodAffinity, PodSecurityContext,
    PodSpec, SecretKeySelector, Volume, VolumeMount,
};
use serde_json::json;
use sublet_backup::{self as backup, Step, Task};
use sublet_core::pod_spec::{self, HOSTNAME, ZONE, default, env, env_from, strings};
use sublet_core::resource::Key;

use super::backup_login;
use super::configuration::DATA;
use super::desired::{MetadataExt, mount, node_affinity};
use crate::names::{BACKUP, CONTROL_PLANE, ETCD_PEER_PORT};
use crate::resolve::Config;

/// The container that reads or writes the file, and reports the outcome.
pub const TRANSFER: &str = "transfer";
/// Azure's webhook gives an identity only to a pod with this label.
const AZURE_IDENTITY: (&str, &str) = ("azure.workload.identity/use", "true");
/// The label that a StatefulSet gives each of its pods.
const POD_NAME: &str = "statefulset.kubernetes.io/pod-name";

/// It has the control plane's placement and security context, so a restore's pod can mount etcd's PVC.
///
/// With a class's destination it runs in the operator's namespace. Then it takes nothing from the StatefulSet, which
/// the tenant's admin can edit: not its placement, and not the image of etcdutl, which is recorded there.
pub fn job(config: &Config<'_>, control_plane: Option<&PodSpec>, key: Key, task: &Task) -> Job {
    let like = if task.folder.is_some() { like_syncer(config) } else { control_plane.cloned().unwrap_or_default() };
    // A second pod would not find its partner, or would find the namespace that the first has created.
    let is_once = matches!(&task.step, Step::Namespace(restore) if restore.checksum.is_some())
        || matches!(
            task.step,
            Step::Receive { .. } | Step::Send { .. } | Step::Offer { .. } | Step::SaveOffered { .. }
        );
    let codes =
        PodFailurePolicyOnExitCodesRequirement { operator: "In".into(), values: vec![backup::HOPELESS], ..default() };
    let rules = vec![PodFailurePolicyRule { action: "FailJob".into(), on_exit_codes: Some(codes), ..default() }];
    let uses_azure_identity = task.destination.azure.is_some() && task.destination.service_account_name.is_some();
    let metadata = config.template_metadata(BACKUP).with_labels(uses_azure_identity.then_some(AZURE_IDENTITY));
    let spec = JobSpec {
        backoff_limit: Some(if is_once { 0 } else { 2 }),
        active_deadline_seconds: Some(3600),
        pod_failure_policy: Some(PodFailurePolicy { rules }),
        template: pod_spec::template(metadata, pod(config, like, &key, task)),
        ..default()
    };
    let job = Job { metadata: config.metadata(BACKUP, key), spec: Some(spec), status: None };
    if let Step::Serve(serve) = &task.step { super::restic::serving(job, serve) } else { job }
}

fn like_syncer(config: &Config<'_>) -> PodSpec {
    let (placement, run_as) = (&config.class.control_plane, config.install.run_as);
    PodSpec {
        affinity: node_affinity(&config.syncer_nodes),
        priority_class_name: placement.priority_class_name.clone(),
        tolerations: Some(placement.tolerations.clone()),
        security_context: Some(PodSecurityContext {
            fs_group: run_as.map(i64::from),
            fs_group_change_policy: Some("OnRootMismatch".into()),
            ..pod_spec::pod_security_context(run_as)
        }),
        ..default()
    }
}

fn pod(config: &Config<'_>, control_plane: PodSpec, key: &Key, task: &Task) -> PodSpec {
    let pvc = |name: &str, claim_name| {
        let persistent_volume_claim = Some(PersistentVolumeClaimVolumeSource { claim_name, read_only: None });
        Volume { name: name.into(), persistent_volume_claim, ..default() }
    };
    let (reads, writes) = match task.step {
        Step::Fetch { .. } | Step::Receive { .. } | Step::Swap { .. } => (None, Some(0)),
        Step::SaveMember { member, .. } | Step::Offer { member } | Step::CheckMember { member } => (Some(member), None),
        Step::CopyMember { member, .. } => (Some(member), Some(0)),
        _ => (None, None),
    };
    // A pod that has one PVC as two volumes does not start.
    let members: BTreeSet<usize> = reads.into_iter().chain(writes).collect();
    let backups = task.destination.volume.as_ref();
    let volumes = backups.map(|volume| pvc("backups", volume.claim_name.clone())).into_iter();
    let volumes = volumes.chain(members.into_iter().map(|member| pvc(&data(member), config.names.pvc(member).name)));
    let has_scratch = matches!(task.step, Step::External { .. } | Step::Namespace(_));
    let scratch = has_scratch.then(|| Volume { name: "scratch".into(), empty_dir: Some(default()), ..default() });
    let read = reads.map(|member| mount(&data(member), backup::MEMBER));
    let mounts = [
        backups.map(|_| mount("backups", backup::VOLUME)),
        read.clone(),
        has_scratch.then(|| mount("scratch", backup::SCRATCH)),
        writes.map(|member| mount(&data(member), DATA)),
    ];
    let mut transfer = sublet(TRANSFER, config, task, mounts.into_iter().flatten().collect());
    transfer.env.get_or_insert_default().extend(secrets(config, key, task));
    let (init_containers, last) = match task.step {
        _ if task.folder.is_some() => (Vec::new(), transfer),
        Step::Fetch { .. } | Step::Receive { .. } | Step::CopyMember { .. } => (vec![transfer], restorer(config)),
        // So that nothing is stopped for a restore whose image cannot be pulled, or has no etcdutl.
        Step::Verify | Step::Nothing => (vec![etcdutl(config, &["version"])], transfer),
        // This reads every page, and fails on a corrupt one.
        Step::CheckMember { .. } => {
            let check = etcdutl(config, &["snapshot", "status", &format!("{}/{}", backup::MEMBER, backup::DATABASE)]);
            (vec![transfer], Container { volume_mounts: Some(read.into_iter().collect()), ..check })
        }
        _ => (Vec::new(), transfer),
    };
    // A restore mounts both the backups' PVC and the first member's, so their PVs should be provisioned together.
    let beside_etcd = backups.filter(|_| task.folder.is_none()).map(|_| {
        let mut first = config.selector(CONTROL_PLANE);
        first.insert(POD_NAME.into(), config.names.pod(0).name);
        let preferred = [HOSTNAME, ZONE].map(|key| pod_spec::preference(key, first.clone()));
        PodAffinity { preferred_during_scheduling_ignored_during_execution: Some(preferred.into()), ..default() }
    });
    let node_affinity = control_plane.affinity.and_then(|affinity| affinity.node_affinity);
    PodSpec {
        restart_policy: Some("Never".into()),
        service_account_name: task.destination.service_account_name.clone(),
        image_pull_secrets: task.folder.as_ref().map(|_| config.install.pull_secrets()),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        affinity: Some(Affinity { node_affinity, pod_affinity: beside_etcd, pod_anti_affinity: None }),
        priority_class_name: control_plane.priority_class_name,
        security_context: control_plane.security_context,
        tolerations: control_plane.tolerations,
        init_containers: Some(init_containers),
        containers: vec![last],
        volumes: Some(volumes.chain(scratch).collect()),
        ..default()
    }
}

/// The name of the volume that is a member's PVC.
fn data(member: usize) -> String {
    format!("data-{member}")
}

fn secrets(config: &Config<'_>, job: &Key, task: &Task) -> impl Iterator<Item = EnvVar> + use<> {
    let names = config.names;
    let [store, pki, external] = if task.folder.is_some() {
        [names.cas().name, job.name.clone(), job.name.clone()]
    } else {
        let own = if let Step::Namespace(_) = task.step { names.kubeconfig() } else { names.pki() };
        [names.pki().name, own.name, backup_login::key(names).name]
    };
    let own: &[_] = match task.step {
        Step::Verify
        | Step::Serve(_)
        | Step::Nothing
        | Step::Swap { .. }
        | Step::CheckMember { .. }
        | Step::CopyMember { .. } => &[],
        Step::Namespace(_) => {
            &[(backup::API_AUTHORITY, "ca.crt"), (backup::API_CERTIFICATE, "tls.crt"), (backup::API_KEY, "tls.key")]
        }
        Step::Receive { .. } | Step::Offer { .. } => &[
            (backup::ETCD_AUTHORITY, "etcd-ca.crt"),
            (backup::ETCD_CERTIFICATE, "etcd.crt"),
            (backup::ETCD_KEY, "etcd.key"),
        ],
        Step::Save { .. } | Step::Send { .. } | Step::SaveOffered { .. } => &[
            (backup::STORE_KEY, "encryption.key"),
            (backup::ETCD_AUTHORITY, "etcd-ca.crt"),
            (backup::ETCD_CERTIFICATE, "etcd-client.crt"),
            (backup::ETCD_KEY, "etcd-client.key"),
        ],
        _ => &[(backup::STORE_KEY, "encryption.key")],
    };
    let own = own.iter().map(move |(variable, key)| {
        (*variable, if *variable == backup::STORE_KEY { store.clone() } else { pki.clone() }, *key)
    });
    let login = [
        (backup::ETCD_AUTHORITY, "ca.crt"),
        (backup::ETCD_CERTIFICATE, "tls.crt"),
        (backup::ETCD_KEY, "tls.key"),
        (backup::ETCD_PASSWORD, "password"),
    ];
    let login = matches!(task.step, Step::External { .. })
        .then(|| login.map(|(variable, key)| (variable, external.clone(), key)));
    // A step that opens no file has no destination.
    let users = backup::secret_variables(&task.destination).into_iter().filter(|(_, secret, _)| !secret.is_empty());
    users.chain(own).chain(login.into_iter().flatten()).map(|(variable, name, key)| {
        let source = SecretKeySelector { name, key: key.into(), optional: Some(variable == backup::S3_AUTHORITY) };
        env_from(variable, EnvVarSource { secret_key_ref: Some(source), ..default() })
    })
}

fn container(name: &str, image: &str) -> Container {
    Container { resources: Some(pod_spec::resources("20m", "64Mi", None)), ..pod_spec::container(name, image) }
}

fn sublet(name: &str, config: &Config<'_>, task: &Task, mounts: Vec<VolumeMount>) -> Container {
    Container {
        image_pull_policy: Some(config.install.image_pull_policy.clone()),
        args: Some(strings(&["backup-step"])),
        env: Some(vec![env("SUBLET_TASK", &pod_spec::literal(&json!(task).to_string()))]),
        volume_mounts: Some(mounts),
        ..container(name, &config.install.image)
    }
}

fn etcdutl(config: &Config<'_>, arguments: &[&str]) -> Container {
    Container {
        command: Some(strings(&[&["/usr/local/bin/etcdutl"], arguments].concat())),
        env: Some(pod_spec::go_memory_limit().into()),
        ..container("etcdutl", &config.image(&config.versions.etcdutl))
    }
}

fn restorer(config: &Config<'_>) -> Container {
    let (member, staging) = (config.names.pod(0).name, format!("{DATA}/{}", backup::STAGING));
    let peer = format!("{}:{ETCD_PEER_PORT}", config.names.member_url(&member));
    let arguments = [
        "snapshot",
        "restore",
        &format!("{staging}/{}", backup::SNAPSHOT),
        &format!("--data-dir={staging}/{}", backup::RESTORED),
        &format!("--name={member}"),
        &format!("--initial-cluster={member}={peer}"),
        &format!("--initial-advertise-peer-urls={peer}"),
        // Pods that watch the tenant's API outlive a restore. This makes them list again, and not wait for ever.
        "--bump-revision=1000000000",
        "--mark-compacted",
    ];
    Container { volume_mounts: Some(vec![mount(&data(0), DATA)]), ..etcdutl(config, &arguments) }
}
