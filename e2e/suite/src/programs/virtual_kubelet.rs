//! virtual-kubelet runs as a pod of a tenant, and registers a node of the tenant's own with its mock provider.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{CONFIG_MAP, LEASE, NODE, POD};

use crate::nodes::{NODES, signal};
use crate::placement::{has_taint, idle, until_running_on};
use crate::{Space, Tenant, eventually, fake_node, pod};

/// The name of the ServiceAccount in upstream's manifest, and the value of the label `type` on its nodes.
const PROGRAM: &str = "virtual-kubelet";
const VIRTUAL: &str = "virtual";
/// A second node, whose certificate is not from the tenant's CSR API.
const SELF_SIGNED: &str = "self-signed";
const LEASE_NAMESPACE: &str = "kube-node-lease";
const TAINT: &str = "virtual-kubelet.io/provider";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
/// The certificate names the pod's IP, so it comes after the pod's start. The mock's pods are in a map with no lock.
const START: &str = "until [ -e /tmp/serving.pem ]; do sleep 0.2; done; exec /virtual-kubelet --nodename $HOSTNAME \
                     --provider mock --provider-config /config/mock.json --pod-sync-workers 1";

/// `loaded` has the directory of upstream's manifests, and on the next line the image.
pub async fn run(loaded: &str) -> Result<()> {
    let (manifests, image) = loaded.trim().split_once('\n').context("expected a directory and an image")?;
    let tenant = Tenant::own(PROGRAM, json!({})).await?;
    let space = tenant.space(PROGRAM).await?;
    install(&space, manifests).await?;
    let registered = start_kubelet(&space, VIRTUAL, image).await?;

    space.create(POD, "selecting", tolerant("selecting", &json!({"nodeSelector": {"type": PROGRAM}}))).await?;
    let event = space.until_event("selecting", "OwnNodesDisabled").await?;
    ensure!(event.text("message").contains("ownNodes"), "the Event is {event}");
    run_a_pod_that_names_the_node(&tenant, &space).await?;
    let node = tenant.get(&NODE.of(&registered)).await?;
    let writers = node.each("metadata.managedFields[].manager");
    ensure!(!writers.is_empty() && writers.iter().all(|writer| *writer == PROGRAM), "{writers:?} wrote to the node");

    tenant.edit(json!({"nodes": {"ownNodes": true}})).await?;
    tenant.until_ready().await?;
    until_virtual(&tenant, &space, "selecting").await?;
    fill_the_node_and_then_use_the_host(&tenant, &space).await?;
    refuse_a_certificate_from_elsewhere(&space, image).await?;
    silence_a_kubelet_and_the_syncer(&tenant, &space).await?;

    let node = tenant.get(&NODE.of(&registered)).await?;
    ensure!(node.uid() == registered.uid() && node.is_condition_true("Ready"), "the node is {node}");
    ensure!(node.at("status.addresses") == registered.at("status.addresses"), "the node is {node}");
    until_virtual(&tenant, &space, "selecting").await?;
    logs_and_exec_reach_the_kubelet(&space, "selecting").await
}

/// Upstream's RBAC, and the kubelets' configuration.
async fn install(space: &Space, manifests: &str) -> Result<()> {
    let rbac = std::fs::read_to_string(format!("{manifests}/base.yml"))?;
    space.apply(&rbac.replace("namespace: default", &format!("namespace: {}", space.name))).await?;
    // The CA in `kube-root-ca.crt` has not signed the API server's client certificate.
    let bundle = CONFIG_MAP.at("kube-system", "extension-apiserver-authentication");
    let bundle = space.cluster.until(&bundle, "has the CAs", |found| found.has("data.client-ca-file")).await?;
    let mock = json!({VIRTUAL: {"pods": "2"}, SELF_SIGNED: {}});
    let data = json!({"client-ca.crt": bundle.text("data.client-ca-file"), "mock.json": mock.to_string()});
    space.create(CONFIG_MAP, PROGRAM, json!({"data": data})).await.map(drop)
}

