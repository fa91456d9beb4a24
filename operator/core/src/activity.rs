//! Which requests to a tenant's API show that someone is using it.
//!
//! A client chooses its own user agent, so this is not a security control. It only stops well-behaved tools from
//! keeping a tenant awake.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::json::Json;
use crate::names::SYNCER_USER;

/// The syncer's HTTP path that receives the API server's audit events.
pub const ROUTE: &str = "/audit";
/// In the syncer's report ConfigMap: when a user last made a request.
pub const ACTIVE_AT: &str = "data.activeAt";

/// The user agent prefixes of Argo CD and Flux.
const GITOPS: [&str; 3] = ["argocd", "helm-controller", "kustomize-controller"];
/// Flux looks up kinds with a client that it gives no user agent, so Go's own is sent.
const UNNAMED_GO_CLIENT: &str = "Go-http-client/";
const PROBES: [&str; 4] = ["/healthz", "/livez", "/metrics", "/readyz"];
const OWN_AGENT: &str = "sublet";
const BOUND_TO_POD: &str = "authentication.kubernetes.io/pod-name";

/// Records metadata alone, and leaves out the bulk of what [`last_use`] would ignore.
pub fn audit_policy() -> Value {
    let users = ["system:apiserver", "system:kube-controller-manager", "system:kube-scheduler", SYNCER_USER];
    let groups = ["system:nodes", "system:serviceaccounts:kube-system", "system:unauthenticated"];
    let rules = json!([
        {"level": "None", "users": users},
        {"level": "None", "userGroups": groups},
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {"level": "Metadata"},
    ]);
    json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules})
}

/// When a user made the latest request of an audit `EventList`.
pub fn last_use(events: &Value) -> Option<Timestamp> {
    let is_use = |event: &&Value| {
        let reads = matches!(event.text("verb"), "get" | "list" | "watch");
        is_user(&event["user"]) && !is_routine(event.text("userAgent"), reads, event.text("requestURI"))
    };
    events.items("items").iter().filter(is_use).filter_map(|event| event.time("stageTimestamp")).max()
}

/// Whether a request should wake a tenant. Nobody can be authenticated while it sleeps.
pub fn wakes(agent: &str, method: &str, target: &str) -> bool {
    agent != OWN_AGENT && !is_routine(agent, method == "GET", target)
}

/// A ServiceAccount's token that is bound to no pod was made for someone outside, such as a CI job.
fn is_user(user: &Value) -> bool {
    let name = user.text("username");
    match name.strip_prefix("system:serviceaccount:") {
        Some(account) => !account.starts_with("kube-system:") && user["extra"][BOUND_TO_POD].is_null(),
        None => !name.is_empty() && !name.starts_with("system:"),
    }
}

/// A probe, or a GitOps tool that looks for drift.
fn is_routine(agent: &str, reads: bool, target: &str) -> bool {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let changes_nothing =
        reads || path.starts_with("/apis/authorization.k8s.io/") || query.split('&').any(|pair| pair == "dryRun=All");
    changes_nothing && GITOPS.iter().any(|tool| agent.starts_with(tool))
        || reads && agent.starts_with(UNNAMED_GO_CLIENT) && is_discovery(path)
        || PROBES.iter().any(|probe| path.starts_with(probe)) && !agent.starts_with("kubectl")
}

fn is_discovery(path: &str) -> bool {
    let steps: Vec<_> = path.trim_matches('/').split('/').collect();
    matches!(steps[..], ["api" | "apis"] | ["api" | "apis", _] | ["apis", _, _])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(user: &Value, agent: &str, verb: &str, target: &str) -> bool {
        let time = "2026-01-01T00:00:00.123456Z";
        let event =
            json!({"user": user, "userAgent": agent, "verb": verb, "requestURI": target, "stageTimestamp": time});
        last_use(&json!({"items": [event]})).is_some()
    }

    #[test]
    fn people_and_outside_tokens_count_but_the_tenants_own_controllers_do_not() {
        let lists = |user: Value| counts(&user, "kubectl/v1.34.3", "list", "/api/v1/pods");
        assert!(lists(json!({"username": "kubernetes-admin"})));
        assert!(lists(json!({"username": "system:serviceaccount:ci:deployer"})));
        assert!(!lists(json!({"username": "system:serviceaccount:app:operator", "extra": {BOUND_TO_POD: ["a"]}})));
        assert!(!lists(json!({"username": "system:serviceaccount:kube-system:job-controller"})));
        assert!(!lists(json!({"username": SYNCER_USER})));
    }

    #[test]
    fn a_gitops_tool_counts_only_when_it_changes_something() {
        let flux = |verb, target| counts(&json!({"username": "admin"}), "kustomize-controller/v1.7.0", verb, target);
        assert!(!flux("list", "/api/v1/pods"));
        assert!(!flux("patch", "/api/v1/namespaces/a?dryRun=All&fieldManager=flux"));
        assert!(flux("patch", "/api/v1/namespaces/a?fieldManager=flux"));
    }

    #[test]
    fn the_discovery_that_flux_sends_under_gos_user_agent_is_not_use() {
        let (admin, agent) = (json!({"username": "admin"}), "Go-http-client/2.0");
        for target in ["/api?timeout=30s", "/apis", "/api/v1", "/apis/apps/v1?timeout=30s"] {
            assert!(!wakes(agent, "GET", target) && !counts(&admin, agent, "get", target), "{target}");
        }
        for target in ["/version", "/api/v1/pods", "/apis/apps/v1/deployments"] {
            assert!(wakes(agent, "GET", target) && counts(&admin, agent, "list", target), "{target}");
        }
    }

    #[test]
    fn any_kubectl_request_wakes_but_polling_probes_and_sublet_do_not() {
        assert!(wakes("kubectl/v1.34.3", "GET", "/readyz") && wakes("curl/8", "GET", "/api"));
        assert!(!wakes("argocd-application-controller/v3", "GET", "/api"));
        assert!(!wakes("ELB-HealthChecker/2.0", "GET", "/readyz") && !wakes(OWN_AGENT, "POST", "/api"));
    }
}
