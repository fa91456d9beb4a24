//! Pods: the spec is synced to the host; the binding, status and termination are synced to the tenant.

mod affinity;
pub mod disruption;
mod downward;
mod ending;
pub(super) mod fields;
mod identity;
mod imposed;
pub(super) mod lack;
pub(super) mod logs;
pub(super) mod mesh;
mod nomination;
pub(super) mod notices;
mod owned_secret;
pub(super) mod placement;
mod preemption;
pub(super) mod prerequisites;
mod references;
mod rejection;
pub(crate) mod room;
mod runtime;
pub(super) mod signers;
mod status;
#[cfg(test)]
mod tests;
pub(super) mod token;
pub(super) mod translate;
mod update;

use downward::{TOPOLOGY_LABELS, TOPOLOGY_LABELS_SINCE};
pub use identity::{HELPER, HOSTS_DIRECTORY};
use placement::Decision;
use serde_json::{Value, json};

use crate::json::Json;
use crate::kinds::{dns, node};
use crate::reason::Reason;
use crate::report::Problem;
use crate::resource::{DAEMON_SET, Key, NAMESPACE, NODE, POD};
use crate::sync::{Context, Kind, Scope, Side, Topic, Verb, Watch, copy};
pub use crate::workload::{is_daemon, is_finished, is_healthy, is_tolerated, node_name, stopping_since};

pub fn kind() -> Kind {
    let labels_only = |namespace: &mut Value| {
        *namespace =
            namespace.pick(&["metadata.name", "metadata.uid", "metadata.labels", "metadata.deletionTimestamp"]);
    };
    let watches = [
        Watch::each(Side::Tenant, POD),
        Watch::copies(POD).trimmed(trim_copy),
        Watch::new(Side::Tenant, NAMESPACE).trimmed(labels_only),
        Watch { scope: Scope::Workloads, ..Watch::new(Side::Host, DAEMON_SET) },
    ];
    Kind { refused: status::unscheduled, subject: Some(POD), ..Kind::new(POD.kind, watches, plan) }
        .standing([preemption::key()])
}

/// Most of a copy's spec is fixed at its creation, and never read again.
fn trim_copy(copy: &mut Value) {
    let read =
        ["activeDeadlineSeconds", "ephemeralContainers", "hostNetwork", "nodeName", "resourceClaims", "tolerations"];
    copy.map_mut("spec").retain(|field, _| read.contains(&field.as_str()));
}

pub fn tolerates_cordon(pod: &Value) -> bool {
    crate::workload::tolerates(&pod["spec"], &node::cordon_taint())
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    if *key == preemption::key() {
        return preemption::plan(cx);
    }
    let Some((pod, copy)) = copy::pair(cx, POD, key) else { return };
    if let Some(pod) = &pod {
        dns::observe(cx, pod);
        if nomination::priority(pod) < 0 {
            cx.state(Topic::NegativePriority, Value::Null);
        }
    }
    if let Some(leaving) = copy.as_ref().filter(|copy| copy.is_terminating() && !is_finished(copy)) {
        cx.state(Topic::Leaving(node_name(leaving).to_owned()), Value::Null);
    }
    match (pod, copy) {
        (Some(pod), Some(copy)) if copy::is_copy_of(&copy, &pod) => follow(cx, &pod, &copy),
        (successor, Some(orphan)) => ending::collect(cx, key, successor.as_ref(), &orphan),
        (Some(pod), None) => without_copy(cx, &pod),
        (None, None) => {}
    }
}

fn without_copy(cx: &mut Context<'_>, pod: &Value) {
    let last = cx.view().departed().filter(|last| copy::is_copy_of(last, pod));
    let bound = !node_name(pod).is_empty();
    if bound && node::is_own(cx, node_name(pod)) {
        if is_healthy(pod) {
            cx.state(Topic::PodsElsewhere(pod.namespace().to_owned()), pod.labels().clone());
        }
    } else if bound && (pod.is_terminating() || pod.has("status.startTime")) {
        // A node that neither side knows may be one of the tenant's own that is about to register again.
        if last.is_some() || cx.get(Side::Host, &NODE.at("", node_name(pod))).is_some() {
            ending::finish(cx, pod, last.as_ref());
        }
    } else if !pod.is_terminating()
        && !is_finished(pod)
        && let Err(Problem { reason, message }) = create(cx, pod)
    {
        let event = if reason == "Unschedulable" { "FailedScheduling" } else { &reason };
        cx.warn(POD, pod, event, &message);
        status::unscheduled(cx, pod, &reason, &message);
    }
}

