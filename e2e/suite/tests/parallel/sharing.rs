//! Custom resources, imports, exports and admin rules, in one tenant whose class joins the samples' grants.
//!
//! Neither cert-manager nor a router runs on the local host, so the test reads and writes what they would.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::FutureExt;
use futures::future::join_all;
use sublet_core::json::merge;
use sublet_e2e::prelude::*;

use crate::support::{copy_name, create_for, ephemeral, refusal, until_answer, web_service};

const CERTIFICATE: Resource = Resource::new("cert-manager.io/v1", "Certificate", "certificates");
const ISSUER: Resource = Resource::new("cert-manager.io/v1", "ClusterIssuer", "clusterissuers");
const ROUTE: Resource = Resource::new("route.openshift.io/v1", "Route", "routes");
const SAMPLES: [&str; 3] = [
    include_str!("../../../../config/samples/admin-rules.yaml"),
    include_str!("../../../../config/samples/cert-manager.yaml"),
    include_str!("../../../../config/samples/openshift-routes.yaml"),
];
const CONDITION: &str = "SharingReady";

struct Scene {
    tenant: Tenant,
    space: Space,
    /// On the host.
    garage: Space,
    /// In a group of this run's own, so that the host lacks it at first.
    cars: Resource,
}

fn crd_name(resource: Resource) -> String {
    format!("{}.{}", resource.plural, resource.group())
}

fn entries(resources: &[Resource]) -> Value {
    resources.iter().map(|resource| json!({"name": crd_name(*resource)})).collect()
}

fn definition(resource: Resource) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({"spec": {
        "group": resource.group(),
        "scope": if resource == ISSUER { "Cluster" } else { "Namespaced" },
        "names": {"kind": resource.kind, "plural": resource.plural},
        "versions": [{"name": "v1", "served": true, "storage": true, "subresources": {"status": {}}, "schema": schema}],
    }})
}

async fn on_host(garage: &Space, address: &Address, fields: Value) -> Result<Value> {
    create_for(&garage.cluster, &garage.name, address, fields).await
}

fn holds(secret: &Value, key: &str, text: &str) -> bool {
    secret["data"][key] == BASE64_STANDARD.encode(text)
}

/// Applies the samples' policies, and returns what their classes grant.
async fn apply_samples(garage: &Space) -> Result<Value> {
    let mut sync = json!({"namespaceLabels": {}});
    for sample in SAMPLES {
        for object in serde_saphyr::from_multiple::<Value>(sample)? {
            for resource in [ADMISSION_POLICY, ADMISSION_POLICY_BINDING] {
                if object["kind"] == resource.kind {
                    on_host(garage, &resource.of(&object), object.clone()).await?;
                }
            }
            for (field, granted) in object.entries("spec.sync") {
                match granted.as_array() {
                    Some(items) => items.iter().for_each(|item| sync.push(field, item.clone())),
                    None => merge(&mut sync[field], granted),
                }
            }
        }
    }
    Ok(sync)
}

