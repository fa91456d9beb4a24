//! Sublet's finalizer, as a planned write.

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::patch::with_resource_version;
use sublet_core::resource::Address;

use crate::names::FINALIZER;
use crate::observe::Observed;
use crate::write::Write;

pub fn has_finalizer(object: &Value) -> bool {
    object.texts("metadata.finalizers").any(|finalizer| finalizer == FINALIZER)
}

/// The patch that adds Sublet's finalizer or removes it, unless that is done.
pub fn set_finalizer(observed: &Observed<'_>, address: &Address, is_wanted: bool) -> Option<Write> {
    let object = observed.json(address).filter(|object| has_finalizer(object) != is_wanted)?;
    let others = object.texts("metadata.finalizers").filter(|finalizer| *finalizer != FINALIZER);
    let finalizers: Vec<_> = others.chain(is_wanted.then_some(FINALIZER)).collect();
    Some(Write::patch(address.clone(), with_resource_version(object, json!({"metadata": {"finalizers": finalizers}}))))
}
