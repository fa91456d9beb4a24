//! The local host enforces no NetworkPolicy, so these tests evaluate the policies that it has.

use std::collections::BTreeSet;

use sublet_core::network::{self, Block, Direction};
use sublet_core::selector::Selector;
use sublet_e2e::prelude::*;

use crate::support::{copy_name, oversized};

/// Stands for the internet.
const PUBLIC: Party<'static> = Party::Address("198.51.100.1");

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub enum Party<'a> {
    /// By its host namespace and its labels.
    Pod(&'a str, &'a Value),
    Address(&'a str),
}

fn is_peer(peer: &Value, home: &str, other: Party<'_>) -> bool {
    match other {
        Party::Address(address) => Block::of(&peer["ipBlock"]).is_some_and(|block| block.contains(address)),
        Party::Pod(namespace, labels) => {
            let near = match &peer["namespaceSelector"] {
                Value::Null => namespace == home,
                selector => Selector::of(selector).matches(&json!({"kubernetes.io/metadata.name": namespace})),
            };
            !peer.has("ipBlock") && near && Selector::of(&peer["podSelector"]).matches(labels)
        }
    }
}

/// Whether the policies of its namespace let a pod with these labels exchange traffic with `other` on a port.
pub fn allows(policies: &[Value], direction: Direction, labels: &Value, other: Party<'_>, port: u16) -> bool {
    let governs = |policy: &Value| {
        policy.texts("spec.policyTypes").any(|kind| kind == direction.policy_type)
            && Selector::of(policy.at("spec.podSelector")).matches(labels)
    };
    let opens = |policy: &Value| {
        policy["spec"].items(direction.rules).iter().any(|rule| {
            let (ends, numbers) = (rule.items(direction.peers), rule.items("ports"));
            (ends.is_empty() || ends.iter().any(|peer| is_peer(peer, policy.namespace(), other)))
                && (numbers.is_empty() || numbers.iter().any(|open| open["port"] == port))
        })
    };
    !policies.iter().any(governs) || policies.iter().any(|policy| governs(policy) && opens(policy))
}

/// Checks that a copy with these labels is open to the internet, and closed to all that its class withholds.
pub fn ensure_isolated(policies: &[Value], labels: &Value, home: &str) -> Result<()> {
    let neighbour = json!({names::TENANT: "another-tenant", names::COMPONENT: "control-plane"});
    let strangers = [
        Party::Pod("another-tenant", labels),
        Party::Pod(home, &neighbour),
        Party::Address("10.0.0.1"),
        Party::Address("169.254.0.1"),
    ];
    for direction in [network::INGRESS, network::EGRESS] {
        ensure!(allows(policies, direction, labels, PUBLIC, 80), "{} is closed to the internet", direction.rules);
        for stranger in strangers {
            ensure!(!allows(policies, direction, labels, stranger, 80), "{} is open to {stranger:?}", direction.rules);
        }
    }
    Ok(())
}

/// The names of the pods in the workload namespace that a label selector matches.
async fn selected(tenant: &Tenant, selector: &Value) -> Result<BTreeSet<String>> {
    let equal = selector.entries("matchLabels").map(|(key, value)| format!("{key}={}", value.text("")));
    let expressions = selector.items("matchExpressions").iter().map(|expression| {
        let (key, values) = (expression.text("key"), expression.texts("values").collect::<Vec<_>>().join(","));
        match expression.text("operator") {
            "Exists" => key.to_owned(),
            "DoesNotExist" => format!("!{key}"),
            operator => format!("{key} {} ({values})", operator.to_lowercase()),
        }
    });
    let labels = equal.chain(expressions).collect::<Vec<_>>().join(",");
    let pods = tenant.host.api.list(POD, &tenant.id, Filter::labels(&labels)).await?;
    Ok(pods.iter().map(|pod| pod.name().to_owned()).collect())
}

/// The pods that the peers of a rule match. No peer of a copy may look beyond the workload namespace.
async fn peers(tenant: &Tenant, peers: &[&Value]) -> Result<BTreeSet<String>> {
    let mut pods = BTreeSet::new();
    for peer in peers {
        ensure!(peer.has("podSelector") && !peer.has("namespaceSelector"), "{peer} is not confined to the tenant");
        pods.extend(selected(tenant, &peer["podSelector"]).await?);
    }
    Ok(pods)
}