fn create(cx: &mut Context<'_>, pod: &Value) -> Result<(), Problem> {
    let Decision::Host(placement) = placement::decide(cx, pod, false)? else { return Ok(()) };
    references::await_claims(cx, pod)?;
    if !prerequisites::are_met(cx, pod)? {
        return Ok(());
    }
    nomination::wait(cx, pod, &Value::Null);
    let own = nomination::own_resources(cx, pod);
    let Some(placement) = nomination::restrict(cx, pod, placement) else { return without_room(cx, pod, &own) };
    let Some(mut wanted) = translate::pod(cx, pod, &placement).map_err(|why| Reason::Unsupported.because(why))? else {
        return Ok(());
    };
    wanted.visit("spec", &mut |spec| room::leave_out(spec, &|name| own.iter().any(|ours| ours == name)));
    update::record(&mut wanted, pod, &placement);
    references::inline_own_volumes(cx, pod, &mut wanted)?;
    notices::of_new(cx, pod, &wanted);
    logs::warn(cx, pod);
    references::state(cx, pod);
    cx.in_order(|cx| {
        references::copy_missing(cx, pod);
        let wanted = super::cloud_identity::assume(cx, pod, wanted);
        cx.write(Side::Host, cx.copy_address(POD, &Key::of(pod)), Verb::Create(wanted));
    });
    Ok(())
}

/// For a pod that requests resources that only the tenant has, and has not been given them.
fn without_room(cx: &mut Context<'_>, pod: &Value, own: &[String]) -> Result<(), Problem> {
    let Some(answer) = nomination::of(cx, pod) else { return Ok(()) };
    let message = format!("no node that the pod can run on has room for it and its {}", own.join(" and "));
    if node_name(pod).is_empty() {
        return Err(Reason::Unschedulable.because(message));
    }
    if !answer.refusal.is_empty() && rejection::is_due(cx, pod, true) {
        rejection::reject(cx, pod, &answer.refusal, &message);
    }
    Ok(())
}

fn follow(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    if rejection::is_rejected(pod) && !is_finished(copy) {
        if !copy.is_terminating() {
            cx.delete(Side::Host, POD, copy, Some(1));
        }
        return;
    }
    references::state(cx, pod);
    notices::of_copied(cx, pod, copy);
    super::exposure::nodes::state_pod(cx, copy);
    let (tenant_node, host_node) = (node_name(pod), node_name(copy));
    if !host_node.is_empty() && !is_daemon(pod) {
        cx.uses(NODE.kind, Key::new("", host_node));
    }
    if !is_finished(copy) && !copy.is("spec.hostNetwork") {
        for address in copy.each("status.podIPs[].ip") {
            cx.state(Topic::Address(address.text("").to_owned()), Value::Null);
        }
    }
    if (tenant_node.is_empty() || host_node.is_empty()) && !pod.is_terminating() {
        nomination::wait(cx, pod, copy);
    }
    if tenant_node == host_node && !host_node.is_empty() {
        token::keep(cx, pod, copy);
        signers::keep(cx, pod, copy);
        let updated = update::plan(cx, pod, copy);
        cx.in_order(|cx| {
            status::carry_up(cx, pod, copy, updated);
            ending::carry_up(cx, pod, copy);
        });
        status::carry_gates_down(cx, pod, copy);
        ending::carry_down(cx, pod, copy);
    } else if copy.is_terminating() {
        // The tenant never saw it run, so it is recreated once it has gone.
    } else if pod.is_terminating() || !tenant_node.is_empty() && !host_node.is_empty() {
        cx.delete(Side::Host, POD, copy, Some(1));
    } else if !host_node.is_empty() {
        cx.write(Side::Tenant, POD.of(pod).part("binding"), Verb::Create(binding(cx, pod, host_node)));
    } else if references::is_outdated(cx, pod, copy)
        || super::devices::pods::is_outdated(pod, copy)
        || !is_still_placed(cx, pod, copy)
    {
        // A pod's placement and volumes cannot be edited.
        cx.delete(Side::Host, POD, copy, Some(1));
    } else if let Some(reason) = rejection::reason(cx, pod, copy) {
        rejection::reject(cx, pod, &reason, &format!("it does not fit the node {tenant_node}: {reason}"));
    } else {
        let updated = update::plan(cx, pod, copy);
        status::carry_up(cx, pod, copy, updated);
    }
}

fn is_still_placed(cx: &Context<'_>, pod: &Value, copy: &Value) -> bool {
    let Ok(Decision::Host(now)) = placement::decide(cx, pod, true) else { return false };
    nomination::restrict(cx, pod, now).is_some_and(|now| update::is_placed_by(copy, &now))
}

fn binding(cx: &Context<'_>, pod: &Value, node: &str) -> Value {
    let mut binding =
        json!({"metadata": pod["metadata"].pick(&["name", "uid"]), "target": {"kind": "Node", "name": node}});
    // The tenant's API server would copy them itself, but may not have seen the node's mirror yet.
    if cx.settings.minor >= TOPOLOGY_LABELS_SINCE {
        let node = cx.get(Side::Host, &NODE.at("", node)).unwrap_or_default();
        for (key, value) in TOPOLOGY_LABELS.iter().filter_map(|key| Some((key, node.label(key)?))) {
            binding.set_label(key, value);
        }
    }
    binding
}
