//! The seeded fault run: breaks a tenant's parts under load, and then checks that nothing was lost.

mod checks;
mod client;
mod deck;
mod deletions;
mod faults;
mod load;
mod maintenance;
mod operation;
mod records;
mod report;
mod restore;
mod snapshot;
mod witness;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde_json::json;
use sublet_core::json::without_nulls;
use sublet_core::names;
use sublet_core::resource::{Address, CLASS, POD, PVC, Resource};
use sublet_runtime::cache::{Cache, Keep, Notice};
use tokio::sync::RwLock;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::client::Client;
use self::deck::{Deck, Fault};
use self::load::Ledger;
use self::report::Invariant;
pub use self::report::Report;
use self::witness::Witness;
use crate::cluster::discard;
use crate::nodes::{NODES, local_host};
use crate::{Cluster, Space, Tenant};

const PACE: Duration = Duration::from_secs(1);
/// The load soon gives up on a request, so that it is back as soon as the tenant is.
const REQUEST_DEADLINE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    /// Decides the order, the targets and the lengths of the faults. Default: a random one, which is printed.
    #[arg(long)]
    pub seed: Option<u64>,
    /// How many faults to inject, at about one a second.
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub faults: u32,
    /// Leaves out what takes long to get over: all but killed processes, deleted objects and brief resets.
    #[arg(long)]
    pub short: bool,
    /// The control plane's replicas. Default: three for an even seed, and one for an odd seed or with --short.
    #[arg(long, value_name = "1|3", value_parser = parse_replicas)]
    pub replicas: Option<usize>,
}

fn parse_replicas(text: &str) -> Result<usize, &'static str> {
    text.parse::<usize>().ok().filter(|count| matches!(count, 1 | 3)).ok_or("a control plane has 1 or 3 replicas")
}

/// The tenant under test, and what is known of all that was done to it.
struct Stage {
    space: Space,
    /// Its credentials last only until the CA is rotated.
    tenant: Tenant,
    _class: Option<Class>,
    client: Mutex<Client>,
    /// The minor versions that are still to come.
    upgrades: Mutex<VecDeque<String>>,
    /// The load writes to the tenant under a read lock, and a restore takes the write lock.
    pause: RwLock<()>,
    short: bool,
    replicas: usize,
    witness: Arc<Mutex<Witness>>,
    ledger: Mutex<Ledger>,
    interrupted: CancellationToken,
    /// Since when no further fault has been due.
    dealt_at: Mutex<Option<Instant>>,
}

/// The tenant's own class, which is deleted after it.
struct Class {
    host: Cluster,
    address: Address,
}

impl Class {
    /// With the default overlap, a rotation would take a day.
    async fn create() -> Result<Self> {
        let host = Cluster::host().await?;
        let name = host.class(json!({"certificates": {"overlapSeconds": 10}})).await?;
        Ok(Self { host, address: CLASS.at("", &name) })
    }
}

impl Drop for Class {
    fn drop(&mut self) {
        discard(&self.host, &self.address);
    }
}

/// The minor versions that the tenant is to run, in order. The seed picks the first, and leaves at least one upgrade.
async fn minors(seed: u64) -> Result<VecDeque<String>> {
    let loaded = local_host(&["loaded-minors"]).await?;
    let starts = loaded.split_whitespace().count().saturating_sub(1).max(1);
    let first = usize::try_from(seed / 2).unwrap_or_default() % starts;
    Ok(loaded.split_whitespace().skip(first).map(str::to_owned).collect())
}

fn log(text: &str) {
    println!("{:.1} {text}", jiff::Timestamp::now());
}

/// The run as a command. An interrupt ends the faults early, so that each is still undone.
pub async fn command(arguments: Arguments) -> Result<()> {
    let interrupted = CancellationToken::new();
    let cancel = interrupted.clone();
    let _listener = AbortOnDropHandle::new(tokio::spawn(async move {
        if tokio::signal::ctrl_c().await.is_ok() {
            eprintln!("Undoing the outstanding faults");
            cancel.cancel();
        }
    }));
    let report = Box::pin(run(&arguments, &interrupted)).await?;
    println!("\n{report}");
    ensure!(report.is_clean(), "the run found violations");
    Ok(())
}

/// Creates a tenant, injects the faults, checks, and deletes the tenant.
pub async fn run(arguments: &Arguments, interrupted: &CancellationToken) -> Result<Report> {
    let seed: u64 = arguments.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let replicas = arguments.replicas.unwrap_or(if seed.is_multiple_of(2) && !arguments.short { 3 } else { 1 });
    log(&format!("Seed {seed}, replicas: {replicas}. Creating a tenant and its workloads"));
    let stage = Box::pin(Stage::new(seed, arguments.short, replicas, interrupted.clone())).await?;
    let healthy = stage.tenant.host.healthy().await?;
    let _watches = (stage.watch(POD, Witness::see_pod).await?, stage.watch(PVC, Witness::see_claim).await?);

    let mut report = Report { seed, replicas, ..Report::default() };
    let calm = CancellationToken::new();
    let faults = async {
        stage.storm(arguments.faults, &mut report).await;
        calm.cancel();
    };
    tokio::join!(Box::pin(faults), Box::pin(stage.load(&calm)));
    if !arguments.short {
        // A fault starts its own node again, unless an interrupt ended that command.
        for node in NODES {
            local_host(&["start-node", node]).await?;
        }
    }
    ensure!(!interrupted.is_cancelled(), "interrupted after {} faults", report.faults());

    log("Waiting for both sides to settle");
    report.violations.extend(Box::pin(stage.check()).await);
    let (records, missing) = stage.read_back(&stage.client()).await;
    report.records = records;
    report.violations.extend(missing);
    if let Err(error) = stage.tenant.host.until_recovered(&healthy).await {
        report.violations.insert((Invariant::Recovery, format!("{error:#}")));
    }
    report.writes = stage.ledger.lock().writes;
    stage.witness.lock().testify(&mut report);
    Ok(report)
}

