//! Deletes a tenant when its time to live is over.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Preconditions;
use kube_runtime::events::EventType;

use crate::decision::Decision;
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::write::Write;

/// How long a tenant that has run is given when a class shortens its life.
const NOTICE: Duration = Duration::from_hours(24);

/// Also says whether a class has just brought it forward.
fn end(observed: &Observed<'_>) -> Option<(Timestamp, bool)> {
    let (cluster, class) = (&observed.cluster, &observed.admitting_class.ttl);
    let after = |seconds: u32| cluster.created()?.checked_add(Duration::from_secs(seconds.into())).ok();
    // The field that could not be read may be a longer life.
    let has_own = cluster.spec.ttl_seconds.is_some() || observed.invalid_spec.is_some();
    // For a pool's tenant, the claim applies the default, from its own creation.
    let default = class.default_seconds.filter(|_| !has_own && !cluster.is_pooled());
    let announced = cluster.status.as_ref().and_then(|status| Some(status.expires_at.as_ref()?.0));
    let has_run = cluster.running_version().is_some();
    let earliest = has_run.then(|| announced.unwrap_or(Timestamp::MAX).min(observed.now + NOTICE));
    let imposed = default.into_iter().chain(class.max_seconds).min().and_then(after);
    let imposed = imposed.map(|end| earliest.map_or(end, |earliest| end.max(earliest)));
    let is_news = |end| has_run && announced.is_none_or(|announced| end < announced);
    let own = cluster.spec.ttl_seconds.and_then(after).map(|end| (end, false));
    own.into_iter().chain(imposed.map(|end| (end, is_news(end)))).min()
}

/// It needs no valid spec, or pausing or stalling a tenant would let it outlive its class's maximum.
pub fn decide(observed: &Observed<'_>) -> Decision {
    let Some((end, is_news)) = end(observed) else { return Decision::default() };
    let (cluster, mut decision) = (&observed.cluster, Decision { expires_at: Some(end), ..Decision::default() });
    if is_news {
        let notice = format!("its class now limits its time to live, and it will be deleted at {end:.0}");
        decision
            .write(observed, [Write::event(cluster.address(), cluster.uid(), EventType::Warning, "Expiring", &notice)]);
    } else if end <= observed.now {
        // The TTL may have been extended a moment ago.
        let (uid, resource_version) = (cluster.metadata.uid.clone(), cluster.metadata.resource_version.clone());
        let delete = Write::delete_if(cluster.address(), Preconditions { resource_version, uid }, None);
        let event =
            Write::event(cluster.address(), cluster.uid(), EventType::Normal, "Expired", "its time to live is over");
        decision.write(observed, [delete, event]);
    }
    decision
}
