//! What can happen to the objects of each synced kind.
//!
//! Any order of these changes has one right outcome. So nothing here changes what a pod's copy takes only at its
//! creation, or deletes what a syncer rightly never makes again, such as a bound PVC's copy.

use serde_json::{Value, json};
use sublet_core::json::{Json, merge};
use sublet_core::kinds::{ROUTES, TLS_ROUTE, cloud_identity, dns, reservation, snapshot};
use sublet_core::names::{self, HostName, TenantId, marked};
use sublet_core::plugin;
use sublet_core::resource::{
    ADMISSION_POLICY, ADMISSION_POLICY_BINDING, API_SERVICE, Address, CLUSTER_ROLE, CONFIG_MAP, DEFINITION, DEPLOYMENT,
    ENDPOINT_SLICE, ENDPOINTS, EVENT, INGRESS, INGRESS_CLASS, Key, LEASE, MUTATING_WEBHOOKS, NAMESPACE, NETWORK_POLICY,
    NODE, PDB, POD, PV, PVC, REPLICA_SET, ROLE_BINDING, RUNTIME_CLASS, Resource, SECRET, SERVICE, SERVICE_ACCOUNT,
    SERVICE_CIDR, STORAGE_CLASS,
};
use sublet_core::settings::Settings;
use sublet_core::sharing::{IMPORT, import_parcel, mirror_parcel, pack};
use sublet_core::sync::Side::{self, Host, Tenant};
use sublet_core::sync::mirror::FIXTURE;

use self::Change::{Create, Delete, Edit, Evict};

/// The host gives it to every pod, and no history has two at once.
pub const POD_IP: &str = "10.244.0.5";
pub const CAR: Resource = Resource::new("example.com/v1", "Car", "cars");
const ROAD: Resource = Resource::new("example.com/v1", "Road", "roads");
const BOAT: Resource = Resource::new("example.com/v1", "Boat", "boats");
const GRANT: Resource = Resource::new("gateway.networking.k8s.io/v1beta1", "ReferenceGrant", "referencegrants");

/// Given the number of a change in its history, so that no two write the same.
type Fields = fn(usize) -> Value;

#[derive(Clone)]
pub enum Change {
    /// In place of any object of that name.
    Create(Side, Address, Fields),
    /// If the object exists.
    Edit(Side, Address, Fields),
    Delete(Side, Address),
    /// The tenant's pod ends. If it has started, that begins on the host.
    Evict(Key),
}

