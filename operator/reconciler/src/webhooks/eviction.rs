//! Performs a host's eviction in the tenant, and relays the answer.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::policy::v1::Eviction;
use kube::core::admission::AdmissionRequest;
use serde_json::{Value, json};
use sublet_core::eviction::{
    Answer, Request, Ruling, failing_since, hold_for_stale_mirrors, mirrors_are_current, pdb_status_is_stale,
    readiness_is_stale, rule, rule_without_mirror, unmirrored,
};
use sublet_core::json::Json;
use sublet_core::kinds::{pdb, pod};
use sublet_core::report::Report;
use sublet_core::resource::{CONFIG_MAP, Key, NODE, PDB, POD};
use sublet_core::sleep::State;
use sublet_core::sync::copy::{is_copy, original_key};
use sublet_core::{drain, names};
use sublet_crds::{Conditions, VirtualCluster};
use sublet_runtime::admission::Verdict;
use sublet_runtime::api::{Api, Error, Result};
use sublet_runtime::metrics::{self, IntCounterVec};

use super::state::Webhooks;
use crate::kinds::Kind;
use crate::write::Write;

/// Well inside the webhook's timeout, past which the host would go ahead.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(7);
const DEFAULT_GRACE_SECONDS: u32 = 30;
/// A replica forgets an outage in which it has seen no eviction for this long. The record on a held copy stays.
const OUTAGE_GAP: Duration = Duration::from_mins(2);
/// How long the two sides' counts of healthy pods get to agree.
const SETTLING: [u64; 5] = [20, 50, 130, 300, 500];

static EVICTIONS: LazyLock<IntCounterVec> =
    LazyLock::new(|| metrics::counter("sublet_evictions_total", "Host evictions of tenants' pods.", &["outcome"]));

pub fn pod_key(asked: &AdmissionRequest<Eviction>) -> Key {
    Key::new(asked.namespace.as_deref().unwrap_or_default(), &asked.name)
}

pub fn options(asked: &AdmissionRequest<Eviction>) -> Request {
    Request::new(
        asked.dry_run,
        asked.object.as_ref().and_then(|eviction| eviction.delete_options.clone()).unwrap_or_default(),
    )
}

async fn copy_in_question(webhooks: &Webhooks, asked: &AdmissionRequest<Eviction>) -> Result<Option<Value>> {
    let copy = webhooks.api.get(&POD.keyed(&pod_key(asked))).await?;
    Ok(copy.filter(|copy| is_copy(POD, copy) && !copy.is_terminating()))
}

/// Deleting the copy changes its version, after which the host would fail an eviction that was for that version.
/// So a version that is current is swapped for the copy's UID.
pub async fn replace_version_precondition(webhooks: &Webhooks, asked: AdmissionRequest<Eviction>) -> Verdict {
    match copy_in_question(webhooks, &asked).await {
        Ok(Some(copy)) if options(&asked).unmet(&copy).is_none() => Verdict::Patch(vec![
            json!({"op": "replace", "path": "/deleteOptions/preconditions", "value": {"uid": copy.uid()}}),
        ]),
        _ => Verdict::Allow,
    }
}

