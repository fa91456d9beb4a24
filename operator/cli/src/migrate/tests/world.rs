//! A host, a vcluster and a tenant in memory, with enough of their controllers to lose data as real ones would.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, Request, Response};
use kube::client::Body;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::{self, TenantId};
use sublet_core::resource::{
    ADMISSION_POLICY_BINDING, Address, CLASS, DEPLOYMENT, JOB, Key, NAMESPACE, POD, PV, PVC, Resource, SECRET, SERVICE,
    STATEFUL_SET, VIRTUAL_CLUSTER,
};
use sublet_runtime::api::Api;
use sublet_testing::FakeApi;

use crate::migrate::clusters::{Clusters, Connection};
use crate::migrate::tenant::PAUSED;
use crate::migrate::{vcluster, volumes};

pub const VOLUMES: [&str; 2] = ["a", "b"];
const HOLD: &str = "example.com/in-use";
const SERVED: [Resource; 7] = [NAMESPACE, SECRET, SERVICE, PVC, POD, DEPLOYMENT, JOB];

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Host,
    Source,
    Tenant,
}

struct State {
    random: Xoshiro256PlusPlus,
    /// After this many more, the command is as good as killed: no request gets through.
    writes_left: Option<usize>,
    /// The revisions at which the controllers had nothing left to do.
    settled: usize,
    violations: Vec<String>,
}

#[derive(Clone)]
pub struct World {
    pub host: FakeApi,
    pub source: FakeApi,
    pub tenant: FakeApi,
    state: Arc<Mutex<State>>,
}

pub fn id() -> TenantId {
    TenantId::of(&Key::new("team", "dev-sublet"))
}

pub fn host_name(name: &str) -> String {
    format!("{name}-x-shop-x-dev")
}

impl Clusters for World {
    async fn source(&self, _: bool) -> Result<Connection> {
        Ok(Connection::new(self.api(Side::Source), None))
    }

    async fn tenant(&self, _: &Key) -> Result<Connection> {
        Ok(Connection::new(self.api(Side::Tenant), None))
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let state = State {
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            writes_left: None,
            settled: 0,
            violations: Vec::new(),
        };
        let [host, source, tenant] = [(); 3].map(|()| FakeApi::default());
        let world = Self { host, source, tenant, state: Arc::new(Mutex::new(state)) };
        world.fill();
        world.settle();
        world
    }

    pub fn set_values(&self, text: &str) {
        self.host
            .put(&SECRET.at("team", "vc-config-dev"), json!({"data": {"config.yaml": BASE64_STANDARD.encode(text)}}));
    }

    fn fill(&self) {
        let (host, source, labels) = (&self.host, &self.source, json!({"app": "vcluster", "release": "dev"}));
        host.put(&CLASS.at("", "default"), json!({"spec": {}}));
        host.put(&STATEFUL_SET.at("team", "dev"), json!({"metadata": {"labels": labels}, "spec": {"replicas": 1}}));
        let ports = json!([{"port": 443, "targetPort": 8443}]);
        host.put(&SERVICE.at("team", "dev"), json!({"spec": {"selector": labels, "ports": ports}}));
        self.set_values("{}");
        let both = |resource: Resource, name: &str, mut fields: Value| {
            source.put(&resource.at("shop", name), fields.clone());
            fields.set_label("vcluster.loft.sh/managed-by", "dev");
            fields.set_annotation("vcluster.loft.sh/object-name", name);
            fields.set_annotation("vcluster.loft.sh/object-namespace", "shop");
            host.put(&resource.at("team", &host_name(name)), fields);
        };
        for name in ["kube-system", "shop"] {
            source.put(&NAMESPACE.at("", name), json!({}));
        }
        let owned = |uid: &str, kind: &str| json!([{"kind": kind, "name": "web", "uid": uid, "controller": true}]);
        source.put(
            &DEPLOYMENT.at("shop", "web"),
            json!({"metadata": {"uid": "web"}, "spec": {"template": {"spec": {}}}}),
        );
        let metadata = json!({"ownerReferences": owned("web", "Deployment")});
        source.put(&SECRET.at("shop", "key"), json!({"metadata": metadata, "data": {"key": "c2VjcmV0"}}));
        let done = json!({"succeeded": 1, "conditions": [{"type": "Complete", "status": "True"}]});
        source.put(&JOB.at("shop", "once"), json!({"spec": {"template": {"spec": {}}}, "status": done}));
        both(POD, "web-1", json!({"metadata": {"ownerReferences": owned("set", "ReplicaSet")}, "spec": {}}));
        host.put(&POD.at("team", &host_name("web-1")), json!({"metadata": {"finalizers": [HOLD]}}));
        both(SERVICE, "web", json!({"spec": {"clusterIP": "10.96.9.9", "selector": {"app": "web"}}}));
        for name in VOLUMES {
            both(
                PVC,
                name,
                json!({"spec": {"volumeName": name, "storageClassName": "fast"}, "status": {"phase": "Bound"}}),
            );
            let claim = PVC.at("team", &host_name(name));
            host.put(&claim, json!({"metadata": {"uid": name, "finalizers": [HOLD]}}));
            let reference = json!({"namespace": "team", "name": claim.key.name, "uid": name});
            let spec = json!({"claimRef": reference, "persistentVolumeReclaimPolicy": "Delete"});
            host.put(&PV.at("", name), json!({"spec": spec, "status": {"phase": "Bound"}}));
        }
    }

