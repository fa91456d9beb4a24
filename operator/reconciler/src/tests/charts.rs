use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use sublet_core::json::{Json, merge};
use sublet_core::names::BOOTSTRAP;
use sublet_core::resource::{Address, CONFIG_MAP, JOB, POD, SECRET};
use sublet_core::sleep::{SLEEP_REQUESTED, WAKE_REQUESTED};
use sublet_crds::{BOOTSTRAPPED, VirtualCluster};
use sublet_runtime::api::Api;
use sublet_testing::FakeApi;

use super::host::{Host, install};
use crate::charts::{DIGEST, REVISION};
use crate::controller::Controller;
use crate::kinds::Kind;
use crate::names::HELM;
use crate::tenant_client::Connect;

fn chart(name: &str, fields: &Value) -> Value {
    let mut chart = json!({"name": name, "repository": "https://charts.test"});
    merge(&mut chart, fields);
    chart
}

fn listing(names: &[&str]) -> Value {
    json!({"bootstrap": {"charts": names.iter().map(|name| chart(name, &json!({}))).collect::<Vec<_>>()}})
}

fn only(name: &str, fields: &Value) -> Value {
    json!({"bootstrap": {"charts": [chart(name, fields)]}})
}

fn connect(host: &mut Host, client: kube::Client) {
    let etcd = host.etcd.connect();
    let connect: Connect =
        Arc::new(
            move |url, name, keys| {
                if name == "kubernetes" { Ok(Api::from_client(client.clone())) } else { etcd(url, name, keys) }
            },
        );
    host.controller = Controller::new(host.controller.applier.clone(), connect, host.now);
}

fn offer(host: &Host, address: &Address, entries: &[(&str, &str)]) {
    let mut object = json!({"metadata": {"labels": {BOOTSTRAP: "true"}}, "data": {}});
    for (name, text) in entries {
        let is_secret = address.resource == SECRET;
        object["data"][name] = if is_secret { BASE64_STANDARD.encode(text).into() } else { (*text).into() };
    }
    host.api.put(address, object);
}

fn arguments(job: &Value) -> Vec<&str> {
    job.each("spec.template.spec.containers[].args[]").into_iter().filter_map(Value::as_str).collect()
}

fn release(job: &Value) -> &str {
    arguments(job).into_iter().skip_while(|word| *word != "--").nth(1).unwrap()
}

/// A host, and a tenant in which the test does what Helm would.
struct Scene {
    host: Host,
    tenant: FakeApi,
}

impl Scene {
    fn new(spec: Value, class: Value) -> Self {
        let (mut host, tenant) = (Host::new(spec, class), FakeApi::default());
        connect(&mut host, tenant.client());
        Self { host, tenant }
    }

    async fn steps(&mut self, count: usize) {
        for _ in 0..count {
            self.host.step().await;
        }
    }

    async fn next_job(&mut self) -> Value {
        let running = |host: &Host| host.api.list(JOB).into_iter().find(|job| !job.has("status.conditions"));
        self.host.step_until(|host| running(host).is_some()).await;
        running(&self.host).unwrap()
    }

    /// Writes the release's next record, as Helm does.
    fn record(&self, job: &Value, status: &str) {
        let name = release(job);
        let records = self.tenant.list(SECRET).into_iter().filter(|record| record.label("name") == Some(name));
        let version = records.count() + 1;
        let mut labels = json!({"owner": "helm", "name": name, "status": status, "version": version.to_string()});
        let given = arguments(job).into_iter().find_map(|word| word.strip_prefix("--labels=")).unwrap();
        for (key, value) in given.split(',').filter_map(|pair| pair.split_once('=')) {
            labels[key] = value.into();
        }
        let metadata = json!({"labels": labels, "creationTimestamp": Timestamp::now()});
        self.tenant.put(&SECRET.at("default", &format!("{name}.v{version}")), json!({"metadata": metadata}));
    }

