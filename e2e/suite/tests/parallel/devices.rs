//! DRA and the host's other schedulers. Allocation needs no driver, so the slices are the test's, and no pod with a
//! claim starts.

use sublet_e2e::devices::{TEMPLATE, consumer, device, made_claim, one_device, until_reserved};
use sublet_e2e::placement::{HOSTNAME, idle};
use sublet_e2e::prelude::*;

use crate::support::{create_for, refusal, until_quiet, until_quota_is_free};

/// A tenant on node1 and node2. Its class offers the DeviceClass and the scheduler that are named after `home`.
struct Scene {
    tenant: Tenant,
    space: Space,
    home: Space,
}

#[tokio::test]
async fn a_tenant_gets_the_devices_and_the_scheduler_that_its_class_offers() -> Result<()> {
    let host = Cluster::host().await?;
    let home = host.space("devices").await?;
    publish(&home).await?;
    let name = &home.name;
    let workloads = json!({"deviceClasses": [{"name": name}], "schedulers": [name], "quota": {quota(name): "2"}});
    let class = host.class(json!({"workloads": workloads})).await?;
    let nodes = json!({"selector": format!("{HOSTNAME} in (node1,node2)")});
    let tenant = Tenant::own("devices", json!({"className": class, "nodes": nodes})).await?;
    let scene = Scene { space: tenant.space("devices").await?, tenant, home };
    Box::pin(only_what_is_offered_is_shown(&scene)).await?;
    Box::pin(what_is_not_offered_is_refused(&scene)).await?;
    tokio::try_join!(Box::pin(claims_are_allocated_and_freed(&scene)), Box::pin(the_named_scheduler_binds(&scene)))?;

    host.api.merge(&CLASS.at("", &class), &json!({"spec": {"workloads": {"deviceClasses": null}}})).await?;
    for resource in [DEVICE_CLASS, RESOURCE_SLICE] {
        until_names(&scene.tenant, resource, "", &[]).await?;
    }
    until_names(&host, RESOURCE_CLAIM, &scene.tenant.id, &[]).await
}

fn quota(class: &str) -> String {
    format!("{class}.deviceclass.resource.k8s.io/devices")
}

/// Two drivers, each with a DeviceClass and with two devices on node1 and on node3.
async fn publish(home: &Space) -> Result<()> {
    for driver in [home.name.clone(), format!("{}-withheld", home.name)] {
        let spec = json!({
            "selectors": [{"cel": {"expression": format!("device.driver == '{driver}'")}}],
            "config": [{"opaque": {"driver": driver, "parameters": {"license": "hosts-secret"}}}],
        });
        create_for(&home.cluster, &home.name, &DEVICE_CLASS.at("", &driver), json!({"spec": spec})).await?;
        for node in ["node1", "node3"] {
            let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
            let spec =
                json!({"driver": driver, "nodeName": node, "pool": pool, "devices": [{"name": "a"}, {"name": "b"}]});
            let address = RESOURCE_SLICE.at("", &format!("{driver}-{node}"));
            create_for(&home.cluster, &home.name, &address, json!({"spec": spec})).await?;
        }
    }
    Ok(())
}

async fn until_names(cluster: &Cluster, resource: Resource, namespace: &str, expected: &[&str]) -> Result<()> {
    eventually(&format!("the {} are {expected:?}", resource.plural), async || {
        let all = cluster.api.list(resource, namespace, Filter::ALL).await?;
        let names: Vec<_> = all.iter().map(Json::name).collect();
        ensure!(names == expected, "they are {names:?}");
        Ok(())
    })
    .await
}

async fn only_what_is_offered_is_shown(Scene { tenant, home, .. }: &Scene) -> Result<()> {
    until_names(tenant, DEVICE_CLASS, "", &[&home.name]).await?;
    until_names(tenant, RESOURCE_SLICE, "", &[&format!("{}-node1", home.name)]).await?;
    let class = tenant.get(&DEVICE_CLASS.at("", &home.name)).await?;
    ensure!(class.has("spec.selectors") && !class.has("spec.config"), "the mirror is {class}");
    Ok(())
}

