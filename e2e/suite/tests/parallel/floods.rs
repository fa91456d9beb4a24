//! What holds a tenant that makes more pods than the host can take. The tenant is tuned for density, so this also
//! shows that one with no watch cache works.

use sublet_e2e::prelude::*;

use crate::classes::{create_as, team};

const OBJECTS: usize = 20;
/// A scheduler that the host does not run.
const ABSENT: &str = "absent";

#[tokio::test]
#[ignore = "long"]
async fn a_flood_of_pods_fills_neither_the_hosts_scheduler_nor_the_syncer() -> Result<()> {
    let host = Cluster::host().await?;
    let home = team(&host).await?;
    let limits = json!({"podBurst": 0, "objects": OBJECTS});
    let class = host.class(json!({"limits": limits, "workloads": {"schedulers": [ABSENT]}})).await?;
    let spec = json!({"className": class, "controlPlane": {"optimizeFor": "Density", "storage": {"ephemeral": true}}});
    let tenant = Tenant::open(&host, &create_as(&home, "admin", "dev", &spec).await?).await?;
    tenant.until_ready().await?;
    let (waiting, stored) = (tenant.space("waiting").await?, tenant.space("stored").await?);
    let queued = Box::pin(few_await_the_scheduler(&tenant, &waiting)).await;
    let piled = Box::pin(a_pile_is_refused_until_it_shrinks(&stored)).await;
    ensure!(queued.is_ok() && piled.is_ok(), "the scheduler: {queued:?}\nthe pile: {piled:?}");
    Ok(())
}

/// No copy gets an answer, so two go every two seconds, and the last pod overtakes the held ones by its priority.
async fn few_await_the_scheduler(tenant: &Tenant, space: &Space) -> Result<()> {
    let create = async |name: String, class: Option<&str>| {
        let spec = json!({"schedulerName": ABSENT, "priorityClassName": class});
        space.create(POD, &name, pod(WEB, json!({"spec": spec}))).await
    };
    let plain = futures::future::try_join_all((0..12).map(|index| create(format!("plain-{index}"), None))).await?;
    let urgent = create("urgent".to_owned(), Some("system-cluster-critical")).await?;
    let urgent = tenant.copy(POD, &urgent).await?.time("metadata.creationTimestamp").context("it has no time")?;
    let mut times = Vec::new();
    for made in &plain {
        times.extend(tenant.copy(POD, made).await?.time("metadata.creationTimestamp"));
    }
    times.sort();
    let is_paced = times.windows(5).all(|five| five[0] + Duration::from_secs(2) <= five[4]);
    ensure!(times.len() == 12 && is_paced, "the copies were made at {times:?}");
    ensure!(urgent < times[11], "the urgent pod's copy was made at {urgent}, and the others at {times:?}");
    Ok(())
}

async fn a_pile_is_refused_until_it_shrinks(space: &Space) -> Result<()> {
    let gated = || pod(WEB, json!({"spec": {"schedulingGates": [{"name": "example.com/never"}]}}));
    let probe = async || space.kubectl(&["run", "probe", "--image", BUSYBOX, "--dry-run=server"]).await;
    probe().await?;
    for index in 0..OBJECTS * 2 {
        // The tenant's other pods count too, so the last may be refused already.
        let made = space.create(POD, &format!("gated-{index}"), gated()).await;
        ensure!(made.is_ok() || index >= OBJECTS, "{made:?}");
    }
    let refusal = eventually("a pod is refused", async || probe().await.err().context("it is taken")).await?;
    ensure!(format!("{refusal:#}").contains("twice the VirtualClusterClass's limits.objects"), "{refusal:#}");
    space.kubectl(&["delete", "pods", "--all", "--wait=false"]).await?;
    eventually("pods are taken again", probe).await.map(drop)
}