/// Runs virtual-kubelet as a pod, and returns the Node of the same name that it registers.
async fn start_kubelet(space: &Space, name: &str, image: &str) -> Result<Value> {
    let began = Instant::now();
    let env = json!([
        {"name": "VKUBELET_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "APISERVER_CERT_LOCATION", "value": "/tmp/serving.pem"},
        {"name": "APISERVER_KEY_LOCATION", "value": "/tmp/serving.pem"},
        {"name": "APISERVER_CA_CERT_LOCATION", "value": "/config/client-ca.crt"},
    ]);
    let fields = json!({
        "container": {"image": image, "env": env, "volumeMounts": [{"name": "config", "mountPath": "/config"}]},
        "spec": {"serviceAccountName": PROGRAM, "volumes": [{"name": "config", "configMap": {"name": PROGRAM}}]},
    });
    let kubelet = space.run(name, pod(START, fields)).await?;
    let address = kubelet.text("status.podIP");
    let pem = if name == SELF_SIGNED {
        let issued = rcgen::generate_simple_self_signed([address.to_owned()])?;
        format!("{}{}", issued.cert.pem(), issued.signing_key.serialize_pem())
    } else {
        fake_node::serving_certificate(&space.cluster, name, address).await?
    };
    let script = "cat > /tmp/new && mv /tmp/new /tmp/serving.pem";
    let exec = ["--namespace", &space.name, "exec", "--stdin", name, "--", "sh", "-c", script];
    space.cluster.kubectl_with_input(&exec, &pem).await?;
    let node = space.cluster.until(&NODE.at("", name), "is Ready", |node| node.is_condition_true("Ready")).await?;
    println!("The node {name} was Ready {:.0?} after its kubelet's pod was created", began.elapsed());
    Ok(node)
}

/// A pod that tolerates virtual-kubelet's taint. Its container has this name, which is all that the mock logs of exec.
fn tolerant(container: &str, spec: &Value) -> Value {
    let mut fields = idle(spec);
    fields["spec"]["containers"][0]["name"] = container.into();
    fields.push("spec.tolerations", json!({"key": TAINT, "operator": "Exists"}));
    fields
}

/// Waits for a line with all these parts in virtual-kubelet's own log, less its escaped quotes.
async fn until_logged(space: &Space, parts: &[&str]) -> Result<()> {
    eventually(&format!("virtual-kubelet logs {parts:?}"), async || {
        let log = space.kubectl(&["logs", VIRTUAL]).await?.replace("\\\"", "");
        ensure!(log.lines().any(|line| parts.iter().all(|part| line.contains(*part))), "it has logged {log}");
        Ok(())
    })
    .await
}

/// Waits until the mock runs a pod, of which the host must know nothing.
async fn until_virtual(tenant: &Tenant, space: &Space, name: &str) -> Result<Value> {
    let running = until_running_on(space, name, VIRTUAL).await?;
    until_logged(space, &[&format!("receive CreatePod {name}")]).await?;
    let copy = tenant.host.api.get(&tenant.copy_address(POD, &running)).await?;
    ensure!(copy.is_none(), "{name} was sent to the host");
    Ok(running)
}

async fn run_a_pod_that_names_the_node(tenant: &Tenant, space: &Space) -> Result<()> {
    space.create(POD, "named", tolerant("named", &json!({"nodeName": VIRTUAL}))).await?;
    let before = until_virtual(tenant, space, "named").await?;
    have_the_kubelet_authorize_requests(space, "named").await?;
    logs_and_exec_reach_the_kubelet(space, "named").await?;
    let after = until_virtual(tenant, space, "named").await?;
    ensure!(after == before, "the pod changed from {before} to {after}");
    space.delete(POD, "named").await?;
    tenant.until_gone(&POD.of(&before)).await?;
    until_logged(space, &["receive DeletePod named"]).await
}

/// Upstream's RBAC allows no `SubjectAccessReview`, and only a request that is refused is logged whole.
async fn have_the_kubelet_authorize_requests(space: &Space, name: &str) -> Result<()> {
    ensure!(space.kubectl(&["exec", name, "--", "echo", "hello"]).await.is_err(), "exec needed no authorization");
    let request = format!("/exec/{}/{name}/{name}?command=echo&command=hello", space.name);
    until_logged(space, &[&request, "user-name=kube-apiserver-kubelet-client"]).await?;
    let account = format!("--serviceaccount={}:{PROGRAM}", space.name);
    let bind = ["create", "clusterrolebinding", "auth-delegator", "--clusterrole=system:auth-delegator", &account];
    space.kubectl(&bind).await.map(drop)
}

/// The mock answers both with nothing.
async fn logs_and_exec_reach_the_kubelet(space: &Space, name: &str) -> Result<()> {
    let logs = eventually("logs are served", async || space.kubectl(&["logs", name]).await).await?;
    ensure!(logs.is_empty(), "the logs are {logs}");
    until_logged(space, &["receive GetContainerLogs", &format!("/containerLogs/{}/{name}/{name}", space.name)]).await?;
    space.kubectl(&["exec", name, "--", "echo", "hello"]).await?;
    until_logged(space, &[&format!("receive ExecInContainer {name}")]).await
}

/// Both pods fit nodes of both kinds, and the virtual node has room for one more.
async fn fill_the_node_and_then_use_the_host(tenant: &Tenant, space: &Space) -> Result<()> {
    let began = Instant::now();
    space.create(POD, "either", tolerant("either", &json!({}))).await?;
    until_virtual(tenant, space, "either").await?;
    let on_own_node = began.elapsed();

    let began = Instant::now();
    let surplus = space.run("surplus", tolerant("surplus", &json!({}))).await?;
    println!(
        "A pod was Ready on the virtual node after {on_own_node:.0?}, the next on the host after {:.0?}",
        began.elapsed()
    );
    ensure!(NODES.contains(&surplus.text("spec.nodeName")), "the pod is {surplus}");
    tenant.copy(POD, &surplus).await?;
    space.until_event("surplus", "FailedScheduling").await.map(drop)
}

async fn refuse_a_certificate_from_elsewhere(space: &Space, image: &str) -> Result<()> {
    start_kubelet(space, SELF_SIGNED, image).await?;
    space.create(POD, "stranded", impatient(&json!({"nodeName": SELF_SIGNED}))).await?;
    until_running_on(space, "stranded", SELF_SIGNED).await?;
    let Err(error) = space.kubectl(&["logs", "stranded"]).await else {
        bail!("the API server trusts a self-signed certificate");
    };
    ensure!(error.to_string().contains("x509"), "{error}");
    Ok(())
}

/// A pod that is evicted as soon as its node is taken for dead.
fn impatient(spec: &Value) -> Value {
    let mut fields = idle(spec);
    let toleration = json!({"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0});
    fields.push("spec.tolerations", toleration);
    fields
}

/// The kubelet falls silent after the syncer, so once its pod is evicted, those on the mirrors would have been.
async fn silence_a_kubelet_and_the_syncer(tenant: &Tenant, space: &Space) -> Result<()> {
    let before = space.run("impatient", impatient(&json!({}))).await?;
    let lease = tenant.get(&LEASE.at(LEASE_NAMESPACE, before.text("spec.nodeName"))).await?;
    ensure!(lease.has("spec.renewTime"), "the mirror's Lease is {lease}");
    let kubelet = tenant.copy(POD, &space.get(POD, SELF_SIGNED).await?).await?;
    let syncer = tenant.syncer_pod().await?;

    signal(&syncer, "syncer", "STOP").await?;
    let outage = until_evicted(space, &kubelet).await;
    let resumed = signal(&syncer, "syncer", "CONT").await;
    outage.and(resumed).and(signal(&kubelet, "main", "CONT").await)?;

    tenant.until_ready().await?;
    for name in NODES {
        let healthy = |node: &Value| node.is_condition_true("Ready") && !node.has("spec.taints");
        tenant.until(&NODE.at("", name), "is Ready", healthy).await?;
    }
    let after = space.until(POD, "impatient", |found| found.is_condition_true("Ready")).await?;
    ensure!(after.uid() == before.uid() && !after.is_terminating(), "the pod is {after}");
    tenant.until_gone(&space.at(POD, "stranded")).await
}

/// Freezes the kubelet of the second node, and waits until the pod on that node is evicted.
async fn until_evicted(space: &Space, kubelet: &Value) -> Result<()> {
    // One more heartbeat makes its Lease newer than those of the mirrors.
    let lease = LEASE.at(LEASE_NAMESPACE, SELF_SIGNED);
    let last = space.cluster.get(&lease).await?;
    space.cluster.until(&lease, "is renewed", |now| now.at("spec.renewTime") != last.at("spec.renewTime")).await?;
    let began = Instant::now();
    signal(kubelet, "main", "STOP").await?;
    let dead = |node: &Value| !node.is_condition_true("Ready") && has_taint(node, UNREACHABLE);
    space.cluster.until(&NODE.at("", SELF_SIGNED), "is NotReady", dead).await?;
    space.until(POD, "stranded", Json::is_terminating).await?;
    println!("The pod of a silent kubelet was evicted after {:.0?}", began.elapsed());
    Ok(())
}
