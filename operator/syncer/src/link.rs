//! Both sides of one tenant.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use sublet_core::settings::Settings;
use sublet_core::sync::Side;
use sublet_runtime::api::{Api, Credentials};
use sublet_runtime::cache::Cache;

use crate::meter::Meter;
use crate::plugins::Plugins;

pub struct Link {
    pub settings: Settings,
    pub tenant: Api,
    pub host: Api,
    pub plugins: Arc<Plugins>,
    /// For the engine.
    pub requests: Meter,
    /// For what the tenant's API server calls, so that logs and exec work while the engine is busy.
    pub calls: Meter,
    /// For the kubelets' statistics, so that a busy scraper stops neither of those.
    pub scrapes: Meter,
    /// The engine's cache of the tenant's pods, indexed by node. A standby has none.
    pub pods: Mutex<Weak<Cache>>,
    /// The operator, with this syncer's bearer token for it.
    pub operator: OnceLock<(Api, String)>,
    /// For the control plane's other programs.
    pub credentials: OnceLock<Credentials>,
}

impl Link {
    pub fn new(settings: Settings, tenant: Api, host: Api, paused: bool) -> Self {
        let (plugins, limits) = (Plugins::new(&settings, paused), settings.bounds.limits);
        let [requests, calls, scrapes] = [limits.requests_per_second; 3].map(Meter::new);
        let (operator, credentials) = (OnceLock::new(), OnceLock::new());
        Self {
            settings,
            tenant,
            host,
            plugins,
            requests,
            calls,
            scrapes,
            pods: Mutex::default(),
            operator,
            credentials,
        }
    }

    pub fn api(&self, side: Side) -> &Api {
        match side {
            Side::Tenant => &self.tenant,
            Side::Host => &self.host,
        }
    }
}
