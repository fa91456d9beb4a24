//! Admission policies that answer a write which will not have the effect that it has on a plain cluster.
//!
//! They fail open, since the syncer also answers with an Event. No policy applies to admission policies and webhook
//! configurations themselves, so an edit of Sublet's gets only that Event.

use k8s_openapi::api::admissionregistration::v1::{
    MatchResources, NamedRuleWithOperations, ValidatingAdmissionPolicyBindingSpec, ValidatingAdmissionPolicySpec,
    Validation, Variable,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use serde_json::{Value, json};

use super::admission::{condition, rule};
use super::host_classes::{self, APPLIED, CHART_LABELS};
use super::pvc::own::OWN_VOLUME;
use super::pvc::state::NO_PROVISIONER;
use super::snapshot::{self, SNAPSHOT};
use super::{node, pvc};
use crate::json::Json;
use crate::names::{MIRROR, SYNCER_USER};
use crate::pod_spec::{default, strings};
use crate::resource::{
    ADMISSION_POLICY, ADMISSION_POLICY_BINDING, INGRESS_CLASS, Key, PVC, RUNTIME_CLASS, SERVICE_CIDR, STORAGE_CLASS,
};
use crate::sync::fields::validation;
use crate::sync::{Context, Kind, Side, annotations, mirror};

/// The top-level fields, other than metadata, of what Sublet maintains.
const CONTENT: &str = "spec status data binaryData rules subjects subsets endpoints ports";
/// The mutable fields of the host's classes.
const CLASS_FIELDS: &str =
    "spec allowVolumeExpansion allowedTopologies mountOptions overhead scheduling driver deletionPolicy parameters";

struct Policy {
    name: &'static str,
    /// `Warn` or `Deny`.
    action: &'static str,
    rules: Vec<NamedRuleWithOperations>,
    /// A label that the object has before or after the write.
    label: Option<&'static str>,
    variables: Option<Vec<Variable>>,
    validations: Vec<Validation>,
}

pub fn kind() -> Kind {
    let watches = [ADMISSION_POLICY, ADMISSION_POLICY_BINDING].map(mirror::fixtures);
    Kind::new("Writes", watches, plan).standing([Key::default()])
}

fn plan(cx: &mut Context<'_>, _: &Key) {
    let maintained = |name, label, validations| Policy {
        name,
        action: "Warn",
        rules: vec![rule(&["*"], "*", &["*", "*/status"], &["UPDATE", "DELETE"])],
        label: Some(label),
        variables: None,
        validations,
    };
    let policies = [
        maintained("mirrors", MIRROR, of_mirrors()),
        maintained("fixtures", mirror::FIXTURE, of_fixtures()),
        mirrored_classes(),
        without_effect(cx),
        storage_annotations(cx),
    ];
    for policy in policies {
        install(cx, policy);
    }
}

/// CEL that is true if none of the fields has changed.
fn unchanged(fields: &str) -> String {
    let each: Vec<_> = fields.split(' ').map(|field| format!("object.?{field} == oldObject.?{field}")).collect();
    each.join(" && ")
}

/// CEL that is true unless the request is an update of this resource for which `holds` is false.
fn on_update(resource: &str, holds: &str) -> String {
    format!("request.operation != 'UPDATE' || request.resource.resource != '{resource}' || ({holds})")
}

fn of_mirrors() -> Vec<Validation> {
    // The record is JSON, which CEL cannot parse. Of the tenant's overlay it has only the cordon, outside `host`.
    let record = format!("oldObject.metadata.?annotations[?'{}'].orValue('')", node::RECORD);
    let [taints, old_taints] = ["object", "oldObject"].map(|root| format!("{root}.?spec.?taints.orValue([])"));
    let same_status = ["addresses", "conditions", "daemonEndpoints", "nodeInfo"]
        .map(|field| format!("object.?status.?{field} == oldObject.?status.?{field}"));
    // An extended resource that the record does not name is the tenant's.
    let same_amounts = ["capacity", "allocatable"].map(|field| {
        let [now, old] = ["object", "oldObject"].map(|root| format!("{root}.?status.?{field}.orValue({{}})"));
        let is_tenants = format!(r#"key.contains('/') && !{record}.contains('"' + key + '"')"#);
        format!("{old}.all(key, {is_tenants} || key in {now} && {now}[key] == {old}[key])")
    });
    let keeps_the_hosts = [
        same_status.join(" && "),
        same_amounts.join(" && "),
        format!(r#"object.?spec.?unschedulable.hasValue() || !{record}.contains('"host":{{"cordon":true')"#),
        format!(
            r#"oldObject.metadata.labels.all(key, key in object.metadata.labels || !{record}.contains('"' + key + '":'))"#
        ),
        format!(
            r#"{old_taints}.all(old, {taints}.exists(now, now.key == old.key) || !{record}.contains('"key":"' + old.key + '"'))"#
        ),
        format!(
            "{taints}.all(now, !now.key.startsWith('node.kubernetes.io/') || {old_taints}.exists(old, now.key == old.key))"
        ),
    ];
    vec![
        validation(
            "request.operation != 'DELETE' || request.resource.resource in ['events', 'persistentvolumes']",
            "this mirrors an object of the host, and Sublet creates it again while the host offers it",
        ),
        validation(
            // An edit of a PV's spec is honoured or refused.
            format!(
                "request.operation != 'UPDATE' || request.resource.resource == 'nodes' || {} \
                 || request.resource.resource == 'persistentvolumes' && {}",
                unchanged(CONTENT),
                unchanged("status"),
            ),
            "this mirrors an object of the host, which does not change: Sublet puts back the host's fields",
        ),
        validation(
            on_update("nodes", &keeps_the_hosts.map(|part| format!("({part})")).join(" && ")),
            "a node's status, its taints under node.kubernetes.io and the host's own labels, taints and cordon are \
             the host's, and Sublet puts them back",
        ),
    ]
}

fn of_fixtures() -> Vec<Validation> {
    vec![
        validation("request.operation != 'DELETE'", "Sublet installs this object, and creates it again"),
        validation(
            format!(
                "request.operation != 'UPDATE' || request.resource.resource == 'deployments' || {}",
                unchanged(CONTENT)
            ),
            "Sublet installs this object, and puts back the fields that it sets",
        ),
        validation(
            on_update("deployments", "object.spec.template.spec == oldObject.spec.template.spec"),
            "Sublet installs this Deployment, and puts back the fields that it sets. Replicas, resources and added \
             fields stay",
        ),
    ]
}

/// A field that the host's class lacks would stay, and mean nothing. So these edits are refused.
fn mirrored_classes() -> Policy {
    let is_installed = |root: &str| {
        let labels = CHART_LABELS.map(|key| format!("{root}.metadata.?labels[?'{key}'].hasValue()")).join(" || ");
        format!(
            "{root}.metadata.?annotations[?'{APPLIED}'].hasValue() || {labels} \
             || {root}.metadata.?managedFields.orValue([]).exists(entry, entry.operation == 'Apply')"
        )
    };
    let is_released = format!("!object.metadata.?labels[?'{MIRROR}'].hasValue()");
    let installs_nothing = format!("{is_released} || !({}) || {}", is_installed("object"), is_installed("oldObject"));
    let classes = [STORAGE_CLASS, INGRESS_CLASS, RUNTIME_CLASS, snapshot::CLASS];
    Policy {
        name: "classes",
        action: "Deny",
        rules: classes.map(|class| rule(&[class.group()], "*", &[class.plural], &["UPDATE"])).into(),
        label: Some(MIRROR),
        variables: None,
        validations: vec![
            validation(on_update(INGRESS_CLASS.plural, &installs_nothing), host_classes::ingress_class_is_hosts()),
            validation(
                format!("{is_released} || {}", unchanged(CLASS_FIELDS)),
                "this class mirrors the host's, so only its labels and annotations can be changed",
            ),
        ],
    }
}

/// Objects that only the host's controllers would act on, and statuses that these write.
fn without_effect(cx: &Context<'_>) -> Policy {
    let classes = cx.view().list(Side::Tenant, STORAGE_CLASS, "");
    let own: Value = classes
        .iter()
        .filter(|class| !mirror::is_mirror(class) && class["provisioner"] != NO_PROVISIONER)
        .map(Json::name)
        .collect();
    let hosts_only = [STORAGE_CLASS.plural, SERVICE_CIDR.plural, snapshot::CLASS.plural, "volumeattributesclasses"];
    let groups = ["", STORAGE_CLASS.group(), SERVICE_CIDR.group(), SNAPSHOT.group()];
    let created = [&hosts_only[..], &[PVC.plural, SNAPSHOT.plural]].concat();
    let on_create = |resource: &str, holds: &str| {
        format!("request.operation != 'CREATE' || request.resource.resource != '{resource}' || ({holds})")
    };
    let class = format!(
        "object.metadata.?annotations[?'{}'].or(object.?spec.?storageClassName).orValue('')",
        pvc::LEGACY_CLASS
    );
    let names_no_node = format!("!object.metadata.?annotations[?'{}'].hasValue()", pvc::SELECTED_NODE);
    Policy {
        name: "without-effect",
        action: "Warn",
        rules: vec![
            rule(&groups, "*", &created, &["CREATE"]),
            rule(&groups, "*", &["persistentvolumeclaims/status", "volumesnapshots/status"], &["UPDATE"]),
        ],
        label: None,
        variables: None,
        validations: vec![
            validation(
                format!(
                    "!(request.resource.resource in {}) || object.?provisioner.orValue('') == '{NO_PROVISIONER}'",
                    json!(hosts_only)
                ),
                "the host provisions volumes and allocates ClusterIPs, and goes only by its own objects of \
                 this kind: nothing will act on this one",
            ),
            validation(
                on_create(PVC.plural, &format!("!({class} in {own})")),
                "this PVC's StorageClass was made in the tenant: nothing will provision it, unless the host has a \
                 StorageClass of that name",
            ),
            validation(on_create(PVC.plural, &names_no_node), pvc::HOST_SELECTS_NODE),
            validation(
                on_create(SNAPSHOT.plural, "!object.?spec.?source.?volumeSnapshotContentName.hasValue()"),
                snapshot::FOREIGN_CONTENT,
            ),
            validation(
                format!(
                    "request.operation != 'UPDATE' || object.?status == oldObject.?status \
                     || object.metadata.?annotations[?'{OWN_VOLUME}'].hasValue()"
                ),
                "this status comes from the host, and Sublet puts it back",
            ),
        ],
    }
}

fn storage_annotations(cx: &Context<'_>) -> Policy {
    let (variable, dropped) = annotations::storage_warning(cx.settings);
    Policy {
        name: "storage-annotations",
        action: "Warn",
        rules: vec![rule(&["", SNAPSHOT.group()], "*", &[PVC.plural, SNAPSHOT.plural], &["CREATE", "UPDATE"])],
        label: None,
        variables: Some(vec![variable]),
        validations: vec![dropped],
    }
}

fn install(cx: &mut Context<'_>, Policy { name, action, rules, label, variables, validations }: Policy) {
    // Kubernetes' own controllers write finalizers and statuses, and delete what a namespace holds.
    let from_a_user = format!(
        "!(request.userInfo.username in {}) && !request.userInfo.username.matches('{}')",
        json!([SYNCER_USER, "system:apiserver", "system:kube-controller-manager"]),
        "^system:serviceaccount:kube-system:([a-z-]+-controller|generic-garbage-collector)$",
    );
    let object_selector = label.map(|key| {
        let exists = LabelSelectorRequirement { key: key.into(), operator: "Exists".into(), values: None };
        LabelSelector { match_expressions: Some(vec![exists]), match_labels: None }
    });
    let spec = ValidatingAdmissionPolicySpec {
        failure_policy: Some("Ignore".into()),
        match_conditions: Some(vec![condition("from-a-user", from_a_user)]),
        match_constraints: Some(MatchResources { resource_rules: Some(rules), object_selector, ..default() }),
        variables,
        validations: Some(validations),
        ..default()
    };
    let name = format!("sublet-{name}");
    mirror::fix(cx, ADMISSION_POLICY.at("", &name), json!({"spec": spec}));
    let address = ADMISSION_POLICY_BINDING.at("", &name);
    let binding =
        ValidatingAdmissionPolicyBindingSpec { policy_name: name, validation_actions: strings(&[action]), ..default() };
    mirror::fix(cx, address, json!({"spec": binding}));
}
