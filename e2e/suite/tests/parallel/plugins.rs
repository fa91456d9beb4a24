//! The example plugin and every kind of broken one, beside one tenant.

use base64::prelude::{BASE64_STANDARD, Engine};
use sublet_core::plugin;
use sublet_core::settings::SYNCER_PORT;
use sublet_e2e::prelude::*;
use sublet_runtime::api::Credentials;

const CAR: Resource = Resource::new("plugin.sublet.test/v1", "Car", "cars");

/// Each broken plugin, and how its line in the condition begins.
const BROKEN: [(&str, &str); 7] = [
    ("version", r#"WrongVersion (plugin "9.9.9" speaks [99], syncer"#),
    ("garbage", "Garbled"),
    ("slow", "Slow"),
    ("hang", r#"Unresponsive (plugin "1.0.0" speaks [1], syncer"#),
    ("sleeps", "NotRegistered (plugin has stated no version, syncer"),
    ("crashes", "Crashing"),
    ("invalid", "HostRefused"),
];

/// The sample's plugin, and the broken ones.
fn declarations() -> Result<Vec<Value>> {
    let sample: Vec<Value> = serde_saphyr::from_multiple(include_str!("../../../../config/samples/plugin.yaml"))?;
    let mut plugins = sample.first().context("the sample is empty")?.items("spec.plugins").to_vec();
    for fault in ["version", "garbage", "slow", "hang"] {
        plugins.push(json!({"name": fault, "image": FIXTURE, "args": ["faulty-plugin", fault]}));
    }
    let resources = json!({"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}});
    plugins.extend([
        json!({"name": "sleeps", "image": BUSYBOX, "command": ["sleep", "3600"]}),
        json!({"name": "crashes", "image": BUSYBOX, "command": ["false"]}),
        json!({"name": "invalid", "image": BUSYBOX, "resources": resources}),
    ]);
    Ok(plugins)
}

#[tokio::test]
async fn a_plugin_syncs_cars_and_broken_ones_harm_nothing() -> Result<()> {
    let host = Cluster::host().await?;
    let mut definition: Value = serde_json::from_str(include_str!("../../../fixture/src/cars.json"))?;
    definition.set_label(LABEL, "true");
    host.api.apply(&DEFINITION.of(&definition), &definition).await?;
    let declared = declarations()?;
    let all: Vec<_> = declared.iter().map(|plugin| plugin.pick(&["name"])).collect();
    let class = host.class(json!({"plugins": declared})).await?;
    let tenant = Tenant::own("plugins", json!({"className": class, "plugins": all})).await?;
    let control_plane = host.get(&tenant.control_plane_address()).await?;
    let space = tenant.space("cars").await?;

    cars_go_down_and_status_comes_up(&tenant, &space).await?;
    the_plugin_has_only_what_was_declared(&tenant).await?;
    each_port_admits_only_its_own_callers(&tenant).await?;
    broken_plugins_are_named(&tenant).await?;
    space.run("beside", pod("sleep 3600", json!({}))).await?;
    let syncers = format!("{}={},{}=syncer", names::TENANT, tenant.id, names::COMPONENT);
    let syncers = host.api.list(POD, OPERATOR_NAMESPACE, Filter::labels(&syncers)).await?;
    assert_eq!(json!({"pods": syncers}).each("pods[].status.containerStatuses[].restartCount"), [0]);

    let refused = tenant.edit(json!({"plugins": [{"name": "cars"}, {"name": "undeclared"}]})).await.unwrap_err();
    assert!(refused.to_string().contains("the plugin undeclared"), "{refused}");
    tenant.edit(json!({"plugins": [{"name": "cars"}]})).await?;
    tenant.until_condition("PluginsReady", "Ready").await?;

    let kept = space.create(CAR, "kept", json!({})).await?;
    tenant.copy(CAR, &kept).await?;
    tenant.edit(json!({"plugins": null})).await?;
    host.until_gone(&DEPLOYMENT.at(OPERATOR_NAMESPACE, &example(&tenant))).await?;
    host.until_gone(&ROLE.at(&tenant.id, "sublet-plugin-cars")).await?;
    tenant.until_gone(&CLUSTER_ROLE_BINDING.at("", &plugin::user("cars"))).await?;
    assert!(tenant.until_ready().await?.condition("PluginsReady").is_none());
    space.get(CAR, "kept").await?;
    assert_eq!(host.get(&tenant.control_plane_address()).await?.uid(), control_plane.uid());
    Ok(())
}

/// The name of the example's Deployment, ServiceAccount and Secret.
fn example(tenant: &Tenant) -> String {
    format!("{}-plugin-cars", tenant.id)
}

async fn cars_go_down_and_status_comes_up(tenant: &Tenant, space: &Space) -> Result<()> {
    let fields = json!({"metadata": {"labels": {"colour": "red"}}, "spec": {"seats": 2}});
    let car =
        eventually("the plugin has defined Cars", async || space.create(CAR, "red", fields.clone()).await).await?;
    let copy = tenant.copy(CAR, &car).await?;
    assert_eq!(copy["spec"], car["spec"]);
    assert_eq!([copy.label("colour"), copy.label(names::NAMESPACE)], [Some("red"), Some(space.name.as_str())]);

    let address = CAR.of(&copy);
    tenant.host.api.merge(&address.clone().part("status"), &json!({"status": {"plate": "S-1"}})).await?;
    space.until(CAR, "red", |car| car.text("status.plate") == "S-1").await?;
    space.merge(CAR, "red", json!({"spec": {"seats": 4}})).await?;
    tenant.host.until(&address, "has four seats", |copy| copy.int("spec.seats") == Some(4)).await?;

    let hosts_own = CAR.at(&tenant.id, "hosts-own");
    tenant.host.create(&hosts_own, json!({})).await?;
    space.delete(CAR, "red").await?;
    tenant.host.until_gone(&address).await?;
    tenant.host.get(&hosts_own).await.map(drop)
}

async fn may(cluster: &Cluster, user: &str, verb: &str, namespace: &str, resource: Resource) -> Result<bool> {
    let attributes =
        json!({"verb": verb, "namespace": namespace, "group": resource.group(), "resource": resource.plural});
    let address = Resource::new("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews").at("", "");
    let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
    Ok(cluster.create(&address, review).await?.is("status.allowed"))
}

async fn the_plugin_has_only_what_was_declared(tenant: &Tenant) -> Result<()> {
    let account = format!("system:serviceaccount:{OPERATOR_NAMESPACE}:{}", example(tenant));
    assert!(may(&tenant.host, &account, "create", &tenant.id, CAR).await?);
    assert!(!may(&tenant.host, &account, "create", "default", CAR).await?);
    assert!(!may(&tenant.host, &account, "get", &tenant.id, SECRET).await?);
    assert!(!may(&tenant.host, &account, "get", OPERATOR_NAMESPACE, SECRET).await?);
    let user = plugin::user("cars");
    assert!(may(tenant, &user, "list", "", CAR).await?);
    assert!(!may(tenant, &user, "delete", "default", CAR).await?);
    assert!(!may(tenant, &user, "get", "default", SECRET).await?);

    // The image names no user, and knows none by this number.
    let deployment = format!("deployment/{}", example(tenant));
    let exec = ["exec", "--namespace", OPERATOR_NAMESPACE, &deployment, "--", "sh", "-c", "id -u"];
    assert_eq!(tenant.host.kubectl(&exec).await?.trim(), "65532");
    Ok(())
}

async fn each_port_admits_only_its_own_callers(tenant: &Tenant) -> Result<()> {
    let Key { namespace, name } = &tenant.address.key;
    let plugins = tenant.host.get(&SECRET.at(OPERATOR_NAMESPACE, &example(tenant))).await?;
    let control_planes = tenant.host.get(&SECRET.at(namespace, &format!("{name}-pki"))).await?;
    let syncer = tenant.syncer_pod().await?;
    let entry = |secret: &Value, name: &str| -> Result<String> {
        Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][name].text(""))?)?)
    };
    let callers = [
        (&plugins, "tls", Some(plugin::PORT)),
        (&plugins, "tenant", None),
        (&control_planes, "kubelet-client", Some(SYNCER_PORT)),
    ];
    for (secret, name, own_port) in callers {
        let credentials = Credentials {
            authority: entry(&plugins, "ca.crt")?,
            certificate: entry(secret, &format!("{name}.crt"))?,
            key: entry(secret, &format!("{name}.key"))?,
        };
        for port in [plugin::PORT, SYNCER_PORT] {
            let server_name = format!("{}.{OPERATOR_NAMESPACE}.svc", tenant.id);
            let forward = tenant.host.forward(&syncer, port).await?;
            let api = Api::connect(&format!("https://{}", forward.address), &server_name, &credentials)?;
            // A caller that is admitted hears that there is no such pod or route.
            let error = api.get_path("/containerLogs/default/none/main").await.err().context("it has logs")?;
            assert_eq!(error.code(), (own_port == Some(port)).then_some(404), "{name} on {port}: {error}");
        }
    }
    Ok(())
}

async fn broken_plugins_are_named(tenant: &Tenant) -> Result<()> {
    let named = |cluster: &Value| {
        let message = cluster.condition("PluginsReady").map_or("", |condition| condition.text("message"));
        BROKEN.iter().all(|(name, cause)| message.contains(&format!("{name} is {cause}")))
            && !message.contains("cars is")
    };
    let cluster = tenant.host.until(&tenant.address, "names every broken plugin", named).await?;
    assert!(cluster.is_condition_true("Ready") && !cluster.is_condition_true("PluginsReady"), "{}", cluster["status"]);
    Ok(())
}
