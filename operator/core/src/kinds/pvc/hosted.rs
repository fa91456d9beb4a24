//! The copy of a PVC whose PV is the tenant's own, and needs a PV on the host. Both exist only so that pods can mount
//! it: the PVC's status is settled in the tenant, and deleting them deletes no data.

use serde_json::Value;

use super::inline::{self, Mount};
use super::own;
use super::state::{ask, create_copy_for};
use crate::json::Json;
use crate::resource::{Key, PV, PVC};
use crate::sync::fields::NOT_HONORED;
use crate::sync::{Context, Side, copy};
use crate::volumes::{self, Request};

/// Annotation on the copy: the UID of its PV on the host. Without a write to the copy, the host's binder would notice a
/// new PV only at its next resync.
const HOST_PV: &str = "sublet.dev/volume-uid";

fn own_pv(cx: &Context<'_>, pvc: &Value) -> Option<Value> {
    own::named_pv(cx, pvc).filter(|pv| own::has_own_pv(pvc) && own::is_claimed_by(pv, pvc))
}

/// Whether this is the copy through which a pod gets that PV.
pub fn serves(cx: &Context<'_>, copy: &Value, pvc: &Value, pv: &Value) -> bool {
    copy::is_copy_of(copy, pvc)
        && copy.text("spec.volumeName") == volumes::own_name(&cx.settings.id, pvc.uid(), &pv["spec"])
}

/// The copy comes first, so that the host's quota bounds the PVs, and no PV is left that no copy leads to.
pub fn create(cx: &mut Context<'_>, pvc: &Value) {
    if let Some(pv) = own_pv(cx, pvc).filter(|_| !pvc.is_terminating())
        && let Ok(Mount::HostPv(spec)) = inline::mount(&cx.settings.bounds, &pv)
    {
        create_copy_for(cx, pvc, &volumes::own_name(&cx.settings.id, pvc.uid(), &spec), "");
    }
}

pub fn follow(cx: &mut Context<'_>, key: &Key, pvc: Option<&Value>, copy: &Value) {
    let pv = pvc.and_then(|pvc| own_pv(cx, pvc));
    let is_wanted =
        |pvc: &&Value| copy::is_copy_of(copy, pvc) && pv.as_ref().is_none_or(|pv| serves(cx, copy, pvc, pv));
    let Some(pvc) = pvc.filter(is_wanted) else { return remove(cx, key, pvc, copy) };
    own::bind(cx, pvc);
    let mut wanted = copy::blank(cx, PVC, pvc);
    wanted.set("spec", copy["spec"].pick(&["accessModes", "resources", "storageClassName", "volumeMode"]));
    let host = on_host(cx, copy);
    wanted.set_annotation(HOST_PV, host.as_ref().map(Json::uid));
    cx.ensure(Side::Host, PVC.of(copy), Some(copy), wanted);

    let Some(pv) = pv.filter(|_| !copy.is_terminating()) else { return };
    match volumes::sources::check(&cx.settings.bounds.volume_sources, &pv["spec"]) {
        Ok(spec) => {
            let is_current = |host: Value| {
                host.text("spec.claimRef.uid") == copy.uid()
                    && volumes::mutable_terms(&host["spec"]) == volumes::mutable_terms(&spec)
            };
            if !host.is_some_and(is_current) {
                ask(cx, &Request::Ensure { pvc: copy.name().to_owned(), spec });
            }
        }
        Err(why) => cx.warn(PV, &pv, NOT_HONORED, &format!("no new pod can mount this PV: {why}")),
    }
}

fn on_host(cx: &Context<'_>, copy: &Value) -> Option<Value> {
    cx.view().live(Side::Host, &PV.at("", copy.text("spec.volumeName")))
}

/// The PV goes first, since only the copy leads to it. Its finalizer keeps it for as long as it is bound.
fn remove(cx: &mut Context<'_>, key: &Key, pvc: Option<&Value>, copy: &Value) {
    match on_host(cx, copy).filter(|host| !host.is_terminating()) {
        Some(host) if copy::is_confirmed(cx, PVC, key, pvc) => ask(cx, &Request::Delete { pv: host.name().to_owned() }),
        Some(_) => {}
        None => copy::collect(cx, PVC, key, pvc, copy),
    }
}
