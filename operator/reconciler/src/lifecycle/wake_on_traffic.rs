//! Puts the operator behind a sleeping tenant's Ingresses and routes, so that a request to one wakes it.
//!
//! The Ingresses and routes stay as they are, and so does any login that their controller asks for. Each backend
//! Service gets one more EndpointSlice, from before its pods stop until it has a Ready endpoint again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicySpec};
use kube_runtime::events::EventType;
use sublet_core::json::Json;
use sublet_core::names::{NAMESPACE, SERVICE_NAME};
use sublet_core::network::INGRESS;
use sublet_core::pod_spec::{default, strings};
use sublet_core::reason::Reason;
use sublet_core::resource::{POD, SERVICE};
use sublet_core::selector::{Operator, Selector};
use sublet_core::sleep::{Phase, State};

use crate::backends::{self, Backend};
use crate::decision::{Decision, component};
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::{WAKE_POLICY, WAKE_SLICES, WAKER};
use crate::observe::Observed;
use crate::resolve::Config;
use crate::resources::desired::{Desired, MetadataExt};
use crate::resources::network_policies::operator_peer;
use crate::tasks::{WakerSpec, WakerStatus};
use crate::write::{Query, Write};

/// Each takes one of the operator's ports.
const MOST_BACKENDS: usize = 32;
/// After this long awake, a backend that has no Ready pod fails as it would on a plain cluster.
const LONGEST_START: Duration = Duration::from_mins(10);

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let has_namespace = observed.workloads.as_ref().is_some_and(|namespace| !namespace.is_terminating());
    if config.spec.sleep.wake_on_traffic == Some(false) || !has_namespace {
        return Ok(withdraw(observed));
    }
    let (mut decision, state) = (Decision::default(), State::current(config.cluster));
    let spec = if state.is_resting() {
        while_resting(&mut decision, observed, state.phase)?
    } else {
        while_starting(&mut decision, observed, state.phase)
    };
    let waker = observed.tasks.waker.as_ref();
    let needs_policy = !spec.backends.is_empty() || waker.is_some_and(|waker| waker.is_in_use);
    let mut desired: Vec<_> = policy(config).filter(|_| needs_policy).iter().map(Desired::of).collect();
    let mut kept: BTreeSet<_> = desired.iter().map(|policy| policy.address.key.name.clone()).collect();
    kept.extend(spec.backends.iter().map(|backend| slice_name(&backend.service)));
    // The controller opens the ports first, and plans again.
    if let Some(waker) = waker.filter(|waker| waker.spec.backends == spec.backends) {
        desired.extend(slices(config, waker).iter().map(Desired::of));
        let problem = |why| Reason::HostUnavailable.because(format!("traffic cannot wake the tenant: {why}"));
        decision.problems.extend(waker.failure.as_ref().map(problem));
    }
    for object in desired.chunks(1) {
        let failure = decision.apply(observed, object);
        decision.problems.extend(failure.map(|failure| failure.problem()));
    }
    decision.prune(observed, |address, object| component(object) == WAKER && !kept.contains(&address.key.name));
    Ok(Decision { waker: Some(spec), ..decision })
}

/// For a tenant that traffic cannot wake. Slices that nobody keeps would come to name some other pod's IP.
pub fn withdraw(observed: &Observed<'_>) -> Decision {
    let mut decision = Decision { waker: Some(WakerSpec::default()), ..Decision::default() };
    decision.prune(observed, |_, object| component(object) == WAKER);
    decision
}

fn while_resting(decision: &mut Decision, observed: &Observed<'_>, phase: Phase) -> Result<WakerSpec, ReadError> {
    let mut spec = WakerSpec { phase, references: observed.routed.clone(), ..default() };
    // No Service changes once the syncer has stopped, so a sleeping tenant costs no read.
    let known = observed.tasks.waker.as_ref().filter(|waker| waker.spec.references == spec.references);
    if let Some(waker) = known.filter(|_| phase == Phase::Asleep) {
        spec.backends.clone_from(&waker.spec.backends);
    } else if !spec.references.is_empty() {
        let services = observed.history.answer(Query::list(SERVICE, observed.names.id.as_str(), NAMESPACE))?;
        let all: BTreeSet<_> = services.iter().flat_map(|service| backends::of(service, &spec.references)).collect();
        if let Some(first) = all.iter().nth(MOST_BACKENDS) {
            let (cluster, count) = (&observed.cluster, all.len());
            let message = format!(
                "traffic wakes the tenant at only {MOST_BACKENDS} of the {count} Service ports behind its Ingresses \
                 and routes, in the order of their names on the host: not at {} or later",
                first.service
            );
            let event = Write::event(cluster.address(), cluster.uid(), EventType::Warning, "TooManyBackends", &message);
            decision.write(observed, [event]);
        }
        spec.backends = all.into_iter().take(MOST_BACKENDS).collect();
    }
    Ok(spec)
}