    fn end(&self, job: &Value, exit_code: i32, log: &str) {
        let (mut pod, phase) = (job.at("spec.template").clone(), if exit_code == 0 { "Succeeded" } else { "Failed" });
        let exit = json!({"exitCode": exit_code, "message": log, "finishedAt": self.host.now});
        pod.set("metadata.ownerReferences", json!([JOB.owner(job.name(), job.uid(), true)]));
        pod.set(
            "status",
            json!({"phase": phase, "containerStatuses": [{"name": HELM, "state": {"terminated": exit}}]}),
        );
        self.host.api.put(&POD.of(job), pod);
        let type_ = if exit_code == 0 { "Complete" } else { "Failed" };
        self.host.api.put(&JOB.of(job), json!({"status": {"conditions": [{"type": type_, "status": "True"}]}}));
    }

    /// Lets Helm succeed until all is done. Returns what it was asked, such as `upgrade web`.
    async fn finish(&mut self) -> Vec<String> {
        let mut runs = Vec::new();
        for _ in 0..45 {
            self.host.step().await;
            for job in self.host.api.list(JOB).iter().filter(|job| !job.has("status.conditions")) {
                let (verb, name) = (arguments(job)[0], release(job));
                runs.push(format!("{verb} {name}"));
                if verb == "upgrade" {
                    self.record(job, "deployed");
                } else {
                    let records = self.tenant.list(SECRET).into_iter().filter(|one| one.label("name") == Some(name));
                    records.for_each(|record| self.tenant.remove(&SECRET.of(&record)));
                }
                self.end(job, 0, "");
            }
        }
        assert!(VirtualCluster::parse(&self.host.cluster()).unwrap().is_bootstrapped(), "{}", self.host.cluster());
        assert!(self.host.api.list(JOB).is_empty());
        assert!(self.host.api.list(SECRET).iter().all(|secret| !secret.name().starts_with("helm-")));
        runs
    }

