//! Three replicas: getting there and back, a lost volume, a full store, and a Kubernetes upgrade.

use std::cell::Cell;
use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use sublet_e2e::prelude::*;
use sublet_runtime::api::Credentials;

/// The steps share one tenant, because starting API servers is the costliest thing in the suite.
#[tokio::test]
#[ignore = "long"]
async fn a_tenant_goes_to_three_replicas_through_an_upgrade_and_back_with_nothing_lost() -> Result<()> {
    let host = Cluster::host().await?;
    let (old, new) = (host.versions("1.33").await?, host.versions("1.34").await?);
    let (new_etcd, old, new) = (new.etcd, old.kubernetes.as_str(), new.kubernetes.as_str());
    let tenant = Tenant::own("replicas", json!({"version": old})).await?;
    let space = tenant.space("app").await?;
    space.run("keeper", pod("sleep 3600", json!({}))).await?;
    let workloads = tenant.workloads(&space.name).await?;

    every_part_is_replicated(&tenant).await?;
    a_member_that_lost_its_volume_is_replaced(&tenant).await?;
    a_space_alarm_takes_ready_away_and_is_cleared(&tenant).await?;
    a_failed_upgrade_stops_at_one_replica(&tenant, old, new).await?;
    the_api_answers_throughout_an_upgrade(&tenant, new).await?;
    for ordinal in 0..3 {
        let image = host.get(&member(&tenant, ordinal)).await?["spec"]["containers"][0]["image"].take();
        ensure!(image.text("").ends_with(&new_etcd), "a member runs {image}");
    }

    let written = space.create(CONFIG_MAP, "written-by-three", json!({})).await?;
    tenant.edit(json!({"controlPlane": {"replicas": null}})).await?;
    tenant.until_holding(&["Ready"]).await?;
    for left in [claim(&tenant, 1), claim(&tenant, 2), PDB.keyed(&tenant.address.key)] {
        tenant.host.until_gone(&left).await?;
    }
    tenant.until(&CONFIG_MAP.of(&written), "is kept", |kept| kept.uid() == written.uid()).await?;
    tenant.until_gone(&PDB.at("kube-system", "sublet-dns")).await?;
    tenant.until_syncing().await?;
    assert_eq!(tenant.workloads(&space.name).await?, workloads);
    Ok(())
}

fn member(tenant: &Tenant, ordinal: usize) -> Address {
    POD.at(&tenant.address.key.namespace, &format!("{}-{ordinal}", tenant.address.key.name))
}

fn claim(tenant: &Tenant, ordinal: usize) -> Address {
    PVC.at(&tenant.address.key.namespace, &format!("data-{}-{ordinal}", tenant.address.key.name))
}

async fn until_replicated(tenant: &Tenant) -> Result<Value> {
    tenant.until_holding(&["Ready", "HighlyAvailable", "StoreIntact"]).await
}

async fn every_part_is_replicated(tenant: &Tenant) -> Result<()> {
    let host = &tenant.host;
    tenant.edit(json!({"controlPlane": {"replicas": 3, "storage": {"size": "11Gi"}}})).await?;
    until_replicated(tenant).await?;
    let mut nodes = BTreeSet::new();
    for ordinal in 0..3 {
        nodes.insert(host.get(&member(tenant, ordinal)).await?.text("spec.nodeName").to_owned());
        host.until(&claim(tenant, ordinal), "has grown", |held| held.text("status.capacity.storage") == "11Gi").await?;
    }
    ensure!(nodes.len() == 3, "the members share the nodes {nodes:?}");
    let spares_one = |budget: &Value| budget.int("status.disruptionsAllowed") == Some(1);
    host.until(&PDB.keyed(&tenant.address.key), "spares a member", spares_one).await?;
    host.until(&PDB.at(OPERATOR_NAMESPACE, &tenant.id), "spares a syncer", spares_one).await?;
    tenant.until(&PDB.at("kube-system", "sublet-dns"), "spares a DNS pod", spares_one).await?;
    let leader = LEASE.at("kube-system", "kube-controller-manager");
    tenant.until(&leader, "is held", |lease| lease.has("spec.holderIdentity")).await.map(drop)
}

