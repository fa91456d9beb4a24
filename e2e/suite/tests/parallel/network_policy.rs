//! Isolation and tenants' own NetworkPolicies, shown with packets.

use sublet_e2e::prelude::*;
use tokio::net::TcpListener;

use crate::support::{fetch, second_tenant, until_serves, web_service};

/// The local host's own addresses: one that stands for the internet, and one of its private network.
const PUBLIC: &str = "198.51.100.1";
const PRIVATE: &str = "10.200.0.1";

fn at(pod: &Value, port: u16) -> String {
    format!("{}:{port}", pod.text("status.podIP"))
}

/// It serves on 8080 and on 8081.
fn web(changes: Value) -> Value {
    pod(&format!("httpd -p 8081 -h /tmp; {WEB}"), changes)
}

/// Takes connections at both addresses, for as long as the listener is kept.
async fn listen() -> Result<(TcpListener, String, String)> {
    let listener = TcpListener::bind("0.0.0.0:0").await?;
    let port = listener.local_addr()?.port();
    Ok((listener, format!("{PUBLIC}:{port}"), format!("{PRIVATE}:{port}")))
}

#[tokio::test]
async fn every_part_of_a_tenant_is_fenced_off_from_all_but_the_trusted_namespaces() -> Result<()> {
    let (host, neighbour) = tokio::try_join!(Cluster::host(), second_tenant())?;
    let (watch, plain, next_door) =
        tokio::try_join!(host.space("watch"), host.space("plain"), neighbour.space("next"))?;
    let class =
        host.class(json!({"podSecurity": "privileged", "network": {"trustedNamespaces": [watch.name]}})).await?;
    let tenant =
        Tenant::own("fenced", json!({"className": class, "controlPlane": {"storage": {"ephemeral": true}}})).await?;
    let space = tenant.space("app").await?;
    let serve = async |space: &Space| space.run("web", web(json!({}))).await.map(|pod| at(&pod, 8080));
    let (own, watcher, outsider, other) =
        tokio::try_join!(serve(&space), serve(&watch), serve(&plain), serve(&next_door))?;
    let (plane, syncer) = (host.get(&tenant.control_plane_address()).await?, tenant.syncer_pod().await?);
    let (_listener, public, private) = listen().await?;
    let others_api = at(&host.get(&neighbour.control_plane_address()).await?, 6443);
    let targets = [
        (own, "tenant watcher"),
        (at(&plane, 6443), "tenant watcher outsider"),
        (at(&plane, 2379), ""),
        (at(&plane, 2380), ""),
        (at(&plane, 2381), "watcher"),
        (at(&syncer, 10250), ""),
        (at(&syncer, 8080), "watcher"),
        (others_api, "neighbour watcher outsider"),
        (watcher, "watcher outsider"),
        (outsider, "watcher outsider"),
        (other, "neighbour"),
        (public, "tenant neighbour watcher outsider"),
        (private, "watcher outsider"),
    ];
    for (who, from) in [("tenant", &space), ("neighbour", &next_door), ("watcher", &watch), ("outsider", &plain)] {
        let expected: Vec<_> =
            targets.iter().map(|(target, callers)| (target.as_str(), callers.contains(who))).collect();
        from.until_reaches("web", &expected).await.context(who)?;
    }

    // A node may always reach its own pods, so this one is on neither's.
    let (own, other) = tokio::try_join!(space.get(POD, "web"), next_door.get(POD, "web"))?;
    let taken = [own.text("spec.nodeName"), other.text("spec.nodeName")];
    let elsewhere =
        json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": taken}]});
    let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [elsewhere]}});
    let agent = json!({"spec": {"hostNetwork": true, "affinity": {"nodeAffinity": affinity}}});
    space.run("agent", pod("sleep 3600", agent)).await?;
    let (own, other) = (at(&own, 8080), at(&other, 8080));
    space.until_reaches("agent", &[(&own, true), (&other, false)]).await.context("from the node's network")
}

#[tokio::test]
async fn a_tenants_policy_narrows_its_isolation_and_never_widens_it() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, plain) = tokio::try_join!(tenant.space("isolated"), tenant.host.space("plain"))?;
    let (own, outsider) = tokio::try_join!(space.run("web", web(json!({}))), plain.run("web", web(json!({}))))?;
    let (_listener, public, private) = listen().await?;
    let (own, outsider, resolver) = (at(&own, 8080), at(&outsider, 8080), format!("{PRIVATE}:53"));

    let closed = json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]});
    space.create(NETWORK_POLICY, "own", json!({"spec": closed})).await?;
    space.until_reaches("web", &[(&public, false), (&resolver, false)]).await.context("under a closed policy")?;

    let all =
        json!([{"namespaceSelector": {}}, {"ipBlock": {"cidr": "0.0.0.0/0"}}, {"ipBlock": {"cidr": "10.0.0.0/8"}}]);
    space
        .merge(NETWORK_POLICY, "own", json!({"spec": {"ingress": [{}, {"from": all}], "egress": [{}, {"to": all}]}}))
        .await?;
    let allowed = [(public.as_str(), true), (&resolver, true), (&private, false), (&outsider, false)];
    space.until_reaches("web", &allowed).await.context("under an open policy")?;
    plain.until_reaches("web", &[(&own, false), (&outsider, true)]).await
}

