//! The control plane's StatefulSet, with its files and its PVCs, in the VirtualCluster's namespace.

use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec, StatefulSetUpdateStrategy};
use k8s_openapi::api::core::v1::{
    ConfigMap, ConfigMapVolumeSource, PersistentVolumeClaim, PersistentVolumeClaimSpec, PodSecurityContext, PodSpec,
    Volume, VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;
use sublet_core::pod_spec::{self, default, match_labels, strings};
use sublet_core::quantity::exceeds;

use super::desired::{Desired, Group, MetadataExt, amount, node_affinity, secret, secret_volume};
use super::first_release::{self, FIRST_REQUESTS, SPARED};
use super::replicas::{HAS_SERVED, Replicas, has_served, spread};
use super::secrets::Issued;
use super::{configuration, containers, previous};
use crate::control_plane::{AWAITED, MEMBERS, members_data};
use crate::names::{CONTROL_PLANE, INPUTS};
use crate::observe::Observed;
use crate::resolve::Config;
use crate::rollback::ATTEMPT;
use crate::versions::{COMPONENTS, VERSION};

/// Five times etcd's quota of 2 GiB. A restore holds the old data, the snapshot and the new data at once, and the rest
/// is for etcd's log and the snapshots of upgrades.
const DEFAULT_STORAGE: &str = "10Gi";

pub fn objects(config: &Config<'_>, observed: &Observed<'_>, replicas: &Replicas, issued: &Issued) -> Vec<Group> {
    let (names, metadata) = (config.names, |key| config.metadata(CONTROL_PLANE, key));
    let mut groups = Vec::new();
    if has_pvcs(config) {
        // etcd's maintenance writes its data from then on.
        let members = ConfigMap {
            metadata: metadata(names.members()),
            data: Some(members_data(replicas.members, None)),
            ..default()
        };
        groups.extend(replicas.is_replicated.then(|| vec![Desired::only_metadata(&members)]));
        groups.extend((0..replicas.members).map(|ordinal| vec![Desired::of(&pvc(config, observed, ordinal))]));
    }
    let keys = secret(metadata(names.pki()), &issued.control_plane);
    let files = ConfigMap {
        metadata: metadata(names.suffixed("config")),
        data: Some(
            config.rolled_back().map_or_else(|| configuration::files(config), |previous| previous.files.clone()),
        ),
        ..default()
    };
    let inputs = super::inputs::of_control_plane(&files, &issued.control_plane);
    let mut set = stateful_set(config, observed, replicas, issued, inputs);
    let record = previous::record(config, observed, &set, &files);
    set.metadata = set.metadata.with_annotations(record.as_ref().map(|_| (ATTEMPT, &config.attempt)));
    groups.push(record.into_iter().chain([Desired::of(&keys), Desired::of(&files), Desired::of(&set)]).collect());
    groups
}

pub fn has_pvcs(config: &Config<'_>) -> bool {
    !config.spec.control_plane.storage.ephemeral && config.external_etcd().is_none()
}

fn stateful_set(
    config: &Config<'_>,
    observed: &Observed<'_>,
    replicas: &Replicas,
    issued: &Issued,
    inputs: String,
) -> StatefulSet {
    let plane = &observed.control_plane;
    let pod_metadata = config.template_metadata(CONTROL_PLANE).with_annotations([(INPUTS, inputs)]);
    let pod_metadata = pod_metadata.with_annotations(issued.rotation_stamps());
    let pod =
        config.rolled_back().map_or_else(|| pod(config, observed, replicas, issued), |previous| previous.pod.clone());
    let template = pod_spec::template(pod_metadata, pod);
    let (spared, kept_template) = first_release::spared(config, plane, &template).unzip();

    // These are immutable, so the operator creates and grows the PVCs itself.
    let pvc_templates = plane.set.as_ref().map(|set| &set.spec).map_or_else(
        || {
            let metadata = ObjectMeta { name: Some("data".into()), ..config.template_metadata(CONTROL_PLANE) };
            let mut spec = pvc_spec(config);
            // A PVC from this template must be able to bind the PV of one that was deleted, which may be a smaller one.
            let first = observed.get::<PersistentVolumeClaim>(&config.names.pvc(0)).and_then(|pvc| pvc.spec);
            spec.resources = first.and_then(|first| first.volume_name.and(first.resources)).or(spec.resources);
            Some(vec![PersistentVolumeClaim { metadata, spec: Some(spec), status: None }])
        },
        |spec| spec.volume_claim_templates.clone(),
    );
    let spec = StatefulSetSpec {
        replicas: Some(replicas.control_plane),
        service_name: Some(config.names.members().name),
        selector: match_labels(config.selector(CONTROL_PLANE)),
        // The operator replaces pods: a rolling update would wait for ever on one that was never Ready.
        pod_management_policy: Some("Parallel".into()),
        update_strategy: Some(StatefulSetUpdateStrategy { type_: Some("OnDelete".into()), rolling_update: None }),
        template: kept_template.unwrap_or(template),
        volume_claim_templates: pvc_templates.filter(|_| has_pvcs(config)),
        ..default()
    };
    let (version, components) = &config.in_use;
    let annotations = [
        (VERSION, Some(version.clone())),
        (COMPONENTS, Some(json!(components).to_string())),
        (MEMBERS, replicas.is_replicated.then(|| replicas.members.to_string())),
        (AWAITED, awaited(config, replicas)),
        (FIRST_REQUESTS, first_release::keeps_requests(config, observed).then(|| "true".into())),
        (SPARED, spared),
        (HAS_SERVED, (config.spec.backups.restore.is_some() && has_served(observed)).then(|| "true".into())),
    ];
    let annotations = annotations.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let metadata = config.metadata(CONTROL_PLANE, config.names.key.clone()).with_annotations(annotations);
    StatefulSet { metadata, spec, status: None }
}

/// Why the tenant is not Ready although its pods are. An upgrade that a class asks for leaves it Ready, so that it
/// waits for its slot among the other tenants.
fn awaited(config: &Config<'_>, replicas: &Replicas) -> Option<String> {
    let wanted = config.replicas;
    let is_upgrading = config.stage.wait.is_some() || !config.versions.etcd_steps.is_empty();
    if config.versions.is_edited && is_upgrading && config.rolled_back().is_none() {
        return Some("the upgrade has not finished: see the condition Upgraded".into());
    }
    let is_scaling = replicas.is_replicated && (replicas.members != wanted || wanted == 1);
    is_scaling.then(|| format!("the number of the control plane's replicas is going to {wanted}"))
}

pub(super) fn pod(config: &Config<'_>, observed: &Observed<'_>, replicas: &Replicas, issued: &Issued) -> PodSpec {
    let (own, class) = (&config.spec.control_plane, &config.class.control_plane);
    let mut tolerations = own.tolerations.clone();
    for toleration in &class.tolerations {
        tolerations.extend((!tolerations.contains(toleration)).then(|| toleration.clone()));
    }
    let files = Some(ConfigMapVolumeSource { name: config.names.suffixed("config").name, ..default() });
    PodSpec {
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        termination_grace_period_seconds: Some(if replicas.is_replicated { 15 } else { 10 }),
        security_context: Some(PodSecurityContext {
            fs_group: config.install.run_as.map(i64::from),
            fs_group_change_policy: Some("OnRootMismatch".into()),
            ..pod_spec::pod_security_context(config.install.run_as)
        }),
        priority_class_name: own.priority_class_name.clone().or_else(|| class.priority_class_name.clone()),
        tolerations: Some(tolerations),
        affinity: node_affinity(&config.control_plane_nodes),
        topology_spread_constraints: replicas.is_replicated.then(|| spread(config, CONTROL_PLANE, "DoNotSchedule")),
        containers: containers::all(config, observed, replicas, issued),
        volumes: Some(vec![
            secret_volume("pki", &config.names.pki().name),
            Volume { name: "config".into(), config_map: files, ..default() },
        ]),
        ..default()
    }
}

fn default_size(config: &Config<'_>) -> Quantity {
    let bound = config.class.control_plane.max_storage.as_ref();
    bound
        .filter(|bound| exceeds(&json!(DEFAULT_STORAGE), &json!(bound)))
        .map_or(Quantity(DEFAULT_STORAGE.into()), amount)
}

pub fn pvc_spec(config: &Config<'_>) -> PersistentVolumeClaimSpec {
    let storage = &config.spec.control_plane.storage;
    let requests =
        Some([("storage".into(), storage.size.as_ref().map_or_else(|| default_size(config), amount))].into());
    PersistentVolumeClaimSpec {
        access_modes: Some(strings(&["ReadWriteOnce"])),
        storage_class_name: storage.storage_class_name.clone(),
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        ..default()
    }
}

pub fn requested_size(spec: &PersistentVolumeClaimSpec) -> Option<&Quantity> {
    spec.resources.as_ref()?.requests.as_ref()?.get("storage")
}

/// A PVC keeps its StorageClass and never shrinks, and only a bound one can grow.
fn pvc(config: &Config<'_>, observed: &Observed<'_>, ordinal: usize) -> PersistentVolumeClaim {
    let (key, mut spec) = (config.names.pvc(ordinal), pvc_spec(config));
    if let Some(PersistentVolumeClaim { spec: Some(current), status, .. }) = observed.get(&key) {
        let grows = exceeds(&json!(requested_size(&spec)), &json!(requested_size(&current)));
        spec.storage_class_name = current.storage_class_name;
        let is_bound = status.and_then(|status| status.phase).is_some_and(|phase| phase == "Bound");
        if !is_bound || !grows || config.spec.control_plane.storage.size.is_none() {
            spec.resources = current.resources;
        }
    }
    PersistentVolumeClaim { metadata: config.metadata(CONTROL_PLANE, key), spec: Some(spec), status: None }
}
