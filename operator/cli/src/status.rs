//! `sublet status`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::quantity::text;
use sublet_core::resource::{Key, VIRTUAL_CLUSTER};
use sublet_core::risk::{is_risk, risks};
use sublet_crds::DEFAULT_CLASS;

use crate::host::Host;
use crate::output::{self, row};
use crate::{advice, wait};

#[derive(clap::Args)]
pub struct Arguments {
    /// The tenant, or its claim
    #[arg(add = crate::completions::tenants())]
    name: String,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"])]
    output: Option<String>,
}

fn is_ready(cluster: &Value) -> bool {
    cluster.is_condition_true("Ready") && cluster.is_observed() && !cluster.is_terminating()
}

fn is_healthy(cluster: &Value) -> bool {
    is_ready(cluster) && risks(cluster).next().is_none()
}

/// Each cause once, though several conditions repeat it.
pub fn problems(cluster: &Value) -> Vec<Value> {
    let problem = |reason: &str, message: &str| {
        let advice = advice::on(cluster, reason).unwrap_or_else(|| advice::UNKNOWN.into());
        json!({"reason": reason, "message": message, "advice": advice})
    };
    if cluster.is_terminating() {
        return vec![problem("Terminating", "the tenant is being deleted")];
    } else if !cluster.is_observed() {
        return vec![problem("NotObserved", "the operator has not seen the latest spec")];
    }
    let mut problems: Vec<Value> = Vec::new();
    for condition in cluster.items("status.conditions") {
        let [kind, reason, message] = ["type", "reason", "message"].map(|field| condition.text(field));
        let is_unwell = kind.ends_with("Ready") && condition["status"] != "True"
            || is_risk(kind, condition.text("status"), reason)
            || advice::on(cluster, reason).is_some();
        // Parts that wait for a broken one say that they are starting, and `Retained` waits for etcd's PV.
        let follows = reason == "Starting" && kind != "Ready" || kind == "Retained";
        // Concerns share reasons, so only the message tells a second cause from a repetition.
        let is_told = |earlier: &Value| earlier["reason"] == reason && earlier.text("message").starts_with(message);
        if is_unwell && !follows && !problems.iter().any(is_told) {
            problems.push(problem(reason, message));
        }
    }
    let holds = cluster.items("status.drainHolds").iter();
    problems.extend(holds.map(|hold| {
        let message =
            format!("pod {} holds up the drain of {}: {}", hold.text("pod"), hold.text("node"), hold.text("message"));
        problem(hold.text("reason"), &message)
    }));
    problems
}

fn lines(cluster: &Value, problems: &[Value], now: Timestamp) -> Vec<String> {
    let key = Key::of(cluster).to_string();
    let versions = cluster.texts("status.availableVersions").collect::<Vec<_>>().join(", ");
    let pairs = |map: &Value| {
        map.entries("").map(|(name, value)| format!("{name}={}", text(value))).collect::<Vec<_>>().join(", ")
    };
    let [quota, used, most, settings] =
        ["quota", "usage.quota", "offer.maxQuota", "offer.settings"].map(|path| pairs(cluster["status"].at(path)));
    let sizes = cluster
        .items("status.offer.sizes")
        .iter()
        .map(|size| format!("{} ({})", size.text("name"), pairs(&size["quota"])));
    let (sizes, bounds) = (sizes.collect::<Vec<_>>().join("; "), pairs(cluster.at("status.offer.bounds")));
    let facts = [
        ["Tenant:", key.as_str()],
        ["Class:", cluster.at("spec.className").as_str().unwrap_or(DEFAULT_CLASS)],
        ["Version:", cluster.text("status.version")],
        ["On offer:", versions.as_str()],
        ["Quota:", quota.as_str()],
        ["In use:", used.as_str()],
        ["Max. quota:", most.as_str()],
        ["Sizes:", sizes.as_str()],
        ["From class:", settings.as_str()],
        ["Bounds:", bounds.as_str()],
        ["Endpoint:", cluster.text("status.endpoint")],
        ["External:", cluster.text("status.externalEndpoint")],
        ["Workloads:", cluster.text("status.workloadNamespace")],
        ["Expires:", cluster.text("status.expiresAt")],
    ];
    let facts: Vec<_> = facts.iter().filter(|fact| !fact[1].is_empty()).map(|fact| row(fact)).collect();
    let mut conditions = vec![row(&["CONDITION", "STATUS", "REASON", "SINCE", "MESSAGE"])];
    for condition in cluster.items("status.conditions") {
        let [kind, status, reason, message] =
            ["type", "status", "reason", "message"].map(|field| condition.text(field));
        let since = output::age(condition.time("lastTransitionTime"), now);
        let is_below = problems.iter().any(|problem| problem["message"] == message);
        conditions.push(row(&[kind, status, reason, since.as_str(), if is_below { "" } else { message }]));
    }
    [output::table(&facts), vec![String::new()], output::table(&conditions), explanations(problems)].concat()
}

