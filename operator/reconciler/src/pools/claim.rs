//! Gives one claim its tenant and its Secret, and takes them away: a pure function of what was observed.
//!
//! Two writes bind a claim, and each fails if its object has changed. The first notes on the claim which tenant it is
//! about to take, and the second takes it. The note is changed only when a live read shows that this tenant can never
//! be the claim's. So no crash, lost reply or stale cache gives a claim two tenants, or a tenant two claims.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use sublet_core::json::{Json, difference, merge};
use sublet_core::names::COMPONENT;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, SECRET, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM, VIRTUAL_CLUSTER_POOL};
use sublet_core::sleep;
use sublet_crds::{CLAIM_UID_LABEL, VirtualCluster, VirtualClusterClaim as Claim, VirtualClusterClaimStatus};

use super::observe::{Ledger, Observed, Pool, RESERVED, bound_name, kubeconfig_key, reserved};
use super::spare::{self, Age, Phase, Spare};
use super::step::{Standing, Step, delete_unchanged, event};
use super::template::tenant_name;
use crate::condition::{READY, has_reason};
use crate::kinds::Kind;
use crate::names::FINALIZER;
use crate::write::{Verb, Write};

/// Annotation on a claimed VirtualCluster: the claim's time to live if it sets none. It is settled at the binding, so
/// that no edit of the pool or the class cuts a running claim short.
const DEFAULT_TTL: &str = "sublet.dev/claim-ttl-seconds";

enum Next {
    Do(Step),
    Report(Standing),
}

pub fn plan(observed: &Observed<'_>, claim: &Claim, ledger: &mut Ledger) -> Option<Step> {
    if claim.is_terminating() && !has_finalizer(claim) {
        return None;
    }
    let failed = observed.memory.failures.get(claim.uid());
    let tenant = tenant(observed, claim);
    let end = expires_at(observed, claim, tenant);
    let next = decide(observed, claim, tenant, end, ledger).unwrap_or_else(|address| Next::Do(Step::Read(address)));
    let standing = match (next, failed) {
        (Next::Do(step), None) => return Some(step),
        (Next::Report(standing), None) => standing,
        (Next::Do(_), Some(failed)) => failed.standing.clone()?,
        (Next::Report(standing), Some(failed)) => failed.standing.as_ref().and(Some(standing))?,
    };
    let mut status = json!(VirtualClusterClaimStatus {
        observed_generation: claim.metadata.generation.unwrap_or_default(),
        conditions: standing.conditions(claim, observed.now),
        virtual_cluster_name: bound_name(claim).or(tenant.map(Kind::name)).map(str::to_owned),
        expires_at: end.map(Time),
    });
    (status != json!(claim.status)).then(|| {
        status.set("expiresAt", json!(end.map(Time)));
        standing.report(claim, &status)
    })
}

/// An error is what has to be read first.
fn decide(
    observed: &Observed<'_>,
    claim: &Claim,
    tenant: Option<&VirtualCluster>,
    end: Option<Timestamp>,
    ledger: &mut Ledger,
) -> Result<Next, Address> {
    let expected = bound_name(claim).or(reserved(claim).filter(|_| claim.is_terminating()));
    if let Some(name) = expected.filter(|_| tenant.is_none() && !has_reason(claim, READY, &[Reason::TenantLost])) {
        observed.confirm(VIRTUAL_CLUSTER.at(&claim.key().namespace, name))?;
    }
    if claim.is_terminating() {
        return Ok(release(observed, claim));
    } else if end.is_some_and(|end| end <= observed.now) {
        let expired = event(claim, "Expired", "its time to live is over");
        return Ok(Next::Do(Step::Write(vec![delete_unchanged(claim), expired])));
    }
    match (tenant, bound_name(claim).or(tenant.map(Kind::name))) {
        (Some(tenant), _) if !tenant.is_terminating() => serve(observed, claim, tenant),
        (_, None) => bind(observed, claim, ledger),
        // Another tenant in its place would lack all that the claim's user has put there.
        (_, Some(name)) => Ok(if let Some(secret) = own_secret(observed, claim) {
            Next::Do(Step::Write(vec![Write::delete(secret, None)]))
        } else {
            Next::Report(Standing::Stalled(
                Reason::TenantLost.because(format!("the VirtualCluster {name} was deleted")),
            ))
        }),
    }
}

fn belongs_to(object: &impl Kind, claim: &Claim) -> bool {
    object.label(CLAIM_UID_LABEL) == Some(claim.uid())
}

