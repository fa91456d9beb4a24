//! Stops all of a tenant's pods, and starts them again when it is wanted.
//!
//! This advances `status.sleep`, and [`crate::resources::replicas`] scales the tenant to it. While the tenant sleeps,
//! an EndpointSlice sends its API traffic to the operator. The API server stops last, so that no pod is left to wake
//! it.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use serde_json::{Value, json};
use sublet_core::activity::ACTIVE_AT;
use sublet_core::json::Json;
use sublet_core::kinds::endpoints::SERVICE_NAME;
use sublet_core::names;
use sublet_core::pod_spec::default;
use sublet_core::reason::Reason;
use sublet_core::resource::{CONFIG_MAP, POD};
use sublet_core::sleep::{self, ASLEEP, Cause, Phase, SLEEP_REQUESTED, Signs, State, WAKE_REQUESTED};
use sublet_core::sync::copy::is_copy;
use sublet_crds::{Conditions, VirtualCluster, VirtualClusterBackup};

use super::usage::Usage;
use crate::condition::{Condition, RECONCILING, is_restoring};
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::{CONTROL_PLANE, SYNCER, WAKE_SLICES};
use crate::observe::Observed;
use crate::resolve::Config;
use crate::resources::desired::{Desired, MetadataExt};
use crate::tasks::{Listen, ListenerStatus, Starting};
use crate::write::{Query, Write};

const LONGEST_GRACE_SECONDS: i64 = 120;
const DELETIONS_AT_ONCE: usize = 200;
const EPHEMERAL: &str = "a tenant with an ephemeral etcd cannot sleep, because its objects would be lost";

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, cluster, now) = (Decision::default(), config.cluster, observed.now);
    if !sleep::is_used(cluster) && !observed.has::<EndpointSlice>(&config.names.wake_slice()) {
        return Ok(decision);
    }
    let need = need_to_run(config, observed);
    let signs = Signs {
        now,
        knocked: observed.tasks.last_request(),
        active: observed.json(&CONFIG_MAP.keyed(&config.names.report())).and_then(|report| report.time(ACTIVE_AT)),
        needed: need.is_some(),
    };
    let usage = Usage::of(config, observed, &mut decision);
    let signs = Signs { knocked: signs.knocked.max(usage.knocked), active: signs.active.max(usage.active), ..signs };
    let (before, mut state) = (State::current(cluster), State::advance(cluster, signs));
    let (mut put_off_by, mut has_stopped) = (None, cluster.is_condition_true(ASLEEP));
    // A restore wakes no tenant, since it would only have to stop it again.
    let work = need.or_else(|| is_restoring(cluster).then(|| "a restore is under way".to_owned()));
    let work = work.or_else(|| super::bootstrap::under_way(observed));
    let work = work.or_else(|| usage.puts_off(state.cause));
    if work.is_some() && state.is_resting() && !before.is_resting() {
        (state, put_off_by) = (before, work);
    } else if state.is_resting() && !has_stopped {
        let pods = observed.history.answer(Query::list(POD, config.names.id.as_str(), names::NAMESPACE))?;
        let copies: Vec<_> =
            pods.iter().filter(|pod| is_copy(POD, pod) && !sleep::has_stopped(pod, now)).cloned().collect();
        // This is asked again until the syncer has stopped, since a Job may start meanwhile.
        let pod = sleep::irreplaceable(&copies).filter(|_| state.cause != Some(Cause::Requested));
        put_off_by = pod.map(|pod| format!("the pod {pod} is a Job's or has no controller"));
        let have_stopped = |component| observed.pods(component).iter().all(|pod| sleep::has_stopped(&json!(pod), now));
        let is_scaled_down = observed.syncer.is_none() || observed.is_syncer_scaled_down();
        if put_off_by.is_some() {
            state = if before.is_resting() { State { phase: Phase::Waking, ..state } } else { before };
        } else if before.is_resting() && is_scaled_down && have_stopped(SYNCER) {
            stop(&mut decision, observed, &copies);
            if copies.is_empty() {
                has_stopped = before.phase == Phase::Asleep && have_stopped(CONTROL_PLANE);
                state.phase = Phase::Asleep;
            }
        }
    }
    let api_server = observed.control_plane.ready_api_server();
    if state.phase == Phase::Asleep || state.phase == Phase::Waking && api_server.is_none() {
        divert(&mut decision, config, observed);
    } else if end_diversion(&mut decision, observed, api_server)? && [before.phase, state.phase] == [Phase::Waking; 2] {
        state.phase = Phase::Awake;
    }
    let condition = condition(cluster, state, has_stopped, put_off_by);
    decision.is_busy = state.phase != Phase::Awake && !condition.is_true;
    decision.conditions.push(condition);
    Ok(Decision { sleep: Some(state), ..decision })
}

/// Why the tenant has to be awake. A backup counts from its first status, so one that fails at once wakes nobody.
fn need_to_run(config: &Config<'_>, observed: &Observed<'_>) -> Option<String> {
    let is_open = |backup: &VirtualClusterBackup| backup.is_condition_true(RECONCILING) && !backup.is_terminating();
    let backup = observed.list().find(is_open).map(|backup| format!("the backup {} has not finished", backup.name()));
    let backup = backup.or_else(|| super::namespace_restore::under_way(observed));
    // Each minor version must run once before the next.
    let (versions, running) = (&config.versions, config.cluster.running_version());
    let is_behind = running.is_some_and(|running| running != versions.kubernetes)
        || versions.is_edited && !versions.etcd_steps.is_empty();
    backup.or_else(|| is_behind.then(|| format!("the upgrade to {} has not finished", versions.kubernetes)))
}

