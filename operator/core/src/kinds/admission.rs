//! Admission checks in the tenant's API server. The tenant's admin can remove them, so they only give early feedback:
//! the syncer repeats every check, and recreates these.

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MatchResources, MutatingWebhook, NamedRuleWithOperations, RuleWithOperations,
    ValidatingAdmissionPolicyBindingSpec, ValidatingAdmissionPolicySpec, Validation, WebhookClientConfig,
};
use serde_json::json;

use super::{gateway, ingress, pod, pvc, service};
use crate::json::Json;
use crate::names::{self, SYNCER_USER};
use crate::pod_spec::{default, strings};
use crate::resource::{
    ADMISSION_POLICY, ADMISSION_POLICY_BINDING, INGRESS, Key, MUTATING_WEBHOOKS, NODE, POD, PV, PVC, SERVICE,
};
use crate::settings::SYNCER_PORT;
use crate::sync::fields::{field_validations, skew_validations, validation};
use crate::sync::{Context, Kind, Side, Topic, annotations, mirror};

pub const SERVICE_WEBHOOK_PATH: &str = "/admit/services";

pub fn kind() -> Kind {
    let watches = [MUTATING_WEBHOOKS, ADMISSION_POLICY, ADMISSION_POLICY_BINDING].map(mirror::fixtures);
    Kind::new("Admission", watches, plan).standing([Key::default()])
}

pub(super) fn rule(groups: &[&str], version: &str, resources: &[&str], operations: &[&str]) -> NamedRuleWithOperations {
    let [api_groups, api_versions, resources, operations] =
        [groups, &[version], resources, operations].map(|words| Some(strings(words)));
    NamedRuleWithOperations { api_groups, api_versions, resources, operations, ..default() }
}

fn core_rule(resources: &[&str], operations: &[&str]) -> NamedRuleWithOperations {
    rule(&[""], "v1", resources, operations)
}

pub(super) fn condition(name: &str, expression: impl Into<String>) -> MatchCondition {
    MatchCondition { name: name.into(), expression: expression.into() }
}

fn not_from(users: &[&str]) -> MatchCondition {
    condition("from-a-user", format!("!(request.userInfo.username in {})", json!(users)))
}

fn plan(cx: &mut Context<'_>, _: &Key) {
    let webhooks = json!({"webhooks": [service_webhook(cx)]});
    mirror::fix(cx, MUTATING_WEBHOOKS.at("", "sublet"), webhooks);

    let check = |(expression, message): (&str, &str)| validation(expression, message);
    let from_users = not_from(&[SYNCER_USER]);
    let mut pods = field_validations(pod::fields::TABLE);
    pods.push(check(pod::fields::FULL_HOSTNAME));
    pods.extend(super::user_namespaces::validations(&cx.settings.bounds));
    pods.extend(pod::mesh::validations(&cx.settings.bounds));
    pods.extend(skew_validations(pod::fields::NEWER, cx.settings));
    pods.extend(pod::prerequisites::validations(cx.settings));
    policy(cx, POD.plural, core_rule(&["pods"], &["CREATE"]), &from_users, pods);
    policy(
        cx,
        SERVICE.plural,
        core_rule(&["services"], &["CREATE", "UPDATE"]),
        &from_users,
        field_validations(service::TABLE),
    );
    let mut pvcs = vec![check(pvc::FOREIGN_SOURCE)];
    pvcs.extend(skew_validations(pvc::NEWER, cx.settings));
    policy(cx, PVC.plural, core_rule(&[PVC.plural], &["CREATE"]), &from_users, pvcs);
    let picked = (
        "!has(object.spec.volumeName) || has(oldObject.spec.volumeName)",
        "spec.volumeName cannot be added to a PVC in a tenant: create the PVC with it, or set the PV's claimRef",
    );
    policy(cx, "bindings", core_rule(&[PVC.plural], &["UPDATE"]), &from_users, vec![check(picked)]);
    protect_mirrored_pvs(cx, &from_users);

    refuse_while_overfull(cx, &from_users);
    refuse_unvouched_annotations(cx);
    pod::notices::keep_policy(cx);
    super::devices::policy::keep_policies(cx);
    pod::logs::keep_policy(cx);

    if cx.settings.nodes.own_nodes {
        // Otherwise a syncer outage would look like an outage of every node, and pods would be evicted.
        let controller = condition(
            "from-the-node-controller",
            "request.userInfo.username == 'system:serviceaccount:kube-system:node-controller'",
        );
        let own = format!("!(has(oldObject.metadata.labels) && '{}' in oldObject.metadata.labels)", names::MIRROR);
        let validations = vec![check((&own, "the host watches over this node"))];
        policy(cx, NODE.plural, core_rule(&["nodes", "nodes/status"], &["UPDATE"]), &controller, validations);
    }
}