impl Stage {
    async fn new(seed: u64, short: bool, replicas: usize, interrupted: CancellationToken) -> Result<Self> {
        let (class, mut upgrades) =
            if short { (None, VecDeque::new()) } else { (Some(Class::create().await?), minors(seed).await?) };
        let class_name = class.as_ref().map(|class| class.address.key.name.clone());
        let spec = without_nulls(json!({"className": class_name, "version": upgrades.pop_front()}));
        log(&format!("The tenant has the spec {spec}, and can be upgraded to {upgrades:?}"));
        let tenant = Tenant::own("chaos", spec).await?;
        if replicas > 1 {
            tenant.edit(json!({"controlPlane": {"replicas": replicas}})).await?;
            tenant.until_holding(&["Ready", "HighlyAvailable"]).await?;
        }
        let space = tenant.space("chaos").await?;
        let client = Mutex::new(Client::open(&tenant, String::new()).await?);
        let stage = Self {
            space,
            tenant,
            _class: class,
            client,
            upgrades: Mutex::new(upgrades),
            pause: RwLock::default(),
            short,
            replicas,
            witness: Arc::default(),
            ledger: Mutex::default(),
            interrupted,
            dealt_at: Mutex::default(),
        };
        Box::pin(stage.furnish()).await?;
        Ok(stage)
    }

    /// Selects what the host holds for the load's namespace.
    fn copies(&self) -> String {
        format!("{}={}", names::NAMESPACE, self.space.name)
    }

    /// Shows the witness every change to the copies. The host's API may freeze, but it loses no event.
    async fn watch(&self, resource: Resource, see: witness::See) -> Result<AbortOnDropHandle<()>> {
        let witness = self.witness.clone();
        let listener = move |notice: Notice<'_>| match notice {
            Notice::Changed(copy) => see(&mut witness.lock(), copy, false),
            Notice::Removed(copy) => see(&mut witness.lock(), copy, true),
            Notice::Listed => {}
        };
        let cache = Arc::new(Cache::new(resource, &self.tenant.id, &self.copies(), Keep::Whole, Box::new(listener)));
        let (running, api) = (cache.clone(), self.tenant.host.api.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move { running.run(&api).await }));
        let synced = timeout(Duration::from_mins(1), cache.synced()).await;
        synced.with_context(|| format!("cannot list the host's {}", resource.plural))?;
        Ok(task)
    }

    async fn play(&self, fault: Fault, roll: u16) -> (Fault, Result<Fault>) {
        let number = self.witness.lock().begin(fault);
        let result = Box::pin(self.inject(fault, roll)).await;
        self.witness.lock().end(number, result.is_ok());
        (fault, result)
    }

    /// No fault is ever cancelled: each is bounded, and undoes itself before it returns.
    async fn storm(&self, faults: u32, report: &mut Report) {
        let (began, limit) = (Instant::now(), Duration::from_mins(2) + PACE * 3 * faults);
        let wanted = usize::try_from(faults).unwrap_or(usize::MAX);
        let mut deck = Deck::new(report.seed, self.short);
        let mut outstanding: FuturesUnordered<LocalBoxFuture<'_, (Fault, Result<Fault>)>> = FuturesUnordered::new();
        let mut pace = interval(PACE);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let more = report.faults() + outstanding.len() < wanted
                && began.elapsed() < limit
                && !self.interrupted.is_cancelled();
            let dealt_at = *self.dealt_at.lock();
            *self.dealt_at.lock() = (!more).then(|| dealt_at.unwrap_or_else(Instant::now));
            tokio::select! {
                Some((drawn, result)) = outstanding.next() => {
                    deck.release(drawn, result.is_ok(), Instant::now());
                    match result {
                        Ok(done) => {
                            *report.injected.entry(done).or_default() += 1;
                            log(&format!("  over: {done} ({} of {wanted})", report.faults()));
                        }
                        Err(error) => {
                            report.missed += 1;
                            pace.reset_after(PACE / 10);
                            log(&format!("  missed: {drawn}: {error:#}"));
                        }
                    }
                }
                _ = pace.tick(), if more => {
                    if let Some((drawn, roll)) = deck.draw(Instant::now()) {
                        log(&drawn.to_string());
                        outstanding.push(self.play(drawn, roll).boxed_local());
                    }
                }
                else => break,
            }
        }
        report.took = began.elapsed();
        if report.faults() < wanted {
            report.violations.insert((Invariant::Recovery, format!("only {} faults found a target", report.faults())));
        }
    }
}