async fn what_is_not_offered_is_refused(Scene { tenant, space, home }: &Scene) -> Result<()> {
    let withheld = format!("{}-withheld", home.name);
    let (mut admin, mut configured) = (one_device(&home.name), one_device(&home.name));
    admin.visit("spec.devices.requests[].exactly", &mut |request| request.set("adminAccess", true));
    configured.set("spec.devices.config", json!([{"opaque": {"driver": home.name, "parameters": {}}}]));
    let fallback = json!([{"name": "a", "deviceClassName": home.name}, {"name": "b", "deviceClassName": withheld}]);
    let fallback = json!({"spec": {"devices": {"requests": [{"name": "gpu", "firstAvailable": fallback}]}}});
    // The tenant's admin can give its namespace what Kubernetes itself asks for.
    let trusted = json!({"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}});
    tenant.api.merge(&NAMESPACE.at("", &space.name), &trusted).await?;
    for (name, words, claim) in [
        ("admin", "adminAccess", admin),
        ("configured", "config for", configured),
        ("fallback", "DeviceClass", fallback),
        ("withheld", "DeviceClass", one_device(&withheld)),
    ] {
        for (resource, fields) in [(RESOURCE_CLAIM, claim.clone()), (TEMPLATE, json!({"spec": claim}))] {
            let why = refusal(tenant, &space.at(resource, name), fields).await?;
            ensure!(why.contains("sublet-resourceclaims") && why.contains(words), "{name}: {why}");
        }
        // The admission policy lets the syncer's own user pass.
        let object = space.at(RESOURCE_CLAIM, name).object(claim).to_string();
        let create = ["create", "--filename=-", "--as", names::SYNCER_USER, "--as-group=system:masters"];
        until_quota_is_free(space).await?;
        tenant.kubectl_with_input(&create, &object).await?;
        let event = space.until_event(name, "Unsupported").await?;
        ensure!(event.text("message").contains(words), "{name}: {event}");
        until_names(&tenant.host, RESOURCE_CLAIM, &tenant.id, &[]).await?;
        space.delete(RESOURCE_CLAIM, name).await?;
    }
    until_quota_is_free(space).await
}

async fn until_bound(space: &Space, name: &str) -> Result<Value> {
    space.until(POD, name, |pod| pod.text("spec.nodeName") == "node1" && pod.has("status.startTime")).await
}

async fn claims_are_allocated_and_freed(Scene { tenant, space, home }: &Scene) -> Result<()> {
    space.create(RESOURCE_CLAIM, "shared", one_device(&home.name)).await?;
    space.create(TEMPLATE, "one", json!({"spec": one_device(&home.name)})).await?;
    for name in ["left", "right"] {
        space.create(POD, name, consumer("resourceClaimName", "shared")).await?;
    }
    space.create(POD, "own", consumer("resourceClaimTemplateName", "one")).await?;
    let (left, right) = (until_bound(space, "left").await?, until_bound(space, "right").await?);
    let own = until_bound(space, "own").await?;
    let shared = until_reserved(space, "shared", &[&left, &right]).await?;
    let made = until_reserved(space, made_claim(&own), &[&own]).await?;
    let copy = tenant.copy(RESOURCE_CLAIM, &shared).await?;
    ensure!(device(&shared) == device(&copy) && device(&shared) != device(&made), "{shared}\n{copy}\n{made}");
    ensure!(copy.to_string().contains("hosts-secret"), "the host's claim has no config: {copy}");
    ensure!(!["hosts-secret", &tenant.id].iter().any(|word| shared.to_string().contains(word)), "{shared}");
    until_quiet(tenant).await?;

    // The class's quota is spent, until a pod ends.
    space.create(POD, "next", consumer("resourceClaimTemplateName", "one")).await?;
    let event = space.until_event("next", "FailedResourceClaimCreation").await?;
    ensure!(event.text("message").contains("exceeded quota: sublet-tenant"), "{event}");
    space.delete(POD, "own").await?;
    tenant.until_gone(&RESOURCE_CLAIM.of(&made)).await?;
    let next = until_bound(space, "next").await?;
    ensure!(device(&until_reserved(space, made_claim(&next), &[&next]).await?) == device(&made));

    let error = space.create(RESOURCE_CLAIM, "third", one_device(&home.name)).await.err().context("it was admitted")?;
    ensure!(format!("{error:#}").contains("exceeded quota: sublet-tenant"), "{error:#}");

    space.delete(POD, "left").await?;
    until_reserved(space, "shared", &[&right]).await?;
    space.delete(POD, "right").await?;
    until_reserved(space, "shared", &[]).await?;
    tenant.host.until(&RESOURCE_CLAIM.of(&copy), "is free", |copy| !copy.has("status.allocation")).await?;
    space.delete(POD, "next").await
}

/// Runs a second kube-scheduler on the host, under the name of the namespace.
async fn start_scheduler(tenant: &Tenant, home: &Space) -> Result<()> {
    let control_plane = tenant.host.get(&tenant.control_plane_address()).await?;
    let mut images = control_plane.each("spec.containers[].image").into_iter().map(|image| image.text(""));
    let image = images.find(|image| image.contains("kube-apiserver")).context("the tenant has no API server")?;
    let binding = json!({
        "roleRef": {"kind": "ClusterRole", "name": "system:kube-scheduler"},
        "subjects": [{"kind": "ServiceAccount", "name": "scheduler", "namespace": home.name}],
    });
    for role in ["kube-scheduler", "volume-scheduler"] {
        let (mut binding, name) = (binding.clone(), format!("{}-{role}", home.name));
        binding.set("roleRef.name", format!("system:{role}"));
        create_for(&home.cluster, &home.name, &CLUSTER_ROLE_BINDING.at("", &name), binding).await?;
    }
    let configuration = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": false},
        "profiles": [{"schedulerName": home.name}],
    });
    home.create(SERVICE_ACCOUNT, "scheduler", json!({})).await?;
    home.create(CONFIG_MAP, "scheduler", json!({"data": {"config.json": configuration.to_string()}})).await?;
    let container = json!({
        "name": "scheduler",
        "image": image.replace("kube-apiserver", "kube-scheduler"),
        "command": ["/usr/local/bin/kube-scheduler", "--config=/config/config.json", "--secure-port=0"],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}],
    });
    let volume = json!({"name": "config", "configMap": {"name": "scheduler"}});
    let spec = json!({"serviceAccountName": "scheduler", "containers": [container], "volumes": [volume]});
    home.run("scheduler", json!({"spec": spec})).await.map(drop)
}

async fn the_named_scheduler_binds(Scene { tenant, space, home }: &Scene) -> Result<()> {
    let unlisted = space.create(POD, "unlisted", idle(&json!({"schedulerName": "unlisted"}))).await?;
    let named = space.create(POD, "named", idle(&json!({"schedulerName": home.name}))).await?;
    let copy = tenant.copy(POD, &named).await?;
    ensure!(copy.text("spec.schedulerName") == home.name && !copy.has("spec.nodeName"), "the copy is {copy}");
    start_scheduler(tenant, home).await?;
    let event = space.until_event("named", "Scheduled").await?;
    ensure!(event.text("source.component") == home.name, "another scheduler bound it: {event}");
    space.until(POD, "named", |pod| pod.is_condition_true("Ready")).await?;
    ensure!(tenant.host.api.get(&tenant.copy_address(POD, &unlisted)).await?.is_none(), "the other pod has a copy");
    Ok(())
}
