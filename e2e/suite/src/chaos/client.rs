//! The run's client of the tenant, which follows the kubeconfig Secret through the rotations of the CA.

use std::sync::Arc;

use anyhow::Result;
use sublet_core::json::Json;
use sublet_core::resource::SECRET;
use sublet_runtime::api::Api;

use super::{REQUEST_DEADLINE, Stage};
use crate::Tenant;

pub struct Client {
    tenant: Arc<Tenant>,
    /// What the Secret held before `tenant` was opened.
    kubeconfig: String,
}

impl Client {
    pub async fn open(tenant: &Tenant, kubeconfig: String) -> Result<Self> {
        let opened = Box::pin(Tenant::open(&tenant.host, &tenant.address)).await?;
        Ok(Self { tenant: Arc::new(opened), kubeconfig })
    }
}

impl Stage {
    pub(super) fn client(&self) -> Arc<Tenant> {
        self.client.lock().tenant.clone()
    }

    /// The tenant's API, with [`REQUEST_DEADLINE`].
    pub(super) fn api(&self) -> Api {
        self.client().api.clone().with_limits(REQUEST_DEADLINE, 64 << 20)
    }

    pub(super) async fn follow_kubeconfig(&self) -> Result<()> {
        let key = &self.tenant.address.key;
        let secret = self.tenant.host.get(&SECRET.at(&key.namespace, &format!("{}-kubeconfig", key.name))).await?;
        let kubeconfig = secret.text("data.value");
        let has_changed = self.client.lock().kubeconfig != kubeconfig;
        if has_changed {
            let client = Client::open(&self.tenant, kubeconfig.to_owned()).await?;
            *self.client.lock() = client;
        }
        Ok(())
    }
}
