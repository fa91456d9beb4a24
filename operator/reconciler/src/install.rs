//! What the operator manages for the whole host: its webhooks' rules, its rights for sharing, and the default class.
//!
//! The chart contains none of these, so that it renders the same every time and needs no cert-manager.

use std::collections::BTreeSet;

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, RuleWithOperations, ServiceReference, ValidatingWebhook, WebhookClientConfig,
};
use k8s_openapi::api::rbac::v1::{ClusterRole, PolicyRule};
use serde_json::{Value, json};
use sublet_core::json::{Json, contains};
use sublet_core::network::NAMESPACE_NAME;
use sublet_core::pod_spec::{default, strings};
use sublet_core::resource::{
    CLASS, Key, MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM, VIRTUAL_CLUSTER_POOL,
};
use sublet_core::selector::{Operator, Selector};
use sublet_core::{names, patch};
use sublet_crds::{DEFAULT_CLASS, VirtualClusterClass};
use sublet_runtime::api::Result;

use crate::apply::Applier;
use crate::identity::Identity;
use crate::kinds::Kind;
use crate::names::WORKLOADS;
use crate::options::NAME;
use crate::resolve::sharing::{ROLE_NAME, rules};
use crate::store::{ROUTED, Store};
use crate::write::{Verb, Write};

/// Label on the default class while the operator manages it.
const FROM_CHART: &str = "sublet.dev/from-chart";

/// Returns the first failure, after it has tried all the rest.
pub async fn reconcile(applier: &Applier, identity: &Identity) -> Result<()> {
    let (store, mut result) = (&*applier.store, identity.save(applier).await.map(drop));
    let mut writes: Vec<_> = default_class(store).into_iter().chain(sharing_rights(store)).collect();
    // A mutating webhook has the fields of a validating one.
    let webhooks = Webhooks { store, identity };
    for (resource, wanted) in
        [(VALIDATING_WEBHOOKS, json!(webhooks.validating())), (MUTATING_WEBHOOKS, json!([webhooks.mutating()]))]
    {
        let address = resource.at("", NAME);
        let current = applier.get(&address).await;
        let is_outdated = matches!(&current, Ok(Some(current)) if !is_in_force(current.clone(), &wanted));
        result = result.and(current.map(drop));
        if is_outdated {
            writes.push(Write::patch(address, json!({"webhooks": wanted})));
        }
    }
    for write in writes {
        result = result.and(applier.write(&write).await.map(drop));
    }
    result
}

/// Its spec stays as the chart's user wrote it, so that no default of this release is stored.
fn default_class(store: &Store) -> Option<Write> {
    let address = CLASS.at("", DEFAULT_CLASS);
    let wanted = address
        .object(json!({"metadata": {"labels": {FROM_CHART: "true"}}, "spec": store.install.default_class.as_ref()?}));
    match store.json(&address) {
        None => Some(Write::new(address, Verb::Create, patch::recorded(wanted))),
        Some(current) => Some(Write::patch(address, current.label(FROM_CHART).and(patch::towards(&current, wanted))?)),
    }
}

/// Kubernetes lets the operator hand out only the rights that it has. It may widen one ClusterRole of its own, which it
/// keeps at what the classes grant, and from that it gives each syncer its tenant's part in one namespace.
fn sharing_rights(store: &Store) -> Option<Write> {
    let (role, wanted) = (store.get::<ClusterRole>(&Key::new("", ROLE_NAME))?, granted(&store.list("")));
    (role.rules.as_deref().unwrap_or_default() != wanted)
        .then(|| Write::patch(role.address(), json!({"rules": wanted})))
}

fn granted(classes: &[VirtualClusterClass]) -> Vec<PolicyRule> {
    let mut all: Vec<_> = classes.iter().flat_map(|class| &class.spec.sync.custom_resources).flat_map(rules).collect();
    all.sort_by_cached_key(|rule| json!(rule).to_string());
    all.dedup();
    all
}

/// AKS and GKE add expressions that keep a webhook from their own namespaces, and add them again if they are removed.
/// Sublet's own are all `In`.
fn is_in_force(mut current: Value, webhooks: &Value) -> bool {
    current.visit("webhooks[]", &mut |webhook| {
        webhook.retain("namespaceSelector.matchExpressions", |expression| {
            !["NotIn", "DoesNotExist"].contains(&expression.text("operator"))
        });
    });
    contains(&current["webhooks"], webhooks)
}

struct Webhooks<'a> {
    store: &'a Store,
    identity: &'a Identity,
}

fn rule(groups: &[&str], version: &str, resources: &[&str], operations: &[&str]) -> RuleWithOperations {
    let [api_groups, api_versions, resources, operations] =
        [groups, &[version], resources, operations].map(|all| Some(strings(all)));
    RuleWithOperations { api_groups, api_versions, resources, operations, scope: None }
}

fn condition(name: &str, expression: &str) -> MatchCondition {
    MatchCondition { name: name.into(), expression: expression.into() }
}

fn workload_namespaces() -> Selector {
    Selector::default().with(names::COMPONENT, Operator::In, &[WORKLOADS])
}