#[tracing::instrument(name = "eviction", skip_all, fields(copy = %pod_key(&asked)))]
pub async fn judge(webhooks: &Webhooks, asked: AdmissionRequest<Eviction>) -> Verdict {
    let Webhooks { applier, .. } = webhooks;
    let Some(cluster) = applier.store.cluster_for(&pod_key(&asked).namespace) else { return Verdict::Allow };
    let copy = match copy_in_question(webhooks, &asked).await {
        Ok(Some(copy)) => copy,
        Ok(None) => return Verdict::Allow,
        Err(error) => return Verdict::deny(429, &format!("Sublet cannot read the pod: {error}")),
    };
    let mut request = options(&asked);
    if let Some(field) = request.unmet(&copy) {
        return Verdict::deny(409, &format!("the precondition on the pod's {field} is not met"));
    }
    let now = Timestamp::now();
    let draining =
        applier.store.json(&NODE.at("", pod::node_name(&copy))).is_some_and(|node| drain::is_draining(&node));
    if let Some(deadline) = drain::deadline(&copy, applier.store.drain_limit(&cluster).filter(|_| draining), now) {
        request.limit_grace(&copy, deadline.duration_since(now).as_secs());
    }
    let (ruling, undecided_since) = decide(webhooks, &cluster, &copy, &request).await;
    let outcome = match &ruling {
        _ if request.dry_run => "dry-run",
        Ruling::Evict => "evicted",
        Ruling::Defer => "deferred",
        Ruling::Refuse { .. } => "refused",
    };
    EVICTIONS.with_label_values(&[outcome]).inc();
    let (address, pod) = (POD.of(&copy), original_key(&copy).unwrap_or_default());
    tracing::info!(%cluster, %pod, outcome, "eviction");
    match ruling {
        // No PDB covers a copy that is finished or unbound. It would go at once, and the host would answer 404.
        Ruling::Evict if !request.dry_run && !pod::is_finished(&copy) && !pod::node_name(&copy).is_empty() => {
            // Should this fail, the syncer deletes the copy, and the caller's next try finds it terminating.
            let _ = applier
                .write(&Write::delete_at(address, copy.uid(), request.grace_seconds.map(|grace| grace.max(1))))
                .await;
            Verdict::Allow
        }
        Ruling::Evict | Ruling::Defer => Verdict::Allow,
        Ruling::Refuse { code, message, by_budget } => {
            let refusal = (!by_budget).then_some(message.as_str());
            let marks = [drain::mark_held(&copy, refusal, now), drain::mark_undecided(&copy, undecided_since)];
            if draining && !request.dry_run {
                let writes: Vec<_> =
                    marks.into_iter().flatten().map(|patch| Write::patch(address.clone(), patch)).collect();
                let _ = applier.write_all(writes).await;
            }
            Verdict::deny(code, &format!("the VirtualCluster {cluster} refuses to evict its pod {pod}: {message}"))
        }
    }
}

/// With the ruling comes the time since which a failing tenant has been unable to decide this eviction.
async fn decide(webhooks: &Webhooks, key: &Key, copy: &Value, request: &Request) -> (Ruling, Option<Timestamp>) {
    let store = &webhooks.applier.store;
    let cluster = store.get::<VirtualCluster>(key).filter(|cluster| !cluster.is_terminating());
    let cluster = cluster.filter(|cluster| !State::current(cluster).is_resting());
    let Some(cluster) = cluster.filter(|_| copy.label(names::OVERDUE).is_none()) else { return (Ruling::Evict, None) };
    let answer = match tokio::time::timeout(EVICTION_TIMEOUT, ask(webhooks, key, copy, request)).await {
        Ok(Ok(answer)) => answer,
        Ok(Err(Error::Refused { code, status })) if !matches!(code, 401 | 502..=504) => {
            Answer::Refused { code, status }
        }
        Ok(Err(error)) => Answer::Unfit(format!("its API does not answer: {error}")),
        Err(_) => Answer::Unfit("its API does not answer in time".into()),
    };
    let now = Timestamp::now();
    let failing = failing_since(cluster.conditions()).filter(|_| matches!(answer, Answer::Unfit(_)));
    let undecided_since = failing.map(|failing| drain::undecided_since(copy, failing, now));
    let recorded = undecided_since.and_then(|since| Duration::try_from(now.duration_since(since)).ok());
    // They are read again, since one may have gone while the tenant did not answer.
    let mirrors = mirrors_of(webhooks, copy);
    if let Some(pdb) = unmirrored(copy, &mirrors) {
        return (rule_without_mirror(answer, &pdb), undecided_since);
    }
    let grace = store.class_of(&cluster).drain.unreachable_grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
    let remembered = webhooks.tenant(key, |tenant| {
        let (now, unfit) = (Instant::now(), &mut tenant.unfit);
        let since = unfit.filter(|(_, last)| now - *last < OUTAGE_GAP).map_or(now, |(since, _)| since);
        // An answer about a pod with no PDB does not show that the tenant's PDB status is current.
        if matches!(answer, Answer::Unfit(_)) {
            *unfit = Some((since, now));
        } else if !mirrors.is_empty() {
            *unfit = None;
        }
        now - since
    });
    let unfit_for = remembered.max(recorded.unwrap_or_default());
    if let Some(held) = hold_for_stale_mirrors(&answer, copy, unfit_for)
        && !has_current_mirrors(webhooks, key, unfit_for)
    {
        return (held, undecided_since);
    }
    let pdbs: Vec<_> = mirrors.iter().map(|mirror| original_key(mirror).unwrap_or_default().to_string()).collect();
    (rule(answer, &pdbs, unfit_for < Duration::from_secs(grace.into())), undecided_since)
}

