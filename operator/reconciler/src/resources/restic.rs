//! The Jobs that run restic in the workload namespace, and their way to the Job that serves the repository.

use k8s_openapi::api::batch::v1::{
    Job, JobSpec, PodFailurePolicy, PodFailurePolicyOnPodConditionsPattern, PodFailurePolicyRule,
};
use k8s_openapi::api::core::v1::{
    Capabilities, Container, EnvVarSource, HostAlias, NodeSelectorTerm, PersistentVolumeClaimVolumeSource,
    PodAntiAffinity, PodSecurityContext, PodSpec, PreferredSchedulingTerm, SecretKeySelector, SecurityContext, Volume,
    VolumeMount,
};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyIngressRule, NetworkPolicyPort, NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sublet_backup::{Owner, REPOSITORY_PORT, SESSION_VARIABLES, Serve};
use sublet_core::names::{HostName, TENANT, WORKLOAD_ACCOUNT};
use sublet_core::pod_spec::{self, HOSTNAME, Labels, default, env, env_from, labels, match_labels, strings};
use sublet_core::resource::Key;
use sublet_core::selector::{Operator, Selector};
use sublet_crds::PodSecurity;

use super::desired::{MetadataExt, mount, node_affinity, read_only_mount, requirements, secret_volume};
use super::network_policies::peer;
use crate::kinds::Kind;
use crate::names::VOLUMES;
use crate::resolve::Config;

/// Label on what exists only while volumes are copied: what for.
pub const RUN: &str = "sublet.dev/volume-run";
/// Annotation on a Job of restic: the IP of the repository's pod.
pub const SERVER_IP: &str = "sublet.dev/repository-ip";
/// What restic calls that pod.
pub const SERVER_NAME: &str = "repository.sublet.internal";
pub const CONTAINER: &str = "restic";
const DEFAULT_IMAGE: &str = "docker.io/restic/restic:0.18.1";
const DEADLINE_SECONDS: i64 = 24 * 3600;
const UNPRIVILEGED: i64 = 65532;
/// To read any file, and give it back its owner, mode and capabilities. The baseline level allows them.
const FILE_CAPABILITIES: [&str; 5] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETFCAP"];

/// One run of restic.
#[derive(Default)]
pub struct Restic {
    /// A constant, for `sh`. What varies is in `arguments`.
    pub script: &'static str,
    pub arguments: Vec<String>,
    /// Each PVC, with where it is mounted.
    pub mounts: Vec<(String, String)>,
    pub writes: bool,
    pub owner: Owner,
    /// The node to prefer.
    pub near: String,
    /// The pod that has the volume mounted, on whose node it has to run.
    pub beside: Option<PodSpec>,
}

pub fn metadata(config: &Config<'_>, run: &str, key: Key) -> ObjectMeta {
    config.metadata(VOLUMES, key).with_labels([(RUN, run)])
}

/// Whether this PVC is a snapshot's clone or is to be filled. It goes by the name, since the host may bind a PVC before
/// a cache has it.
pub fn needs_new_pv(pvc: &str) -> bool {
    matches!(HostName::prefix(pvc).and_then(HostName::prefix), Some("copy" | "fill" | "fillns"))
}

pub fn is_root(config: &Config<'_>) -> bool {
    config.class.pod_security != PodSecurity::Restricted
}

fn of_run(config: &Config<'_>, run: &str) -> Labels {
    labels(&[(TENANT, config.names.id.as_str()), (RUN, run)])
}

/// The Secret with the keys of the Job that serves the repository.
pub fn keys_of(server: &Key) -> Key {
    Key::new(&server.namespace, &format!("{}-tls", server.name))
}

