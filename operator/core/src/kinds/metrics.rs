//! The metrics API, which the syncer serves from the host's, and that of [`super::component_metrics`].

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ServiceSpec;
use k8s_openapi::api::rbac::v1::ClusterRole;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIResource, APIResourceList};
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::{APIServiceSpec, ServiceReference};
use serde_json::{Value, json};

use super::component_metrics::{GROUP, VERSION};
use crate::access;
use crate::json::Json;
use crate::pod_spec::{default, strings};
use crate::resource::{API_SERVICE, CLUSTER_ROLE, Key, NODE_METRICS, POD_METRICS, SERVICE};
use crate::settings::SYNCER_PORT;
use crate::sync::{Context, Kind, Side, Watch, mirror};

/// The Service in `kube-system` under whose name the tenant's API server calls the syncer.
pub const SERVICE_NAME: &str = "sublet-metrics";
const READER: &str = "sublet:metrics-reader";

pub fn kind() -> Kind {
    let watches = [
        Watch::changes(Side::Host, API_SERVICE),
        Watch::changes(Side::Tenant, API_SERVICE),
        mirror::fixtures(CLUSTER_ROLE),
    ];
    Kind::new(API_SERVICE.kind, watches, plan).standing([Key::new("", "v1beta1.metrics.k8s.io")])
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    let address = API_SERVICE.keyed(key);
    let host = cx.get(Side::Host, &address);
    // This API has no original on the host.
    let components = (!cx.settings.components.is_empty()).then_some(Value::Null);
    let (type_, external_name) = (Some("ExternalName".into()), Some(cx.settings.syncer_name.clone()));
    let service = json!({"spec": ServiceSpec { type_, external_name, ..default() }});
    let service = components.as_ref().or(host.as_ref()).map(|original| mirror::marked(service, original));
    mirror::keep(cx, SERVICE.at("kube-system", SERVICE_NAME), service);

    let wanted = host.as_ref().map(|host| mirror::marked(api_service(cx, POD_METRICS.group(), "v1beta1"), host));
    let mirrored = mirror::keep(cx, address, wanted);
    keep_reader(cx, mirrored && host.is_some());

    let wanted = components.map(|original| mirror::marked(api_service(cx, GROUP, VERSION), &original));
    mirror::keep(cx, API_SERVICE.at("", &format!("{VERSION}.{GROUP}")), wanted);
}

fn api_service(cx: &Context<'_>, group: &str, version: &str) -> Value {
    let (namespace, name) = (Some("kube-system".into()), Some(SERVICE_NAME.into()));
    let spec = APIServiceSpec {
        group: Some(group.into()),
        version: Some(version.into()),
        group_priority_minimum: 100,
        version_priority: 100,
        service: Some(ServiceReference { namespace, name, port: Some(SYNCER_PORT.into()) }),
        ca_bundle: Some(ByteString(cx.settings.syncer_authority.clone().into())),
        ..default()
    };
    json!({"spec": spec})
}

/// metrics-server's manifest extends `view`, and with it `edit` and `admin`, only in the cluster that it is applied to.
fn keep_reader(cx: &mut Context<'_>, served: bool) {
    let address = CLUSTER_ROLE.at("", READER);
    if served {
        let reads = access::rule(POD_METRICS.group(), &[POD_METRICS.plural, NODE_METRICS.plural], &["get", "list"]);
        let mut role = json!(ClusterRole { rules: Some(vec![reads]), ..default() });
        role.set_label("rbac.authorization.k8s.io/aggregate-to-view", "true");
        mirror::fix(cx, address, role);
    } else if let Some(left) = cx.get(Side::Tenant, &address).filter(|left| !left.is_terminating()) {
        cx.delete(Side::Tenant, CLUSTER_ROLE, &left, None);
    }
}

/// Answered without the host, so that an outage of its metrics server fails no discovery in the tenant.
pub fn discovery() -> Value {
    let resources = [(NODE_METRICS, false), (POD_METRICS, true)].map(|(resource, namespaced)| APIResource {
        name: resource.plural.into(),
        kind: resource.kind.into(),
        namespaced,
        verbs: strings(&["get", "list"]),
        ..default()
    });
    json!(APIResourceList { group_version: POD_METRICS.api_version.into(), resources: resources.into() })
}

/// The host's metrics, with the name and labels of the tenant's pod or node.
pub fn restate(figures: &Value, subject: &Value) -> Value {
    let mut restated = figures.clone();
    restated.set("metadata", subject["metadata"].pick(&["name", "namespace", "labels", "creationTimestamp"]));
    restated
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::World;

    #[test]
    fn the_role_view_reads_metrics_for_as_long_as_the_host_serves_them() {
        let (mut world, address) = (World::new(), API_SERVICE.at("", "v1beta1.metrics.k8s.io"));
        assert!(world.writes(&kind(), &address.key).is_empty());

        world.put(Side::Host, &address, json!({}));
        world.create_planned(&kind(), &address.key);
        let role = &world.objects[&(Side::Tenant, CLUSTER_ROLE.at("", READER))];
        assert_eq!(role.label("rbac.authorization.k8s.io/aggregate-to-view"), Some("true"));
        let reads = json!({"apiGroups": ["metrics.k8s.io"], "resources": ["pods", "nodes"], "verbs": ["get", "list"]});
        assert_eq!(role["rules"], json!([reads]));
        assert!(world.writes(&kind(), &address.key).is_empty());

        world.objects.remove(&(Side::Host, address.clone()));
        let deleted = ["tenant delete Service", "tenant delete APIService", "tenant delete ClusterRole"];
        assert_eq!(world.writes(&kind(), &address.key), deleted);
    }
}