fn has_current_mirrors(webhooks: &Webhooks, cluster: &Key, unfit_for: Duration) -> bool {
    let store = &webhooks.applier.store;
    let key = store.names(cluster).report();
    let report = store.json(&CONFIG_MAP.keyed(&key)).as_ref().and_then(Report::read).unwrap_or_default();
    // A syncer that stops gracefully releases its Lease.
    let held = store.get::<Lease>(&key).and_then(|lease| lease.spec).filter(|spec| spec.holder_identity.is_some());
    mirrors_are_current(&report, held.and_then(|spec| spec.renew_time).map(|time| time.0), unfit_for, Timestamp::now())
}

fn mirrors_of(webhooks: &Webhooks, copy: &Value) -> Vec<Value> {
    let mut mirrors = webhooks.applier.store.list_json(PDB, copy.namespace());
    mirrors.retain(|mirror| pdb::covers(mirror, copy));
    mirrors
}

async fn ask(webhooks: &Webhooks, key: &Key, copy: &Value, request: &Request) -> Result<Answer> {
    let tenant = webhooks.client(key)?;
    let permits = webhooks.tenant(key, |tenant| tenant.permits.clone());
    let _permit = permits.acquire().await;
    let pod = POD.keyed(&original_key(copy).unwrap_or_default());
    let mut pauses = SETTLING.into_iter();
    while let Some(doubt) = doubt(&tenant, copy, &mirrors_of(webhooks, copy)).await? {
        let Some(pause) = pauses.next() else { return Ok(Answer::Unfit(doubt.into())) };
        tokio::time::sleep(Duration::from_millis(pause)).await;
    }
    tenant.create(&pod.part("eviction"), &request.for_tenant(copy)).await.map(|_| Answer::Evicted)
}

/// Why the tenant might grant an eviction that its PDB should refuse. These reads also keep an eviction from being left
/// in the socket of a server that is frozen and may thaw.
async fn doubt(tenant: &Api, copy: &Value, mirrors: &[Value]) -> Result<Option<&'static str>> {
    let (pdb, mirror) = match (unmirrored(copy, mirrors), mirrors) {
        _ if !pod::is_healthy(copy) => return Ok(None),
        (Some(pdb), _) => (pdb, None),
        (None, [mirror]) => (original_key(mirror).unwrap_or_default(), Some(mirror)),
        _ => return Ok(None),
    };
    let (pdb, pod) = (PDB.keyed(&pdb), POD.keyed(&original_key(copy).unwrap_or_default()));
    let (pdb, original) = tokio::try_join!(tenant.get(&pdb), tenant.get(&pod))?;
    Ok(match (pdb, mirror) {
        (Some(pdb), None) if pdb::is_open(&pdb) => Some("its count of healthy pods cannot be checked"),
        (Some(pdb), Some(mirror)) if pdb_status_is_stale(mirror, &pdb) => {
            Some("it counts on pods that are no longer healthy")
        }
        _ if original.is_some_and(|original| readiness_is_stale(copy, &original)) => {
            Some("it does not know yet that the pod is Ready")
        }
        _ => None,
    })
}