impl Webhooks<'_> {
    fn webhook(&self, name: &str, route: &str, rule: RuleWithOperations) -> ValidatingWebhook {
        let (namespace, path) =
            (self.store.install.namespace.clone(), Some(format!("/{route}/{}", self.identity.token())));
        let service = Some(ServiceReference { namespace, name: NAME.into(), path, port: None });
        let ca_bundle = Some(ByteString(self.identity.0.get("ca.crt").into()));
        ValidatingWebhook {
            name: format!("{name}.sublet.dev"),
            client_config: WebhookClientConfig { service, ca_bundle, url: None },
            rules: Some(vec![rule]),
            admission_review_versions: strings(&["v1"]),
            side_effects: "NoneOnDryRun".into(),
            // While the operator is down, the PDBs' mirrors protect the pods, and nothing on the host is blocked.
            failure_policy: Some("Ignore".into()),
            timeout_seconds: Some(10),
            ..default()
        }
    }

    fn on_evictions(
        &self,
        name: &str,
        route: &str,
        namespaces: &Selector,
        expression: Option<&str>,
    ) -> ValidatingWebhook {
        ValidatingWebhook {
            namespace_selector: Some(namespaces.to_label_selector()),
            match_conditions: Some(expression.map(|expression| condition(name, expression)).into_iter().collect()),
            ..self.webhook(name, route, rule(&[""], "v1", &["pods/eviction"], &["CREATE"]))
        }
    }

    fn validating(&self) -> Vec<ValidatingWebhook> {
        let (writes, groups) = (["CREATE", "UPDATE"], [ROUTED[0].group(), ROUTED[1].group()]);
        let routed: Vec<_> = BTreeSet::from(ROUTED.map(|resource| resource.plural)).into_iter().collect();
        let hostnames = ValidatingWebhook {
            namespace_selector: Some(workload_namespaces().to_label_selector()),
            match_conditions: Some(vec![condition(
                "spec-changes",
                "oldObject == null || object.?spec != oldObject.?spec",
            )]),
            // Otherwise a tenant could take another's hostname during an outage. Only syncers wait, and they retry.
            failure_policy: Some("Fail".into()),
            ..self.webhook("host-names", "claim", rule(&groups, "*", &routed, &writes))
        };
        let kinds = [VIRTUAL_CLUSTER, CLASS, VIRTUAL_CLUSTER_POOL, VIRTUAL_CLUSTER_CLAIM].map(|kind| kind.plural);
        let specs = rule(&[CLASS.group()], "*", &kinds, &writes);
        let evictions = self.on_evictions("evictions", "evict", &workload_namespaces(), None);
        let mut webhooks = vec![evictions, self.webhook("specs", "validate", specs), hostnames, self.volumes()];
        let clusters = self.store.keys(VIRTUAL_CLUSTER);
        let mut homes: Vec<_> = clusters.iter().map(|key| key.namespace.as_str()).collect();
        homes.dedup();
        if !homes.is_empty() {
            // An Eviction has no labels to select by, so the other pods of these namespaces are let through by name.
            let homes = Selector::default().with(NAMESPACE_NAME, Operator::In, &homes);
            webhooks.push(self.on_evictions("control-planes", "hold", &homes, Some("request.name.endsWith('-0')")));
        }
        webhooks
    }

    /// Sees a controller give an unclaimed PV to what may be a tenant's PVC. A `claimRef` that an admin writes is not
    /// marked as a controller's, or has no UID.
    fn volumes(&self) -> ValidatingWebhook {
        let binds = format!(
            "!has(oldObject.spec.claimRef) && object.spec.?claimRef.?uid.hasValue() \
             && object.spec.claimRef.?namespace.orValue('').matches('^sublet-.*-[a-z2-7]{{12}}$') \
             && object.metadata.?annotations[?'{}'].hasValue()",
            sublet_core::volumes::BOUND_BY_CONTROLLER
        );
        ValidatingWebhook {
            match_conditions: Some(vec![condition("binds-a-tenants-pvc", &binds)]),
            // A tenant that got someone else's data during an outage could not give it back. The binder retries.
            failure_policy: Some("Fail".into()),
            // The binder has one worker for the whole host, and it waits for this.
            timeout_seconds: Some(2),
            ..self.webhook("volumes", "bind", rule(&[""], "v1", &[sublet_core::resource::PV.plural], &["UPDATE"]))
        }
    }

    fn mutating(&self) -> ValidatingWebhook {
        let has_version = "object.?deleteOptions.?preconditions.?resourceVersion.hasValue()";
        self.on_evictions("preconditions", "settle", &workload_namespaces(), Some(has_version))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_operator_holds_what_classes_grant_and_nothing_of_kubernetes_own() {
        let class = json!({"metadata": {}, "spec": {"sync": {"customResources": [
            {"name": "cars.example.com", "subresources": ["horn"]},
            {"name": "roads.example.com", "mirror": {}},
            {"name": "roles.rbac.authorization.k8s.io"},
            {"name": "virtualclusterclasses.sublet.dev"},
        ]}}});
        let class = VirtualClusterClass::parse(&class).unwrap();
        let rules: Vec<_> = granted(&[class.clone(), class]).iter().map(|rule| json!(rule)).collect();
        let mut resources: Vec<_> = rules.iter().flat_map(|rule| rule.texts("resources")).collect();
        resources.sort_unstable();
        assert_eq!(resources, ["cars", "cars/horn", "roads"]);
        assert!(rules.contains(&json!({"apiGroups": ["example.com"], "resources": ["roads"], "verbs": ["list"]})));
    }
}
