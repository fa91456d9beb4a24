//! The custom resources that a tenant asks to share, checked against its class and the host's CRDs.

use k8s_openapi::api::rbac::v1::PolicyRule;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use sublet_core::access::rule;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::Key;
use sublet_core::sharing::{Served, Shared};
use sublet_crds::CustomResourceGrant;

use super::config::Config;
use crate::observe::Observed;

/// The name of the operator's ClusterRole for sharing, and of each syncer's Role and RoleBinding.
pub const ROLE_NAME: &str = "sublet-sharing";
/// Rights on these are rights over the host itself. The chart's admission policy enforces the same limit on the
/// operator.
const CLOSED_DOMAINS: [&str; 2] = [".k8s.io", ".sublet.dev"];

fn is_shareable(grant: &CustomResourceGrant) -> bool {
    !CLOSED_DOMAINS.iter().any(|domain| grant.name.ends_with(domain))
}

/// The RBAC rules that a grant needs. The operator lists what is mirrored, and a syncer writes the rest.
pub fn rules(grant: &CustomResourceGrant) -> Vec<PolicyRule> {
    let Some((plural, group)) = grant.name.split_once('.').filter(|_| is_shareable(grant)) else { return Vec::new() };
    if grant.mirror.is_some() {
        return vec![rule(group, &[plural], &["list"])];
    }
    let subresources =
        grant.subresources.iter().map(|name| rule(group, &[&format!("{plural}/{name}")], &["create", "update"]));
    [rule(group, &[plural], &["get", "list", "watch", "create", "patch", "delete"])]
        .into_iter()
        .chain(subresources)
        .collect()
}

/// The entries that can be honoured, and why the others cannot.
pub fn resolve(config: &Config<'_>, observed: &Observed<'_>) -> (Vec<Shared>, Vec<Problem>) {
    let (mut resources, mut problems) = (Vec::new(), Vec::new());
    for name in config.spec.sync.custom_resources.iter().map(|asked| &asked.name) {
        let grant = config.class.sync.custom_resources.iter().find(|grant| grant.name == *name);
        let grant =
            grant.ok_or_else(|| config.not_allowed(&format!("{name}, which is not in its sync.customResources")));
        match grant.and_then(|grant| entry(grant, observed.get(&Key::new("", name)).as_ref())) {
            Ok(mut shared) => {
                shared
                    .grant
                    .bounds
                    .iter_mut()
                    .flat_map(|bound| &mut bound.values)
                    .for_each(|value| *value = config.fill(value));
                resources.push(shared);
            }
            Err(problem) => problems.push(problem),
        }
    }
    (resources, problems)
}

fn entry(grant: &CustomResourceGrant, crd: Option<&CustomResourceDefinition>) -> Result<Shared, Problem> {
    let name = &grant.name;
    let unfit = |why: &str| Err(Reason::Unsupported.because(format!("{name} {why}")));
    if !is_shareable(grant) {
        return unfit("is in a group of Kubernetes or of Sublet, which no class can share");
    }
    let served = served(grant, crd)
        .ok_or_else(|| Reason::DefinitionMissing.because(format!("the host does not serve the CRD {name}")))?;
    match &grant.mirror {
        None if !served.namespaced => return unfit("is cluster-scoped, so the class can only mirror it"),
        Some(mirror) if mirror.namespace.is_some() != served.namespaced => {
            return unfit("needs mirror.namespace in the class if it is namespaced, and only then");
        }
        _ => {}
    }
    Ok(Shared { served, grant: grant.clone() })
}

fn served(grant: &CustomResourceGrant, crd: Option<&CustomResourceDefinition>) -> Option<Served> {
    let (plural, group) = grant.name.split_once('.')?;
    let is_established = |crd: &&CustomResourceDefinition| {
        let mut conditions = crd.status.iter().filter_map(|status| status.conditions.as_ref()).flatten();
        conditions.any(|condition| condition.type_ == "Established" && condition.status == "True")
    };
    let (version, kind, namespaced, has_status) = match crd.filter(is_established).map(|crd| &crd.spec) {
        Some(spec) => {
            // The stored version needs no conversion.
            let version =
                spec.versions.iter().filter(|version| version.served).max_by_key(|version| version.storage)?;
            let has_status = version.subresources.as_ref().is_some_and(|subresources| subresources.status.is_some());
            (&version.name, &spec.names.kind, spec.scope == "Namespaced", has_status)
        }
        None => grant.aggregated.as_ref().map(|api| (&api.version, &api.kind, true, true))?,
    };
    Some(Served {
        api_version: format!("{group}/{version}"),
        kind: kind.clone(),
        plural: plural.into(),
        namespaced,
        has_status,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::control_plane::tests::typed;

    fn resolved(grant: Value, scope: Option<&str>) -> Result<Shared, String> {
        let stored = json!({"name": "v1", "served": true, "storage": true, "subresources": {"status": {}}});
        let crd = |scope| {
            typed(json!({
                "spec": {"scope": scope, "names": {"kind": "Car"}, "versions": [stored, {"name": "v2", "served": true}]},
                "status": {"conditions": [{"type": "Established", "status": "True"}]},
            }))
        };
        entry(&serde_json::from_value(grant).unwrap(), scope.map(crd).as_ref()).map_err(|problem| problem.reason)
    }

    #[test]
    fn an_entry_gets_the_stored_version() {
        let shared = resolved(json!({"name": "cars.example.com"}), Some("Namespaced")).unwrap();
        assert_eq!((shared.served.api_version.as_str(), shared.served.has_status), ("example.com/v1", true));
    }

    #[test]
    fn what_cannot_be_shared_says_why() {
        let name = "cars.example.com";
        assert_eq!(resolved(json!({"name": name}), None).unwrap_err(), "DefinitionMissing");
        assert_eq!(resolved(json!({"name": name}), Some("Cluster")).unwrap_err(), "Unsupported");
        assert_eq!(resolved(json!({"name": name, "mirror": {}}), Some("Namespaced")).unwrap_err(), "Unsupported");
        assert!(resolved(json!({"name": name, "mirror": {}}), Some("Cluster")).is_ok());

        let aggregated = json!({"version": "v1", "kind": "Car"});
        assert!(resolved(json!({"name": name, "aggregated": aggregated}), None).is_ok());
        let roles = json!({"name": "roles.rbac.authorization.k8s.io", "aggregated": aggregated});
        assert_eq!(resolved(roles, None).unwrap_err(), "Unsupported");
    }
}
