//! Runs an engine for as long as the tenant's API serves the same etcd data, and reports its status.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use sublet_core::json::{Json, timestamp};
use sublet_core::kinds::dns;
use sublet_core::kinds::node::Altered;
use sublet_core::names::{self, HostName};
use sublet_core::reason::Reason;
use sublet_core::report::{Problem, Report};
use sublet_core::resource::{Address, CONFIG_MAP, NAMESPACE, SERVICE};
use sublet_core::sync::{Side, Topic};
use sublet_core::volumes::{REQUESTS_AT_ONCE, Request};
use sublet_runtime::api::{self, Error};
use sublet_runtime::epoch;
use tokio::time::{Instant, sleep, timeout};

use crate::engine::Engine;
use crate::engine::usage::LastCount;
use crate::link::Link;

const CHECK_PERIOD: Duration = Duration::from_secs(3);
const CHECK_DEADLINE: Duration = Duration::from_secs(10);
const START_PERIOD: Duration = Duration::from_millis(100);
/// A change that has waited this long means that the syncer is behind.
const BEHIND: Duration = Duration::from_secs(30);

struct EtcdState {
    identity: String,
    revision: u64,
}

struct Reporter<'a> {
    link: &'a Link,
    report: Report,
    sent: Report,
}

pub async fn run(link: &Link, pod: &str, paused: bool) {
    let mut reporter = Reporter::resume(link, pod).await;
    let mut pause = START_PERIOD;
    loop {
        let problem = match read_etcd(link).await {
            _ if paused => Reason::Paused.because("spec.paused is set"),
            Err(error) => unreachable(&error),
            Ok(store) => match reporter.accept(&store).await {
                Ok(()) => {
                    sync(link, store, &mut reporter).await;
                    pause = START_PERIOD;
                    continue;
                }
                Err(problem) => problem,
            },
        };
        reporter.report.problem = Some(problem);
        reporter.send().await;
        sleep(pause).await;
        pause = (pause + START_PERIOD / 20).min(CHECK_PERIOD);
    }
}

fn unreachable(error: &Error) -> Problem {
    Reason::TenantUnreachable.because(format!("the syncer cannot reach the tenant's API: {error}"))
}

async fn read_etcd(link: &Link) -> api::Result<EtcdState> {
    let path = format!("{}?fieldSelector=metadata.name%3Dkube-system", NAMESPACE.path(""));
    let list = link.tenant.clone().with_limits(CHECK_DEADLINE, 1 << 20).get_path(&path).await?;
    let namespace = list.items("items").first().ok_or_else(|| Error::Unreachable("it is still starting".into()))?;
    let revision = list.text("metadata.resourceVersion").parse().unwrap_or_default();
    Ok(EtcdState { identity: namespace.uid().to_owned(), revision })
}

/// Returns when etcd's data was replaced or rolled back, or the API was unreachable, since no watch survives that.
async fn sync(link: &Link, mut store: EtcdState, reporter: &mut Reporter<'_>) {
    let engine = Engine::new(link, store.identity.clone());
    let supervise = async {
        let (mut checked, mut failure, mut last_count) = (Instant::now(), None, LastCount::default());
        loop {
            if checked.elapsed() >= CHECK_PERIOD {
                match read_etcd(link).await {
                    Ok(now) if now.identity != store.identity => return,
                    Ok(now) if now.revision < store.revision => {
                        // etcd was restored by hand, and lacks the originals of the copies that were made since.
                        reporter.report.store = format!("{}@{}", store.identity, store.revision);
                        return;
                    }
                    // A server that vanished without closing its connections has left every watch hanging.
                    Ok(_) if failure.is_some() => return,
                    Ok(now) => store = now,
                    Err(error) => failure = Some(unreachable(&error)),
                }
                checked = Instant::now();
            }
            if let Some(requests) = engine.count_requests(&mut last_count).await {
                reporter.report.requests = requests;
            }
            describe(&engine, &mut reporter.report, failure.clone(), link.settings.nodes.write_back);
            if engine.cached(Side::Host, &reporter.address()).is_some_and(|held| Report::read(&held).is_none()) {
                // It was deleted, and the operator has made an empty one.
                reporter.sent = Report::default();
            }
            reporter.send().await;
            let _ = timeout(CHECK_PERIOD, engine.news()).await;
        }
    };
    tokio::select! { () = engine.run() => {}, () = supervise => tracing::info!("reading both sides again") }
}