#[tokio::test]
async fn the_usual_rule_for_dns_opens_the_way_to_the_tenants_own_server() -> Result<()> {
    let space = Tenant::shared().await?.space("egress").await?;
    space.create(NETWORK_POLICY, "deny", json!({"spec": {"podSelector": {}, "policyTypes": ["Egress"]}})).await?;
    space.run("client", pod(WEB, json!({}))).await?;
    let resolves = async |name: &str, expected: &str| {
        eventually(&format!("whether {name} resolves is {expected}"), async || {
            let script = format!("timeout 3 nslookup -type=a {name} | grep -q '^Name:' && echo yes || echo no");
            ensure!(space.exec("client", &script).await? == expected);
            Ok(())
        })
        .await
    };
    resolves("kubernetes.default.svc.cluster.local", "no").await?;
    let server = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
        "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
    });
    let rule = json!({"to": [server], "ports": [{"protocol": "UDP", "port": 53}]});
    space.merge(NETWORK_POLICY, "deny", json!({"spec": {"egress": [rule]}})).await?;
    resolves("kubernetes.default.svc.cluster.local", "yes").await?;
    resolves("outside.test", "yes").await
}

#[tokio::test]
async fn a_policy_follows_the_labels_of_namespaces_and_goes_with_its_original() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, other) = tokio::try_join!(tenant.space("guarded"), tenant.space("visitor"))?;
    let (server, _) = tokio::try_join!(space.run("web", web(json!({}))), other.run("web", web(json!({}))))?;
    let server = at(&server, 8080);
    let from = json!([{"namespaceSelector": {"matchLabels": {"trusted-by": space.name}}}]);
    space.create(NETWORK_POLICY, "guard", json!({"spec": {"podSelector": {}, "ingress": [{"from": from}]}})).await?;
    for label in [None, Some(&space.name), None] {
        tenant
            .api
            .merge(&NAMESPACE.at("", &other.name), &json!({"metadata": {"labels": {"trusted-by": label}}}))
            .await?;
        other.until_reaches("web", &[(&server, label.is_some())]).await?;
    }
    space.delete(NETWORK_POLICY, "guard").await?;
    other.until_reaches("web", &[(&server, true)]).await
}

#[tokio::test]
async fn a_node_port_opens_its_target_port_alone_and_only_as_far_as_the_tenants_policies_do() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, plain) = tokio::try_join!(tenant.space("exposed"), tenant.host.space("plain"))?;
    let labelled = web(json!({"metadata": {"labels": {"app": "web"}}}));
    let (server, _) = tokio::try_join!(space.run("web", labelled), plain.run("web", web(json!({}))))?;
    let mut service = web_service("web");
    service.set("spec.type", "NodePort");
    let port = space.create(SERVICE, "web", service).await?["spec"]["ports"][0]["nodePort"].take();
    // A node may always reach its own pods.
    let nodes = tenant.host.api.list(NODE, "", Filter::labels("topology.kubernetes.io/zone")).await?;
    let node = nodes.iter().find(|node| node.name() != server.text("spec.nodeName")).context("there is one node")?;
    let address = format!("{}:{port}", node["status"]["addresses"][0].text("address"));
    let (target, beside) = (at(&server, 8080), at(&server, 8081));

    until_serves(&address, "web").await?;
    plain.until_reaches("web", &[(&target, true), (&beside, false)]).await?;
    space.until_reaches("web", &[(&address, true)]).await.context("from the tenant's own pod")?;
    space.create(NETWORK_POLICY, "own", json!({"spec": {"podSelector": {}, "policyTypes": ["Ingress"]}})).await?;
    eventually("the node port is closed", async || fetch(&address, "/").await.err().context("it answers")).await?;
    space.merge(NETWORK_POLICY, "own", json!({"spec": {"ingress": [{}]}})).await?;
    until_serves(&address, "web").await?;
    plain.until_reaches("web", &[(&target, true), (&beside, false)]).await?;
    space.merge(SERVICE, "web", json!({"spec": {"type": "ClusterIP"}})).await?;
    plain.until_reaches("web", &[(&target, false)]).await
}
