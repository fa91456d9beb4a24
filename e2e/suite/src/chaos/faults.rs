//! Injecting one fault.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::kinds::pod::is_healthy;
use sublet_core::names;
use sublet_core::resource::{
    Address, CLUSTER_ROLE_BINDING, CONFIG_MAP, DEPLOYMENT, Key, LEASE, PDB, POD, ROLE_BINDING, Resource, SECRET,
    SERVICE, STATEFUL_SET,
};
use sublet_runtime::api::Filter;
use tokio::time::sleep;

use super::deck::Fault;
use super::load::BYSTANDER;
use super::{Stage, log};
use crate::nodes::{NODES, local_host, signal};
use crate::{OPERATOR_NAMESPACE, within};

/// How long a fault holds its lane for what it broke to come back. The final checks find what never does.
const COMEBACK: Duration = Duration::from_mins(1);
/// Longer than the syncer's Lease.
const LONG_CUT_SECONDS: u16 = 15;

#[derive(Clone, Copy)]
pub(super) enum Part {
    ControlPlane,
    Syncer,
    Operator,
    Dns,
}

impl Part {
    fn deletion(self) -> Fault {
        match self {
            Self::ControlPlane => Fault::DeleteControlPlanePod,
            Self::Syncer => Fault::DeleteSyncerPod,
            Self::Operator => Fault::DeleteOperatorPod,
            Self::Dns => Fault::DeleteDnsPod,
        }
    }
}

fn pick<T>(choices: &[T], roll: u16) -> Result<&T> {
    choices.get(usize::from(roll) % choices.len().max(1)).context("there is no target")
}

fn status<'a>(pod: &'a Value, container: &str) -> Result<&'a Value> {
    let found = pod.items("status.containerStatuses").iter().find(|status| status["name"] == container);
    found.with_context(|| format!("{} has no container {container}", pod.name()))
}

/// The kubelet restarts a container at once only the first time. After that it backs off, for up to five minutes.
fn would_back_off(pod: &Value, container: &str) -> Result<bool> {
    Ok(status(pod, container)?.int("restartCount") > Some(0))
}

/// Connections stay open and nothing answers.
async fn freeze_host_api(roll: u16) -> Result<()> {
    let seconds = if roll.is_multiple_of(3) { LONG_CUT_SECONDS } else { 2 + roll % 5 };
    log(&format!("  freezing the host's API server for {seconds} s"));
    local_host(&["freeze-api", &seconds.to_string()]).await.map(drop)
}

impl Stage {
    /// Returns the fault that was injected, once it is over. An error means that none was.
    pub(super) async fn inject(&self, fault: Fault, roll: u16) -> Result<Fault> {
        let tenant = &self.tenant;
        match fault {
            Fault::KillEtcd => return self.kill(fault, Part::ControlPlane, "etcd", roll).await,
            Fault::KillApiServer => return self.kill(fault, Part::ControlPlane, "kube-apiserver", roll).await,
            Fault::KillControllerManager => {
                return self.kill(fault, Part::ControlPlane, "kube-controller-manager", roll).await;
            }
            Fault::KillSyncer => return self.kill(fault, Part::Syncer, "syncer", roll).await,
            Fault::KillOperator => return self.kill(fault, Part::Operator, "operator", roll).await,
            Fault::KillDns => return self.kill(fault, Part::Dns, "coredns", roll).await,
            Fault::DeleteControlPlanePod => self.replace(Part::ControlPlane, None, roll).await?,
            Fault::DeleteSyncerPod => self.replace(Part::Syncer, None, roll).await?,
            Fault::DeleteOperatorPod => self.replace(Part::Operator, None, roll).await?,
            Fault::DeleteDnsPod => self.replace(Part::Dns, None, roll).await?,
            Fault::CutTenantLink => {
                // The syncer calls the Service, and the API server's pod calls the syncer's webhook.
                let service = tenant.host.get(&SERVICE.keyed(&tenant.address.key)).await?;
                let pods = self.pods(Part::ControlPlane).await?;
                let mut addresses = vec![service.text("spec.clusterIP")];
                addresses.extend(pods.iter().map(|pod| pod.text("status.podIP")));
                self.cut(&addresses, roll).await?;
            }
            Fault::CutHostLink => {
                let service = tenant.host.get(&SERVICE.at("default", "kubernetes")).await?;
                self.cut(&[service.text("spec.clusterIP")], roll).await?;
            }
            Fault::ExpireWatches => Box::pin(self.expire_watches(roll)).await?,
            Fault::StopNode => self.stop_node(roll).await?,
            Fault::FreezeHostApi => freeze_host_api(roll).await?,
            Fault::DeleteWorkloadNamespace => self.operate(fault, Box::pin(self.delete_workload_namespace())).await,
            Fault::DeleteEtcdPvc => self.operate(fault, Box::pin(self.delete_etcd_pvc(roll))).await,
            Fault::Drain => self.operate(fault, Box::pin(self.drain(roll))).await,
            Fault::Sleep => self.operate(fault, Box::pin(self.sleep_and_wake(roll))).await,
            Fault::RotateKeys => self.operate(fault, Box::pin(self.rotate_keys(roll))).await,
            Fault::Upgrade => {
                let minor = self.upgrades.lock().pop_front().context("the host has no later version")?;
                self.operate(fault, Box::pin(self.upgrade(&minor))).await;
            }
            Fault::Restore => self.operate(fault, Box::pin(self.back_up_and_restore())).await,
            Fault::DeletePodCopy => self.delete_pod_copy(roll).await?,
            Fault::DeleteConfigMapCopy => self.delete_copy(CONFIG_MAP, roll).await?,
            Fault::DeleteSecretCopy => self.delete_copy(SECRET, roll).await?,
            Fault::DeleteServiceCopy => self.delete_copy(SERVICE, roll).await?,
            Fault::DeleteBudgetMirror => self.delete_mirror(roll).await?,
            Fault::DeleteStatefulSet => {
                self.replace(Part::ControlPlane, Some(STATEFUL_SET.keyed(&tenant.address.key)), roll).await?;
            }
            Fault::DeleteSyncerDeployment => {
                self.replace(Part::Syncer, Some(DEPLOYMENT.at(OPERATOR_NAMESPACE, &tenant.id)), roll).await?;
            }
            Fault::DeleteOperatorObject => self.delete(pick(&self.operator_objects(), roll)?).await?,
        }
        Ok(fault)
    }

