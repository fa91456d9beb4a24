//! Tenants' objects stay JSON, and a path with a mistake in it would read as empty.

use std::sync::LazyLock;

use k8s_openapi::api::{
    admissionregistration, apps, authentication, batch, certificates, coordination, core, discovery, networking, node,
    policy, rbac, resource, scheduling, storage,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, Status};
use regex::Regex;
use schemars::SchemaGenerator;
use serde_json::Value;
use sublet_core::json::Json;

/// Of the Gateway API, VolumeSnapshots and OpenShift's Routes, of which k8s-openapi has no schemas.
const OF_CRDS: &str = "controllerName parentRef parentRefs parents spec.from spec.hostnames spec.hostnames[] spec.parentRefs \
    spec.parentRefs[] spec.rules[].backendRefs[] spec.rules[].backendRefs[].filters[] \
    spec.rules[].backendRefs[].filters[].requestMirror.backendRef spec.rules[].filters[] \
    spec.rules[].filters[].requestMirror.backendRef spec.to status.parents status.parents[].conditions[] \
    source.persistentVolumeClaimName spec.source.persistentVolumeClaimName status.boundVolumeSnapshotContentName \
    status.creationTime status.error.message status.readyToUse \
    volumeSnapshotClassName status.ingress[].conditions[]";
/// Of the objects of Flux and Argo CD, and of what the operator keeps of them.
const OF_GITOPS: &str = "builtRevision chartVersion configDigest destination.name destination.server digest enabled \
    isAutomated isPermitted isRefreshed lastReconciledStatus metadata.revision ociDigest operation \
    operation.initiatedBy.automated operation.sync.revision operation.sync.revisions revisions spec.dependsOn \
    spec.destination spec.interval spec.kubeConfig.secretRef.name spec.retryInterval spec.sourceRef \
    spec.syncPolicy.automated status.artifact.revision status.helmChart status.history status.lastAppliedRevision \
    status.lastAttemptedConfigDigest status.lastAttemptedRevision status.lastAttemptedRevisionDigest \
    status.operationState status.sync.status status.virtualClusterName syncResult syncedSources";
/// Of what is no stored object: audit events, reviews, discovery, etcd's replies, and Sublet's own facts and entries.
const OF_OTHERS: &str = "extra omitStages requestURI stageTimestamp userAgent verb object object.deleteOptions \
    object.metadata.generation oldObject oldObject.metadata.generation gitVersion namespaced error.message permType \
    count_only limit password \
    bytes_done client.pem data_added_packed item message_type snapshot_id total_bytes total_bytes_processed \
    cpu fs memory network network.interfaces node podRef podRef.name podRef.namespace pods pvcRef pvcRef.name pvcRef.namespace volume \
    resourceAttributes status.allowed status.authenticated status.user status.user.username user \
    result result.blob api_address current hostNamespace owner owner.uid placement protocols renewSeconds apiserver.crt ca.crt \
    callers.crt data.content data.report encryption.json encryption.key kubeconfig metadata.";

macro_rules! schemas {
    ($generator:ident: $($kind:ty),+) => { $($generator.subschema_for::<$kind>();)+ };
}

/// Of every kind that Sublet reads, and of every struct in one, by name.
fn definitions() -> Value {
    let mut generator = SchemaGenerator::default();
    schemas!(generator:
        core::v1::Binding, core::v1::ConfigMap, core::v1::Endpoints, core::v1::Event, core::v1::Namespace, core::v1::Node,
        core::v1::PersistentVolume, core::v1::PersistentVolumeClaim, core::v1::Pod, core::v1::ResourceQuota,
        core::v1::Secret, core::v1::Service, core::v1::ServiceAccount, apps::v1::DaemonSet, apps::v1::Deployment,
        apps::v1::StatefulSet, admissionregistration::v1::MutatingWebhookConfiguration, authentication::v1::TokenRequest,
        certificates::v1::ClusterTrustBundle, certificates::v1::PodCertificateRequest,
        batch::v1::Job, coordination::v1::Lease, discovery::v1::EndpointSlice, networking::v1::Ingress,
        networking::v1::IngressClass, networking::v1::NetworkPolicy, networking::v1::ServiceCIDR, node::v1::RuntimeClass,
        policy::v1::Eviction, policy::v1::PodDisruptionBudget, rbac::v1::RoleBinding, scheduling::v1::PriorityClass,
        resource::v1::DeviceClass, resource::v1::ResourceClaim, resource::v1::ResourceSlice,
        scheduling::v1beta1::PodGroup,
        storage::v1::StorageClass, CustomResourceDefinition, DeleteOptions, Status, sublet_crds::VirtualCluster,
        sublet_crds::VirtualClusterBackup, sublet_crds::VirtualClusterClaim, sublet_crds::VirtualClusterPool,
        sublet_crds::VirtualClusterClass, sublet_crds::VirtualClusterLogin
    );
    generator.take_definitions(true).into()
}

