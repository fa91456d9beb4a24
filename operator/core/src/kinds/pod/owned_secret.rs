//! A host Secret that a pod's copy owns. The cache has its annotations and not its data.

use serde_json::{Value, json};

use crate::json::{Json, without_nulls};
use crate::names::{self, HostName};
use crate::patch::with_resource_version;
use crate::resource::{Address, POD, SECRET};
use crate::sync::{Context, Side, Verb};

/// Of the Secrets that hold a pod's tokens, certificates and trust bundles.
pub const ROLE: &str = "token";

pub struct OwnedSecret<'a> {
    pod: &'a Value,
    copy: &'a Value,
    pub address: Address,
    current: Option<Value>,
}

impl<'a> OwnedSecret<'a> {
    pub fn read(cx: &Context<'_>, pod: &'a Value, copy: &'a Value, name: &HostName) -> Self {
        let address = cx.on_host(SECRET, name);
        Self { pod, copy, current: cx.get(Side::Host, &address), address }
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.current.as_ref()?.annotation(key)
    }

    /// A finished pod may stay for days, and the host's garbage collector would need three requests for its Secret.
    pub fn delete(&self, cx: &mut Context<'_>) {
        if let Some(current) = self.current.as_ref().filter(|current| !current.is_terminating()) {
            cx.delete(Side::Host, SECRET, current, None);
        }
    }

    /// An annotation or an entry that is left out stays as it is, and one that is null is removed.
    pub fn write(&self, cx: &mut Context<'_>, annotations: &Value, data: &Value) {
        let namespace = self.pod.namespace();
        let fields = json!({
            "metadata": {
                "labels": {names::TENANT: cx.settings.id, names::NAMESPACE: namespace, names::ROLE: ROLE},
                "annotations": annotations,
                "ownerReferences": [POD.owner(self.copy.name(), self.copy.uid(), false)],
            },
            "data": data,
        });
        let verb = match &self.current {
            None => Verb::Create(self.address.object(without_nulls(fields))),
            Some(current) => Verb::Merge(with_resource_version(current, fields)),
        };
        cx.write(Side::Host, self.address.clone(), verb);
    }
}