fn describe(engine: &Engine<'_>, report: &mut Report, failure: Option<Problem>, write_back: bool) {
    let behind = engine.oldest_wait() > BEHIND;
    report.problem = failure
        .or_else(|| engine.failure(false).map(|failure| Reason::Behind.because(failure)))
        .or_else(|| {
            behind.then(|| Reason::Behind.because(format!("changes wait for more than {BEHIND:?} to be synced")))
        })
        .or_else(|| (!engine.has_started()).then(|| Reason::Starting.because("the syncer is reading both sides")));
    if !engine.has_started() {
        return;
    }
    report.dns_problem = dns::problem(&engine.facts(&Topic::DnsPods));
    report.dns_colocation = engine.facts(&Topic::DnsColocation).first().map(|message| message.text("").to_owned());
    report.sharing = engine.facts(&Topic::Sharing).iter().filter_map(|fact| Problem::deserialize(fact).ok()).collect();
    report.sharing.extend(engine.failure(true).map(|failure| Reason::CannotWatch.because(failure)));
    [report.kept_claims, report.lost_claims] = [Topic::KeptClaims, Topic::LostClaims]
        .map(|topic| engine.facts(&topic).iter().take(50).map(|pvc| pvc.text("").to_owned()).collect::<Vec<_>>());
    let requests = engine.facts(&Topic::VolumeRequests);
    let requests = requests.iter().flat_map(|fact| fact.items("")).filter_map(|one| Request::deserialize(one).ok());
    report.volumes = requests.take(REQUESTS_AT_ONCE).collect();
    let dropped = engine.facts(&Topic::DroppedAnnotations);
    let dropped: BTreeSet<_> = dropped.iter().map(|fact| format!("{:.300}", fact.text(""))).collect();
    report.dropped_annotations = dropped.into_iter().take(20).collect();
    let altered = engine.facts(&Topic::Overlays);
    let mut altered: Vec<_> = altered.iter().filter_map(|node| Altered::deserialize(node).ok()).collect();
    altered.sort_by(|one, other| one.name.cmp(&other.name));
    report.altered_nodes = Some(altered.iter().map(|node| node.name.clone()).collect());
    let written_back = altered.into_iter().filter(|node| write_back && !node.shadowed);
    report.overlays = written_back.map(|node| (node.name, node.overlay)).collect();
}

impl<'a> Reporter<'a> {
    /// Starts from the last report, which has the identity of the etcd data that the copies came from.
    async fn resume(link: &'a Link, pod: &str) -> Self {
        let id = link.settings.id.as_str();
        let last = CONFIG_MAP.at(id, names::REPORT);
        let witness = SERVICE.at(id, HostName::of(&dns::key()).as_str());
        loop {
            match tokio::try_join!(link.host.get(&last), link.host.get(&witness)) {
                Ok((last, witness)) => {
                    let sent = last.as_ref().and_then(Report::read).unwrap_or_default();
                    let mut report = Report { pod: pod.to_owned(), ..sent.clone() };
                    // Unless the last syncer saw the tenant's API stop, that API has been serving with no syncer.
                    report.missed_changes |=
                        sent.problem.as_ref().is_none_or(|problem| problem.reason != Reason::TenantUnreachable);
                    if report.store.is_empty() {
                        // The report was lost, but every copy records the etcd identity too.
                        witness
                            .unwrap_or_default()
                            .annotation(names::STORE)
                            .unwrap_or_default()
                            .clone_into(&mut report.store);
                    }
                    return Self { link, report, sent };
                }
                Err(error) => tracing::warn!(%error, "cannot read the last report"),
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// An error is why the copies may not be synced with this etcd data.
    async fn accept(&mut self, store: &EtcdState) -> Result<(), Problem> {
        let (settings, known) = (&self.link.settings, &self.report.store);
        if !known.is_empty() && *known != store.identity {
            // A rollback has its own identity, so that an earlier acceptance of the etcd data does not cover it.
            let rolled_back = known.starts_with(&store.identity);
            let name = if rolled_back { known } else { &store.identity };
            if !settings.ephemeral && settings.accepted_store.as_ref() != Some(name) {
                return Err(Reason::StoreChanged.because(name));
            }
            if rolled_back {
                let marked = epoch::start(&self.link.host, settings.id.as_str()).await;
                marked.map_err(|error| Reason::Behind.because(format!("cannot mark the PVCs to keep: {error}")))?;
            }
            self.report.store_reset_at = settings.ephemeral.then(|| timestamp(Timestamp::now()));
        }
        self.report.store.clone_from(&store.identity);
        self.report.problem = Some(Reason::Starting.because("the syncer is reading both sides"));
        self.send().await;
        Ok(())
    }

    fn address(&self) -> Address {
        CONFIG_MAP.at(self.link.settings.id.as_str(), names::REPORT)
    }

    async fn send(&mut self) {
        self.link.plugins.exchange(&mut self.report);
        self.report.missed_changes = match &self.report.problem {
            None => false,
            // The watches fail as the API stops, which may be reported first.
            Some(problem) if problem.reason == Reason::TenantUnreachable || problem.reason == Reason::Behind => {
                self.report.missed_changes
            }
            Some(_) => true,
        };
        if self.report != self.sent {
            match self.link.host.merge(&self.address(), &self.report.data()).await {
                Ok(_) => self.sent.clone_from(&self.report),
                Err(error) => tracing::warn!(%error, "cannot report"),
            }
        }
    }
}

#[cfg(test)]
mod tests;