    fn states(&self) -> Vec<String> {
        let line = |chart: &Value| format!("{} {}", chart.text("name"), chart.text("state"));
        self.host.cluster().items("status.charts").iter().map(line).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn charts_are_installed_one_by_one_the_classs_first_and_then_nothing_is_written() {
    let mut scene = Scene::new(listing(&["db", "web"]), listing(&["agent"]));
    scene.host.run_until(BOOTSTRAPPED, "ChartInstalling").await;
    assert_eq!(scene.states(), ["agent Installing", "db Pending", "web Pending"]);
    assert!(!VirtualCluster::parse(&scene.host.cluster()).unwrap().is_bootstrapped());
    assert_eq!(scene.finish().await, ["upgrade agent", "upgrade db", "upgrade web"]);
    assert_eq!(scene.states(), ["agent Installed", "db Installed", "web Installed"]);

    scene.host.restart_operator(install());
    connect(&mut scene.host, scene.tenant.client());
    scene.host.writes();
    assert!(scene.finish().await.is_empty());
    assert_eq!(scene.host.writes(), Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn a_change_of_version_or_values_upgrades_and_a_new_password_does_not() {
    let (file, login) = (CONFIG_MAP.at("team", "values"), SECRET.at("team", "login"));
    let mut fields = json!({"secretName": "login", "valuesFrom": [{"kind": "ConfigMap", "name": "values"}]});
    let mut scene = Scene::new(only("web", &fields), json!({}));
    offer(&scene.host, &file, &[("values.yaml", "a: 1")]);
    offer(&scene.host, &login, &[("username", "me"), ("password", "first")]);
    assert_eq!(scene.finish().await, ["upgrade web"]);
    for change in [json!({"version": "2.0.0"}), json!({"values": {"a": 3}})] {
        merge(&mut fields, &change);
        scene.host.edit(only("web", &fields));
        assert_eq!(scene.finish().await, ["upgrade web"]);
    }
    offer(&scene.host, &file, &[("values.yaml", "a: 2")]);
    assert_eq!(scene.finish().await, ["upgrade web"]);
    offer(&scene.host, &login, &[("password", "second")]);
    assert!(scene.finish().await.is_empty());
    assert_eq!(scene.host.cluster()["status"]["charts"][0]["revision"], 4);
}

#[tokio::test(start_paused = true)]
async fn removed_charts_are_uninstalled_last_first_unless_kept_or_never_listed() {
    let mut spec = listing(&["first", "second"]);
    spec.push("bootstrap.charts", chart("kept", &json!({"keep": true})));
    let mut scene = Scene::new(spec, json!({}));
    let labels = json!({"owner": "helm", "name": "restored", "status": "deployed", "version": "1", DIGEST: "x"});
    scene.tenant.put(&SECRET.at("default", "restored.v1"), json!({"metadata": {"labels": labels}}));
    scene.finish().await;
    scene.host.edit(listing(&[]));
    assert_eq!(scene.finish().await, ["uninstall second", "uninstall first"]);
    assert_eq!(scene.tenant.list(SECRET).iter().map(Json::name).collect::<Vec<_>>(), ["kept.v1", "restored.v1"]);
    assert!(scene.states().is_empty() && scene.host.condition(BOOTSTRAPPED).is_null());
}

#[tokio::test(start_paused = true)]
async fn a_failure_shows_helms_error_without_secrets_holds_later_charts_and_backs_off() {
    let mut spec = only("db", &json!({"valuesFrom": [{"kind": "Secret", "name": "values"}]}));
    spec.push("bootstrap.charts", chart("web", &json!({})));
    let mut scene = Scene::new(spec, json!({}));
    offer(&scene.host, &SECRET.at("team", "values"), &[("values.yaml", "login: {word: open-sesame}")]);
    let mut job = scene.next_job().await;
    for (failures, least) in [(1, 5), (2, 10), (3, 20)] {
        let failed_at = scene.host.now;
        scene.end(&job, 1, "Release \"db\" does not exist.\nError: cannot use\n  open-sesame here\n");
        scene.steps(2).await;
        scene.host.assert_condition(
            BOOTSTRAPPED,
            "ChartFailed",
            "default/db could not be installed: cannot use *** here",
        );
        assert_eq!(scene.states(), ["db Failed", "web Pending"]);
        assert_eq!(scene.host.cluster()["status"]["charts"][0]["failures"], failures);
        assert!(scene.host.api.get(&SECRET.of(&job)).is_none(), "its credentials stay");
        job = scene.next_job().await;
        assert!(release(&job) == "db" && scene.host.now >= failed_at + Duration::from_secs(least));
    }
    assert_eq!(scene.finish().await, ["upgrade db", "upgrade web"]);
}

#[tokio::test(start_paused = true)]
async fn a_release_that_a_killed_job_left_pending_is_cleared_but_not_while_the_job_runs() {
    let mut scene = Scene::new(listing(&["web"]), json!({}));
    let job = scene.next_job().await;
    scene.record(&job, "pending-install");
    scene.steps(35).await;
    assert_eq!(scene.tenant.list(SECRET).len(), 1);
    scene.host.api.put(&JOB.of(&job), json!({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}));
    scene.next_job().await;
    assert!(scene.tenant.list(SECRET).is_empty());
    assert_eq!(scene.finish().await, ["upgrade web"]);

    // Going back to what was installed has to undo what a killed upgrade did.
    scene.host.edit(only("web", &json!({"version": "2.0.0"})));
    let job = scene.next_job().await;
    scene.record(&job, "pending-upgrade");
    scene.end(&job, 137, "");
    scene.host.run_until(BOOTSTRAPPED, "ChartFailed").await;
    scene.host.assert_condition(BOOTSTRAPPED, "ChartFailed", "the code 137");
    scene.host.edit(listing(&["web"]));
    assert_eq!(scene.finish().await, ["upgrade web"]);
}

#[tokio::test(start_paused = true)]
async fn an_edit_ends_a_job_that_is_at_the_old_values() {
    let mut scene = Scene::new(listing(&["web"]), json!({}));
    let old = scene.next_job().await;
    scene.host.edit(only("web", &json!({"version": "2.0.0"})));
    scene.host.step_until(|host| host.api.get(&JOB.of(&old)).is_none()).await;
    assert!(arguments(&scene.next_job().await).contains(&"--version=2.0.0"));
}

#[tokio::test(start_paused = true)]
async fn a_tenant_sleeps_only_after_its_charts_and_wakes_without_helm() {
    let mut scene = Scene::new(listing(&["db", "web"]), json!({}));
    scene.next_job().await;
    scene.host.annotate(SLEEP_REQUESTED, &scene.host.now.to_string());
    scene.steps(5).await;
    scene.host.assert_condition("Asleep", "PutOff", "charts");
    assert_eq!(scene.finish().await, ["upgrade db", "upgrade web"]);
    assert_eq!(scene.host.replicas(), [0, 0]);

    scene.host.annotate(WAKE_REQUESTED, &scene.host.now.to_string());
    assert!(scene.finish().await.is_empty());
    assert_eq!(scene.host.reason("Ready"), "Ready");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_wakes_to_a_changed_class_is_not_bootstrapped_before_it_has_the_change() {
    let mut scene = Scene::new(json!({}), listing(&["agent"]));
    scene.finish().await;
    scene.host.annotate(SLEEP_REQUESTED, &scene.host.now.to_string());
    scene.host.run_until("Asleep", "Requested").await;
    scene.host.edit_class(only("agent", &json!({"version": "2.0.0"})));
    scene.steps(3).await;
    assert!(scene.host.api.list(JOB).is_empty());
    scene.host.annotate(WAKE_REQUESTED, &scene.host.now.to_string());
    scene.host.run_until("Ready", "Ready").await;
    assert!(!VirtualCluster::parse(&scene.host.cluster()).unwrap().is_bootstrapped());
    assert_eq!(scene.finish().await, ["upgrade agent"]);
}

#[tokio::test(start_paused = true)]
async fn a_release_that_is_lost_or_upgraded_by_hand_is_put_back() {
    let mut scene = Scene::new(json!({}), listing(&["agent"]));
    scene.finish().await;
    let first = SECRET.at("default", "agent.v1");
    scene.tenant.remove(&first);
    assert_eq!(scene.finish().await, ["upgrade agent"]);

    // Helm passes the labels of a revision on to the next.
    let mut by_hand = scene.tenant.get(&first).unwrap().pick(&["metadata.labels"]);
    by_hand.set_label("version", "2");
    scene.tenant.put(&SECRET.at("default", "agent.v2"), by_hand);
    assert_eq!(scene.finish().await, ["upgrade agent"]);
    assert_eq!(scene.tenant.get(&SECRET.at("default", "agent.v3")).unwrap().label(REVISION), Some("3"));
}

#[tokio::test(start_paused = true)]
async fn a_tenant_cannot_replace_the_classs_chart_nor_see_its_credentials() {
    let own = only("agent", &json!({"repository": "https://own.test"}));
    let mut scene = Scene::new(own, only("agent", &json!({"secretName": "login"})));
    offer(&scene.host, &SECRET.at("sublet-system", "login"), &[("username", "me"), ("password", "open-sesame\n")]);
    let job = scene.next_job().await;
    assert!(arguments(&job).contains(&"--repo=https://charts.test") && job.namespace() == scene.host.names.id.as_str());
    let encoded = BASE64_STANDARD.encode("open-sesame");
    let has_it = |object: &&Value| ["open-sesame", &encoded].iter().any(|form| object.to_string().contains(form));
    let holders: Vec<_> = scene.host.api.objects().iter().filter(has_it).map(|one| SECRET.of(one)).collect();
    assert_eq!(holders, [SECRET.of(&job)]);

    scene.record(&job, "deployed");
    scene.end(&job, 0, "");
    scene.host.run_until(BOOTSTRAPPED, "InvalidChart").await;
    assert_eq!(scene.states(), ["agent Installed", "agent Failed"]);
    scene.host.edit(listing(&[]));
    assert!(scene.finish().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_classs_manifests_come_first_and_a_tenants_cannot_replace_them() {
    let sources = json!({"bootstrap": {"sources": [{"kind": "ConfigMap", "name": "base"}]}});
    let (mut host, applied) = (Host::new(sources.clone(), sources), Arc::new(Mutex::new(Vec::new())));
    let noted = applied.clone();
    let tenant = sublet_testing::client(move |_, body| {
        noted.lock().extend(body.label("by").map(|by| format!("{} by {by}", body.name())));
        (200, json!({"resources": [{"name": "namespaces", "kind": "Namespace"}]}))
    });
    connect(&mut host, tenant);
    let manifest = |name: &str, namespace: &str, by: &str| {
        let metadata = json!({"name": name, "namespace": namespace, "labels": {"by": by}});
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}).to_string()
    };
    offer(&host, &CONFIG_MAP.at("sublet-system", "base"), &[("a", &manifest("guarded", "", "class"))]);
    let own = [manifest("guarded", "elsewhere", "tenant"), manifest("own", "", "tenant")];
    offer(&host, &CONFIG_MAP.at("team", "base"), &[("a", &own[0]), ("b", &own[1])]);
    host.run_until(BOOTSTRAPPED, "ApplyFailed").await;
    host.assert_condition(BOOTSTRAPPED, "ApplyFailed", "1 of 3 objects failed: Namespace guarded: the class imposes");
    assert_eq!(applied.lock()[..2], ["guarded by class", "own by tenant"]);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_used_is_named_and_runs_no_job() {
    let from = |name: &str, key: &str| json!({"valuesFrom": [{"kind": "Secret", "name": name, "key": key}]});
    for (fields, reason, words) in [
        (from("unlabelled", "list"), "SourceMissing", "unlabelled"),
        (from("files", "absent"), "InvalidChart", "has no entry absent"),
        (from("files", "list"), "InvalidChart", "not a mapping"),
        (from("files", "broken"), "InvalidChart", "line 2"),
        (json!({"secretName": "files"}), "InvalidChart", "must have username and password"),
        (json!({"repository": null, "configMapName": "text"}), "InvalidChart", "helm package"),
        (json!({"values": {"large": "x".repeat(1_000_000)}}), "InvalidChart", "the limit is"),
    ] {
        let mut scene = Scene::new(only("web", &fields), json!({}));
        let files = [("list", "[sesame]"), ("broken", "sesame: 1\nsesame: 2"), ("password", "sesame")];
        offer(&scene.host, &SECRET.at("team", "files"), &files);
        offer(&scene.host, &CONFIG_MAP.at("team", "text"), &[("Chart.yaml", "name: web")]);
        scene.host.api.put(&SECRET.at("team", "unlabelled"), json!({}));
        scene.host.run_until(BOOTSTRAPPED, reason).await;
        scene.host.assert_condition(BOOTSTRAPPED, reason, words);
        assert!(scene.host.api.list(JOB).is_empty() && !scene.host.cluster()["status"].to_string().contains("sesame"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_users_text_is_no_flag_and_no_variable_and_the_job_has_no_token() {
    let fields =
        json!({"repository": "https://charts.test/$(password)", "chart": "--post-renderer=x", "version": "-x"});
    let job = Scene::new(only("web", &fields), json!({})).next_job().await;
    let end = ["--version=-x", "--repo=https://charts.test/$$(password)", "--", "web", "--post-renderer=x"];
    assert!(arguments(&job).ends_with(&end), "{job}");
    let pod = job.at("spec.template.spec");
    assert_eq!(pod.each("containers[].command[]"), ["helm"]);
    assert!(pod["automountServiceAccountToken"] == false && pod.each("volumes[].emptyDir").is_empty());
}
