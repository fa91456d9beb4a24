//! A tenant's syncer: a Deployment in the operator's namespace, with its identity and its rights.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{
    Affinity, ConfigMap, Container, PodAntiAffinity, PodSpec, Service, ServiceAccount, ServiceSpec,
};
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleBinding};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::cloud_identity::GRANT;
use sublet_core::plugin;
use sublet_core::pod_spec::{
    self, container_port, default, env, env_from_field, http_get, match_labels, probe, strings,
};
use sublet_core::resource::CLUSTER_ROLE;
use sublet_core::settings::{SYNCER_PORT, Settings};
use sublet_runtime::process::HEALTH_PORT;

use super::desired::{
    Desired, Group, MetadataExt, node_affinity, read_only_mount, requirements, role_binding, secret, secret_volume,
};
use super::replicas::{Replicas, spread};
use super::secrets::Issued;
use super::services::port;
use super::settings::{EVER_HAD_DEVICES, EVER_HAD_HOST_ROLES, EVER_HAD_QUOTA, EVER_SHARED};
use crate::names::{INPUTS, SYNCER};
use crate::resolve::Config;

/// Annotation on the syncer's pod template.
pub const PAUSED: &str = "sublet.dev/paused";
const SETTINGS: &str = "SUBLET_SETTINGS";

pub fn objects(config: &Config<'_>, replicas: &Replicas, issued: &Issued, settings: &Settings) -> Vec<Group> {
    let (names, metadata) = (config.names, |key| config.metadata(SYNCER, key));
    let binding = |key, role| role_binding(metadata(key), CLUSTER_ROLE, role, names.syncer());
    let RoleBinding { metadata: cluster_wide, role_ref, subjects } = binding(names.cluster_scoped(), "sublet-syncer");
    let mut identity = vec![
        Desired::only_metadata(&ConfigMap { metadata: metadata(names.report()), ..default() }),
        Desired::only_metadata(&Lease { metadata: metadata(names.report()), spec: None }),
        Desired::of(&ServiceAccount { metadata: metadata(names.syncer()), ..default() }),
        Desired::of(&ClusterRoleBinding { metadata: cluster_wide, role_ref, subjects }),
        Desired::of(&binding(names.report(), "sublet-syncer-workloads")),
    ];
    // It lets the syncer create ServiceAccounts in its workload namespace.
    identity
        .extend(config.class.cloud_identity.as_ref().map(|_| Desired::of(&binding(names.in_workloads(GRANT), GRANT))));

    let plugins = (!config.spec.plugins.is_empty()).then(|| port("plugins", plugin::PORT));
    let ports = Some([port("kubelet", SYNCER_PORT)].into_iter().chain(plugins).collect());
    let spec = Some(ServiceSpec { selector: Some(config.selector(SYNCER)), ports, ..default() });
    let workload = vec![
        Desired::of(&secret(metadata(names.syncer()), &issued.syncer)),
        Desired::of(&Service { metadata: metadata(names.syncer()), spec, status: None }),
        Desired::of(&deployment(config, replicas, issued, settings)),
    ];
    identity.into_iter().map(|object| vec![object]).chain([workload]).collect()
}

fn deployment(config: &Config<'_>, replicas: &Replicas, issued: &Issued, settings: &Settings) -> Deployment {
    let inputs = super::inputs::of_keys(&issued.syncer);
    let pod_metadata = config.template_metadata(SYNCER).with_annotations([(PAUSED, "false"), (INPUTS, &inputs)]);
    // The default strategy rounds `maxUnavailable` down to 0 for up to three replicas, and the settings are in the
    // template. So an old pod runs unchanged until a new one has read its own settings and keys.
    let spec = DeploymentSpec {
        replicas: Some(replicas.syncer),
        revision_history_limit: Some(0),
        selector: match_labels(config.selector(SYNCER)),
        template: pod_spec::template(pod_metadata.with_annotations(issued.syncer_stamps()), pod(config, settings)),
        ..default()
    };
    let sharing = &settings.sharing;
    let ever: Vec<_> = sharing.resources.iter().map(|shared| &shared.served).chain(&sharing.retired).collect();
    let ever = (!ever.is_empty()).then(|| (EVER_SHARED, json!(ever)));
    let had = [
        (EVER_HAD_DEVICES, settings.device_classes.is_some()),
        (EVER_HAD_HOST_ROLES, settings.host_roles.is_some()),
        (EVER_HAD_QUOTA, settings.quota.is_some()),
    ];
    let ever = ever.into_iter().chain(had.into_iter().filter_map(|(key, has)| has.then_some((key, json!(true)))));
    Deployment { metadata: config.metadata(SYNCER, config.names.syncer()).with_annotations(ever), spec, status: None }
}

