//! Tells a syncer which of the host's PVs its class offers, and makes the writes to PVs that it asks for.
//!
//! A request is input from a stranger. One that the class does not allow is ignored: an honest syncer makes the same
//! checks, and tells its tenant.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolume};
use serde_json::{Value, json};
use sublet_core::json::{Json, difference, merge};
use sublet_core::names;
use sublet_core::patch::with_resource_version;
use sublet_core::pod_spec::default;
use sublet_core::resource::{NAMESPACE, PV, PVC};
use sublet_core::sleep::State;
use sublet_core::volumes::{self, FORMER_POLICY, OWNER, POLICY, RETAIN, Request, sources};

use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::WORKLOADS;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::write::{Query, Verb, Write};

/// With names of the greatest length, this many fit in a ConfigMap.
const MAX_OFFERS: usize = 2000;

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let mut decision = Decision::default();
    if State::current(config.cluster).is_resting() {
        return Ok(decision);
    }
    let requests = observed.report.volumes.iter().take(volumes::REQUESTS_AT_ONCE);
    // Each decides apart, so that their reads are made together.
    for write in requests.map(|request| grant(config, observed, request)).chain([publish(config, observed)]) {
        decision.include(write.map(|write| {
            let mut one = Decision::default();
            one.write(observed, write);
            one
        }));
    }
    Ok(decision)
}

fn publish(config: &Config<'_>, observed: &Observed<'_>) -> Result<Option<Write>, ReadError> {
    let key = config.names.in_workloads(volumes::OFFERS);
    let current = observed.get::<ConfigMap>(&key);
    let Some(offer) = &config.offered_volumes else { return Ok(current.map(|current| Write::delete(&current, None))) };
    let pvs = match observed.unclaimed_pvs.as_deref() {
        Some(watched) => watched,
        None => observed.history.answer(Query::list(PersistentVolume::RESOURCE, "", &offer.to_string()))?,
    };
    let offered = pvs.iter().filter(|pv| volumes::is_offered(Some(offer), pv)).take(MAX_OFFERS);
    let data: BTreeMap<_, _> =
        offered.map(|pv| (pv.name().to_owned(), pv.text("metadata.resourceVersion").to_owned())).collect();
    Ok(match current {
        Some(current) => difference(&json!(current.data.clone().unwrap_or_default()), &json!(data))
            .map(|change| Write::patch_version(&current, json!({"data": change}))),
        None => {
            Some(Write::create(&ConfigMap { metadata: config.metadata(WORKLOADS, key), data: Some(data), ..default() }))
        }
    })
}

fn grant(config: &Config<'_>, observed: &Observed<'_>, request: &Request) -> Result<Option<Write>, ReadError> {
    let id = &config.names.id;
    let name = match request {
        Request::Ensure { pvc, spec } => return ensure(config, observed, pvc, spec),
        Request::Reserve { pv, .. } | Request::Reclaim { pv, .. } | Request::Delete { pv } => pv,
    };
    let Some(pv) = observed.read_json(PV.at("", name))?.filter(|pv| pv["kind"] == PV.kind) else { return Ok(None) };
    let patch = |patch| Write::patch(PV.of(pv), with_resource_version(pv, patch));
    Ok(match request {
        Request::Reserve { pvc, .. } if volumes::reservation(pv) != Some(pvc.as_str()) => {
            let claim_ref = claim_ref(id.as_str(), pvc, None);
            // The binder may remove a `claimRef` that it takes for its own.
            let annotations = json!({volumes::BOUND_BY_CONTROLLER: null});
            let reserve = json!({"metadata": {"annotations": annotations}, "spec": {"claimRef": claim_ref}});
            may_reserve(config, observed, pv)?.then(|| patch(reserve))
        }
        Request::Reclaim { policy, .. } if pv.text(POLICY) != policy => {
            let former = Some(pv.text(POLICY)).filter(|_| policy == RETAIN);
            let mut reclaim = json!({"metadata": {"annotations": {FORMER_POLICY: former}}});
            reclaim.set(POLICY, policy.as_str());
            let is_allowed = config.class.workloads.host_volumes.allow_retain && volumes::may_reclaim(id, pv, policy);
            is_allowed.then(|| patch(reclaim))
        }
        Request::Delete { .. } if pv.label(OWNER) == Some(id.as_str()) && !pv.is_terminating() => {
            Some(Write::delete_at(PV.of(pv), pv.uid(), None))
        }
        _ => None,
    })
}

fn claim_ref(namespace: &str, name: &str, uid: Option<&str>) -> Value {
    let (api_version, kind) = (PVC.api_version, PVC.kind);
    json!({
        "apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name, "uid": uid, "resourceVersion": null,
    })
}

/// One that is on offer, or that the tenant holds and no copy is bound to.
fn may_reserve(config: &Config<'_>, observed: &Observed<'_>, pv: &Value) -> Result<bool, ReadError> {
    if !volumes::is_held_by(&config.names.id, pv) {
        return Ok(volumes::is_offered(config.offered_volumes.as_ref(), pv));
    } else if volumes::reservation(pv).is_some() {
        return Ok(true);
    }
    let holder = observed.read_json(PVC.at(config.names.id.as_str(), pv.text("spec.claimRef.name")))?;
    // Under another policy, the host may be deleting the data already.
    Ok(pv.text(POLICY) == RETAIN && holder.is_none_or(|holder| holder.uid() != pv.text("spec.claimRef.uid")))
}

/// The PV is bound to the copy from the start, is never reclaimed, and goes with the workload namespace.
fn ensure(config: &Config<'_>, observed: &Observed<'_>, pvc: &str, spec: &Value) -> Result<Option<Write>, ReadError> {
    let (id, allowed) = (&config.names.id, config.volume_sources());
    let Some((mut spec, home)) = sources::check(&allowed, spec).ok().zip(observed.workloads.as_ref()) else {
        return Ok(None);
    };
    let Some(copy) = observed.read_json(PVC.at(id.as_str(), pvc))? else { return Ok(None) };
    let address = PV.at("", &volumes::own_name(id, copy.annotation(names::UID).unwrap_or_default(), &spec));
    if copy.text("spec.volumeName") != address.key.name || copy.is_terminating() {
        return Ok(None);
    }
    let binding = json!({"claimRef": claim_ref(id.as_str(), pvc, Some(copy.uid()))});
    let Some(pv) = observed.read_json(address.clone())? else {
        merge(&mut spec, &binding);
        spec.set("persistentVolumeReclaimPolicy", RETAIN);
        let owner = NAMESPACE.owner(home.name(), home.uid(), false);
        let object =
            address.object(json!({"metadata": {"labels": {OWNER: id}, "ownerReferences": [owner]}, "spec": spec}));
        return Ok(Some(Write::new(address, Verb::Create, object)));
    };
    let change = if pv.text("spec.claimRef.uid") == copy.uid() {
        difference(&volumes::mutable_terms(&pv["spec"]), &volumes::mutable_terms(&spec))
    } else {
        Some(binding)
    };
    let change = change.filter(|_| pv.label(OWNER) == Some(id.as_str()) && !pv.is_terminating());
    Ok(change.map(|change| Write::patch(address, with_resource_version(pv, json!({"spec": change})))))
}
