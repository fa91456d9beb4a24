//! What a plan returns for one pool or claim.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, Preconditions};
use kube_runtime::events::EventType;
use serde_json::Value;
use sublet_core::report::Problem;
use sublet_core::resource::Address;
use sublet_crds::Conditions;

use crate::condition::{Condition, READY};
use crate::kinds::Kind;
use crate::write::Write;

/// The steps of different pools and claims are carried out side by side.
pub enum Step {
    /// From the API server, because the cache may be behind.
    Read(Address),
    /// In order, up to the first that fails.
    Write(Vec<Write>),
    /// The same, to give a claim a tenant of this source.
    Bind(&'static str, Vec<Write>),
}

/// The three states of kstatus.
#[derive(Clone)]
pub enum Standing {
    Ready(Problem),
    Waiting(Problem),
    Stalled(Problem),
}

impl Standing {
    fn cause(&self) -> &Problem {
        let (Self::Ready(cause) | Self::Waiting(cause) | Self::Stalled(cause)) = self;
        cause
    }

    pub fn conditions(&self, object: &(impl Conditions + Kind), now: Timestamp) -> Vec<meta::Condition> {
        let ready = Condition::new(READY, matches!(self, Self::Ready(_)), self.cause().clone());
        let all = ready.with_kstatus(matches!(self, Self::Waiting(_)), matches!(self, Self::Stalled(_)));
        all.iter().map(|condition| condition.on(object, now)).collect()
    }

    /// The write of a status that has changed, and an Event if the reason has.
    pub fn report(&self, object: &(impl Conditions + Kind), status: &Value) -> Step {
        let Problem { reason, message } = self.cause();
        let type_ = if matches!(self, Self::Stalled(_)) { EventType::Warning } else { EventType::Normal };
        let is_news = object.condition(READY).is_none_or(|earlier| earlier.reason != *reason);
        let mut writes = vec![Write::patch_status(object, status)];
        writes.extend(is_news.then(|| Write::event(object.address(), object.uid(), type_, reason, message)));
        Step::Write(writes)
    }
}

pub fn event(object: &impl Kind, reason: &str, message: &str) -> Write {
    Write::event(object.address(), object.uid(), EventType::Normal, reason, message)
}

/// Fails if the object has changed: a spare may have been claimed, or a claim extended.
pub fn delete_unchanged(object: &impl Kind) -> Write {
    let (uid, resource_version) = (object.meta().uid.clone(), object.meta().resource_version.clone());
    Write::delete_if(object.address(), Preconditions { resource_version, uid }, None)
}