    /// What the operator makes and can make again. The keys, the store's claim and the API's address it cannot.
    pub(super) fn operator_objects(&self) -> Vec<Address> {
        let (Key { namespace, name }, id) = (&self.tenant.address.key, &self.tenant.id);
        let mut objects = vec![
            CONFIG_MAP.at(namespace, &format!("{name}-config")),
            SECRET.at(namespace, &format!("{name}-kubeconfig")),
            SERVICE.at(namespace, &format!("{name}-members")),
            SERVICE.at(OPERATOR_NAMESPACE, id),
            CLUSTER_ROLE_BINDING.at("", id),
            ROLE_BINDING.at(id, names::REPORT),
            CONFIG_MAP.at(id, names::REPORT),
            LEASE.at(id, names::REPORT),
        ];
        if self.replicas > 1 {
            objects.extend([PDB.at(namespace, name), PDB.at(OPERATOR_NAMESPACE, id)]);
        }
        objects
    }

    /// The healthy pods of a part, on the host.
    pub(super) async fn pods(&self, part: Part) -> Result<Vec<Value>> {
        let tenant = &self.tenant;
        let component = |name: &str| format!("{}={},{}={name}", names::TENANT, tenant.id, names::COMPONENT);
        let (namespace, labels) = match part {
            Part::ControlPlane => (tenant.address.key.namespace.as_str(), component("control-plane")),
            Part::Syncer => (OPERATOR_NAMESPACE, component("syncer")),
            Part::Operator => (OPERATOR_NAMESPACE, "app.kubernetes.io/component=operator".to_owned()),
            Part::Dns => (tenant.id.as_str(), format!("{}=kube-system", names::NAMESPACE)),
        };
        let mut pods = tenant.host.api.list(POD, namespace, Filter::labels(&labels)).await?;
        pods.retain(is_healthy);
        Ok(pods)
    }

    /// Waits until a part has `count` healthy pods again, none of which has the container that was struck.
    async fn await_comeback(&self, part: Part, count: usize, struck: &Value) {
        let is_new = |pod: &&Value| !pod.each("status.containerStatuses[].containerID").contains(&struck);
        let back = within(COMEBACK, "the part is back", async || {
            ensure!(self.pods(part).await?.iter().filter(is_new).count() >= count);
            Ok(())
        });
        let _ = back.await;
    }

    async fn kill(&self, fault: Fault, part: Part, container: &str, roll: u16) -> Result<Fault> {
        let pods = self.pods(part).await?;
        let pod = pick(&pods, roll)?;
        if would_back_off(pod, container)? {
            return self.replace(part, None, roll).await.map(|()| part.deletion());
        }
        log(&format!("  killing {container} of {}", pod.name()));
        signal(pod, container, "KILL").await?;
        self.await_comeback(part, pods.len(), status(pod, container)?.at("containerID")).await;
        Ok(fault)
    }

    /// Deletes a pod of a part, or else their owner.
    async fn replace(&self, part: Part, owner: Option<Address>, roll: u16) -> Result<()> {
        let pods = self.pods(part).await?;
        let pod = pick(&pods, roll)?;
        let container = pick(pod.items("status.containerStatuses"), 0)?;
        self.delete(&owner.unwrap_or_else(|| POD.of(pod))).await?;
        self.await_comeback(part, pods.len(), container.at("containerID")).await;
        Ok(())
    }