/// The slices are the record, so a new leader goes on with them, and one that was removed is not made again.
fn while_starting(decision: &mut Decision, observed: &Observed<'_>, phase: Phase) -> WakerSpec {
    let waker = observed.tasks.waker.as_ref();
    let awake_since = waker.and_then(|waker| waker.spec.awake_since).unwrap_or(observed.now);
    let mut spec = WakerSpec { phase, awake_since: Some(awake_since), ..default() };
    if observed.now >= awake_since + LONGEST_START {
        return spec;
    }
    for slice in observed.list_json::<EndpointSlice>().filter(|slice| slice.namespace() == observed.names.id.as_str()) {
        let (service, is_v6) = (slice.label(SERVICE_NAME).unwrap_or_default(), slice["addressType"] == "IPv6");
        // The host's slices may still list a pod that the interrupted sleep has deleted.
        let pod = waker.and_then(|waker| waker.ready_pods.get(service));
        match pod.map(|pod| observed.read::<Pod>(&observed.names.in_workloads(pod))) {
            Some(Ok(Some(pod))) if !pod.is_terminating() => continue,
            Some(Err(ReadError::NotRead(query))) => decision.reads.push(query),
            _ => {}
        }
        for port in slice.items("ports") {
            spec.backends.insert(Backend { service: service.into(), port: port.text("name").into(), is_v6 });
        }
    }
    spec
}

/// ingress-nginx finds a Service's slices by the beginning of their names.
fn slice_name(service: &str) -> String {
    format!("{service}-wake")
}

fn slices(config: &Config<'_>, waker: &WakerStatus) -> Vec<EndpointSlice> {
    let mut by_service = BTreeMap::<_, Vec<_>>::new();
    for (Backend { service, port: name, is_v6 }, port) in &waker.ports {
        let (name, port, protocol) = (Some(name.clone()), Some((*port).into()), Some("TCP".into()));
        by_service.entry((service.as_str(), *is_v6)).or_default().push(EndpointPort {
            name,
            port,
            protocol,
            ..default()
        });
    }
    let slice = |((service, is_v6), ports): ((&str, bool), Vec<EndpointPort>)| {
        let address = waker.addresses.iter().find(|address| address.contains(':') == is_v6)?;
        let (namespace, name) = (Some(config.install.namespace.clone()), Some(config.install.pod.clone()));
        let endpoint = Endpoint {
            addresses: vec![address.clone()],
            conditions: Some(EndpointConditions { ready: Some(true), serving: Some(true), terminating: Some(false) }),
            target_ref: Some(ObjectReference { kind: Some(POD.kind.into()), namespace, name, ..default() }),
            ..default()
        };
        let labels = WAKE_SLICES.split_once('=').into_iter().chain([(SERVICE_NAME, service)]);
        Some(EndpointSlice {
            metadata: config.metadata(WAKER, config.names.in_workloads(&slice_name(service))).with_labels(labels),
            address_type: if is_v6 { "IPv6" } else { "IPv4" }.into(),
            endpoints: Some(vec![endpoint]),
            ports: Some(ports),
        })
    };
    by_service.into_iter().filter_map(slice).collect()
}

/// Lets the operator pass held connections on. On the nodes' network it has no pod IP for a policy to name.
fn policy(config: &Config<'_>) -> Option<NetworkPolicy> {
    let mut pods = Selector::default();
    // A policy isolates the pods that it selects, so this selects only those that are isolated anyway.
    if config.class.network.unisolated {
        pods = pods.with(INGRESS.label, Operator::Exists, &[]);
    }
    let spec = NetworkPolicySpec {
        pod_selector: Some(pods.to_label_selector()),
        policy_types: Some(strings(&[INGRESS.policy_type])),
        ingress: Some(vec![NetworkPolicyIngressRule { from: Some(vec![operator_peer(config)]), ports: None }]),
        egress: None,
    };
    let metadata = config.metadata(WAKER, config.names.in_workloads(WAKE_POLICY));
    (!config.install.host_network).then_some(NetworkPolicy { metadata, spec: Some(spec) })
}