/// Turns the Job of a backup's step into the repository's server.
pub fn serving(mut job: Job, serve: &Serve) -> Job {
    let name = keys_of(&job.key()).name;
    job.metadata = job.metadata.with_labels([(RUN, &serve.run)]);
    let spec = job.spec.get_or_insert_default();
    spec.active_deadline_seconds = Some(DEADLINE_SECONDS);
    spec.template.metadata = spec.template.metadata.take().map(|pod| pod.with_labels([(RUN, &serve.run)]));
    let pod = spec.template.spec.get_or_insert_default();
    pod.termination_grace_period_seconds = Some(1);
    for container in &mut pod.containers {
        container.env.get_or_insert_default().extend(SESSION_VARIABLES.map(|(variable, key)| {
            let source = SecretKeySelector { name: name.clone(), key: key.into(), optional: None };
            env_from(variable, EnvVarSource { secret_key_ref: Some(source), ..default() })
        }));
    }
    job
}

/// Lets restic, and nothing else, reach the pod of the Job `server`.
pub fn policies(config: &Config<'_>, run: &str, server: &Key) -> [NetworkPolicy; 2] {
    let pods = || match_labels(of_run(config, run));
    let ports = Some(vec![NetworkPolicyPort { port: Some(pod_spec::port_number(REPOSITORY_PORT)), ..default() }]);
    let from = Some(vec![peer(&[config.names.id.as_str()], pods())]);
    let ingress = Some(vec![NetworkPolicyIngressRule { from, ports: ports.clone() }]);
    let egress = Some(vec![NetworkPolicyEgressRule { to: Some(vec![peer(&[&server.namespace], pods())]), ports }]);
    let policy = |key, direction, spec| NetworkPolicy {
        metadata: metadata(config, run, key),
        spec: Some(NetworkPolicySpec { pod_selector: Some(pods()), policy_types: Some(strings(&[direction])), ..spec }),
    };
    [
        policy(server.clone(), "Ingress", NetworkPolicySpec { ingress, ..default() }),
        policy(config.names.in_workloads(run), "Egress", NetworkPolicySpec { egress, ..default() }),
    ]
}

/// restic repeats its own requests, so only a pod that was disrupted is replaced.
pub fn job(config: &Config<'_>, run: &str, key: Key, server_ip: &str, restic: Restic) -> Job {
    let disrupted = PodFailurePolicyOnPodConditionsPattern { type_: "DisruptionTarget".into(), ..default() };
    let rule = PodFailurePolicyRule { action: "Ignore".into(), on_pod_conditions: Some(vec![disrupted]), ..default() };
    let alias = HostAlias { ip: server_ip.into(), hostnames: Some(strings(&[SERVER_NAME])) };
    let pod = PodSpec { host_aliases: Some(vec![alias]), ..pod(config, run, restic) };
    let spec = JobSpec {
        backoff_limit: Some(0),
        pod_failure_policy: Some(PodFailurePolicy { rules: vec![rule] }),
        template: pod_spec::template(config.template_metadata(VOLUMES).with_labels([(RUN, run)]), pod),
        ..default()
    };
    let metadata = metadata(config, run, key).with_annotations([(SERVER_IP, server_ip)]);
    Job { metadata, spec: Some(spec), status: None }
}

fn pod(config: &Config<'_>, run: &str, restic: Restic) -> PodSpec {
    let pvcs = restic.mounts.iter().enumerate().map(|(index, (claim, _))| {
        let source = PersistentVolumeClaimVolumeSource { claim_name: claim.clone(), read_only: None };
        Volume { name: format!("data-{index}"), persistent_volume_claim: Some(source), ..default() }
    });
    let mut affinity = node_affinity(&config.nodes).unwrap_or_default();
    if !restic.near.is_empty() {
        let node = Selector::default().with("metadata.name", Operator::In, &[&restic.near]).to_node_selector_term();
        let preference = NodeSelectorTerm { match_fields: node.match_expressions, match_expressions: None };
        affinity.node_affinity.get_or_insert_default().preferred_during_scheduling_ignored_during_execution =
            Some(vec![PreferredSchedulingTerm { preference, weight: 100 }]);
    }
    // New volumes may be tied to their nodes, and those of replicas should not share one.
    affinity.pod_anti_affinity = restic.writes.then(|| PodAntiAffinity {
        preferred_during_scheduling_ignored_during_execution: Some(vec![pod_spec::preference(
            HOSTNAME,
            of_run(config, run),
        )]),
        ..default()
    });
    let tolerations = Some(config.class.workloads.tolerations.clone());
    let pod = PodSpec {
        restart_policy: Some("Never".into()),
        service_account_name: Some(WORKLOAD_ACCOUNT.into()),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        termination_grace_period_seconds: Some(5),
        // What it reads is the tenant's, so it is confined as the tenant's pods are.
        runtime_class_name: config.class.workloads.runtime_class_name.clone(),
        host_users: config.class.workloads.force_user_namespaces.then_some(false),
        security_context: Some(identity(config, &restic)),
        containers: vec![container(config, &restic)],
        volumes: Some(pvcs.chain([secret_volume("session", run)]).collect()),
        ..default()
    };
    match restic.beside {
        Some(user) => PodSpec { node_name: user.node_name, tolerations: user.tolerations, ..pod },
        None => PodSpec { affinity: Some(affinity), tolerations, ..pod },
    }
}

