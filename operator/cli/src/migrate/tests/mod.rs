mod objects;
mod world;

use clap::Parser;
use serde_json::json;
use sublet_core::json::Json;
use sublet_core::resource::{CLASS, JOB, NAMESPACE, POD, PV, PVC, SECRET, SERVICE, STATEFUL_SET, VIRTUAL_CLUSTER};
use sublet_testing::{Trace, seeds};
use world::{Side, VOLUMES, World, host_name, id};

use super::*;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    arguments: Arguments,
}

async fn migrate(world: &World, words: &str) -> Result<()> {
    let line = Line::try_parse_from(["migrate"].into_iter().chain(words.split(' ')))?;
    Box::pin(command(&world.api(Side::Host), "team", world, &line.arguments)).await
}

async fn refusal(world: &World, words: &str) -> String {
    format!("{:#}", migrate(world, words).await.unwrap_err())
}

/// Returns whether the command was killed before its end.
async fn killed(world: &World, words: &str, writes: usize) -> bool {
    world.kill_after(Some(writes));
    let result = migrate(world, words).await;
    world.kill_after(None);
    result.inspect_err(|error| assert!(format!("{error:#}").contains("killed"), "{error:#}")).is_err()
}

fn has_journal(world: &World) -> bool {
    world.host.list(SECRET).iter().any(|secret| secret.namespace() == "sublet-system")
}

fn assert_bound(world: &World, namespace: &str, policy: &str) {
    world.settle();
    assert_eq!(world.violations(), [""; 0]);
    for name in VOLUMES {
        let pv = world.host.get(&PV.at("", name)).unwrap();
        let claim = world.host.get(&PVC.at(namespace, pv.text("spec.claimRef.name"))).unwrap();
        assert!(claim.name().starts_with(&format!("{name}-")) && pv.text("spec.claimRef.uid") == claim.uid());
        assert_eq!(pv.text("spec.persistentVolumeReclaimPolicy"), policy);
    }
}

fn assert_migrated(world: &World, policy: &str) {
    assert_bound(world, id().as_str(), policy);
    assert!(world.host.get(&World::new_pod()).is_some() && !world.is_source_running());
    let get =
        |resource: sublet_core::resource::Resource, name: &str| world.tenant.get(&resource.at("shop", name)).unwrap();
    let (secret, job) = (get(SECRET, "key"), get(JOB, "once"));
    assert_eq!(secret.text("data.key"), "c2VjcmV0");
    assert_eq!(secret.controller().unwrap().text("uid"), get(sublet_core::resource::DEPLOYMENT, "web").uid());
    assert!(job.is_condition_true("Complete") && !job.is("spec.suspend"));
    assert_eq!(get(SERVICE, "web").text("spec.clusterIP"), "10.96.9.9");
    assert!(world.tenant.list(POD).is_empty());
    assert_eq!(world.host.get(&SERVICE.at("team", "dev")).unwrap().each("spec.ports[].targetPort"), [6443]);
}

