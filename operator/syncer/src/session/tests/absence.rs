//! Two tenants go through the same random history, and the syncer of one is away for parts of it.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use sublet_core::json::{Json, difference};
use sublet_core::kinds::{self, ROUTES, TLS_ROUTE, snapshot};
use sublet_core::names;
use sublet_core::resource::{
    CONFIG_MAP, DEFINITION, INGRESS, Key, POD, PV, PVC, Resource, SECRET, SERVICE, SERVICE_ACCOUNT,
};
use sublet_core::sync::Side;
use sublet_runtime::api::Api;
use sublet_testing::{FakeApi, Trace, seeds};
use tokio_util::task::AbortOnDropHandle;

use super::stories::{self, CAR, Change, POD_IP};
use crate::link::Link;

const SEEDS: u64 = 3;
/// In changes.
const LONGEST_ABSENCE: usize = 40;
/// Longer than an Event waits to be synced.
const BRIEFLY: Duration = Duration::from_millis(300);
/// Longer than a syncer takes to report.
const FULLY: Duration = Duration::from_secs(14);

/// A tenant, its host and its syncer.
struct World {
    tenant: FakeApi,
    host: FakeApi,
    syncer: Option<AbortOnDropHandle<()>>,
    /// How many it has been through.
    changes: usize,
}

fn title(object: &Value) -> String {
    format!("{} {}/{}", object.text("kind"), object.namespace(), object.name())
}

/// Without what depends on when it was written. `others` are the other side's objects.
fn normalised(mut object: Value, others: &[Value]) -> Value {
    for path in ["metadata.uid", "metadata.resourceVersion", "metadata.generation", "spec.renewTime"] {
        object.unset(path);
    }
    // An object whose owner is gone has been collected.
    object.visit("metadata.ownerReferences[]", &mut |owner| drop(owner.unset("uid")));
    // The record of fields has a hash of those UIDs.
    object.map_mut("metadata.annotations").retain(|key, _| key != names::FIELDS && key != "sublet.dev/renew-at");
    if let Some(counterpart) = others.iter().find(|other| object.annotation(names::UID) == Some(other.uid())) {
        object.set_annotation(names::UID, title(counterpart));
    }
    object
}

impl World {
    /// With every object that a story creates, all synced.
    async fn new() -> Self {
        let mut world = Self { tenant: FakeApi::default(), host: FakeApi::default(), syncer: None, changes: 0 };
        let changes = stories::all().into_iter().flat_map(|(_, changes)| changes);
        for change in stories::scenery().into_iter().chain(changes.filter(|one| matches!(one, Change::Create(..)))) {
            world.apply(&change);
        }
        world.start_syncer();
        world.settle(FULLY).await;
        world
    }

    fn start_syncer(&mut self) {
        let [tenant, host] = [&self.tenant, &self.host].map(|side| {
            side.allow_all();
            Api::from_client(side.client())
        });
        let link = Link::new(stories::settings(), tenant, host, false);
        let session = async move { Box::pin(crate::session::run(&link, "syncer", false)).await };
        self.syncer = Some(AbortOnDropHandle::new(tokio::spawn(session)));
    }

    fn api(&self, side: Side) -> &FakeApi {
        if side == Side::Tenant { &self.tenant } else { &self.host }
    }

    /// Returns a description of the change.
    fn apply(&mut self, change: &Change) -> String {
        self.changes += 1;
        let number = self.changes;
        match change {
            Change::Create(side, address, fields) => {
                let mut object = fields(number);
                // The same in both worlds, since some names on the host have it in them.
                object.map_mut("metadata").entry("uid").or_insert_with(|| format!("change-{number}").into());
                self.api(*side).remove(address);
                self.api(*side).put(address, object);
                format!("{number}: create {address} in the {}", side.name())
            }
            Change::Edit(side, address, fields) => {
                if self.api(*side).get(address).is_some() {
                    self.api(*side).put(address, fields(number));
                }
                format!("{number}: edit {address} in the {}", side.name())
            }
            Change::Delete(side, address) => {
                self.api(*side).delete(address);
                format!("{number}: delete {address} in the {}", side.name())
            }
            Change::Evict(key) => {
                if self.tenant.get(&POD.keyed(key)).is_some_and(|pod| pod.has("status.startTime")) {
                    self.host.delete(&stories::copy_of(POD, key));
                } else {
                    self.tenant.delete(&POD.keyed(key));
                }
                format!("{number}: evict {key}")
            }
        }
    }