/// The first member, since it alone once founded a store.
async fn a_member_that_lost_its_volume_is_replaced(tenant: &Tenant) -> Result<()> {
    let (host, volume) = (&tenant.host, claim(tenant, 0));
    let lost = host.get(&volume).await?;
    let (first, second) = (host.get(&member(tenant, 0)).await?, host.get(&member(tenant, 1)).await?);
    host.api.delete(&volume, lost.uid(), None).await?;
    host.until(&member(tenant, 0), "is evicted", |pod| pod.uid() != first.uid() || pod.is_terminating()).await?;
    let refusal = host.evict(&second, json!({"dryRun": ["All"]})).await.err();
    ensure!(refusal.and_then(|error| error.code()) == Some(429), "a second member could be evicted");

    let rejoined = |pod: &Value| pod.uid() != first.uid() && pod.is_condition_true("Ready");
    host.until(&member(tenant, 0), "has joined again", rejoined).await?;
    ensure!(host.get(&volume).await?.uid() != lost.uid());
    until_replicated(tenant).await.map(drop)
}

async fn a_space_alarm_takes_ready_away_and_is_cleared(tenant: &Tenant) -> Result<()> {
    let Key { namespace, name } = &tenant.address.key;
    let secret = tenant.host.get(&SECRET.at(namespace, &format!("{name}-pki"))).await?;
    let read = |entry: &str| anyhow::Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][entry].text(""))?)?);
    let credentials = Credentials {
        authority: read("etcd-ca.crt")?,
        certificate: read("etcd-client.crt")?,
        key: read("etcd-client.key")?,
    };
    let pod = tenant.host.get(&member(tenant, 0)).await?;
    let forward = tenant.host.forward(&pod, 2379).await?;
    let etcd = Api::connect(&format!("https://{}", forward.address), "etcd", &credentials)?;
    let alarm =
        async |body: Value| etcd.call(http::Method::POST, "/v3/maintenance/alarm", "application/json", &body).await;

    let id = alarm(json!({"action": "GET"})).await?.at("header.member_id").clone();
    let raised = alarm(json!({"action": "ACTIVATE", "memberID": id, "alarm": "NOSPACE"})).await?;
    ensure!(raised.has("alarms"), "{raised}");
    eventually("the alarm is cleared", async || {
        let reply = alarm(json!({"action": "GET"})).await?;
        ensure!(reply.items("alarms").is_empty(), "{reply}");
        Ok(())
    })
    .await?;
    // The space is reclaimed too soon for a poll to see the condition, but each new reason of Ready leaves an Event.
    let fields = format!("involvedObject.name={name},reason=NoSpace,type=Warning");
    eventually("Ready has had the reason NoSpace", async || {
        tenant.host.api.list(EVENT, namespace, Filter::fields(&fields)).await?.pop().context("there is no such Event")
    })
    .await?;
    until_replicated(tenant).await.map(drop)
}

async fn a_failed_upgrade_stops_at_one_replica(tenant: &Tenant, old: &str, new: &str) -> Result<()> {
    let host = &tenant.host;
    let before = [host.get(&member(tenant, 0)).await?, host.get(&member(tenant, 1)).await?];
    tenant.edit(json!({"version": new, "controlPlane": {"featureGates": {"NoSuchGate": true}}})).await?;
    let failure = tenant.until_condition("Upgraded", "UpgradeFailed").await?;
    ensure!(failure.text("message").contains("ended with"), "{failure}");
    ensure!(host.get(&tenant.address).await?.text("status.version") == old);
    let mut snapshots = 0;
    for earlier in &before {
        let pod = host.get(&POD.of(earlier)).await?;
        ensure!(pod.uid() == earlier.uid() && !pod.is_terminating(), "{} was replaced", pod.name());
        let ends = pod.items("status.ephemeralContainerStatuses");
        snapshots += ends.iter().filter(|end| end.int("state.terminated.exitCode") == Some(0)).count();
    }
    ensure!(snapshots == 1, "{snapshots} snapshots were taken");
    Ok(())
}

async fn the_api_answers_throughout_an_upgrade(tenant: &Tenant, new: &str) -> Result<()> {
    let (done, address) = (Cell::new(false), NAMESPACE.at("", "kube-system"));
    let read = async {
        while !done.get() {
            // Like any Kubernetes client, it asks again when a server that is stopping sends it away.
            if tenant.get(&address).await.is_err() {
                tenant.get(&address).await.context("a request failed during the upgrade")?;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        anyhow::Ok(())
    };
    let upgrade = async {
        tenant.edit(json!({"controlPlane": {"featureGates": null}})).await?;
        let cluster = until_replicated(tenant).await?;
        done.set(true);
        anyhow::Ok(cluster)
    };
    let ((), cluster) = tokio::try_join!(read, upgrade)?;
    ensure!(cluster.text("status.version") == new && cluster.condition("Upgraded").is_none(), "{}", cluster["status"]);
    let served = tenant.api.get_path("/version").await?;
    ensure!(served.text("gitVersion").contains(new), "the tenant runs {served}");
    Ok(())
}
