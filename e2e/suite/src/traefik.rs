//! Traefik as the host's ingress controller, and requests through it.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{CLUSTER_ROLE, CLUSTER_ROLE_BINDING, INGRESS_CLASS, NAMESPACE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{LABEL, Space, pod};

/// The address that Traefik writes into the status of the Ingresses that it serves.
pub const PUBLISHED: &str = "192.0.2.80";

/// Runs Traefik for the Ingresses in `watched` whose class has the name of the space. Returns the pod's address.
/// `changes` are as for [`pod`].
pub async fn run(space: &Space, watched: &str, more: &[String], mut changes: Value) -> Result<String> {
    let verbs = ["get", "list", "watch"];
    let read = |group: &str, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    let rules = json!([
        read("", &["configmaps", "endpoints", "namespaces", "nodes", "pods", "secrets", "services"]),
        read("discovery.k8s.io", &["endpointslices"]),
        read("networking.k8s.io", &["ingresses", "ingressclasses"]),
        {"apiGroups": ["networking.k8s.io"], "resources": ["ingresses/status"], "verbs": ["update"]},
        {"apiGroups": ["gateway.networking.k8s.io"], "resources": ["*"], "verbs": ["get", "list", "watch", "update"]},
    ]);
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": space.name},
        "subjects": [{"kind": "ServiceAccount", "namespace": space.name, "name": "default"}],
    });
    let owner = space.cluster.get(&NAMESPACE.at("", &space.name)).await?;
    for (resource, mut fields) in [
        (CLUSTER_ROLE, json!({"rules": rules})),
        (CLUSTER_ROLE_BINDING, binding),
        (INGRESS_CLASS, json!({"spec": {"controller": "traefik.io/ingress-controller"}})),
    ] {
        fields.push("metadata.ownerReferences", NAMESPACE.owner(&space.name, owner.uid(), false));
        fields.set_label(LABEL, "true");
        space.cluster.create(&resource.at("", &space.name), fields).await?;
    }
    let arguments = [
        "--global.checknewversion=false".to_owned(),
        "--global.sendanonymoususage=false".to_owned(),
        "--entrypoints.web.address=:8000".to_owned(),
        "--entrypoints.secure.address=:8443".to_owned(),
        "--entrypoints.secure.http.tls=true".to_owned(),
        "--providers.providersthrottleduration=100ms".to_owned(),
        format!("--providers.kubernetesingress.ingressclass={}", space.name),
        format!("--providers.kubernetesingress.namespaces={watched}"),
        format!("--providers.kubernetesingress.ingressendpoint.ip={PUBLISHED}"),
    ];
    changes.set("container.image", "sublet.test/traefik:dev");
    changes.set("container.command", Value::Null);
    changes.set("container.args", [arguments.as_slice(), more].concat());
    Ok(space.run("traefik", pod("", changes)).await?.text("status.podIP").to_owned())
}

/// Sends one request, such as `GET /`, and waits for as long as it takes. Returns the code and the whole reply.
pub async fn ask(traefik: &str, request: &str, headers: &[&str], body: &str) -> Result<(u16, String)> {
    let length = format!("Content-Length: {}", body.len());
    let headers = [headers, &[length.as_str()]].concat().join("\r\n");
    let (mut stream, mut reply) = (TcpStream::connect((traefik, 8000)).await?, String::new());
    stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).await?;
    stream.read_to_string(&mut reply).await?;
    Ok((reply.split(' ').nth(1).context("there is no reply")?.parse()?, reply))
}