/// With an `fsGroup` the kubelet changes a volume's files, so only a new volume is given one.
fn identity(config: &Config<'_>, restic: &Restic) -> PodSecurityContext {
    let confined = pod_spec::pod_security_context(None);
    if is_root(config) {
        return PodSecurityContext { run_as_non_root: None, run_as_user: Some(0), ..confined };
    }
    let Owner { user, group, fs_group } = restic.owner;
    let user = user.filter(|user| *user > 0).unwrap_or(UNPRIVILEGED);
    PodSecurityContext {
        run_as_user: Some(user),
        run_as_group: group,
        supplemental_groups: Some(fs_group.into_iter().collect()),
        fs_group: restic.writes.then(|| fs_group.or(group).unwrap_or(user)),
        ..confined
    }
}

/// A NetworkPolicy admits a new pod after a moment, and restic doubles its pause at each refusal. An image without `nc`
/// leaves the waiting to restic.
fn await_server() -> String {
    let connect = format!("nc -w 1 {SERVER_NAME} {REPOSITORY_PORT} </dev/null >/dev/null 2>&1");
    format!("for _ in $(seq 100); do {connect}; [ $? = 1 ] || break; sleep 0.1; done")
}

fn container(config: &Config<'_>, restic: &Restic) -> Container {
    let settings = [
        ("RESTIC_REPOSITORY", &*format!("rest:https://{SERVER_NAME}:{REPOSITORY_PORT}/")),
        ("RESTIC_PASSWORD_FILE", "/session/password"),
        ("RESTIC_CACERT", "/session/ca.crt"),
        ("RESTIC_TLS_CLIENT_CERT", "/session/client.pem"),
        ("RESTIC_CACHE_DIR", "/tmp/cache"),
        ("RESTIC_PROGRESS_FPS", "0.2"),
    ]
    .map(|(name, value)| env(name, value));
    let mounts = restic.mounts.iter().enumerate().map(|(index, (_, path))| VolumeMount {
        read_only: Some(!restic.writes),
        ..mount(&format!("data-{index}"), path)
    });
    let script = format!("{}\n{}", await_server(), restic.script);
    let command =
        ["sh", "-c", script.as_str(), CONTAINER].into_iter().chain(restic.arguments.iter().map(String::as_str));
    let capabilities =
        Capabilities { drop: Some(strings(&["ALL"])), add: is_root(config).then(|| strings(&FILE_CAPABILITIES)) };
    let resources = config.backups.volumes.as_ref().and_then(|volumes| volumes.resources.as_ref());
    Container {
        command: Some(command.map(pod_spec::literal).collect()),
        env: Some(settings.into_iter().chain(pod_spec::go_memory_limit()).collect()),
        volume_mounts: Some(mounts.chain([read_only_mount("session", "/session")]).collect()),
        resources: Some(resources.map_or_else(|| pod_spec::resources("50m", "128Mi", None), requirements)),
        // An emptyDir for its temporary files would make `kubectl drain` ask for a flag.
        security_context: Some(SecurityContext { capabilities: Some(capabilities), ..pod_spec::with_writable_root() }),
        ..pod_spec::container(CONTAINER, &config.image(config.class.images.restic.as_deref().unwrap_or(DEFAULT_IMAGE)))
    }
}