fn stop(decision: &mut Decision, observed: &Observed<'_>, copies: &[Value]) {
    for copy in copies.iter().filter(|copy| !copy.is_terminating()).take(DELETIONS_AT_ONCE) {
        let grace = copy.int("spec.terminationGracePeriodSeconds").map(|grace| grace.clamp(1, LONGEST_GRACE_SECONDS));
        decision.write(observed, [Write::delete_at(POD.of(copy), copy.uid(), grace)]);
    }
}

/// Sends the tenant's API traffic to the operator, which holds the requests.
fn divert(decision: &mut Decision, config: &Config<'_>, observed: &Observed<'_>) {
    let is_waking = State::current(config.cluster).phase == Phase::Waking;
    let starting = observed.control_plane.starting_api_server().filter(|_| is_waking).map(|address| Starting {
        address,
        credentials: observed.keys(&config.names.syncer()).credentials("ca.crt", "client"),
    });
    decision.listen =
        Some(Listen::Hold(observed.keys(&config.names.pki()).credentials("ca.crt", "apiserver"), starting));
    let problem = match &observed.tasks.listener {
        Some(Ok(listener)) => decision
            .apply(observed, &[Desired::of(&slice(config, observed, listener))])
            .map(|failure| failure.problem()),
        Some(Err(why)) => Some(Reason::HostUnavailable.because(format!("a request cannot wake the tenant: {why}"))),
        None => None,
    };
    decision.problems.extend(problem);
}

/// Releases the held connections. Says whether the Service now sends all traffic to the API server.
fn end_diversion(
    decision: &mut Decision,
    observed: &Observed<'_>,
    api_server: Option<SocketAddr>,
) -> Result<bool, ReadError> {
    let names = &observed.names;
    if let Some(ours) = observed.get::<EndpointSlice>(&names.wake_slice()) {
        // With no endpoint at all, for however short a time, the Service would refuse connections.
        let slices: Vec<EndpointSlice> =
            observed.read_list(&names.key.namespace, &format!("{SERVICE_NAME}={}", names.key.name))?;
        let others = slices.iter().filter(|slice| slice.name() != ours.name()).flat_map(|slice| &slice.endpoints);
        if !others.flatten().any(|endpoint| endpoint.conditions.as_ref().is_some_and(|all| all.ready == Some(true))) {
            decision.listen = Some(Listen::Forward(api_server));
            return Ok(false);
        }
        decision.write(observed, [Write::delete(&ours, None)]);
    }
    decision.listen = Some(Listen::Close(api_server));
    Ok(true)
}

fn slice(config: &Config<'_>, observed: &Observed<'_>, listener: &ListenerStatus) -> EndpointSlice {
    let is_v6 = observed.cluster_ip().is_some_and(|address| address.contains(':'));
    let (namespace, name) = (Some(config.install.namespace.clone()), Some(config.install.pod.clone()));
    let endpoint = Endpoint {
        addresses: listener.addresses.iter().filter(|address| address.contains(':') == is_v6).cloned().collect(),
        conditions: Some(EndpointConditions { ready: Some(true), ..default() }),
        // An AWS LoadBalancer with IP targets ignores an endpoint that names no pod.
        target_ref: Some(ObjectReference { kind: Some(POD.kind.into()), namespace, name, ..default() }),
        ..default()
    };
    let port = EndpointPort {
        name: Some("https".into()),
        port: Some(listener.port.into()),
        protocol: Some("TCP".into()),
        ..default()
    };
    let labels = WAKE_SLICES.split_once('=').into_iter().chain([(SERVICE_NAME, config.names.key.name.as_str())]);
    EndpointSlice {
        metadata: config.metadata(CONTROL_PLANE, config.names.wake_slice()).with_labels(labels),
        address_type: if is_v6 { "IPv6" } else { "IPv4" }.into(),
        endpoints: Some(vec![endpoint]),
        ports: Some(vec![port]),
    }
}

fn condition(cluster: &VirtualCluster, state: State, has_stopped: bool, put_off_by: Option<String>) -> Condition {
    let is_asleep = state.phase == Phase::Asleep && has_stopped;
    let is_malformed = |key: &&str| cluster.annotation(key).is_some() && sleep::requested_at(cluster, key).is_none();
    let cause = match (state.phase, put_off_by, [SLEEP_REQUESTED, WAKE_REQUESTED].into_iter().find(is_malformed)) {
        _ if is_asleep => state.cause.unwrap_or(Cause::Requested).reason().because("the tenant runs no pod"),
        (Phase::FallingAsleep | Phase::Asleep, ..) => Reason::FallingAsleep.because("the tenant's pods are stopping"),
        (Phase::Waking, ..) => Reason::Waking.because("the control plane is starting"),
        _ if !sleep::can_sleep(cluster) => Reason::EphemeralStore.because(EPHEMERAL),
        (_, Some(why), _) => Reason::PutOff.because(format!("sleep is due, but {why}")),
        (_, _, Some(key)) => Reason::InvalidRequest.because(format!("the annotation {key} is not an RFC 3339 time")),
        _ => Reason::Awake.because(""),
    };
    Condition::new(ASLEEP, is_asleep, cause)
}