    pub fn kill_after(&self, writes: Option<usize>) {
        self.state.lock().unwrap().writes_left = writes;
    }

    pub fn violations(&self) -> Vec<String> {
        self.state.lock().unwrap().violations.clone()
    }

    pub fn api(&self, side: Side) -> Api {
        let world = self.clone();
        let service = tower::service_fn(move |request: Request<Body>| world.clone().serve(side, request));
        Api::from_client(kube::Client::new(service, "default"))
    }

    async fn serve(self, side: Side, request: Request<Body>) -> kube::Result<Response<Body>> {
        let client = match self.intercept(side, request.method(), &request.uri().to_string()) {
            Some(reply) => sublet_testing::client(move |_, _| reply.clone()),
            None => [&self.host, &self.source, &self.tenant][side as usize].client(),
        };
        client.send(request).await
    }

    /// Lets the controllers act or lag, and answers what the fake API server cannot.
    fn intercept(&self, side: Side, method: &Method, target: &str) -> Option<(u16, Value)> {
        if self.state.lock().unwrap().random.random_bool(0.5) {
            self.control();
        }
        let refusal = |code: u16, message: &str| Some((code, json!({"message": message})));
        let mut state = self.state.lock().unwrap();
        if state.writes_left == Some(0) {
            return refusal(401, "killed");
        } else if side == Side::Source && !self.is_source_running() {
            return refusal(503, "the vcluster is down");
        } else if target.contains("dryRun") {
            let is_frozen = side == Side::Source && self.is_frozen();
            return if is_frozen { refusal(403, "Policy 'sublet-migration'") } else { Some((200, json!({}))) };
        } else if method != Method::GET {
            state.writes_left = state.writes_left.map(|left| left - 1);
        }
        let entry = |kind: &Resource| json!({"name": kind.plural, "kind": kind.kind, "verbs": ["list", "create"]});
        let of = |version: &str| SERVED.iter().filter(|kind| kind.api_version == version).map(entry).collect::<Value>();
        let reply = match target {
            "/version" => json!({"minor": "34"}),
            "/apis" => json!({"groups": [{"versions": [{"groupVersion": "apps/v1"}, {"groupVersion": "batch/v1"}]}]}),
            "/api/v1" => json!({"resources": of("v1")}),
            "/apis/apps/v1" | "/apis/batch/v1" => json!({"resources": of(target.trim_start_matches("/apis/"))}),
            _ => return None,
        };
        Some((200, reply))
    }

    pub fn is_source_running(&self) -> bool {
        self.host.get(&POD.at("team", "dev-0")).is_some()
    }

    pub fn is_frozen(&self) -> bool {
        self.source.get(&ADMISSION_POLICY_BINDING.at("", vcluster::FREEZE)).is_some()
    }

    pub fn settle(&self) {
        while self.control() {}
    }

    /// One pass of every controller. Returns whether it has changed anything.
    fn control(&self) -> bool {
        let revision = || self.host.revision() + self.tenant.revision();
        let before = revision();
        if before == self.state.lock().unwrap().settled {
            return false;
        }
        self.check();
        self.run_volumes();
        self.run_pods();
        self.run_operator();
        self.check();
        if revision() == before {
            self.state.lock().unwrap().settled = before;
        }
        revision() != before
    }

    pub fn new_pod() -> Address {
        POD.at(id().as_str(), "web")
    }

    fn check(&self) {
        let has = |address: &Address| self.host.get(address).is_some();
        let is_kept =
            |name: &str| self.host.get(&PVC.at("team", &host_name(name))).is_some_and(|pvc| !pvc.is_terminating());
        let faults = [
            (has(&Self::new_pod()) && has(&POD.at("team", &host_name("web-1"))), "a workload runs twice"),
            (has(&Self::new_pod()) && self.is_source_running(), "both control planes run workloads"),
            (VOLUMES.iter().any(|name| !has(&PV.at("", name))), "a PV was deleted"),
            (self.is_source_running() && !VOLUMES.into_iter().all(is_kept), "vcluster runs without a PVC"),
        ];
        let found = faults.into_iter().filter(|(applies, _)| *applies).map(|(_, fault)| fault.to_owned());
        self.state.lock().unwrap().violations.extend(found);
    }