fn pod(config: &Config<'_>, settings: &Settings) -> PodSpec {
    let (install, placement, id) = (config.install, &config.class.control_plane, config.names.id.as_str());
    let resources = config.class.sync.resources.as_ref().map(requirements);
    let container = Container {
        image_pull_policy: Some(install.image_pull_policy.clone()),
        args: Some(strings(&["syncer"])),
        env: Some(vec![
            env_from_field("SUBLET_PAUSED", &format!("metadata.annotations['{PAUSED}']")),
            env_from_field("POD_NAME", "metadata.name"),
            env_from_field("POD_IP", "status.podIP"),
            // A parsed pod is hundreds of small blocks, and glibc caches only seven of each size by default.
            env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=512"),
            env(SETTINGS, &pod_spec::literal(&json!(settings).to_string())),
        ]),
        ports: Some(vec![container_port("kubelet", SYNCER_PORT), container_port("metrics", HEALTH_PORT)]),
        resources: Some(resources.unwrap_or_else(|| pod_spec::resources("10m", "16Mi", Some("512Mi")))),
        startup_probe: Some(pod_spec::startup_probe(http_get("/readyz", HEALTH_PORT))),
        liveness_probe: Some(probe(http_get("/livez", HEALTH_PORT), 20, 10, Some(6))),
        volume_mounts: Some(vec![read_only_mount("keys", "/etc/sublet/keys")]),
        ..pod_spec::container(SYNCER, &install.image)
    };
    PodSpec {
        service_account_name: Some(id.into()),
        enable_service_links: Some(false),
        security_context: Some(pod_spec::pod_security_context(install.run_as)),
        image_pull_secrets: Some(install.pull_secrets()),
        priority_class_name: placement.priority_class_name.clone(),
        tolerations: Some(placement.tolerations.clone()).filter(|tolerations| !tolerations.is_empty()),
        affinity: affinity(config),
        topology_spread_constraints: (config.replicas > 1).then(|| spread(config, SYNCER, "ScheduleAnyway")),
        containers: vec![container],
        volumes: Some(vec![secret_volume("keys", id)]),
        ..default()
    }
}

/// Replicas only prefer to be apart, so that a full node holds up no drain and no rollout. The topology spread
/// constraints are not enough: the scheduler ignores both on a node that has no zone.
fn affinity(config: &Config<'_>) -> Option<Affinity> {
    let nodes = node_affinity(&config.syncer_nodes);
    if config.replicas == 1 {
        return nodes;
    }
    let mut term = pod_spec::preference(pod_spec::HOSTNAME, config.selector(SYNCER));
    // The pods that a rollout is about to remove must not push the new ones together.
    term.pod_affinity_term.match_label_keys = Some(strings(&["pod-template-hash"]));
    let apart = PodAntiAffinity { preferred_during_scheduling_ignored_during_execution: Some(vec![term]), ..default() };
    Some(Affinity { pod_anti_affinity: Some(apart), ..nodes.unwrap_or_default() })
}

/// The settings in a syncer's Deployment, as JSON because they may be of an earlier release.
pub fn given_settings(syncer: &Deployment) -> Option<Value> {
    let variables = syncer.spec.template.spec.as_ref()?.containers.first()?.env.as_ref()?;
    variables.iter().find(|variable| variable.name == SETTINGS)?.value.as_ref()?.parse().ok()
}

/// The ClusterIP by which the tenant's running pods reach their API.
pub fn given_api_address(syncer: &Deployment) -> Option<String> {
    Some(given_settings(syncer)?.text("api_address").to_owned())
}
