//! Notices when a write undoes the tenant's change to something that Sublet maintains, and tells the tenant.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::Address;
use sublet_core::sync::{Action, Plan, Side, Verb, event};

/// A write that succeeded, with the object if the write changed it.
pub type Applied<'a> = (&'a Action, Option<Value>);

/// For each object that was as a task wanted it, the hash of what was wanted.
#[derive(Default)]
pub struct Reverts(BTreeMap<Address, String>);

impl Reverts {
    /// Takes in how a plan went, and returns an Event for each change of the tenant's that it undid.
    pub fn note(&mut self, plan: &Plan, applied: &[Applied<'_>], now: Timestamp) -> Vec<Value> {
        let (before, mut events) = (std::mem::take(&mut self.0), Vec::new());
        for (address, wanted) in &plan.maintained {
            let is_its = |action: &Action| action.side == Side::Tenant && action.address == *address;
            let mut tell = |object: &Value, message: &str| {
                events.push(event(address.resource, object, "Warning", "Reverted", message, now));
            };
            let earlier = before.get(address);
            let write = applied.iter().find(|(action, _)| is_its(action));
            let settled = match write.map(|(action, changed)| (&action.verb, changed.as_ref())) {
                // The write has failed, and will be tried again.
                None if plan.chains.iter().flatten().any(is_its) => earlier,
                // Admission may have changed what was created, so only the next plan settles it.
                Some((Verb::Create(_), created)) => {
                    if let Some(created) = created.filter(|_| earlier.is_some()) {
                        tell(created, "this object was deleted. Sublet maintains it, and has created it again");
                    }
                    None
                }
                Some((Verb::Merge(patch), Some(changed))) if earlier == Some(wanted) => {
                    let fields = leaves(patch, "").join(", ");
                    tell(changed, &format!("Sublet maintains these fields, and has put them back: {fields:.500}"));
                    earlier
                }
                _ => Some(wanted),
            };
            self.0.extend(settled.map(|wanted| (address.clone(), wanted.clone())));
        }
        events
    }
}

/// The paths that a merge patch sets.
pub fn leaves(patch: &Value, under: &str) -> Vec<String> {
    if !patch.is_object() {
        return vec![under.trim_start_matches('.').to_owned()];
    }
    let fields = patch.entries("").filter(|(name, _)| *name != "resourceVersion");
    fields.flat_map(|(name, value)| leaves(value, &format!("{under}.{name}"))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use sublet_core::resource::STORAGE_CLASS;

    use super::*;

    #[derive(Clone, Copy)]
    enum Outcome {
        Failed,
        Futile,
        Changed,
    }

    /// How many Events each plan gives, from what it wants and how its write goes.
    fn events(steps: &[(&str, Option<(&Verb, Outcome)>)]) -> Vec<usize> {
        let (mut reverts, address, mut counts) = (Reverts::default(), STORAGE_CLASS.at("", "fast"), Vec::new());
        for &(wanted, write) in steps {
            let action =
                write.map(|(verb, _)| Action { side: Side::Tenant, address: address.clone(), verb: verb.clone() });
            let (chains, maintained) = (vec![action.into_iter().collect()], vec![(address.clone(), wanted.to_owned())]);
            let plan = Plan { chains, maintained, ..Plan::default() };
            let applied = match write {
                None | Some((_, Outcome::Failed)) => Vec::new(),
                Some((_, Outcome::Futile)) => vec![(&plan.chains[0][0], None)],
                Some((_, Outcome::Changed)) => vec![(&plan.chains[0][0], Some(address.object(json!({}))))],
            };
            counts.push(reverts.note(&plan, &applied, Timestamp::UNIX_EPOCH).len());
        }
        counts
    }

    #[test]
    fn a_start_a_change_on_the_host_and_a_field_that_the_server_drops_give_no_event() {
        let (create, patch) = (Verb::Create(json!({})), Verb::Merge(json!({"a": 1})));
        let steps = [
            ("first", Some((&create, Outcome::Changed))),
            ("first", Some((&patch, Outcome::Changed))),
            ("second", Some((&patch, Outcome::Failed))),
            ("second", Some((&patch, Outcome::Changed))),
            ("second", Some((&patch, Outcome::Futile))),
        ];
        assert_eq!(events(&steps), [0; 5]);
    }

    #[test]
    fn an_edit_or_a_deletion_gives_an_event_once_it_is_undone() {
        let (create, patch) = (Verb::Create(json!({})), Verb::Merge(json!({"a": 1})));
        let steps = [
            ("same", None),
            ("same", Some((&patch, Outcome::Failed))),
            ("same", Some((&patch, Outcome::Changed))),
            ("other", Some((&create, Outcome::Changed))),
        ];
        assert_eq!(events(&steps), [0, 0, 1, 1]);
    }
}