    async fn delete(&self, address: &Address) -> Result<()> {
        let host = &self.tenant.host;
        let object = host.get(address).await?;
        log(&format!("  deleting {address}"));
        host.api.delete(address, object.uid(), None).await?.context("it went by itself").map(drop)
    }

    async fn cut(&self, addresses: &[&str], roll: u16) -> Result<()> {
        let pods = self.pods(Part::Syncer).await?;
        // The low bits decide the manner.
        let pod = pick(&pods, roll / 256)?;
        let manner = if self.short || roll.is_multiple_of(2) { "reset" } else { "drop" };
        let seconds = if !self.short && roll.is_multiple_of(7) { LONG_CUT_SECONDS } else { 1 + roll % 3 };
        let (node, container) = (pod.text("spec.nodeName"), status(pod, "syncer")?.text("containerID"));
        log(&format!("  cutting {} off for {seconds} s: {manner}", pod.name()));
        local_host(&["cut", node, container, manner, &seconds.to_string(), &addresses.join(",")]).await.map(drop)
    }

    /// An API server ends its watches cleanly when it is told to stop, and its successor knows no earlier version.
    /// So a syncer that sleeps through the restart resumes each watch, and is told that it has expired.
    /// With three replicas, another API server may still know the version.
    async fn expire_watches(&self, roll: u16) -> Result<()> {
        const SERVER: &str = "kube-apiserver";
        if would_back_off(pick(&self.pods(Part::ControlPlane).await?, roll)?, SERVER)? {
            self.replace(Part::ControlPlane, None, roll).await?;
        }
        let (planes, syncers) = (self.pods(Part::ControlPlane).await?, self.pods(Part::Syncer).await?);
        let (plane, syncer) = (pick(&planes, roll)?, pick(&syncers, roll)?);
        log(&format!("  freezing {} while the API server of {} restarts", syncer.name(), plane.name()));
        let server = status(plane, SERVER)?.at("containerID");
        signal(syncer, "syncer", "STOP").await?;
        let stopped = signal(plane, SERVER, "TERM").await;
        if stopped.is_ok() {
            self.await_comeback(Part::ControlPlane, planes.len(), server).await;
        }
        // This fails if the syncer's node has stopped meanwhile, which serves as well.
        let _ = signal(syncer, "syncer", "CONT").await;
        stopped
    }

    /// For 5 to 34 s, which is on either side of the 20 s after which the host gives a node up.
    async fn stop_node(&self, roll: u16) -> Result<()> {
        let node = *pick(&NODES, roll)?;
        self.witness.lock().outage(node, Timestamp::MAX);
        log(&format!("  stopping {node}"));
        let stopped = local_host(&["stop-node", node]).await;
        sleep(Duration::from_secs(5 + u64::from(roll / 3 % 30))).await;
        let started = local_host(&["start-node", node]).await;
        self.witness.lock().outage(node, Timestamp::now());
        stopped.and(started).map(drop)
    }

    /// Half of them by force, so that the syncer may never see the copy terminating.
    async fn delete_pod_copy(&self, roll: u16) -> Result<()> {
        let (host, labels) = (&self.tenant.host, format!("{},app!={BYSTANDER}", self.copies()));
        let mut copies = host.api.list(POD, &self.tenant.id, Filter::labels(&labels)).await?;
        copies.retain(is_healthy);
        let copy = pick(&copies, roll / 2)?;
        self.witness.lock().condemn(copy.annotation(names::UID).unwrap_or_default());
        let grace = roll.is_multiple_of(2).then_some(0);
        log(&format!("  deleting {} with the grace period {grace:?}", POD.of(copy)));
        host.api.delete(&POD.of(copy), copy.uid(), grace).await?.context("it went by itself").map(drop)
    }

    /// Tokens, Service links and reservations count as copies here.
    async fn delete_copy(&self, resource: Resource, roll: u16) -> Result<()> {
        let copies = self.tenant.host.api.list(resource, &self.tenant.id, Filter::labels(&self.copies())).await?;
        self.delete(&resource.of(pick(&copies, roll)?)).await
    }

    /// As the host's admin. The PDB must hold whether or not the host refuses.
    async fn delete_mirror(&self, roll: u16) -> Result<()> {
        let api = &self.tenant.host.api;
        let mirrors = api.list(PDB, &self.tenant.id, Filter::labels(&self.copies())).await?;
        let mirror = pick(&mirrors, roll)?;
        match api.delete(&PDB.of(mirror), mirror.uid(), None).await {
            Err(error) if error.code() == Some(403) => log(&format!("  the host keeps {}", PDB.of(mirror))),
            deleted => drop(deleted?.context("it went by itself")?),
        }
        Ok(())
    }
}
