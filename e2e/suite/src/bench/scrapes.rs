//! What it costs when 50 tenants scrape one node. 50 control planes do not fit on the machine, so one tenant runs, and
//! the benchmark asks the operator as the syncers of 49 that sleep.

use std::fmt::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::json;
use sublet_core::json::Json;
use sublet_core::names::{HostName, TenantId};
use sublet_core::resource::{Key, NODE, POD, VIRTUAL_CLUSTER};
use sublet_core::statistics::Route;
use tokio::time::sleep;

use super::figures::{SCRAPES_OPERATOR, SCRAPES_READS, SCRAPES_SYNCER, Sample};
use super::fleet::{clear, operators, populate_asleep};
use super::process::Process;
use super::stage::{Stage, remove, settle};
use super::watch::BATCH;
use crate::fake_kubelet::{AsSyncer, FakeKubelet, HOSTS, cadvisor_labels};
use crate::{Tenant, fake_node, pod, unique};

const SLEEPING: u32 = 49;
/// Of the running tenant. Each of the others has one pod, so it has half of the reply.
const PODS: u32 = SLEEPING;
const REPLY: usize = 10 << 20;
const METRIC: &str = "container_cpu_usage_seconds_total";
/// Just longer than the operator keeps a read.
const INTERVAL: Duration = Duration::from_secs(11);
const SAMPLE_PERIOD: Duration = Duration::from_millis(10);

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let ((tenant, space), node) = (stage.new_tenant().await?, unique("bench"));
    let (host, asleep) = (stage.host.clone(), stage.host.space("scrapes").await?);
    stage.afterwards(clear(host.clone(), asleep.name.clone()));
    let (address, selector) = (tenant.address.clone(), format!("{BATCH}={node}"));
    stage.afterwards(
        async move { fake_node::remove_labelled(&host, &selector).await.and(remove(&host, &address).await) },
    );
    populate_asleep(&asleep, SLEEPING).await?;

    let kubelet = FakeKubelet::start(&stage.host, &node, json!({BATCH: node})).await?;
    tenant.until(&NODE.at("", &node), "is mirrored", |_| true).await?;
    let (mut copies, mut sleepers) = (Vec::new(), Vec::new());
    for index in 0..PODS {
        let made = space.create(POD, &format!("web-{index}"), pod("true", json!({"spec": {"nodeName": node}}))).await?;
        copies.push((tenant.id.clone(), HostName::of(&Key::of(&made)).to_string()));
    }
    for cluster in asleep.list(VIRTUAL_CLUSTER, "").await? {
        let id = TenantId::of(&Key::of(&cluster)).to_string();
        sleepers.push((AsSyncer::new(&stage.host, &id).await?, id.clone()));
        copies.push((id, "web".to_owned()));
    }
    let (text, of_a_pod) = reply(&copies)?;
    kubelet.answer(Route::Cadvisor, text);
    settle(&tenant).await?;

    let processes = [Process::all_of(&tenant.syncer_pod().await?).await?, operators(stage).await?];
    let (before, mut samples) = (memory(&processes)?, Vec::new());
    for run in 0..stage.runs {
        fake_node::renew(&stage.host, &node).await?;
        sleep(INTERVAL * run.min(1)).await;
        let mut peak = before;
        tokio::select! {
            scraped = Box::pin(scrape(&tenant, &sleepers, &node, of_a_pod)) => scraped?,
            failed = follow_peak(&processes, &mut peak) => failed?,
        }
        samples.push(SCRAPES_READS.alone(kubelet.take_reads().into()));
        samples.extend([SCRAPES_SYNCER.beside(peak[0], before[0]), SCRAPES_OPERATOR.beside(peak[1], before[1])]);
    }
    Ok(samples)
}

/// At least [`REPLY`] bytes, and how many series each pod has in it.
fn reply(copies: &[(String, String)]) -> Result<(String, usize)> {
    let labels: Vec<_> = copies.iter().map(|(namespace, pod)| cadvisor_labels(namespace, pod, "main")).collect();
    let (mut text, mut rounds) = (format!("# TYPE {METRIC} counter\n"), 0);
    while text.len() < REPLY {
        for labels in &labels {
            writeln!(text, r#"{METRIC}{{cpu="cpu{rounds:03}",{labels}}} 1234.5678 1700000000000"#)?;
        }
        rounds += 1;
    }
    Ok((text, rounds))
}

/// All at once. Each must get all of its own series, and no other.
async fn scrape(tenant: &Tenant, sleepers: &[(AsSyncer, String)], node: &str, of_a_pod: usize) -> Result<()> {
    let series = |text: &str| text.lines().filter(|line| line.starts_with(METRIC)).count();
    let running = async {
        let reply =
            tenant.api.get_path(&format!("{}/metrics/cadvisor", NODE.at("", node).part("proxy").path())).await?;
        let (text, due) = (reply.text(""), of_a_pod * PODS as usize);
        ensure!(series(text) == due && !text.contains(HOSTS), "the tenant got {} series of {due}", series(text));
        anyhow::Ok(())
    };
    let sleeping = sleepers.iter().enumerate().map(|(turn, (syncer, id))| async move {
        let text = syncer.ask(turn, node, Route::Cadvisor).await?;
        let own = text.matches(id.as_str()).count();
        ensure!(series(&text) == of_a_pod && own == of_a_pod, "{id} got {} series, {own} its own", series(&text));
        anyhow::Ok(())
    });
    tokio::try_join!(running, try_join_all(sleeping)).map(drop)
}

/// Of each group, in MiB.
fn memory(groups: &[Vec<Process>; 2]) -> Result<[f64; 2]> {
    let sum = |group: &[Process]| group.iter().map(Process::memory).sum::<Result<f64>>();
    Ok([sum(&groups[0])?, sum(&groups[1])?])
}

/// It ends only if it fails.
async fn follow_peak(groups: &[Vec<Process>; 2], peak: &mut [f64; 2]) -> Result<()> {
    loop {
        for (peak, now) in peak.iter_mut().zip(memory(groups)?) {
            *peak = peak.max(now);
        }
        sleep(SAMPLE_PERIOD).await;
    }
}