/// Runs the Cars' controller, which also serves its host name behind the Service `web`.
async fn start_controller(garage: &Space, cars: Resource) -> Result<()> {
    let rules = json!([
        {"apiGroups": [cars.group()], "resources": ["cars", "cars/status"], "verbs": ["list", "patch"]},
        {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get", "create", "patch"]},
    ]);
    let binding = json!({
        "roleRef": {"apiGroup": CLUSTER_ROLE.group(), "kind": CLUSTER_ROLE.kind, "name": garage.name},
        "subjects": [{"kind": "ServiceAccount", "namespace": garage.name, "name": "default"}],
    });
    on_host(garage, &CLUSTER_ROLE.at("", &garage.name), json!({"rules": rules})).await?;
    on_host(garage, &CLUSTER_ROLE_BINDING.at("", &garage.name), binding).await?;
    let script = format!("/fixture car-controller --api-version={} & {WEB}", cars.api_version);
    let changes = json!({"metadata": {"labels": {"app": "web"}}, "container": {"image": FIXTURE}});
    garage.create(POD, "mechanic", pod(&script, changes)).await?;
    garage.create(SERVICE, "web", web_service("web")).await.map(drop)
}

async fn scene() -> Result<Scene> {
    let garage = Cluster::host().await?.space("garage").await?;
    let cars = Resource::new(format!("{}.example.com/v1", garage.name).leak(), "Car", "cars");
    for resource in [CERTIFICATE, ISSUER, ROUTE] {
        on_host(&garage, &DEFINITION.at("", &crd_name(resource)), definition(resource)).await?;
    }
    start_controller(&garage, cars).await?;
    garage.create(SECRET, "pull", json!({"stringData": {"token": "first"}})).await?;
    garage.create(CONFIG_MAP, "bundle", json!({"data": {"ca.crt": "ours"}})).await?;

    let mut sync = apply_samples(&garage).await?;
    let grant = json!({
        "name": crd_name(cars),
        "references": [{"kind": "Secret", "path": "spec.keyRef.name"}],
        "creates": [{"kind": "Secret", "path": "spec.papersSecret"}],
    });
    sync.push("customResources", grant);
    sync.set("allowExports", true);
    let mut asked = json!({"customResources": entries(&[cars, CERTIFICATE, ISSUER, ROUTE])});
    for (kind, name) in [("Secret", "pull"), ("ConfigMap", "bundle"), ("Service", "web")] {
        sync.push("imports", json!({"name": name, "kind": kind, "from": {"namespace": garage.name, "name": name}}));
        asked.push("imports", json!({"name": name, "to": {"namespace": "shop", "name": format!("hosts-{name}")}}));
    }
    asked.push("exports", json!({"name": garage.name, "from": {"namespace": "shop", "name": "web"}}));
    let mut spec = ephemeral();
    merge(&mut spec, &json!({"className": garage.cluster.class(json!({"sync": sync})).await?, "sync": asked}));
    let tenant = Tenant::own("sharing", spec).await?;
    Ok(Scene { space: tenant.space_named("shop").await?, tenant, garage, cars })
}

impl Scene {
    fn site(&self) -> String {
        format!("shop.{}.{}.example.com", self.tenant.address.key.name, self.tenant.address.key.namespace)
    }

    async fn until_served(&self, resource: Resource) -> Result<()> {
        eventually(&format!("the tenant serves {}", resource.plural), async || self.space.list(resource, "").await)
            .await
            .map(drop)
    }

    async fn may(&self, verb: &str, resource: Resource, namespace: &str) -> bool {
        let user = format!("--as=system:serviceaccount:{OPERATOR_NAMESPACE}:{}", self.tenant.id);
        let name = crd_name(resource);
        self.tenant.host.kubectl(&["auth", "can-i", verb, &name, "--namespace", namespace, &user]).await.is_ok()
    }
}

async fn entries_start_working_when_their_cause_goes(scene: &Scene) -> Result<()> {
    let Scene { tenant, garage, cars, .. } = scene;
    let (name, boats) = (crd_name(*cars), Resource::new(cars.api_version, "Boat", "boats"));
    let address = DEFINITION.at("", &name);
    let missing = tenant.until_condition(CONDITION, "DefinitionMissing").await?;
    ensure!(missing.text("message").contains(&name), "{missing}");

    let own = tenant.create(&address, definition(*cars)).await?;
    let refused = tenant.edit(json!({"sync": {"customResources": entries(&[boats, *cars])}})).await.err();
    ensure!(refused.as_ref().is_some_and(|error| error.to_string().contains(&crd_name(boats))), "{refused:?}");
    tenant.until_ready().await?;

    on_host(garage, &address, definition(*cars)).await?;
    tenant.until_condition(CONDITION, "Conflict").await?;
    tenant.api.delete(&address, own.uid(), None).await?;
    let served = |found: &Value| found.label(names::MIRROR).is_some() && found.is_condition_true("Established");
    tenant.until(&address, "is the host's", served).await?;
    tenant.until_condition(CONDITION, "Ready").await?;

    tenant.host.api.merge(&address, &json!({"spec": {"names": {"shortNames": ["auto"]}}})).await?;
    tenant.until(&address, "follows the host's", |found| found.has("spec.names.shortNames")).await?;
    ensure!(scene.may("create", *cars, &tenant.id).await, "the syncer cannot make Cars");
    ensure!(!scene.may("list", *cars, &garage.name).await, "the syncer can read the host's Cars");
    ensure!(!scene.may("list", ISSUER, &tenant.id).await, "the syncer can read what is only mirrored");
    Ok(())
}

fn car(papers: &str) -> Value {
    json!({"spec": {"colour": "red", "keyRef": {"name": "key"}, "papersSecret": papers}})
}

async fn a_car_is_served_by_the_hosts_controller(scene: &Scene) -> Result<()> {
    let Scene { tenant, space, garage, cars } = scene;
    scene.until_served(*cars).await?;
    let key = space.create(SECRET, "key", json!({"stringData": {"key": "brass"}})).await?;
    let van = space.create(*cars, "van", car("papers")).await?;
    let copy = tenant.copy(*cars, &van).await?;
    ensure!(copy.text("spec.keyRef.name") == copy_name(&key), "{copy}");
    space.until(*cars, "van", |van| van.text("status.message") == "van is red").await?;
    let papers = space.until(SECRET, "papers", |papers| holds(papers, "key", "brass")).await?;
    space.merge(*cars, "van", json!({"spec": {"colour": "blue"}})).await?;
    space.until(SECRET, "papers", |papers| holds(papers, "colour", "blue")).await?;
    space.until(*cars, "van", |van| van.int("status.observedGeneration") == Some(2)).await?;

    let mut foreign = car("other");
    foreign.set("spec.keyRef.namespace", garage.name.as_str());
    let reason = refusal(tenant, &space.at(*cars, "foreign"), foreign).await?;
    ensure!(reason.contains("spec.keyRef.namespace"), "{reason}");

    let (address, holding) = (cars.of(&copy), |names: Value| json!({"metadata": {"finalizers": names}}));
    tenant.host.api.merge(&address, &holding(json!(["e2e.sublet.test/scrapyard", "e2e.sublet.test/hold"]))).await?;
    space.delete(*cars, "van").await?;
    space.until(*cars, "van", |van| van.is_terminating() && van.text("status.phase") == "Scrapped").await?;
    tenant.host.api.merge(&address, &holding(Value::Null)).await?;
    tenant.until_gone(&cars.of(&van)).await?;
    tenant.until_gone(&SECRET.of(&papers)).await?;
    tenant.host.until_gone(&tenant.copy_address(SECRET, &papers)).await
}

async fn certificates_are_bounded_and_their_secrets_come_up(scene: &Scene) -> Result<()> {
    let Scene { tenant, space, garage, .. } = scene;
    let asking = |issuer: &str, name: &str| {
        let issuer = json!({"kind": "ClusterIssuer", "name": issuer});
        json!({"spec": {"secretName": "tls", "dnsNames": [name], "issuerRef": issuer}})
    };
    scene.until_served(CERTIFICATE).await?;
    let original = space.create(CERTIFICATE, "site", asking("public", &scene.site())).await?;
    let copy = tenant.copy(CERTIFICATE, &original).await?;
    let issued = json!({"type": "kubernetes.io/tls", "stringData": {"tls.crt": "signed", "tls.key": "private"}});
    tenant.host.create(&SECRET.at(&tenant.id, copy.text("spec.secretName")), issued).await?;
    space.until(SECRET, "tls", |tls| holds(tls, "tls.crt", "signed") && tls["type"] == "kubernetes.io/tls").await?;
    for (name, fields, field) in [
        ("issuer", asking("private", &scene.site()), "spec.issuerRef.name"),
        ("name", asking("public", "bank.example.com"), "spec.dnsNames"),
    ] {
        let reason = refusal(tenant, &space.at(CERTIFICATE, name), fields).await?;
        ensure!(reason.contains(field), "{reason}");
    }

    let class = INGRESS_CLASS.at("", &garage.name);
    on_host(garage, &class, json!({"spec": {"controller": "example.com/none"}})).await?;
    tenant.until(&class, "is mirrored", |_| true).await?;
    let mut ingress = crate::ingress::ingress(&garage.name);
    ingress.set_annotation("cert-manager.io/cluster-issuer", "public");
    ingress.push("spec.tls", json!({"hosts": ["bank.example.com"], "secretName": "front"}));
    let original = space.create(INGRESS, "front", ingress).await?;
    let event = space.until_event("front", "HostRefused").await?;
    ensure!(event.text("message").contains("certificates are only for names"), "{event}");
    space.merge(INGRESS, "front", json!({"spec": {"tls": [{"hosts": [scene.site()], "secretName": "front"}]}})).await?;
    let copy = tenant.copy(INGRESS, &original).await?;
    ensure!(copy.annotation("cert-manager.io/cluster-issuer") == Some("public"), "{copy}");
    Ok(())
}

async fn selected_issuers_are_mirrored_read_only(scene: &Scene) -> Result<()> {
    let Scene { tenant, garage, .. } = scene;
    let (public, private) = (ISSUER.at("", "public"), ISSUER.at("", "private"));
    let offer = |offered: &str| json!({"metadata": {"labels": {"example.com/offered": offered}}, "spec": {"ca": "a"}});
    on_host(garage, &private, offer("false")).await?;
    on_host(garage, &public, offer("true")).await?;
    tenant.host.api.merge(&public.clone().part("status"), &json!({"status": {"ready": true}})).await?;
    tenant.until(&public, "is mirrored with its status", |issuer| issuer.is("status.ready")).await?;
    ensure!(tenant.api.get(&private).await?.is_none(), "an issuer that is not offered is shown");
    tenant.api.merge(&public, &json!({"spec": {"ca": "b"}})).await?;
    tenant.until(&public, "is put back", |issuer| issuer.text("spec.ca") == "a").await?;
    tenant.host.api.merge(&public, &offer("false")).await?;
    tenant.until_gone(&public).await
}

async fn routes_and_exports_lead_to_a_service_within_the_admins_rule(scene: &Scene) -> Result<()> {
    const BALANCER: &str = "example.com/load-balancer";
    let Scene { tenant, space, garage, .. } = scene;
    let mut service = web_service("web");
    service.set_annotation(BALANCER, "world");
    let web = space.create(SERVICE, "web", service).await?;
    let event = space.until_event("web", "HostRefused").await?;
    ensure!(event.text("message").contains("is either internal or office"), "{event}");
    space.merge(SERVICE, "web", json!({"metadata": {"annotations": {BALANCER: "office"}}})).await?;
    let copy = tenant.copy(SERVICE, &web).await?;
    ensure!(copy.annotation(BALANCER) == Some("office"), "{copy}");
    let export = tenant.host.get(&SERVICE.at(&tenant.address.key.namespace, &garage.name)).await?;
    let target = format!("{}.{}.svc.cluster.local", copy.name(), tenant.id);
    ensure!(export.text("spec.externalName") == target, "{export}");

    let route = |host: &str| json!({"spec": {"host": host, "to": {"kind": "Service", "name": "web"}}});
    scene.until_served(ROUTE).await?;
    let copy = tenant.copy(ROUTE, &space.create(ROUTE, "shop", route(&scene.site())).await?).await?;
    ensure!(copy.text("spec.to.name") == copy_name(&web), "{copy}");
    let admitted = json!({"status": {"ingress": [{"host": scene.site(), "routerName": "default"}]}});
    tenant.host.api.merge(&ROUTE.of(&copy).part("status"), &admitted).await?;
    space.until(ROUTE, "shop", |route| route["status"] == admitted["status"]).await?;
    let reason = refusal(tenant, &space.at(ROUTE, "console"), route("console.example.com")).await?;
    ensure!(reason.contains("spec.host"), "{reason}");
    Ok(())
}

async fn imports_appear_and_stay_current(scene: &Scene) -> Result<()> {
    let Scene { space, garage, .. } = scene;
    space.until(SECRET, "hosts-pull", |pull| holds(pull, "token", "first")).await?;
    garage.merge(SECRET, "pull", json!({"stringData": {"token": "second"}})).await?;
    space.until(CONFIG_MAP, "hosts-bundle", |_| true).await?;
    space.merge(CONFIG_MAP, "hosts-bundle", json!({"data": {"ca.crt": "theirs"}})).await?;
    space.until(CONFIG_MAP, "hosts-bundle", |bundle| bundle["data"]["ca.crt"] == "ours").await?;
    space.run("client", pod("sleep 3600", json!({}))).await?;
    until_answer(space, "client", "hosts-web", "mechanic").await?;
    space.until(SECRET, "hosts-pull", |pull| holds(pull, "token", "second")).await.map(drop)
}

async fn removing_the_entries_deletes_no_data(scene: &Scene) -> Result<()> {
    let Scene { tenant, space, garage, cars } = scene;
    let bus = space.create(*cars, "bus", car("permit")).await?;
    space.until(SECRET, "permit", |_| true).await?;
    tenant.edit(json!({"sync": null})).await?;
    space.until(*cars, "bus", |bus| bus.items("metadata.finalizers").is_empty()).await?;
    tenant.until_gone(&space.at(SECRET, "hosts-pull")).await?;
    tenant.host.until_gone(&SERVICE.at(&tenant.address.key.namespace, &garage.name)).await?;
    tenant.host.until_gone(&ROLE.at(&tenant.id, "sublet-sharing")).await?;
    space.get(SECRET, "permit").await?;
    ensure!(!tenant.copy(*cars, &bus).await?.is_terminating(), "the copy is being deleted");
    ensure!(tenant.until_ready().await?.condition(CONDITION).is_none(), "the condition stays");
    Ok(())
}

async fn play(scene: &Scene) -> Result<()> {
    let cars = async {
        entries_start_working_when_their_cause_goes(scene).boxed_local().await?;
        a_car_is_served_by_the_hosts_controller(scene).boxed_local().await
    };
    let parts = [
        cars.boxed_local(),
        certificates_are_bounded_and_their_secrets_come_up(scene).boxed_local(),
        selected_issuers_are_mirrored_read_only(scene).boxed_local(),
        routes_and_exports_lead_to_a_service_within_the_admins_rule(scene).boxed_local(),
        imports_appear_and_stay_current(scene).boxed_local(),
    ];
    let failures: Vec<_> = join_all(parts).await.into_iter().filter_map(Result::err).collect();
    ensure!(failures.is_empty(), "{failures:#?}");
    removing_the_entries_deletes_no_data(scene).boxed_local().await
}

#[tokio::test]
#[ignore = "long"]
async fn a_tenant_shares_the_hosts_operators_and_objects_with_no_restart_of_its_control_plane() -> Result<()> {
    let scene = scene().boxed_local().await?;
    let (tenant, host) = (&scene.tenant, &scene.tenant.host);
    let before = host.get(&tenant.control_plane_address()).await?;
    let result = play(&scene).boxed_local().await;
    // The controller goes with its namespace, and its finalizers would keep the tenant's for ever.
    for car in host.api.list(scene.cars, "", Filter::ALL).await.unwrap_or_default() {
        let _ = host.api.merge(&scene.cars.of(&car), &json!({"metadata": {"finalizers": null}})).await;
    }
    result?;
    assert_eq!(host.get(&tenant.control_plane_address()).await?.uid(), before.uid());
    Ok(())
}