/// Whether a value of this schema can have the path, with `[]` after each list that it steps into.
fn has_path(definitions: &Value, schema: &Value, path: &str) -> bool {
    if path.is_empty() {
        return true;
    } else if let Some(name) = schema.text("$ref").strip_prefix("#/$defs/") {
        return has_path(definitions, &definitions[name], path);
    } else if let Some(rest) = path.strip_prefix("[]") {
        return schema.has("items") && has_path(definitions, &schema["items"], rest);
    }
    let path = path.trim_start_matches('.');
    let (step, rest) = path.split_at(path.find(['.', '[']).unwrap_or(path.len()));
    let field = schema["properties"].get(step);
    field.is_some_and(|field| has_path(definitions, field, rest))
        || schema.items("anyOf").iter().any(|form| has_path(definitions, form, path))
}

/// What is given to a method of [`Json`] or used as an index, and whatever else looks like a path from a root.
fn paths(code: &str) -> Vec<&str> {
    static PLACE: LazyLock<Regex> = LazyLock::new(|| {
        let given =
            r#"\.(at|each|entries|has|int|is|items|map_mut|retain|set|text|texts|time|unset|visit)\(\s*"[^"]*""#;
        Regex::new(&format!(r#"{given}|\.pick\(&\[[^)]*\]\)|[\w)\]]\["\w+"\]|"(metadata|spec|status)\.[^" ]*""#))
            .unwrap()
    });
    let literals = PLACE.find_iter(code).flat_map(|place| place.as_str().split('"').skip(1).step_by(2));
    literals.filter(|path| !path.contains(['{', '-'])).collect()
}

fn is_known(definitions: &Value, path: &str) -> bool {
    let is_rooted = ["spec.", "status."].iter().any(|root| path.starts_with(root));
    let mut starts = definitions
        .entries("")
        .filter(|(_, schema)| !is_rooted || schema.has("properties.spec") || schema.has("properties.status"));
    starts.any(|(_, schema)| has_path(definitions, schema, path))
}

#[test]
fn every_path_that_the_code_names_is_in_a_schema() {
    let (definitions, mut checked, mut unknown) = (definitions(), 0, Vec::new());
    for (module, code) in ["core", "reconciler", "runtime", "syncer"].into_iter().flat_map(super::modules) {
        for path in paths(&code) {
            let is_listed =
                [OF_CRDS, OF_GITOPS, OF_OTHERS].iter().any(|list| list.split_whitespace().any(|listed| listed == path));
            checked += 1;
            if !is_listed && !is_known(&definitions, path) {
                unknown.push(format!("{module}: {path}"));
            }
        }
    }
    assert!(checked > 500 && unknown.is_empty(), "of {checked}, no schema has {unknown:#?}");
}

#[test]
fn a_path_is_unknown_with_a_typo_a_step_too_few_or_a_list_read_as_a_struct() {
    let definitions = definitions();
    assert!(is_known(&definitions, "spec.containers[].image") && is_known(&definitions, "state.running"));
    for mistaken in ["spec.nodename", "spec.image", "spec.containers.image", "spec.nodeName[]"] {
        assert!(!is_known(&definitions, mistaken), "{mistaken}");
    }
}