/// A kind's name, and its changes. The first gives a syncer something to write.
pub type Story = (&'static str, Vec<Change>);

fn id() -> TenantId {
    TenantId::of(&Key::new("team", "dev"))
}

/// With every feature that adds a kind.
pub fn settings() -> Settings {
    let served = |resource: Resource, namespaced: bool| {
        let Resource { api_version, kind, plural } = resource;
        json!({"apiVersion": api_version, "kind": kind, "plural": plural, "namespaced": namespaced})
    };
    let creates = ["ConfigMap", "Secret", "Service"].map(|kind| json!({"kind": kind}));
    let references = json!([{"path": "spec.key", "kind": "Secret"}]);
    let cars = json!({"name": "cars.example.com", "references": references, "creates": creates});
    let resources = json!([
        {"served": served(CAR, true), "grant": cars},
        {"served": served(ROAD, false), "grant": {"name": "roads.example.com", "mirror": {}}},
    ]);
    let mut all = json!(Settings { id: id(), isolation: Some(<_>::default()), ..Settings::default() });
    let features = json!({
        "namespace_uid": "workloads",
        "api_address": "10.96.0.7",
        "minor": 35,
        "host_minor": 35,
        "nodes": {"own_nodes": true, "show": "All"},
        "gateways": [{"namespace": "edge", "name": "public"}],
        "endpoint_ranges": ["192.0.2.0/24"],
        "plugins": {"notes": []},
        "cloud_identity": {},
        "device_classes": [{"name": "gpu.example.com"}],
        "pod_groups": true,
        "sharing": {"resources": resources, "retired": [served(BOAT, true)]},
    });
    merge(&mut all, &features);
    serde_json::from_value(all).unwrap()
}

fn shop(name: &str) -> Key {
    Key::new("shop", name)
}

fn on_host(resource: Resource, name: &str) -> Address {
    resource.at(id().as_str(), name)
}

pub fn copy_of(resource: Resource, key: &Key) -> Address {
    on_host(resource, HostName::of(key).as_str())
}

fn version(number: usize) -> String {
    format!("v{number}")
}

fn labelled(number: usize) -> Value {
    json!({"metadata": {"labels": {"version": version(number)}}})
}

fn crd(number: usize) -> Value {
    json!({"spec": {"names": {"shortNames": [version(number)]}, "versions": [{"name": "v1", "served": true}]}})
}

/// As the tenant's webhook has the host allocate it.
fn reserved(key: &Key, cluster_ip: &str) -> Value {
    let service = SERVICE.keyed(key).object(json!({"spec": {"clusterIP": cluster_ip}}));
    reservation::for_address(&id(), &service, &Value::Null).unwrap()
}

fn host_event(count: usize) -> Value {
    let subject = json!({"kind": "Service", "name": HostName::of(&shop("legacy")), "uid": "legacy"});
    json!({
        "involvedObject": subject,
        "type": "Normal",
        "reason": "Checked",
        "message": "all is well",
        "count": count,
        "source": {"component": "service-controller"},
        "firstTimestamp": "2026-01-01T00:00:00Z",
        "lastTimestamp": "2026-01-01T00:00:00Z",
    })
}

/// What is there from the start, and stays.
pub fn scenery() -> Vec<Change> {
    let empty: Fields = |_| json!({});
    let mut scenery = vec![
        Create(Tenant, NAMESPACE.at("", "kube-system"), empty),
        Create(Tenant, NAMESPACE.at("", "shop"), empty),
        Create(Tenant, SERVICE_ACCOUNT.at("shop", "default"), empty),
        Create(Tenant, REPLICA_SET.at("shop", "web"), |_| json!({"metadata": {"uid": "set"}})),
        Create(
            Tenant,
            SERVICE.at("shop", "legacy"),
            |_| json!({"spec": {"type": "ClusterIP", "clusterIP": "10.97.0.3", "ports": [{"port": 80}]}}),
        ),
        // It stays, since a PV is Released only if a syncer saw its PVC.
        Create(Tenant, PVC.at("shop", "reports"), |_| {
            let mut fields = pvc(1);
            merge(&mut fields, &json!({"spec": {"storageClassName": "manual", "volumeName": "reports"}}));
            fields
        }),
        Create(Tenant, ROUTES[0].at("shop", "granted"), |_| {
            let rule = json!({"backendRefs": [{"namespace": "default", "name": "other"}]});
            json!({"spec": {"parentRefs": [{"namespace": "edge", "name": "public"}], "rules": [rule]}})
        }),
        Create(Host, NAMESPACE.at("", id().as_str()), |_| json!({"metadata": {"uid": "workloads"}})),
        Create(Host, on_host(CONFIG_MAP, names::REPORT), empty),
        Create(Host, on_host(ROLE_BINDING, cloud_identity::GRANT), empty),
        Create(Host, NODE.at("", "node1"), labelled),
        Create(Host, INGRESS_CLASS.at("", "nginx"), |_| json!({"spec": {"controller": "k8s.io/ingress-nginx"}})),
        Create(Host, copy_of(SERVICE, &dns::key()), |_| reserved(&dns::key(), "10.97.0.53")),
        Create(Host, copy_of(SERVICE, &shop("legacy")), |_| {
            let mut copy = reserved(&shop("legacy"), "10.97.0.3");
            copy.set("metadata.uid", "legacy");
            copy
        }),
        Create(Host, on_host(EVENT, "checked"), host_event),
    ];
    for resource in [ROUTES[1], TLS_ROUTE, snapshot::SNAPSHOT, ROAD] {
        scenery.push(Create(Host, definition_of(resource), crd));
    }
    scenery
}

fn definition_of(resource: Resource) -> Address {
    DEFINITION.at("", &format!("{}.{}", resource.plural, resource.group()))
}

fn life(side: Side, address: Address, fields: Fields) -> Vec<Change> {
    vec![Create(side, address.clone(), fields), Edit(side, address.clone(), fields), Delete(side, address)]
}

/// The life of a tenant's object, and the loss of its copy.
fn copied(resource: Resource, name: &str, fields: Fields) -> Story {
    let mut changes = life(Tenant, resource.keyed(&shop(name)), fields);
    changes.push(Delete(Host, copy_of(resource, &shop(name))));
    (resource.kind, changes)
}

/// The life of a host object, and the loss of its mirror.
fn mirrored(resource: Resource, name: &str, fields: Fields) -> Story {
    let mut changes = life(Host, resource.at("", name), fields);
    changes.push(Delete(Tenant, resource.at("", name)));
    (resource.kind, changes)
}

/// The mirror of a CRD is never deleted, so here the CRD is not either.
fn defined(resource: Resource) -> Vec<Change> {
    let address = definition_of(resource);
    vec![Create(Host, address.clone(), crd), Edit(Host, address.clone(), crd), Delete(Tenant, address)]
}

fn and((kind, mut changes): Story, more: Vec<Change>) -> Story {
    changes.extend(more);
    (kind, changes)
}

fn lost(kind: &'static str, addresses: Vec<Address>) -> Story {
    (kind, addresses.into_iter().map(|address| Delete(Tenant, address)).collect())
}

pub fn all() -> Vec<Story> {
    [workloads(), network(), of_the_host(), fixtures(), shared(), devices()].concat()
}

fn devices() -> Vec<Story> {
    use sublet_core::resource::{DEVICE_CLASS, POD_GROUP, RESOURCE_CLAIM, RESOURCE_SLICE};
    vec![
        copied(RESOURCE_CLAIM, "gpu", |number| {
            let request = json!({"name": version(number), "exactly": {"deviceClassName": "gpu.example.com"}});
            json!({"spec": {"devices": {"requests": [request]}}})
        }),
        copied(POD_GROUP, "gang", |number| json!({"spec": {"schedulingPolicy": {"gang": {"minCount": number}}}})),
        mirrored(DEVICE_CLASS, "gpu.example.com", |number| json!({"spec": {"extendedResourceName": version(number)}})),
        mirrored(
            RESOURCE_SLICE,
            "gpus",
            |number| json!({"spec": {"driver": "gpu.example.com", "nodeName": "node1", "pool": {"generation": number}}}),
        ),
    ]
}

fn pod(number: usize) -> Value {
    let sources = json!([{"configMapRef": {"name": "web"}}, {"secretRef": {"name": "web"}}]);
    json!({
        "metadata": {
            "labels": {"app": "web", "version": version(number)},
            "ownerReferences": [REPLICA_SET.owner("web", "set", true)],
        },
        "spec": {
            "schedulerName": "default-scheduler",
            "serviceAccountName": "default",
            "dnsPolicy": "ClusterFirst",
            "containers": [{"name": "main", "image": "app", "envFrom": sources}],
            "volumes": [{"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}],
        },
    })
}

fn pvc(size: usize) -> Value {
    json!({"spec": {"storageClassName": "fast", "resources": {"requests": {"storage": format!("{size}Gi")}}}})
}

fn own_pv(number: usize) -> Value {
    let spec = json!({
        "storageClassName": "manual",
        "accessModes": ["ReadWriteMany"],
        "capacity": {"storage": "2Gi"},
        "nfs": {"server": "nfs.test", "path": "/reports"},
    });
    let mut fields = labelled(number);
    fields.set("spec", spec);
    fields
}

fn workloads() -> Vec<Story> {
    let links = on_host(CONFIG_MAP, HostName::beside(&shop("services"), "links").as_str());
    let account = SERVICE_ACCOUNT.at("shop", "cloud");
    vec![
        and(
            ("Pod", life(Tenant, POD.at("shop", "web"), pod)),
            vec![Evict(shop("web")), Edit(Tenant, NAMESPACE.at("", "shop"), labelled)],
        ),
        copied(CONFIG_MAP, "web", |number| json!({"data": {version(number): "a"}})),
        copied(SECRET, "web", |number| json!({"type": "Opaque", "data": {version(number): "Yg=="}})),
        ("ServiceLinks", vec![Delete(Host, links)]),
        copied(
            PDB,
            "web",
            |number| json!({"spec": {"minAvailable": number, "selector": {"matchLabels": {"app": "web"}}}}),
        ),
        ("PersistentVolumeClaim", life(Tenant, PVC.at("shop", "data"), pvc)),
        ("PersistentVolume", life(Tenant, PVC.at("shop", "logs"), pvc)),
        ("PersistentVolume", life(Tenant, PV.at("", "reports"), own_pv)),
        (
            "VolumeSnapshot",
            life(Tenant, snapshot::SNAPSHOT.at("shop", "data"), |number| {
                let mut fields = labelled(number);
                fields.set("spec.source.persistentVolumeClaimName", "data");
                fields
            }),
        ),
        (
            "ServiceAccount",
            vec![
                Create(Tenant, account.clone(), |_| cloud_account("true")),
                Edit(Tenant, account.clone(), |_| cloud_account("false")),
                Delete(Tenant, account),
                Delete(Host, on_host(SERVICE_ACCOUNT, "shop.cloud")),
            ],
        ),
    ]
}

fn cloud_account(has_identity: &str) -> Value {
    json!({"metadata": {"annotations": {"sublet.dev/cloud-identity": has_identity}}})
}

fn service(type_: &str, cluster_ip: &str, port: usize) -> Value {
    json!({"spec": {
        "type": type_,
        "clusterIP": cluster_ip,
        "clusterIPs": [cluster_ip],
        "selector": {"app": "web"},
        "ports": [{"port": port, "targetPort": 80, "protocol": "TCP"}],
    }})
}

fn route(number: usize) -> Value {
    json!({"spec": {
        "hostnames": [format!("v{number}.test")],
        "parentRefs": [{"namespace": "edge", "name": "public"}],
        "rules": [{"backendRefs": [{"name": "web", "port": 80}]}],
    }})
}

/// The NetworkPolicies beside the copy of the Service `shop/public`.
pub fn openings() -> [Address; 2] {
    ["exposed", "exposed/web"].map(|role| on_host(NETWORK_POLICY, HostName::beside(&shop("public"), role).as_str()))
}

fn network() -> Vec<Story> {
    let (_, exposed) = copied(SERVICE, "public", |number| service("LoadBalancer", "10.97.0.2", number));
    let grant = life(
        Tenant,
        GRANT.at("default", "routes"),
        |_| json!({"spec": {"from": [{"kind": "HTTPRoute", "namespace": "shop"}], "to": [{"kind": "Service"}]}}),
    );
    vec![
        copied(SERVICE, "web", |number| service("ClusterIP", "10.97.0.1", number)),
        and(("Exposure", exposed), openings().map(|policy| Delete(Host, policy)).into()),
        copied(ENDPOINT_SLICE, "legacy", |number| {
            json!({
                "metadata": {"labels": {names::SERVICE_NAME: "legacy"}},
                "addressType": "IPv4",
                "endpoints": [{"addresses": ["192.0.2.7"]}, {"addresses": [POD_IP]}],
                "ports": [{"port": number}],
            })
        }),
        copied(NETWORK_POLICY, "web", |number| {
            let (pods, rule) =
                (json!({"matchLabels": {"app": "web"}}), json!({"ports": [{"port": 80}, {"port": number}]}));
            json!({"spec": {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": [rule]}})
        }),
        copied(INGRESS, "web", |number| {
            let path = json!({"path": "/", "backend": {"service": {"name": "web", "port": {"number": 80}}}});
            let rule = json!({"host": format!("v{number}.test"), "http": {"paths": [path]}});
            json!({"spec": {"ingressClassName": "nginx", "tls": [{"secretName": "web"}], "rules": [rule]}})
        }),
        and(copied(ROUTES[0], "web", route), grant),
        copied(ROUTES[1], "web", route),
        copied(TLS_ROUTE, "web", route),
    ]
}

fn of_the_host() -> Vec<Story> {
    let overlay =
        Edit(Tenant, NODE.at("", "node1"), |number| json!({"metadata": {"labels": {"team": version(number)}}}));
    vec![
        and(mirrored(NODE, "node2", labelled), vec![overlay]),
        mirrored(STORAGE_CLASS, "fast", |number| json!({"provisioner": version(number)})),
        mirrored(INGRESS_CLASS, "other", |number| json!({"spec": {"controller": version(number)}})),
        mirrored(RUNTIME_CLASS, "sandbox", |number| json!({"handler": version(number)})),
        mirrored(SERVICE_CIDR, "more", |number| json!({"spec": {"cidrs": [format!("fd00:{number}::/108")]}})),
        mirrored(snapshot::CLASS, "fast", |number| json!({"driver": version(number), "deletionPolicy": "Delete"})),
        mirrored(API_SERVICE, "v1beta1.metrics.k8s.io", labelled),
        ("CustomResourceDefinition", defined(ROUTES[0])),
        ("Event", vec![Edit(Host, on_host(EVENT, "checked"), host_event)]),
    ]
}

fn fixtures() -> Vec<Story> {
    let of_no_plugin = Create(
        Tenant,
        CLUSTER_ROLE.at("", &plugin::user("gone")),
        |_| json!({"metadata": {"labels": {FIXTURE: "true"}}}),
    );
    let coredns = Key::new("kube-system", "coredns");
    vec![
        lost("FirstNamespace", vec![SERVICE_ACCOUNT.at("default", "default")]),
        lost("KubernetesService", vec![SERVICE.at("default", "kubernetes"), ENDPOINTS.at("default", "kubernetes")]),
        lost("Admission", vec![MUTATING_WEBHOOKS.at("", "sublet"), ADMISSION_POLICY.at("", "sublet-pods")]),
        and(
            lost(
                "Writes",
                vec![ADMISSION_POLICY.at("", "sublet-mirrors"), ADMISSION_POLICY_BINDING.at("", "sublet-classes")],
            ),
            life(Tenant, STORAGE_CLASS.at("", "own"), |number| json!({"provisioner": version(number)})),
        ),
        lost("DNS", vec![SERVICE.keyed(&dns::key()), DEPLOYMENT.keyed(&coredns), CONFIG_MAP.keyed(&coredns)]),
        lost("Lease", vec![LEASE.at("kube-node-lease", "node1")]),
        and(lost("PluginRights", vec![CLUSTER_ROLE.at("", &plugin::user("notes"))]), vec![of_no_plugin]),
    ]
}

/// As the operator leaves a host object in a parcel.
fn shown(name: &str, mut fields: Value) -> Value {
    fields.set("metadata.name", name);
    marked(fields, &json!({"metadata": {"uid": name}}))
}

fn roads(number: usize) -> Value {
    let road = |name: &str| shown(name, json!({"spec": {"lanes": number}}));
    pack(&json!([road("main"), road(&version(number))]))
}

fn shared() -> Vec<Story> {
    let import = on_host(SECRET, import_parcel(CONFIG_MAP, &shop("offered")).as_str());
    let imported = life(Host, import, |number| {
        let mut parcel = pack(&shown("offered", json!({"data": {"version": version(number)}})));
        parcel.set_annotation(IMPORT, "shop/offered");
        parcel
    });
    let parcel = on_host(SECRET, mirror_parcel(&settings().sharing.resources[1]).as_str());
    let no_longer_shared = Create(
        Tenant,
        BOAT.at("shop", "ferry"),
        |number| json!({"metadata": {"finalizers": ["sublet.dev/copy", format!("example.com/v{number}")]}}),
    );
    vec![
        and(("Import", imported), vec![Delete(Tenant, CONFIG_MAP.at("shop", "offered"))]),
        ("SharedDefinition", defined(CAR)),
        copied(CAR, "van", |number| json!({"spec": {"key": "web", "model": version(number)}})),
        lost("CreatedConfigMap", vec![CONFIG_MAP.at("shop", "van")]),
        lost("CreatedSecret", vec![SECRET.at("shop", "van")]),
        lost("CreatedService", vec![SERVICE.at("shop", "van")]),
        (
            "Road",
            vec![Create(Host, parcel.clone(), roads), Edit(Host, parcel, roads), Delete(Tenant, ROAD.at("", "main"))],
        ),
        ("Boat", vec![no_longer_shared]),
    ]
}