fn tenant<'a>(observed: &'a Observed<'_>, claim: &Claim) -> Option<&'a VirtualCluster> {
    let is_named = |cluster: &VirtualCluster| bound_name(claim).is_none_or(|name| name == cluster.name());
    observed.clusters.iter().find(|cluster| belongs_to(*cluster, claim) && is_named(cluster))
}

fn own_secret<'a>(observed: &'a Observed<'_>, claim: &Claim) -> Option<&'a Secret> {
    observed.kubeconfig(claim).filter(|secret| belongs_to(*secret, claim) && !secret.is_terminating())
}

/// The class's `ttl.maxSeconds` acts on the tenant, and through it on the claim.
fn expires_at(observed: &Observed<'_>, claim: &Claim, tenant: Option<&VirtualCluster>) -> Option<Timestamp> {
    let (default, latest) = match tenant.filter(|tenant| !tenant.is_terminating()) {
        Some(tenant) => {
            (tenant.annotation(DEFAULT_TTL).and_then(|seconds| seconds.parse::<u32>().ok()), spare::expires_at(tenant))
        }
        None if bound_name(claim).is_some() => (None, claim.status.as_ref()?.expires_at.as_ref().map(|end| end.0)),
        None => (observed.pool_of(claim).and_then(Pool::default_ttl), None),
    };
    let after = |seconds: u32| claim.created()?.checked_add(Duration::from_secs(seconds.into())).ok();
    claim.spec.ttl_seconds.or(default).and_then(after).into_iter().chain(latest).min()
}

fn has_finalizer(claim: &Claim) -> bool {
    claim.metadata.finalizers.iter().flatten().any(|finalizer| finalizer == FINALIZER)
}

fn finalizer_patch(claim: &Claim, is_wanted: bool) -> Value {
    let others = claim.metadata.finalizers.iter().flatten().map(String::as_str).filter(|one| *one != FINALIZER);
    json!({"metadata": {"finalizers": others.chain(is_wanted.then_some(FINALIZER)).collect::<Vec<_>>()}})
}

/// The garbage collector alone would leave the tenant after `kubectl delete --cascade=orphan`.
fn release(observed: &Observed<'_>, claim: &Claim) -> Next {
    let held = observed.clusters.iter().filter(|cluster| belongs_to(*cluster, claim) && !cluster.is_terminating());
    let mut writes: Vec<_> = held.map(|cluster| Write::delete(cluster, None)).collect();
    writes.extend(own_secret(observed, claim).map(|secret| Write::delete(secret, None)));
    writes.push(Write::patch_version(claim, finalizer_patch(claim, false)));
    Next::Do(Step::Write(writes))
}

fn bind(observed: &Observed<'_>, claim: &Claim, ledger: &mut Ledger) -> Result<Next, Address> {
    let (namespace, pool_name) = (claim.key().namespace, &claim.spec.pool_name);
    let Some(pool) = observed.pool_of(claim) else {
        if !has_reason(claim, READY, &[Reason::PoolMissing]) {
            observed.confirm(VIRTUAL_CLUSTER_POOL.at(&namespace, pool_name))?;
        }
        let missing = Reason::PoolMissing.because(format!("this namespace has no VirtualClusterPool {pool_name}"));
        return Ok(Next::Report(Standing::Stalled(missing)));
    };
    let (spares, new_name) = (spare::spares(observed, pool), tenant_name(&pool.object, claim.uid()));
    let noted = spares.iter().find(|spare| Some(spare.cluster.name()) == reserved(claim));
    let starts_cold = reserved(claim) == Some(new_name.as_str());
    if let Some(name) = reserved(claim).filter(|_| noted.is_none() && !starts_cold) {
        observed.confirm(VIRTUAL_CLUSTER.at(&namespace, name))?;
    }
    let is_offered = |spare: &&Spare<'_>| {
        let is_fit = spare.age == Age::Current && spare.phase != Phase::Broken
            || spare.age != Age::Spent && spare.phase < Phase::Installing;
        is_fit && !starts_cold && ledger.reserved.iter().all(|name| name != spare.cluster.name())
    };
    let chosen = noted.or_else(|| spares.iter().find(is_offered));
    let name = chosen.map_or(new_name.as_str(), |spare| spare.cluster.name());
    let mut marks = json!({"metadata": {
        "labels": {CLAIM_UID_LABEL: claim.uid()},
        "annotations": {DEFAULT_TTL: pool.default_ttl().map(|seconds| seconds.to_string())},
        "ownerReferences": [VIRTUAL_CLUSTER_CLAIM.owner(claim.name(), claim.uid(), true)],
    }});
    let (source, take) = if let Some(Spare { cluster, phase, .. }) = chosen {
        if sleep::is_used(cluster) {
            // This also starts its idle time.
            spare::request_sleep(&mut marks, false, observed.now);
        }
        let source = match phase {
            Phase::Ready => "ready",
            Phase::Waking | Phase::Asleep | Phase::FallingAsleep => "asleep",
            Phase::Installing | Phase::Broken => "starting",
        };
        (source, Write::patch_version(*cluster, marks))
    } else if let Some(standing) = obstacle(observed, pool, name, ledger) {
        return Ok(Next::Report(standing));
    } else {
        let mut cluster = pool.template.cluster(name, claim);
        merge(&mut cluster, &marks);
        ("new", Write::new(VIRTUAL_CLUSTER.of(&cluster), Verb::Create, cluster))
    };
    ledger.reserved.push(name.to_owned());
    let mut note = finalizer_patch(claim, true);
    note.set_annotation(RESERVED, name);
    let mut writes = Vec::from_iter((reserved(claim) != Some(name)).then(|| Write::patch_version(claim, note)));
    writes.extend([take, event(claim, "Bound", &format!("got the VirtualCluster {name}, which was {source}"))]);
    Ok(Next::Do(Step::Bind(source, writes)))
}

