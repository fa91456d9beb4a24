//! Makes the host have what is wanted, and nothing else of the tenant's. It adopts no object that it did not make.

use std::time::Instant;

use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::patch;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, CLAIM, DAEMON_SET, Key, NODE, POD, STATEFUL_SET};
use sublet_runtime::api::{self, Error};

use crate::objects::{TEMPLATE, Wanted};
use crate::operator::{Operator, cluster_of};

/// How many tenants at once have pods replaced for a change of their class or of Sublet. As many can always start.
const AT_ONCE: usize = 3;

pub enum Failure {
    /// It needs a person.
    Stalled(Problem),
    /// The host said no, and may say yes later.
    Refused(Problem),
    /// A start or a change awaits its turn among the tenants.
    Queued,
    Api(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Api(error)
    }
}

pub struct Applier<'a> {
    pub operator: &'a Operator,
    pub cluster: &'a Key,
    /// Whether the VirtualCluster itself is as it was at the last reconcile, and Ready.
    pub undisturbed: bool,
}

impl Applier<'_> {
    pub async fn apply(&self, wanted: &Wanted) -> Result<(), Failure> {
        let Wanted { address, object, .. } = wanted;
        let result = match self.operator.get(address) {
            Some(current) => self.update(wanted, &current).await,
            None if address.resource == STATEFUL_SET && object.int("spec.replicas") > Some(0) && !self.may_start() => {
                Err(Failure::Queued)
            }
            None => match self.operator.api.create(address, &patch::recorded(object.clone())).await {
                Ok(created) => self.update(wanted, &self.operator.remember(address.resource, created)).await,
                // It is ours and has lost its labels, or it is someone else's.
                Err(error) if error.code() == Some(409) => {
                    self.update(wanted, &self.operator.api.get(address).await?.ok_or(error)?).await
                }
                Err(error) => Err(error.into()),
            },
        };
        result.map_err(|failure| match failure {
            Failure::Api(error) if matches!(error.code(), Some(400 | 403 | 422)) => {
                let error = sublet_core::redact::refusal(address.resource, error.code(), &error.to_string());
                Failure::Refused(Problem::new("HostRefused", format!("the host refused {address}: {error}")))
            }
            failure => failure,
        })
    }

    async fn update(&self, wanted: &Wanted, current: &Value) -> Result<(), Failure> {
        let (address, operator) = (&wanted.address, self.operator);
        let owned = current
            .controller()
            .is_some_and(|owner| wanted.object.controller().is_some_and(|ours| ours["uid"] == owner["uid"]));
        if !owned && cluster_of(current).as_ref() != Some(self.cluster) {
            let message =
                format!("{address} exists and is not this VirtualCluster's; remove it, or choose another name");
            return Err(Failure::Stalled(Problem::new("NameConflict", message)));
        } else if current.is_terminating() {
            return Ok(());
        } else if address.resource == DAEMON_SET {
            let terminating = operator.api.delete(address, current.uid(), None).await?;
            operator.remember(DAEMON_SET, terminating.unwrap_or_default());
            return Ok(());
        }
        let compared = if wanted.only_metadata { current.pick(&["metadata"]) } else { current.clone() };
        let Some(patch) = patch::towards(&compared, wanted.object.clone()) else { return Ok(()) };
        // The API server may write a value in another form, such as 500m for 0.5.
        let attempt = hash(&[&patch.to_string()]);
        if operator.note(self.cluster, |notes| notes.futile.get(&address.path()) == Some(&attempt)) {
            return Ok(());
        } else if patch.has("spec.template")
            && patch.annotation(TEMPLATE).is_some()
            && self.undisturbed
            && !operator.rollouts.take(self.cluster, AT_ONCE, Instant::now())
        {
            return Err(Failure::Queued);
        }
        let patched = operator.remember(address.resource, operator.api.merge(address, &patch).await?);
        if patched.at("metadata.resourceVersion") == current.at("metadata.resourceVersion") {
            operator.note(self.cluster, |notes| notes.futile.insert(address.path(), attempt));
        }
        Ok(())
    }

    /// A start takes seconds of a core. Many on one node starve each other, until their programs give up and restart.
    fn may_start(&self) -> bool {
        let (starts, usual) = (&self.operator.starts, self.operator.count(NODE).max(AT_ONCE));
        // So one namespace's many tenants cannot keep another's waiting.
        let at_once = if starts.is_taken_in(&self.cluster.namespace) { usual } else { usual * 2 };
        starts.take(self.cluster, at_once, Instant::now())
    }

    /// Deletes what an earlier spec wanted. A claim holds data, so it is never pruned.
    pub async fn prune(&self, wanted: &[&Address]) -> api::Result<()> {
        let mut leftovers = self.operator.addresses(self.cluster);
        leftovers.retain(|address| !wanted.contains(&address) && ![POD, CLAIM].contains(&address.resource));
        for address in leftovers {
            // The record shows that the operator made it, and did not just pass its labels on to it.
            let made =
                |object: &Value| !object.is_terminating() && object.annotation(sublet_core::names::FIELDS).is_some();
            if let Some(object) = self.operator.get(&address).filter(made) {
                self.operator.api.delete(&address, object.uid(), None).await?;
            }
        }
        Ok(())
    }
}