#[tokio::test]
async fn the_usual_rule_for_dns_opens_the_way_to_the_tenants_own_server() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("egress").await?;
    let deny = json!({"spec": {"podSelector": {}, "policyTypes": ["Egress"]}});
    let deny = space.create(NETWORK_POLICY, "deny", deny).await?;
    let server = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
        "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
    });
    let rule = json!({"to": [server], "ports": [{"protocol": "UDP", "port": 53}]});
    let allow = json!({"spec": {"podSelector": {}, "policyTypes": ["Egress"], "egress": [rule]}});
    let allow = space.create(NETWORK_POLICY, "dns", allow).await?;
    let client = space.run("client", pod(WEB, json!({}))).await?;

    let (deny, allow) = (tenant.copy(NETWORK_POLICY, &deny).await?, tenant.copy(NETWORK_POLICY, &allow).await?);
    for copy in [&deny, &allow] {
        assert_eq!(selected(&tenant, copy.at("spec.podSelector")).await?, BTreeSet::from([copy_name(&client)]));
        assert_eq!(copy["spec"]["policyTypes"], json!(["Egress"]));
    }
    assert!(!deny.has("spec.egress"), "{deny}");
    let servers = tenant.api.list(POD, "kube-system", Filter::labels("k8s-app=kube-dns")).await?;
    let servers: BTreeSet<_> = servers.iter().map(copy_name).collect();
    assert!(!servers.is_empty());
    assert_eq!(peers(&tenant, &allow.each("spec.egress[].to[]")).await?, servers);

    // A policy is enforced on the port of the pod, which need not be that of its Service.
    let labels = "kubernetes.io/service-name=kube-dns";
    let slices = tenant.api.list(ENDPOINT_SLICE, "kube-system", Filter::labels(labels)).await?;
    let listening = slices.iter().flat_map(|slice| slice.items("ports")).find(|port| port["protocol"] == "UDP");
    let listening = listening.context("the DNS server has no UDP port")?.pick(&["protocol", "port"]);
    assert!(allow.each("spec.egress[].ports[]").contains(&&listening), "{allow} does not open {listening}");

    let lookup = "nslookup -type=a kubernetes.default.svc.cluster.local | grep '^Address: '";
    eventually("a name resolves", async || space.exec("client", lookup).await).await.map(drop)
}

#[tokio::test]
async fn a_policy_follows_the_labels_of_namespaces_and_goes_with_its_original() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, other) = (tenant.space("guarded").await?, tenant.space("visitor").await?);
    let labelled = oversized(json!({"metadata": {"labels": {"app": "web"}}}));
    let (near, far) = (space.create(POD, "web", labelled.clone()).await?, other.create(POD, "web", labelled).await?);
    tenant.copy(POD, &near).await?;
    tenant.copy(POD, &far).await?;

    let from = json!([{"podSelector": {}}, {"namespaceSelector": {"matchLabels": {"trusted-by": space.name}}}]);
    let spec = json!({"podSelector": {"matchLabels": {"app": "web"}}, "ingress": [{"from": from}]});
    let policy = space.create(NETWORK_POLICY, "guard", json!({"spec": spec})).await?;
    let copy = tenant.copy(NETWORK_POLICY, &policy).await?;
    assert_eq!(selected(&tenant, copy.at("spec.podSelector")).await?, BTreeSet::from([copy_name(&near)]));

    for (label, admitted) in [(None, vec![&near]), (Some(&space.name), vec![&near, &far]), (None, vec![&near])] {
        tenant
            .api
            .merge(&NAMESPACE.at("", &other.name), &json!({"metadata": {"labels": {"trusted-by": label}}}))
            .await?;
        let admitted: BTreeSet<_> = admitted.into_iter().map(copy_name).collect();
        eventually(&format!("the copy admits {admitted:?}"), async || {
            let current = tenant.copy(NETWORK_POLICY, &policy).await?;
            let found = peers(&tenant, &current.each("spec.ingress[].from[]")).await?;
            ensure!(found == admitted, "it admits {found:?}");
            Ok(())
        })
        .await?;
    }
    space.delete(NETWORK_POLICY, "guard").await?;
    tenant.host.until_gone(&NETWORK_POLICY.of(&copy)).await
}

#[tokio::test]
async fn a_tenants_policy_narrows_its_isolation_and_never_widens_it() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, home) = (tenant.space("isolated").await?, tenant.address.key.namespace.as_str());
    let policies = async || tenant.host.api.list(NETWORK_POLICY, &tenant.id, Filter::ALL).await;
    let original = space.create(POD, "web", oversized(json!({}))).await?;
    let copy = tenant.copy(POD, &original).await?;
    ensure_isolated(&policies().await?, copy.labels(), home).context("with no policy of the tenant's")?;

    let all =
        json!([{"namespaceSelector": {}}, {"ipBlock": {"cidr": "0.0.0.0/0"}}, {"ipBlock": {"cidr": "169.254.0.0/16"}}]);
    let spec = json!({"podSelector": {}, "ingress": [{}, {"from": all}], "egress": [{}, {"to": all}]});
    let policy = space.create(NETWORK_POLICY, "own", json!({"spec": spec})).await?;
    let address = NETWORK_POLICY.of(&tenant.copy(NETWORK_POLICY, &policy).await?);
    let directions = [network::INGRESS, network::EGRESS];
    let governed = |copy: &Value| directions.iter().all(|direction| copy.label(direction.label).is_some());
    let copy = tenant.host.until(&POD.of(&copy), "is under the tenant's policy", governed).await?;
    ensure_isolated(&policies().await?, copy.labels(), home).context("with a policy that allows everything")?;

    space.merge(NETWORK_POLICY, "own", json!({"spec": {"ingress": null, "egress": null}})).await?;
    tenant.host.until(&address, "has no rule", |own| !own.has("spec.ingress") && !own.has("spec.egress")).await?;
    let narrowed = policies().await?;
    for direction in directions {
        ensure!(!allows(&narrowed, direction, copy.labels(), PUBLIC, 80), "{} is still open", direction.rules);
    }
    Ok(())
}
