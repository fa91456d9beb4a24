//! The CRDs of shared resources. One is never deleted from the tenant, since the tenant's objects would go with it.

use serde_json::{Value, json};

use super::reporting::complain;
use crate::json::Json;
use crate::reason::Reason;
use crate::resource::{DEFINITION, Key};
use crate::sharing::{Served, Shared, Sharing};
use crate::sync::{Context, Kind, Side, Topic, Watch, mirror};

pub fn kind(sharing: &Sharing) -> Kind {
    let watches = [Watch::changes(Side::Host, DEFINITION), Watch::changes(Side::Tenant, DEFINITION)];
    let keys = sharing.resources.iter().map(|shared| Key::new("", &shared.grant.name));
    Kind::new("SharedDefinition", watches, plan).standing(keys)
}

/// Whether the tenant serves the host's CRD, or one of its own. `None` until that is known.
pub fn is_hosts(cx: &Context<'_>, shared: &Shared) -> Option<bool> {
    cx.view().facts(&Topic::Shared(shared.grant.name.clone())).first().and_then(Value::as_bool)
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    let settings = cx.settings;
    let Some(shared) = settings.sharing.resources.iter().find(|shared| shared.grant.name == key.name) else { return };
    let (address, topic) = (DEFINITION.keyed(key), Topic::Shared(key.name.clone()));
    let host = cx.get(Side::Host, &address);
    let current = cx.get(Side::Tenant, &address);
    let Some(host) = host.or_else(|| shared.grant.aggregated.is_some().then(|| stand_in(&shared.served))) else {
        return;
    };
    let clashes = |found: &Value| found.condition("NamesAccepted").is_some_and(|names| names["status"] == "False");
    match &current {
        Some(own) if !mirror::is_mirror(own) => {
            cx.state(topic, false.into());
            return complain(cx, Reason::Conflict, format!("the tenant has a CRD {key} of its own"));
        }
        Some(found) if found.is_condition_true("Established") => cx.state(topic, true.into()),
        Some(found) if clashes(found) => {
            complain(cx, Reason::Conflict, format!("a CRD of the tenant's own has taken one of the names of {key}"));
        }
        _ => complain(cx, Reason::Starting, format!("the tenant does not serve {key} yet")),
    }
    let wanted = wanted(&shared.served, &host, current.as_ref().unwrap_or(&Value::Null));
    if current.as_ref().is_some_and(Json::is_terminating) {
        cx.maintains(&address, &wanted);
    } else {
        mirror::ensure(cx, address, current.as_ref(), wanted);
    }
}

pub fn wanted(served: &Served, host: &Value, current: &Value) -> Value {
    let mut wanted = mirror::marked(host.pick(&["spec"]), host);
    // The tenant cannot reach the host's conversion webhook, so versions that need it are not served.
    wanted.set("spec.conversion", json!({"strategy": "None"}));
    if host.text("spec.conversion.strategy") == "Webhook" {
        wanted.visit("spec.versions[]", &mut |version| {
            let used = version.text("name") == served.version();
            version.set("served", used);
            version.set("storage", used);
        });
    }
    // Kubernetes refuses to remove a version that objects may be stored in.
    for version in current.items("spec.versions") {
        let stored = current.items("status.storedVersions").contains(&version["name"]);
        if stored && !host.each("spec.versions[].name").contains(&&version["name"]) {
            let mut version = version.clone();
            version.set("served", false);
            version.set("storage", false);
            wanted.push("spec.versions", version);
        }
    }
    wanted
}

/// A CRD that accepts any fields, for a resource that has none. The host validates each copy.
fn stand_in(served: &Served) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({"spec": {
        "group": served.resource().group(),
        "scope": "Namespaced",
        "names": {"kind": served.kind, "plural": served.plural},
        "versions": [{
            "name": served.version(),
            "served": true,
            "storage": true,
            "subresources": {"status": {}},
            "schema": schema,
        }],
    }})
}