    /// What the controllers of both sides would do. Each outcome follows from the object's present spec alone.
    fn run_controllers(&self) {
        let Self { tenant, host, .. } = self;
        tenant.collect_garbage();
        tenant.put(&SERVICE_ACCOUNT.at("default", "default"), json!({}));
        for crd in tenant.list(DEFINITION) {
            let established = json!({"type": "Established", "status": "True"});
            tenant.put(&DEFINITION.of(&crd), json!({"status": {"conditions": [established]}}));
        }
        host.collect_garbage();
        self.run_workloads();
        let report = |resource: Resource, status: fn(&Value) -> Option<Value>| {
            for copy in host.list(resource) {
                if let Some(status) = status(&copy) {
                    host.put(&resource.of(&copy), json!({"status": status}));
                }
            }
        };
        report(SERVICE, |copy| {
            (copy.text("spec.type") == "LoadBalancer")
                .then(|| json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.9"}]}}))
        });
        report(INGRESS, |copy| {
            Some(json!({"loadBalancer": {"ingress": [{"hostname": copy["spec"]["rules"][0]["host"]}]}}))
        });
        report(snapshot::SNAPSHOT, |_| Some(json!({"readyToUse": true})));
        report(CAR, |copy| Some(json!({"model": copy.at("spec.model")})));
        for routes in [ROUTES[0], ROUTES[1], TLS_ROUTE] {
            report(routes, |copy| {
                let accepted = json!({"type": "Accepted", "message": copy.texts("spec.hostnames").next()?});
                Some(json!({"parents": [{"parentRef": copy["spec"]["parentRefs"][0], "conditions": [accepted]}]}))
            });
        }
    }

    /// The scheduler and the kubelet, a provisioner, and the controller of Cars.
    fn run_workloads(&self) {
        let host = &self.host;
        for pod in host.list(POD) {
            let conditions = ["PodScheduled", "Ready"].map(|type_| json!({"type": type_, "status": "True"}));
            let status = json!({
                "phase": "Running",
                "startTime": "2026-01-01T00:00:00Z",
                "podIPs": [{"ip": POD_IP}],
                "conditions": conditions,
            });
            host.put(&POD.of(&pod), json!({"spec": {"nodeName": "node1"}, "status": status}));
        }
        let owned_by = |resource: Resource, owner: &Value| {
            let reference = resource.owner(owner.name(), owner.uid(), true);
            json!({"ownerReferences": [reference]})
        };
        for pvc in host.list(PVC) {
            let name = format!("pv-{}", pvc.annotation(names::UID).unwrap_or_default());
            let size = pvc.at("spec.resources.requests");
            let spec = json!({"claimRef": pvc["metadata"].pick(&["namespace", "name"]), "capacity": size});
            host.put(&PV.at("", &name), json!({"metadata": owned_by(PVC, &pvc), "spec": spec}));
            let status = json!({"phase": "Bound", "capacity": size});
            // The binder names the provisioner on every PVC that it hands over.
            let metadata = json!({"annotations": {"volume.kubernetes.io/storage-provisioner": "disks.example.com"}});
            host.put(&PVC.of(&pvc), json!({"metadata": metadata, "spec": {"volumeName": name}, "status": status}));
        }
        for car in host.list(CAR) {
            let data = json!({"data": {"model": car.at("spec.model")}});
            let service = json!({"spec": {"clusterIP": "10.97.0.9"}});
            for (resource, mut made) in [(CONFIG_MAP, data.clone()), (SECRET, data), (SERVICE, service)] {
                made.set("metadata", owned_by(CAR, &car));
                host.put(&resource.of(&car), made);
            }
        }
    }

    /// Waits until nothing has changed for this long. The clock is paused, so that takes no time.
    async fn settle(&self, quiet: Duration) {
        let revisions = || [self.tenant.revision(), self.host.revision()];
        for _ in 0..50 {
            let before = revisions();
            self.run_controllers();
            tokio::time::sleep(quiet).await;
            if revisions() == before {
                return;
            }
        }
        panic!("the objects keep changing, after {:#?}", self.writes().iter().rev().take(10).collect::<Vec<_>>());
    }

    fn state(&self) -> Value {
        let [tenant, host] = [&self.tenant, &self.host].map(FakeApi::objects);
        let mut state = serde_json::Map::new();
        for (side, objects, others) in [("tenant", &tenant, &host), ("host", &host, &tenant)] {
            // The syncer's own Events tell of states that have passed.
            for object in objects.iter().filter(|object| object.text("source.component") != "sublet") {
                state.insert(format!("{side} {}", title(object)), normalised(object.clone(), others));
            }
        }
        Value::Object(state)
    }

    /// The syncer's, since this was last asked.
    fn writes(&self) -> Vec<String> {
        let is_write = |request: &String| ["POST", "PATCH", "DELETE"].iter().any(|verb| request.starts_with(*verb));
        [&self.tenant, &self.host].into_iter().flat_map(FakeApi::requests).filter(is_write).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn every_synced_kind_has_a_story_that_gives_the_syncer_work() {
    let told: BTreeSet<_> = stories::all().iter().map(|(kind, _)| *kind).collect();
    let synced: BTreeSet<_> = kinds::all(&stories::settings()).iter().map(|kind| kind.name).collect();
    assert_eq!(told, synced, "stories.rs needs a story for each kind");

    let mut world = World::new().await;
    // That kind is planned only as a syncer starts. From then on the tenant's controllers do its work.
    for (kind, changes) in stories::all().into_iter().filter(|(kind, _)| *kind != "FirstNamespace") {
        world.writes();
        let change = world.apply(&changes[0]);
        world.settle(BRIEFLY).await;
        assert!(!world.writes().is_empty(), "{kind}: nothing is written for {change}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_policies_of_a_service_go_although_it_and_one_of_them_went_while_the_syncer_was_away() {
    let (mut world, key) = (World::new().await, Key::new("shop", "public"));
    let [gone, left] = stories::openings();
    assert!(world.host.get(&gone).is_some() && world.host.get(&left).is_some());
    world.syncer = None;
    world.tenant.remove(&SERVICE.keyed(&key));
    world.host.remove(&stories::copy_of(SERVICE, &key));
    world.host.remove(&gone);
    world.start_syncer();
    world.settle(FULLY).await;
    assert_eq!(world.host.get(&left), None);
}

#[tokio::test(start_paused = true)]
async fn a_syncer_that_was_away_for_any_part_of_a_history_ends_where_one_that_saw_it_all_does() {
    let changes: Vec<_> = stories::all().into_iter().flat_map(|(_, changes)| changes).collect();
    for seed in seeds(SEEDS) {
        let (mut random, mut trace) = (Xoshiro256PlusPlus::seed_from_u64(seed), Trace::new(seed));
        let (mut present, mut absent) = (World::new().await, World::new().await);
        // So that under each seed, every change happens once while the syncer is away.
        let mut unseen = changes.clone();
        unseen.shuffle(&mut random);
        while !unseen.is_empty() {
            let [in_tenant, on_host] = [(); 2].map(|()| random.random_range(0..3_usize));
            absent.tenant.refuse_writes_after(in_tenant);
            absent.host.refuse_writes_after(on_host);
            let last_seen = &changes[random.random_range(0..changes.len())];
            trace.note(present.apply(last_seen));
            absent.apply(last_seen);
            tokio::join!(present.settle(BRIEFLY), absent.settle(BRIEFLY));
            absent.syncer = None;
            trace.note(format!(
                "the syncer stops, after at most {in_tenant} writes in the tenant and {on_host} on the host"
            ));

            let length = random.random_range(1..=LONGEST_ABSENCE).min(unseen.len());
            for change in unseen.split_off(unseen.len() - length) {
                trace.note(present.apply(&change));
                absent.apply(&change);
                absent.run_controllers();
                present.settle(BRIEFLY).await;
            }

            trace.note("the syncer starts");
            absent.start_syncer();
            tokio::join!(present.settle(FULLY), absent.settle(FULLY));
            let (expected, found) = (present.state(), absent.state());
            assert!(
                found == expected,
                "the syncer that was away has {:#}\nwhere the other has {:#}",
                difference(&expected, &found).unwrap_or_default(),
                difference(&found, &expected).unwrap_or_default(),
            );
        }
    }
}