/// A PV of the tenant's own can be written as on a plain cluster.
fn protect_mirrored_pvs(cx: &mut Context<'_>, from_users: &MatchCondition) {
    let is_mirror = |root: &str| {
        let (label, driver) = (names::MIRROR, pvc::own::MIRROR_DRIVER);
        format!(
            "({root}.metadata.?labels[?'{label}'].hasValue() || {root}.spec.?csi.?driver.orValue('') == '{driver}')"
        )
    };
    let was_mirror = format!("(oldObject != null && {})", is_mirror("oldObject"));
    let keeps = |field: &str| format!("!{was_mirror} || object.spec.?{field} == oldObject.spec.?{field}");
    let fixed = "accessModes capacity csi mountOptions nodeAffinity storageClassName volumeAttributesClassName";
    let validations = vec![
        validation(
            format!("{was_mirror} || !{}", is_mirror("object")),
            "only Sublet's mirrors of the host's PVs have the label sublet.dev/mirror or the driver host.sublet.dev",
        ),
        // Otherwise a PV would appear to be retained, but the host would still delete it with its PVC.
        validation(
            format!("{} || {}", cx.settings.bounds.allow_retain, keeps("persistentVolumeReclaimPolicy")),
            "spec.persistentVolumeReclaimPolicy cannot be changed in a tenant: the host's StorageClass decides it, \
             unless the VirtualClusterClass has workloads.hostVolumes.allowRetain",
        ),
        validation(
            format!("{} || oldObject.?status.?phase.orValue('') != 'Bound'", keeps("claimRef")),
            "spec.claimRef cannot be changed while this PV is Bound: it mirrors the host's",
        ),
        validation(
            fixed.split(' ').map(|field| format!("({})", keeps(field))).collect::<Vec<_>>().join(" && "),
            "the spec of a PersistentVolume cannot be changed in a tenant: it mirrors the host's",
        ),
    ];
    policy(cx, PV.plural, core_rule(&[PV.plural], &["CREATE", "UPDATE"]), from_users, validations);
}

fn refuse_unvouched_annotations(cx: &mut Context<'_>) {
    let routes = gateway::ROUTES.map(|route| route.plural);
    let is_exposed = "object.spec.type in ['NodePort', 'LoadBalancer']".to_owned();
    let subjects = [
        ("service", "", &[SERVICE.plural][..], [is_exposed, "oldObject.spec.type == object.spec.type".to_owned()]),
        (
            "ingress",
            INGRESS.group(),
            &[INGRESS.plural],
            ["object", "oldObject"].map(|root| ingress::is_hosts_cel(cx, root)),
        ),
        (
            "route",
            gateway::ROUTES[0].group(),
            &routes,
            ["object", "oldObject"].map(|root| gateway::is_hosts_cel(cx, root)),
        ),
    ];
    for (subject, group, resources, [is_served, was_served]) in subjects {
        let (variable, validation) = annotations::validation(cx.settings, &was_served);
        let spec = ValidatingAdmissionPolicySpec {
            match_conditions: Some(vec![not_from(&[SYNCER_USER]), condition("the-host-serves-it", is_served)]),
            variables: Some(vec![variable]),
            validations: Some(vec![validation]),
            ..default()
        };
        enforce(cx, &format!("{subject}-annotations"), rule(&[group], "*", resources, &["CREATE", "UPDATE"]), spec);
    }
}