    fn run_volumes(&self) {
        for pv in self.host.list(PV) {
            let (address, reference) = (PV.of(&pv), pv.at("spec.claimRef"));
            let claim = self.host.get(&PVC.at(reference.text("namespace"), reference.text("name")));
            match claim.filter(|claim| ["", claim.uid()].contains(&reference.text("uid"))) {
                Some(claim) => {
                    self.host.put(
                        &address,
                        json!({"spec": {"claimRef": {"uid": claim.uid()}}, "status": {"phase": "Bound"}}),
                    );
                    self.host.put(&PVC.of(&claim), json!({"status": {"phase": "Bound"}}));
                }
                None if !reference.has("uid") => self.host.put(&address, json!({"status": {"phase": "Available"}})),
                None if pv.text("spec.persistentVolumeReclaimPolicy") == "Delete" => self.host.remove(&address),
                None => self.host.put(&address, json!({"status": {"phase": "Released"}})),
            }
        }
    }

    fn run_pods(&self) {
        for resource in [PVC, POD] {
            for leaving in self.host.list(resource).iter().filter(|object| object.is_terminating()) {
                self.host.remove(&resource.of(leaving));
            }
        }
        let (set, pod) = (self.host.get(&STATEFUL_SET.at("team", "dev")).unwrap(), POD.at("team", "dev-0"));
        if set.int("spec.replicas") == Some(0) {
            self.host.delete(&pod);
        } else {
            self.host.put(&pod, json!({"metadata": {"labels": set.labels(), "finalizers": [HOLD]}}));
        }
    }

    fn run_operator(&self) {
        let (id, address) = (id(), VIRTUAL_CLUSTER.at("team", "dev-sublet"));
        let (deployment, syncer) = (DEPLOYMENT.at("sublet-system", id.as_str()), POD.at("sublet-system", id.as_str()));
        let Some(cluster) = self.host.get(&address) else { return };
        if cluster.is_terminating() {
            for resource in [POD, PVC] {
                let copies = self.host.list(resource).into_iter().filter(|copy| copy.namespace() == id.as_str());
                copies.for_each(|copy| self.host.remove(&resource.of(&copy)));
            }
            for resource in SERVED {
                self.tenant.list(resource).iter().for_each(|object| self.tenant.remove(&resource.of(object)));
            }
            return [&address, &deployment, &syncer].into_iter().for_each(|gone| self.host.remove(gone));
        }
        // The syncer acts on what it was told a pass ago.
        let is_syncing = self.host.get(&syncer).is_some_and(|pod| pod.annotation(PAUSED) == Some("false"));
        if is_syncing && self.tenant.get(&DEPLOYMENT.at("shop", "web")).is_some() {
            self.host.put(&Self::new_pod(), json!({"metadata": {"finalizers": [HOLD]}}));
        }
        for pvc in self.tenant.list(PVC).iter().filter(|_| is_syncing) {
            let copy = self.host.get(&volumes::copy_address(&id, &Key::of(pvc))).unwrap_or_default();
            if !(sublet_core::sync::copy::is_copy(PVC, &copy) && names::is_copy_of(&copy, pvc)) {
                self.state.lock().unwrap().violations.push(format!("{} gets an empty volume", pvc.name()));
            }
        }
        self.tenant.put(&NAMESPACE.at("", "kube-system"), json!({}));
        if let Some(earlier) = self.host.get(&deployment) {
            self.host.put(&syncer, json!({"metadata": earlier.at("spec.template.metadata")}));
            self.host.put(&deployment, json!({"status": {"observedGeneration": earlier.at("metadata.generation")}}));
        }
        let labels = json!({names::TENANT: id, names::COMPONENT: "syncer"});
        let metadata = json!({"labels": labels, "annotations": {PAUSED: cluster.is("spec.paused").to_string()}});
        self.host.put(&deployment, json!({"spec": {"template": {"metadata": metadata}}}));
        let is_ready = is_syncing && !cluster.is("spec.paused");
        let conditions = json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]);
        let status = json!({"observedGeneration": cluster.at("metadata.generation"), "conditions": conditions});
        self.host.put(&address, json!({"metadata": {"finalizers": [HOLD]}, "status": status}));
    }
}
