//! The host's CRDs that the tenant shares.

use serde_json::json;

use crate::json::Json;
use crate::resource::{DEFINITION, Key, Resource};
use crate::sync::{Context, Kind, Side, Topic, Watch, mirror};

/// Kubernetes takes a CRD in one of its own groups only with this.
const APPROVAL: &str = "api-approved.kubernetes.io";

fn key(resource: Resource) -> Key {
    Key::new("", &format!("{}.{}", resource.plural, resource.group()))
}

pub fn kind(shared: impl Iterator<Item = Resource>) -> Kind {
    let watches = [Watch::changes(Side::Host, DEFINITION), Watch::changes(Side::Tenant, DEFINITION)];
    Kind::new(DEFINITION.kind, watches, plan).standing(shared.map(key))
}

/// Whether the host is known to serve this resource, in this version.
pub fn is_shared(cx: &Context<'_>, resource: Resource) -> bool {
    let version = resource.api_version.rsplit('/').next();
    cx.view()
        .facts(&Topic::Shared(key(resource).name))
        .iter()
        .any(|served| served.texts("").any(|one| Some(one) == version))
}

/// A mirror is never deleted, since the tenant's objects would go with it.
fn plan(cx: &mut Context<'_>, key: &Key) {
    let address = DEFINITION.keyed(key);
    let Some(host) = cx.get(Side::Host, &address) else { return };
    let served = host.items("spec.versions").iter().filter(|version| version.is("served"));
    cx.state(Topic::Shared(key.name.clone()), served.map(|version| version["name"].clone()).collect());
    let current = cx.get(Side::Tenant, &address);
    if current.as_ref().is_none_or(mirror::is_mirror) {
        let mut wanted = mirror::marked(host.pick(&["spec"]), &host);
        // The host's conversion webhook is out of the tenant's reach.
        wanted.set("spec.conversion", json!({"strategy": "None"}));
        wanted.set_annotation(APPROVAL, host.annotation(APPROVAL));
        mirror::ensure(cx, address, current.as_ref(), wanted);
    }
}