/// The syncer caches a tenant's objects in memory even if the host does not accept them.
fn refuse_while_overfull(cx: &mut Context<'_>, from_users: &MatchCondition) {
    if let Some(overfull) = cx.view().facts(&Topic::Overfull).first() {
        let [groups, resources] = ["groups", "resources"].map(|list| overfull.texts(list).collect::<Vec<_>>());
        let refusal = Validation { reason: Some("Forbidden".into()), ..validation("false", overfull.text("message")) };
        return policy(cx, "limits", rule(&groups, "*", &resources, &["CREATE"]), from_users, vec![refusal]);
    }
    for resource in [ADMISSION_POLICY_BINDING, ADMISSION_POLICY] {
        if let Some(found) = cx.get(Side::Tenant, &resource.at("", "sublet-limits")) {
            cx.delete(Side::Tenant, resource, &found, None);
        }
    }
}

fn policy(
    cx: &mut Context<'_>,
    subject: &str,
    rule: NamedRuleWithOperations,
    condition: &MatchCondition,
    validations: Vec<Validation>,
) {
    let (match_conditions, validations) = (Some(vec![condition.clone()]), Some(validations));
    enforce(cx, subject, rule, ValidatingAdmissionPolicySpec { match_conditions, validations, ..default() });
}

fn enforce(
    cx: &mut Context<'_>,
    subject: &str,
    rule: NamedRuleWithOperations,
    mut spec: ValidatingAdmissionPolicySpec,
) {
    let name = format!("sublet-{subject}");
    spec.match_constraints = Some(MatchResources { resource_rules: Some(vec![rule]), ..default() });
    mirror::fix(cx, ADMISSION_POLICY.at("", &name), json!({"spec": spec}));
    let address = ADMISSION_POLICY_BINDING.at("", &name);
    let binding =
        ValidatingAdmissionPolicyBindingSpec { policy_name: name, validation_actions: strings(&["Deny"]), ..default() };
    mirror::fix(cx, address, json!({"spec": binding}));
}

/// Called only when the host may have something to allocate, so that other edits work while the syncer is down.
fn service_webhook(cx: &Context<'_>) -> MutatingWebhook {
    let changed = ["type", "ipFamilyPolicy", "externalTrafficPolicy", "allocateLoadBalancerNodePorts"]
        .map(|field| format!("object.spec.?{field} != oldObject.spec.?{field}"));
    let allocates = format!(
        "object.spec.type != 'ExternalName' && object.spec.?clusterIP.orValue('') != 'None' && (oldObject == null || {} \
         || object.spec.type != 'ClusterIP' && object.spec.?ports != oldObject.spec.?ports)",
        changed.join(" || ")
    );
    let NamedRuleWithOperations { api_groups, api_versions, resources, operations, .. } =
        core_rule(&["services"], &["CREATE", "UPDATE"]);
    MutatingWebhook {
        name: "services.sublet.dev".into(),
        client_config: WebhookClientConfig {
            url: Some(format!("https://{}:{SYNCER_PORT}{SERVICE_WEBHOOK_PATH}", cx.settings.syncer_name)),
            ca_bundle: Some(ByteString(cx.settings.syncer_authority.clone().into())),
            service: None,
        },
        rules: Some(vec![RuleWithOperations { api_groups, api_versions, resources, operations, scope: None }]),
        match_conditions: Some(vec![not_from(&[SYNCER_USER, "system:apiserver"]), condition("allocates", allocates)]),
        admission_review_versions: strings(&["v1"]),
        side_effects: "NoneOnDryRun".into(),
        // A busy host allocates about one Service a second, so a burst outlasts the default of 10 s. Clients wait 30 s.
        timeout_seconds: Some(25),
        failure_policy: Some("Fail".into()),
        ..default()
    }
}
