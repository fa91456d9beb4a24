//! The workload namespace, and what bounds the copies in it.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetSpec};
use k8s_openapi::api::core::v1::{
    Container, LimitRange, LimitRangeItem, LimitRangeSpec, Namespace, PodSpec, ResourceQuota, ResourceQuotaSpec,
    ServiceAccount,
};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;
use sublet_core::names::{DAEMON_OWNER, WORKLOAD_ACCOUNT, is_sublets};
use sublet_core::pod_spec::{self, default, labels, match_labels, strings};
use sublet_core::quantity::thousandths;
use sublet_crds::ContainerRange;

use super::desired::{Desired, MetadataExt, amounts};
use crate::kinds::Kind;
use crate::names::{ADMITTED_BY, COUNTED_BY, FINALIZER, WORKLOADS};
use crate::observe::Observed;
use crate::resolve::{Config, quota};

/// The label by which the chart's admission policy `sublet-user-namespaces` selects a workload namespace.
const USER_NAMESPACES: &str = "sublet.dev/user-namespaces";

pub fn namespace(config: &Config<'_>) -> Namespace {
    let (class, level) = (config.spec.class_name(), json!(config.class.pod_security));
    let counted_by = config.class.max_tenants_per_namespace.map(|_| (COUNTED_BY, class));
    let metadata = config
        .metadata(WORKLOADS, config.names.cluster_scoped())
        .with_annotations([(ADMITTED_BY, class)].into_iter().chain(counted_by))
        .with_labels([("pod-security.kubernetes.io/enforce", level.as_str().unwrap_or_default())])
        .with_labels(config.class.workloads.force_user_namespaces.then_some((USER_NAMESPACES, "forced")))
        .with_labels(config.class.sync.namespace_labels.iter().filter(|(key, _)| !is_sublets(key)));
    Namespace { metadata, ..default() }
}

/// What has to be there before the first copy is.
pub fn fixtures(config: &Config<'_>) -> Vec<Desired> {
    let metadata = |name: &str| config.metadata(WORKLOADS, config.names.in_workloads(name));
    let account = ServiceAccount {
        metadata: metadata(WORKLOAD_ACCOUNT),
        automount_service_account_token: Some(false),
        ..default()
    };
    let policies = config.isolation().map(|isolation| isolation.policies(&config.names.id)).unwrap_or_default();
    let policies = policies.iter().filter_map(NetworkPolicy::parse);
    let policies = policies.map(|policy| Desired::of(&NetworkPolicy { metadata: metadata(policy.name()), ..policy }));
    [Desired::of(&account), Desired::of(&daemon_owner(metadata(DAEMON_OWNER)))].into_iter().chain(policies).collect()
}

/// The controller of the copies of DaemonSet pods, so that drains skip them.
///
/// It matches no node. Once made it is deleted, and its finalizer keeps it so: the host's DaemonSet controller would
/// disown the pods of a live DaemonSet, but leaves those of a terminating one alone.
fn daemon_owner(metadata: ObjectMeta) -> DaemonSet {
    let labels = labels(&[("sublet.dev/placeholder", "true")]);
    let container = Container { termination_message_policy: None, ..pod_spec::container("none", "none.invalid/none") };
    let pod = PodSpec {
        node_selector: Some(labels.clone()),
        security_context: Some(pod_spec::pod_security_context(None)),
        containers: vec![container],
        ..default()
    };
    let template = pod_spec::template(ObjectMeta { labels: Some(labels.clone()), ..default() }, pod);
    let description = "Stands for the tenant's DaemonSets. It is meant to stay terminating.";
    let metadata = metadata.with_annotations([("kubernetes.io/description", description)]);
    let spec = DaemonSetSpec { selector: match_labels(labels), template, ..default() };
    DaemonSet { metadata: ObjectMeta { finalizers: Some(strings(&[FINALIZER])), ..metadata }, spec, status: None }
}

/// The ResourceQuota, and the LimitRange if the class has one.
pub fn bounds(config: &Config<'_>, observed: &Observed<'_>) -> Vec<Desired> {
    let key = config.names.in_workloads("sublet");
    let current = observed.get::<ResourceQuota>(&key).and_then(|quota| quota.spec?.hard).unwrap_or_default();
    let mut hard = BTreeMap::from(quota::DEFAULT.map(|(name, amount)| (name.to_owned(), Quantity(amount.into()))));
    hard.extend(quota::chosen(config.class, config.spec).into_iter().map(|(name, amount)| (name, Quantity(amount))));
    // An unchanged quantity keeps the host's spelling, so that it causes no patch.
    for (name, stored) in current {
        let is_same = |wanted: &&mut Quantity| {
            thousandths(&json!(wanted)).is_some_and(|one| thousandths(&json!(stored)) == Some(one))
        };
        if let Some(wanted) = hard.get_mut(&name).filter(is_same) {
            *wanted = stored;
        }
    }
    let (metadata, spec) = (config.metadata(WORKLOADS, key), Some(ResourceQuotaSpec { hard: Some(hard), ..default() }));
    let mut objects = vec![Desired::of(&ResourceQuota { metadata: metadata.clone(), spec, status: None })];
    objects.extend(limit_range(config).map(|spec| Desired::of(&LimitRange { metadata, spec: Some(spec) })));
    objects
}

pub fn limit_range(config: &Config<'_>) -> Option<LimitRangeSpec> {
    let written = Some(&config.class.workloads.limit_range).filter(|range| **range != ContainerRange::default());
    let ContainerRange { defaults, min, max } = written?;
    let [default, default_request, min, max] =
        [&defaults.limits, &defaults.requests, min, max].map(|all| Some(amounts(all)));
    let item =
        LimitRangeItem { type_: "Container".into(), default, default_request, min, max, max_limit_request_ratio: None };
    Some(LimitRangeSpec { limits: vec![item] })
}
