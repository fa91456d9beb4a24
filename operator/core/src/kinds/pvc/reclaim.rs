//! The reclaim policy that a tenant sets on a mirror, where its class allows that.

use serde_json::Value;

use super::state::{ask, handle};
use crate::json::Json;
use crate::resource::PV;
use crate::sync::fields::NOT_HONORED;
use crate::sync::{Context, Side, mirror};
use crate::volumes::{self, POLICY, RETAIN, Request};

/// Annotation on a mirror: the host's policy when it was last read. A policy that differs is the tenant's choice.
const HOST_POLICY: &str = "sublet.dev/host-reclaim-policy";

/// The tenant's choice, until the host's PV has it.
fn pending<'a>(mirror: &'a Value, host: &Value) -> Option<&'a str> {
    let (policy, hosts) = (mirror.text(POLICY), host.text(POLICY));
    (policy != hosts && policy != mirror.annotation(HOST_POLICY).unwrap_or(hosts)).then_some(policy)
}

/// Leaves the tenant's choice in what a mirror is to show, and asks the operator for it.
pub fn follow(cx: &mut Context<'_>, current: Option<&Value>, host: &Value, shown: &mut Value) {
    if !cx.settings.bounds.allow_retain {
        return;
    }
    shown.set_annotation(HOST_POLICY, host.text(POLICY));
    let Some(mirror) = current.filter(|mirror| handle(mirror) == host.name()) else { return };
    match pending(mirror, host) {
        Some(policy) if volumes::may_reclaim(&cx.settings.id, host, policy) => {
            shown.set(POLICY, policy);
            ask(cx, &Request::Reclaim { pv: host.name().to_owned(), policy: policy.to_owned() });
        }
        Some(policy) => {
            let message = format!(
                "the reclaim policy {policy} was not set: a tenant can only set Retain on a PV that it has claimed, \
                 and take that back"
            );
            cx.warn(PV, mirror, NOT_HONORED, &message);
        }
        None => {}
    }
}

/// Whether deleting the copy now would delete a PV that the tenant has set to `Retain`, perhaps a moment ago.
pub fn is_awaited(cx: &Context<'_>, copy: &Value) -> bool {
    let name = copy.text("spec.volumeName");
    if !cx.settings.bounds.allow_retain || name.is_empty() {
        return false;
    }
    let Some(host) = cx.view().live(Side::Host, &PV.at("", name)) else { return false };
    // After a restore, a mirror may have another name than its PV.
    let pvs = cx.view().list(Side::Tenant, PV, "");
    let mirrors = pvs.iter().filter(|pv| mirror::is_mirror(pv) && handle(pv) == name);
    let mut live = mirrors.filter_map(|mirror| cx.view().live(Side::Tenant, &PV.of(mirror)));
    volumes::may_reclaim(&cx.settings.id, &host, RETAIN) && live.any(|mirror| pending(&mirror, &host) == Some(RETAIN))
}