fn assert_as_before(world: &World) {
    assert_bound(world, "team", "Delete");
    let before = World::new(0);
    for address in [
        POD.at("team", &host_name("web-1")),
        SERVICE.at("team", "dev"),
        STATEFUL_SET.at("team", "dev"),
        PVC.at("team", &host_name("a")),
    ] {
        let [now, earlier] =
            [world, &before].map(|world| world.host.get(&address).unwrap().pick(&["spec", "metadata.labels"]));
        assert_eq!(now, earlier);
    }
    assert_eq!(world.host.get(&SERVICE.at("team", &host_name("web"))).unwrap().text("spec.clusterIP"), "10.96.9.9");
    assert!(world.is_source_running() && !world.is_frozen() && !has_journal(world));
    assert!(world.host.list(VIRTUAL_CLUSTER).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_migration_killed_after_any_write_resumes_or_rolls_back() {
    for seed in seeds(1) {
        for writes in 1.. {
            let mut trace = Trace::new(seed);
            trace.note(format!("killed after {writes} writes"));
            let [resumed, undone] = [World::new(seed * 1000 + writes as u64), World::new(seed * 1000 + writes as u64)];
            let was_killed = killed(&resumed, "dev --apply", writes).await;
            migrate(&resumed, "dev --apply").await.unwrap();
            assert_migrated(&resumed, "Retain");
            killed(&undone, "dev --apply", writes).await;
            migrate(&undone, "dev --rollback").await.unwrap();
            assert_as_before(&undone);
            if !was_killed {
                assert!(writes > 30, "a migration makes more than {writes} writes");
                break;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollback_or_a_confirmation_killed_after_any_write_resumes() {
    for (seed, words) in seeds(1).flat_map(|seed| [(seed, "dev --rollback"), (seed, "dev --confirm")]) {
        for writes in 1.. {
            let (world, mut trace) = (World::new(seed * 1000 + writes as u64), Trace::new(seed));
            trace.note(format!("{words} killed after {writes} writes"));
            migrate(&world, "dev --apply").await.unwrap();
            killed(&world, words, writes).await;
            let has_ended = !has_journal(&world);
            if !has_ended {
                let other = if words.ends_with("confirm") { "dev --rollback" } else { "dev --confirm" };
                assert!(refusal(&world, other).await.contains("has stopped"));
                migrate(&world, words).await.unwrap();
            }
            if words.ends_with("confirm") {
                assert_migrated(&world, "Delete");
            } else {
                assert_as_before(&world);
            }
            if has_ended {
                break;
            }
        }
    }
}

#[test]
fn the_simulation_notices_a_pvc_that_is_deleted_carelessly() {
    let world = World::new(0);
    world.host.delete(&PVC.at("team", &host_name("a")));
    world.settle();
    for fault in ["vcluster runs without a PVC", "a PV was deleted"] {
        assert!(world.violations().iter().any(|found| found == fault));
    }
}

#[tokio::test(start_paused = true)]
async fn a_plan_changes_nothing_and_a_class_is_created_only_as_the_admin_has_read_it() {
    let world = World::new(0);
    world.set_values("policies: {podSecurityStandard: restricted}");
    let (host, key) = (world.api(Side::Host), Key::new("team", "dev"));
    let plan = plan::make(&host, &world, &key, false, &Options::default()).await.unwrap();
    assert!(plan.lines().contains(&"    podSecurity: restricted".to_owned()));
    let granted = format!("dev --apply --grant {}", plan.grant.unwrap());

    world.set_values("policies: {podSecurityStandard: privileged}");
    let revisions = || [world.host.revision(), world.source.revision()];
    let before = revisions();
    migrate(&world, "dev").await.unwrap();
    for words in ["dev --apply", &granted] {
        assert!(refusal(&world, words).await.contains("agree to it"));
    }
    assert_eq!(revisions(), before);

    world.set_values("policies: {podSecurityStandard: restricted}");
    migrate(&world, &granted).await.unwrap();
    let class = CLASS.at("", "team-dev-sublet");
    assert_eq!(world.host.get(&class).unwrap().text("spec.podSecurity"), "restricted");
    migrate(&world, "dev --rollback").await.unwrap();
    assert_eq!(world.host.get(&class), None);
}

#[tokio::test(start_paused = true)]
async fn a_pvc_cannot_take_a_pv_that_is_someone_elses() {
    let world = World::new(0);
    world.host.put(&PVC.at("other", "data"), json!({"metadata": {"uid": "theirs"}}));
    let reference = json!({"namespace": "other", "name": "data", "uid": "theirs"});
    world.host.put(&PV.at("", "theirs"), json!({"spec": {"claimRef": reference}}));
    world.host.put(&PVC.at("team", &host_name("a")), json!({"spec": {"volumeName": "theirs"}}));
    assert!(refusal(&world, "dev --apply").await.contains("shop/a has no bound PVC on the host"));
    assert!(!has_journal(&world));
}

#[tokio::test(start_paused = true)]
async fn a_name_whose_data_was_retained_is_not_migrated_into() {
    let world = World::new(0);
    world.host.put(&NAMESPACE.at("", id().as_str()), json!({}));
    assert!(refusal(&world, "dev --apply").await.contains("holds the data of a tenant"));
    assert!(!has_journal(&world));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_stops_the_migration_while_the_workloads_still_run() {
    let world = World::new(0);
    world.tenant.refuse("POST", "secrets/key", 403, "not this one");
    assert!(refusal(&world, "dev --apply").await.contains("Secret shop/key: not this one"));
    assert!(world.is_source_running() && world.host.get(&POD.at("team", &host_name("web-1"))).is_some());
    assert!(refusal(&world, "dev --confirm").await.contains("before it has ended"));
    migrate(&world, "dev --apply --skip-refused").await.unwrap();
    assert_bound(&world, id().as_str(), "Retain");
}

#[tokio::test(start_paused = true)]
async fn a_job_that_finishes_after_it_was_read_does_not_run_again() {
    let (world, job) = (World::new(0), JOB.at("shop", "late"));
    world.source.put(&job, json!({"spec": {"template": {"spec": {}}}}));
    world.host.refuse("PATCH", "statefulsets/dev", 401, "not yet");
    assert!(refusal(&world, "dev --apply").await.contains("not yet"));
    assert!(world.tenant.get(&job).unwrap().is("spec.suspend"));
    world.host.allow_all();
    world.source.put(&job, json!({"status": {"conditions": [{"type": "Complete", "status": "True"}]}}));
    migrate(&world, "dev --apply").await.unwrap();
    assert!(world.tenant.get(&job).unwrap().is_condition_true("Complete"));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_keeps_a_newer_volume_and_a_virtualcluster_that_is_not_its_own() {
    let world = World::new(0);
    migrate(&world, "dev --apply").await.unwrap();
    world.host.put(&PVC.at(id().as_str(), "newer"), json!({"spec": {"volumeName": "newer"}}));
    let reference = json!({"namespace": id(), "name": "newer"});
    world
        .host
        .put(&PV.at("", "newer"), json!({"spec": {"claimRef": reference, "persistentVolumeReclaimPolicy": "Delete"}}));
    world.settle();
    migrate(&world, "dev --rollback").await.unwrap();
    assert_as_before(&world);
    assert!(world.host.get(&PV.at("", "newer")).is_some());

    assert!(killed(&world, "dev --apply", 1).await);
    world.host.put(&VIRTUAL_CLUSTER.at("team", "dev-sublet"), json!({}));
    assert!(refusal(&world, "dev --apply").await.contains("is not of this migration"));
    migrate(&world, "dev --rollback").await.unwrap();
    assert_eq!(world.host.list(VIRTUAL_CLUSTER).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_import_changes_nothing_in_its_source_and_runs_nothing_until_it_is_confirmed() {
    let world = World::new(0);
    let before = world.source.revision();
    migrate(&world, "dev-sublet --from-kubeconfig file --apply").await.unwrap();
    world.settle();
    assert!(world.host.get(&World::new_pod()).is_none());
    let copy = world.host.get(&volumes::copy_address(&id(), &Key::new("shop", "a"))).unwrap();
    assert!(!copy.has("spec.volumeName") && !copy.has("spec.storageClassName"));
    migrate(&world, "dev-sublet --confirm").await.unwrap();
    world.settle();
    assert!(world.host.get(&World::new_pod()).is_some() && world.source.revision() == before);
    assert_ne!(world.tenant.get(&SERVICE.at("shop", "web")).unwrap().text("spec.clusterIP"), "10.96.9.9");
}

#[tokio::test(start_paused = true)]
async fn a_journal_of_many_parts_is_changed_by_one_write_and_by_one_run() {
    let (world, key) = (World::new(0), Key::new("team", "dev"));
    let store = || {
        let mut store = Store::new(&world.api(Side::Host), "sublet-system", &key);
        store.part_size = 100;
        store
    };
    let journal = |id: &str| {
        let warnings = (0..40).map(|line| sublet_core::names::hash(&[id, &line.to_string()])).collect();
        Journal { id: id.to_owned(), warnings, ..Journal::default() }
    };
    let (mut first, mut second) = (store(), store());
    first.save(&journal("one")).await.unwrap();
    world.kill_after(Some(2));
    assert!(first.save(&journal("two")).await.is_err());
    world.kill_after(None);
    assert_eq!(second.load().await.unwrap().unwrap().warnings, journal("one").warnings);
    second.save(&journal("three")).await.unwrap();
    assert!(first.save(&journal("two")).await.unwrap_err().to_string().contains("taken over"));
    assert_eq!(store().load().await.unwrap().unwrap().id, "three");
    second.remove().await.unwrap();
    assert!(!has_journal(&world));
}
