//! The aggregated API through which a tenant reads the metrics of its etcd, controller manager and scheduler.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIResource, APIResourceList};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::pod_spec::{default, strings};

pub const GROUP: &str = "metrics.sublet.dev";
pub const VERSION: &str = "v1alpha1";
pub const PLURAL: &str = "components";

/// One program of one replica of the control plane.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Component {
    /// Such as `etcd-0`.
    pub name: String,
    /// Of its pod, in the host's DNS.
    pub hostname: String,
    pub port: u16,
    pub has_tls: bool,
}

/// Only the subresource, so that `kubectl get components` still means the tenant's own CRD of that name.
pub fn discovery() -> Value {
    let (name, verbs) = (format!("{PLURAL}/metrics"), strings(&["get"]));
    let resources = vec![APIResource { name, kind: "Component".into(), verbs, ..default() }];
    json!(APIResourceList { group_version: format!("{GROUP}/{VERSION}"), resources })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::metrics::kind;
    use crate::testing::World;

    #[test]
    fn the_api_is_registered_for_as_long_as_the_tenant_asks() {
        let (mut world, key) = (World::new(), kind().standing[0].clone());
        assert!(world.writes(&kind(), &key).is_empty());

        let etcd = Component { name: "etcd-0".into(), hostname: "dev-0".into(), port: 2381, has_tls: false };
        world.settings.components = vec![etcd];
        assert_eq!(world.writes(&kind(), &key), ["tenant create Service", "tenant create APIService"]);
        world.create_planned(&kind(), &key);

        world.settings.components.clear();
        assert_eq!(world.writes(&kind(), &key), ["tenant delete Service", "tenant delete APIService"]);
    }
}