/// What stands in the way of a cold start.
fn obstacle(observed: &Observed<'_>, pool: &Pool, name: &str, ledger: &mut Ledger) -> Option<Standing> {
    if let Some(other) = observed.clusters.iter().find(|cluster| cluster.name() == name) {
        return Some(conflict(&other.address()));
    }
    let stalled = pool.obstacle.clone().map(Standing::Stalled);
    stalled.or_else(|| (!ledger.admit(pool)).then(|| Standing::Waiting(pool.limit_reached())))
}

fn conflict(address: &Address) -> Standing {
    let message = format!("{address} exists and is not this claim's; remove it, or create a claim of another name");
    Standing::Stalled(Reason::NameConflict.because(message))
}

/// The Secret appears once it works, and from then on follows the tenant's.
fn serve(observed: &Observed<'_>, claim: &Claim, tenant: &VirtualCluster) -> Result<Next, Address> {
    let write = |write| Next::Do(Step::Write(vec![write]));
    if !has_finalizer(claim) {
        return Ok(write(Write::patch_version(claim, finalizer_patch(claim, true))));
    }
    let (address, name) = (SECRET.keyed(&kubeconfig_key(claim)), tenant.name());
    let is_tenants =
        |secret: &&Secret| secret.metadata.owner_references.iter().flatten().any(|one| one.uid == tenant.uid());
    let data = observed.kubeconfig(tenant).filter(is_tenants).map(|secret| json!(secret.data));
    let problem =
        spare::problem(tenant).or_else(|| data.is_none().then(|| Reason::Starting.because("it has no kubeconfig")));
    let problem = problem.map(|Problem { reason, message }| Problem {
        reason,
        message: format!("the VirtualCluster {name}: {message}"),
    });
    let standing = match problem {
        None => Standing::Ready(Reason::Ready.because(format!("the Secret {} is for {name}", address.key.name))),
        Some(problem) if spare::is_stalled(tenant) => Standing::Stalled(problem),
        // A request wakes it.
        Some(problem) if problem.reason == Reason::Asleep && tenant.is_bootstrapped() => Standing::Ready(problem),
        Some(problem) => Standing::Waiting(problem),
    };
    Ok(match (observed.kubeconfig(claim), data) {
        (Some(secret), _) if !belongs_to(secret, claim) => Next::Report(conflict(&address)),
        (Some(secret), Some(data)) => match difference(&json!(secret.data), &data) {
            Some(change) => write(Write::patch_version(secret, json!({"data": change}))),
            None => Next::Report(standing),
        },
        (None, Some(data)) if matches!(standing, Standing::Ready(_)) => {
            // The cache has only Sublet's Secrets.
            if has_reason(claim, READY, &[Reason::NameConflict]) {
                observed.confirm(address.clone())?;
            }
            let metadata = json!({
                "labels": {COMPONENT: "claim", CLAIM_UID_LABEL: claim.uid()},
                "ownerReferences": [VIRTUAL_CLUSTER_CLAIM.owner(claim.name(), claim.uid(), true)],
            });
            let secret = address.object(json!({"metadata": metadata, "data": data}));
            write(Write::new(address, Verb::Create, secret))
        }
        _ => Next::Report(standing),
    })
}