/// Each problem with its advice, after an empty line.
pub fn explanations(problems: &[Value]) -> Vec<String> {
    let explain = |problem: &Value| {
        let (reason, message) = (problem.text("reason"), problem.text("message"));
        [String::new(), format!("{reason}: {message}"), format!("  {}", problem.text("advice"))]
    };
    problems.iter().flat_map(explain).collect()
}

/// As an object, and as lines.
fn describe(cluster: &Value) -> (Value, Vec<String>) {
    let problems = problems(cluster);
    let (ready, healthy) = (is_ready(cluster), is_healthy(cluster));
    let key = Key::of(cluster).to_string();
    let summary =
        json!({"cluster": key, "ready": ready, "healthy": healthy, "problems": problems, "status": cluster["status"]});
    (summary, lines(cluster, &problems, Timestamp::now()))
}

/// The claim, and then its tenant, if it has one.
fn describe_claim(claim: &Value, tenant: Option<&Value>) -> (Value, Vec<String>) {
    let none = || (json!({"ready": false, "healthy": false, "problems": []}), Vec::new());
    let (mut summary, of_tenant) = tenant.map_or_else(none, describe);
    let (key, state) = (Key::of(claim).to_string(), wait::cause(claim, "Ready"));
    summary["claim"] = json!({"name": key, "pool": claim.at("spec.poolName"), "status": claim["status"]});
    let mut own = problems(claim);
    own.retain(|problem| summary.items("problems").iter().all(|told| told["reason"] != problem["reason"]));
    if !is_ready(claim) {
        (summary["ready"], summary["healthy"]) = (json!(false), json!(false));
    }
    let facts = [
        ["Claim:", key.as_str()],
        ["Pool:", claim.text("spec.poolName")],
        ["State:", state.as_str()],
        ["Expires:", claim.text("status.expiresAt")],
    ];
    let facts: Vec<_> = facts.iter().filter(|fact| !fact[1].is_empty()).map(|fact| row(fact)).collect();
    let gap = tenant.map(|_| String::new()).into_iter().collect::<Vec<_>>();
    let lines = [output::table(&facts), gap, of_tenant, explanations(&own)].concat();
    for problem in own {
        summary.push("problems", problem);
    }
    (summary, lines)
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<ExitCode> {
    let (resource, object) =
        host.cluster_or_claim(&arguments.name).await?.with_context(|| host.lacks(&arguments.name))?;
    let (summary, lines) = if resource == VIRTUAL_CLUSTER {
        describe(&object)
    } else {
        describe_claim(&object, host.held_by(&object).await?.as_ref())
    };
    output::show(arguments.output.as_deref(), &summary, || lines)?;
    Ok(output::exit_code(summary.is("healthy")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reasons(conditions: &[[&str; 3]]) -> Vec<String> {
        let conditions: Vec<_> = conditions
            .iter()
            .map(|[kind, status, reason]| json!({"type": kind, "status": status, "reason": reason}))
            .collect();
        problems(&json!({"status": {"conditions": conditions}}))
            .iter()
            .map(|found| found.text("reason").to_owned())
            .collect()
    }

    #[test]
    fn a_cause_is_told_once_and_without_its_consequences() {
        let conditions = [
            ["Ready", "False", "StorageClassMissing"],
            ["Stalled", "False", "StorageClassMissing"],
            ["ControlPlaneReady", "False", "StorageClassMissing"],
            ["SyncerReady", "False", "Starting"],
            ["StoreIntact", "True", "Intact"],
        ];
        assert_eq!(reasons(&conditions), ["StorageClassMissing"]);
    }

    fn ready_tenant([kind, status, reason]: [&str; 3]) -> Value {
        let ready = json!({"type": "Ready", "status": "True", "reason": "Ready"});
        let conditions = json!([ready, {"type": kind, "status": status, "reason": reason}]);
        json!({"status": {"conditions": conditions}})
    }

    #[test]
    fn a_ready_tenant_fails_while_its_data_or_its_redundancy_is_at_risk() {
        for kind in ["StoreIntact", "HighlyAvailable", "BackedUp", "DataSafe", "VolumesBound", "StoreWritable"] {
            let at_risk = ready_tenant([kind, "False", "FromTheFuture"]);
            assert!(!is_healthy(&at_risk) && problems(&at_risk).len() == 1, "{kind}");
            assert!(is_healthy(&ready_tenant([kind, "True", "Ready"])), "{kind}");
        }
    }

    #[test]
    fn a_claim_is_healthy_only_if_its_tenant_is_too() {
        let ready = ready_tenant(["Stalled", "False", "Ready"]);
        let waiting = json!({"status": {"conditions": [{"type": "Ready", "status": "False", "reason": "Unheard"}]}});
        assert!(describe_claim(&ready, Some(&ready)).0.is("healthy"));
        for (claim, tenant) in [(&waiting, None), (&waiting, Some(&ready)), (&ready, Some(&waiting))] {
            let (summary, lines) = describe_claim(claim, tenant);
            assert!(!summary.is("healthy") && summary.items("problems").len() == 1, "{summary}");
            assert!(lines.join("\n").contains("Unheard"));
        }
    }

    #[test]
    fn what_a_tenant_does_on_purpose_is_no_failure() {
        assert!(is_healthy(&ready_tenant(["StoreIntact", "False", "StoreReset"])));
        assert!(is_healthy(&ready_tenant(["BackedUp", "False", "Waiting"])));
        assert!(is_healthy(&ready_tenant(["AuthorityRotated", "False", "Retiring"])));
    }

    #[test]
    fn the_versions_on_offer_and_the_quota_are_printed() {
        let status = json!({"availableVersions": ["1.33.13", "1.34.13"], "quota": {"requests.cpu": "40"}});
        let printed = lines(&json!({"status": status}), &[], Timestamp::UNIX_EPOCH).join("\n");
        assert!(printed.contains("1.33.13, 1.34.13") && printed.contains("requests.cpu=40"), "{printed}");
    }

    #[test]
    fn two_causes_with_one_reason_are_both_told() {
        let failed = |kind: &str| json!({"type": kind, "status": "False", "reason": "Failed", "message": kind});
        assert_eq!(problems(&json!({"status": {"conditions": [failed("BackedUp"), failed("Restored")]}})).len(), 2);
    }

    #[test]
    fn a_ready_tenant_can_have_a_problem_and_an_unknown_reason_is_still_one() {
        assert_eq!(reasons(&[["Ready", "True", "Ready"], ["StoreIntact", "False", "StoreReset"]]), ["StoreReset"]);
        assert_eq!(reasons(&[["Ready", "False", "FromTheFuture"]]), ["FromTheFuture"]);
        assert!(reasons(&[["Ready", "True", "Ready"], ["Stalled", "False", "Ready"]]).is_empty());
    }
}
