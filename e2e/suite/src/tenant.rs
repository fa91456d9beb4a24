//! A VirtualCluster under test.

use std::ops::Deref;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::{self, HostName, TenantId};
use sublet_core::resource::{Address, Key, NAMESPACE, POD, Resource, SECRET, SERVICE, VIRTUAL_CLUSTER};
use sublet_runtime::api::Filter;

use crate::cluster::discard;
use crate::{Cluster, LABEL, OPERATOR_NAMESPACE, eventually, unique};

/// The host namespace of the suite's VirtualClusters.
const HOME: &str = "e2e-tenants";

/// Dereferences to the tenant's own API.
pub struct Tenant {
    cluster: Cluster,
    pub host: Cluster,
    /// The VirtualCluster on the host.
    pub address: Address,
    /// The name of the workload namespace, and of the syncer's Deployment.
    pub id: String,
    temporary: bool,
}

impl Deref for Tenant {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        if self.temporary {
            discard(&self.host, &self.address);
        }
    }
}

impl Tenant {
    /// The Ready tenant, with no spec, that tests share. A test keeps to its own [`crate::Space`] in it.
    pub async fn shared() -> Result<Self> {
        Self::shared_as("shared", json!({})).await
    }

    /// A Ready tenant that is shared by all tests that give this name, and so this spec.
    pub async fn shared_as(name: &str, spec: Value) -> Result<Self> {
        let host = Cluster::host().await?;
        let tenant = Self::open(&host, &Self::request(&host, name, spec).await?).await?;
        tenant.until_ready().await?;
        Ok(tenant)
    }

    /// A Ready tenant for one test, deleted when the result is dropped. Processor time is what the suite lacks.
    pub async fn own(prefix: &str, mut spec: Value) -> Result<Self> {
        spec.set("controlPlane.optimizeFor", "Speed");
        Self::own_untuned(prefix, spec).await
    }

    /// [`Self::own`], with nothing added to the spec.
    pub async fn own_untuned(prefix: &str, spec: Value) -> Result<Self> {
        let host = Cluster::host().await?;
        let mut tenant = Self::open(&host, &Self::request(&host, &unique(prefix), spec).await?).await?;
        tenant.temporary = true;
        tenant.until_ready().await?;
        Ok(tenant)
    }

    /// Creates a VirtualCluster unless it exists, and waits for nothing.
    pub async fn request(host: &Cluster, name: &str, spec: Value) -> Result<Address> {
        let address = VIRTUAL_CLUSTER.at(HOME, name);
        let labelled = json!({"metadata": {"labels": {LABEL: "true"}}});
        host.create_if_absent(&NAMESPACE.at("", HOME), labelled).await?;
        host.create_if_absent(&address, json!({"spec": spec})).await?;
        Ok(address)
    }

    /// Connects as soon as the kubeconfig exists. The API may not answer yet.
    pub async fn open(host: &Cluster, address: &Address) -> Result<Self> {
        let Key { namespace, name } = &address.key;
        let secret = host.until(&SECRET.at(namespace, &format!("{name}-kubeconfig")), "exists", |_| true).await?;
        Self::with_kubeconfig(host, address, &secret).await
    }

    /// Connects with the kubeconfig of a claim, which must be Ready.
    pub async fn of_claim(host: &Cluster, claim: &Value) -> Result<Self> {
        ensure!(claim.is_condition_true("Ready"), "the claim has the status {}", claim["status"]);
        let secret = host.get(&SECRET.at(claim.namespace(), &format!("{}-kubeconfig", claim.name()))).await?;
        let address = VIRTUAL_CLUSTER.at(claim.namespace(), claim.text("status.virtualClusterName"));
        Self::with_kubeconfig(host, &address, &secret).await
    }

    async fn with_kubeconfig(host: &Cluster, address: &Address, secret: &Value) -> Result<Self> {
        let Key { namespace, name } = &address.key;
        let service = host.until(&SERVICE.at(namespace, name), "exists", |_| true).await?;
        // This process can reach the host's Service addresses, but not its DNS.
        let kubeconfig = String::from_utf8(BASE64_STANDARD.decode(secret.text("data.value"))?)?.replace(
            &format!("https://{name}.{namespace}.svc"),
            &format!("https://{}", service.text("spec.clusterIP")),
        );
        let directory = std::env::temp_dir().join("sublet-e2e");
        std::fs::create_dir_all(&directory)?;
        let path = directory.join(unique(name));
        std::fs::write(&path, kubeconfig)?;
        let (cluster, id) = (Cluster::open(&path).await?, TenantId::of(&address.key).to_string());
        Ok(Self { cluster, host: host.clone(), address: address.clone(), id, temporary: false })
    }

    /// Merges `changes` into the VirtualCluster's spec.
    pub async fn edit(&self, changes: Value) -> Result<Value> {
        Ok(self.host.api.merge(&self.address, &json!({"spec": changes})).await?)
    }

    /// Waits until the VirtualCluster is Ready at its current generation, and returns it.
    pub async fn until_ready(&self) -> Result<Value> {
        let current = |cluster: &Value| cluster.at("status.observedGeneration") == cluster.at("metadata.generation");
        self.host
            .until(&self.address, "is Ready", |cluster| current(cluster) && cluster.is_condition_true("Ready"))
            .await
    }

    /// Waits until the VirtualCluster's condition of this type has this reason, and returns the condition.
    pub async fn until_condition(&self, kind: &str, reason: &str) -> Result<Value> {
        self.host.until_reason(&self.address, kind, reason).await
    }

    /// Where on the host the copy of a tenant's object is.
    pub fn copy_address(&self, resource: Resource, original: &Value) -> Address {
        resource.at(&self.id, HostName::of(&Key::of(original)).as_str())
    }

    /// Waits for the host's copy of a tenant's object.
    pub async fn copy(&self, resource: Resource, original: &Value) -> Result<Value> {
        let ours = |copy: &Value| copy.annotation(names::UID) == Some(original.uid());
        self.host.until(&self.copy_address(resource, original), "is the copy", ours).await
    }

    pub fn control_plane_address(&self) -> Address {
        POD.at(&self.address.key.namespace, &format!("{}-0", self.address.key.name))
    }

    /// Waits for the tenant's one running syncer pod on the host.
    pub async fn syncer_pod(&self) -> Result<Value> {
        let labels = format!("{}={},{}=syncer", names::TENANT, self.id, names::COMPONENT);
        eventually("one syncer runs", async || {
            let mut pods = self.host.api.list(POD, OPERATOR_NAMESPACE, Filter::labels(&labels)).await?;
            pods.retain(|pod| pod.is_condition_true("Ready") && !pod.is_terminating());
            ensure!(pods.len() == 1, "{} do", pods.len());
            Ok(pods.remove(0))
        })
        .await
    }
}
