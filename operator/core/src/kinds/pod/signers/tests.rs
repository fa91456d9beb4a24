use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;

use super::*;
use crate::json::{merge, timestamp};
use crate::resource::{Address, NODE, Resource, SECRET, SERVICE_ACCOUNT};
use crate::sync::{Plan, Verb};
use crate::testing::World;

const BUNDLES: Resource = Resource::new("certificates.k8s.io/v1", "ClusterTrustBundle", "clustertrustbundles");
const REQUESTS: Resource = Resource::new("certificates.k8s.io/v1", "PodCertificateRequest", "podcertificaterequests");
const SIGNER: &str = "example.com/signer";

/// A bound pod. The world's caches are trimmed as the syncer's are.
struct Scene {
    world: World,
    pod: Value,
    copy: Value,
    now: Timestamp,
}

fn pem_of(certificates: &[&str]) -> String {
    certificates.iter().map(|der| pem::encode(pem::CERTIFICATE, der.as_bytes())).collect()
}

fn reasons(plan: &Plan) -> Vec<&str> {
    plan.events.iter().map(|event| event.text("reason")).collect()
}

impl Scene {
    fn new(sources: &Value) -> Self {
        let mut world = World::new();
        world.settings.minor = 37;
        world.put(Side::Tenant, &NODE.at("", "node1"), json!({"metadata": {"uid": "node-uid"}}));
        world.put(Side::Tenant, &SERVICE_ACCOUNT.at("shop", "web"), json!({"metadata": {"uid": "account-uid"}}));
        let volumes = json!([{"name": "tls", "projected": {"sources": sources}}]);
        let spec = json!({"nodeName": "node1", "serviceAccountName": "web", "volumes": volumes});
        let pod = POD.at("shop", "web").object(json!({"metadata": {"uid": "pod-uid"}, "spec": spec}));
        let (copy, now) = (json!({"metadata": {"name": "copy", "uid": "copy-uid"}}), world.context().now);
        Self { world, pod, copy, now }
    }

    fn with_certificate() -> Self {
        Self::new(&json!([{CERTIFICATE: {
            "signerName": SIGNER, "keyType": "ED25519", "userAnnotations": {"example.com/a": "b"},
            "credentialBundlePath": "both", "keyPath": "key", "certificateChainPath": "chain",
        }}]))
    }

    fn store(&mut self, side: Side, address: Address, whole: Value, trim: fn(&mut Value)) {
        trim(self.world.put(side, &address, whole.clone()));
        self.world.live.insert((side, address), Some(whole));
    }

    fn bundle(&mut self, name: &str, signer: &str, state: &str, text: &str) {
        let address = BUNDLES.at("", name);
        let fields =
            json!({"metadata": {"labels": {"state": state}}, "spec": {"signerName": signer, "trustBundle": text}});
        self.store(Side::Tenant, address.clone(), address.object(fields), trust::trim);
    }

    /// Carries out plans until one has no writes, and returns that one.
    fn settle(&mut self) -> Plan {
        for _ in 0..5 {
            let mut cx = self.world.context();
            cx.now = self.now;
            keep(&mut cx, &self.pod, &self.copy);
            let plan = cx.plan;
            if plan.chains.is_empty() {
                return plan;
            }
            for action in plan.chains.into_iter().flatten() {
                let place = (action.side, action.address.clone());
                let mut whole = self.world.live.remove(&place).flatten().unwrap_or_default();
                self.world.objects.remove(&place);
                if let Verb::Create(fields) | Verb::Merge(fields) = action.verb {
                    merge(&mut whole, &fields);
                    whole.set("metadata.creationTimestamp", timestamp(self.now));
                    self.store(action.side, action.address, whole, token::trim);
                }
            }
        }
        panic!("the plans keep writing");
    }

    /// What a kubelet would put at a path of the copy's volume.
    fn file(&self, path: &str) -> Option<String> {
        let mut spec = self.pod["spec"].clone();
        redirect(&self.pod, &mut spec);
        spec.each("volumes[].projected.sources[].secret").into_iter().find_map(|source| {
            let item = source.items("items").iter().find(|item| item["path"] == path)?;
            let address = SECRET.at(self.world.settings.id.as_str(), source.text("name"));
            let secret = self.world.live.get(&(Side::Host, address))?.as_ref()?;
            String::from_utf8(BASE64_STANDARD.decode(secret["data"][item.text("key")].as_str()?).ok()?).ok()
        })
    }

    /// Removes the only request.
    fn take_request(&mut self) -> Value {
        let places: Vec<_> = self.world.objects.keys().filter(|(_, at)| at.resource == REQUESTS).cloned().collect();
        assert_eq!(places.len(), 1);
        self.world.live.remove(&places[0]);
        self.world.objects.remove(&places[0]).unwrap()
    }

    /// Answers the only request, and deletes it once the syncer has seen that.
    fn answer(&mut self, outcome: &str, certificate: &str) -> Value {
        let mut request = self.take_request();
        let status = json!({
            "conditions": [{"type": outcome, "status": "True", "reason": "Policy", "message": "not this pod"}],
            "certificateChain": format!("a comment\n{}", pem_of(&[certificate, "issuer"])),
            "beginRefreshAt": timestamp(self.now + Duration::from_mins(30)),
            "notAfter": timestamp(self.now + Duration::from_hours(1)),
        });
        request.set("status", status);
        self.world.put(Side::Tenant, &REQUESTS.of(&request), request.clone());
        self.settle();
        self.take_request()
    }
}

#[test]
fn a_tenant_without_the_kinds_has_no_watch_for_them_and_its_pod_is_told_why() {
    let mut scene = Scene::with_certificate();
    let watches =
        |settings: &Settings| watching(settings, Kind::new("Pod", Vec::<Watch>::new(), |_, _| {})).watches.len();
    assert_eq!((watches(&scene.world.settings), check(&scene.world.settings, &scene.pod)), (2, Ok(())));
    scene.world.settings.minor = 36;
    assert_eq!(watches(&scene.world.settings), 0);
    assert!(check(&scene.world.settings, &scene.pod).unwrap_err().contains("the gate PodCertificateRequest"));
}

#[test]
fn a_file_has_each_selected_certificate_once_and_follows_its_bundles() {
    let mut scene = Scene::new(&json!([
        {TRUST_BUNDLE: {"path": "named", "name": "other"}},
        {TRUST_BUNDLE: {"path": "all", "signerName": SIGNER, "labelSelector": {}}},
        {TRUST_BUNDLE: {"path": "live", "signerName": SIGNER, "labelSelector": {"matchLabels": {"state": "live"}}}},
        {TRUST_BUNDLE: {"path": "none", "signerName": SIGNER, "optional": true}},
    ]));
    scene.bundle("one", SIGNER, "live", &format!("a comment\n{}", pem_of(&["b", "a"]).replace('\n', "\r\n")));
    scene.bundle("two", SIGNER, "old", &pem_of(&["b", "c"]));
    scene.bundle("other", "", "live", &pem_of(&["d"]));
    assert_eq!(reasons(&scene.settle()), [""; 0]);
    let files = ["named", "all", "live", "none"].map(|path| scene.file(path).unwrap());
    assert_eq!(files, [pem_of(&["d"]), pem_of(&["a", "b", "c"]), pem_of(&["a", "b"]), String::new()]);

    scene.bundle("two", SIGNER, "live", &pem_of(&["e"]));
    scene.settle();
    assert_eq!(scene.file("live"), Some(pem_of(&["a", "b", "e"])));
}

#[test]
fn a_required_bundle_is_awaited_and_its_file_outlasts_it() {
    let mut scene = Scene::new(&json!([
        {TRUST_BUNDLE: {"path": "required", "name": "one"}},
        {TRUST_BUNDLE: {"path": "optional", "name": "one", "optional": true}},
    ]));
    assert_eq!((reasons(&scene.settle()), scene.file("required")), (vec![FAILED_MOUNT], None));
    scene.bundle("one", "", "live", &pem_of(&["a"]));
    assert_eq!(reasons(&scene.settle()), [""; 0]);
    scene.world.objects.remove(&(Side::Tenant, BUNDLES.at("", "one")));
    assert_eq!(reasons(&scene.settle()), [FAILED_MOUNT]);
    assert_eq!([scene.file("required"), scene.file("optional")], [Some(pem_of(&["a"])), Some(String::new())]);
}

#[test]
fn a_pod_that_selects_too_much_is_told_so() {
    let mut scene = Scene::new(&json!([{TRUST_BUNDLE: {"path": "all", "signerName": SIGNER, "labelSelector": {}}}]));
    for number in 0..=trust::MOST {
        scene.bundle(&number.to_string(), SIGNER, "live", &pem_of(&["a"]));
    }
    assert!(scene.settle().events[0].text("message").contains("at most 512 ClusterTrustBundles"));
    assert_eq!(scene.file("all"), None);
}

#[test]
fn a_certificate_is_requested_as_a_kubelet_would_and_replaced_with_its_key_when_due() {
    let mut scene = Scene::with_certificate();
    assert_eq!((reasons(&scene.settle()), scene.file("key")), (Vec::new(), None));
    let mut request = scene.answer("Issued", "first");
    assert!(request.unset("spec.stubPKCS10Request").is_some());
    let spec = json!({
        "signerName": SIGNER, "podName": "web", "podUID": "pod-uid", "nodeName": "node1", "nodeUID": "node-uid",
        "serviceAccountName": "web", "serviceAccountUID": "account-uid",
        "unverifiedUserAnnotations": {"example.com/a": "b"},
    });
    assert_eq!(request["spec"], spec);
    let [both, key, chain] = ["both", "key", "chain"].map(|path| scene.file(path).unwrap());
    assert!(key.starts_with("-----BEGIN PRIVATE KEY-----\n"));
    assert_eq!((both, &chain), (format!("{key}{chain}"), &pem_of(&["first", "issuer"])));
    assert_eq!(scene.settle().wake_after, Some(Duration::from_mins(30)));

    scene.now += Duration::from_hours(1);
    assert_eq!(reasons(&scene.settle()), ["CertificateOverdueForRefresh", "CertificateExpired"]);
    assert_eq!(scene.file("key").unwrap(), key);
    scene.answer("Issued", "second");
    assert_ne!(scene.file("key").unwrap(), key);
    assert_eq!((reasons(&scene.settle()), scene.file("chain")), (Vec::new(), Some(pem_of(&["second", "issuer"]))));

    scene.copy.set("status.phase", "Succeeded");
    scene.settle();
    assert_eq!(scene.file("key"), None);
}

#[test]
fn an_unanswered_request_is_reported_and_created_again_if_it_is_deleted() {
    let mut scene = Scene::with_certificate();
    let delay = scene.settle().wake_after.unwrap();
    scene.now += delay;
    assert_eq!(reasons(&scene.settle()), [FAILED_MOUNT]);
    let deleted = scene.take_request();
    scene.settle();
    assert_eq!(scene.take_request()["spec"], deleted["spec"]);
}

#[test]
fn a_denied_or_failed_request_is_reported_and_not_repeated() {
    for outcome in ["Denied", "Failed"] {
        let mut scene = Scene::with_certificate();
        scene.settle();
        scene.answer(outcome, "first");
        let plan = scene.settle();
        assert_eq!((reasons(&plan), scene.file("both")), (vec![outcome], None));
        assert!(plan.events[0].text("message").ends_with("Policy: not this pod"));
        assert!(scene.world.objects.keys().all(|(_, address)| address.resource != REQUESTS));
    }
}

#[test]
fn a_certificate_for_another_key_is_not_mounted() {
    let mut scene = Scene::with_certificate();
    scene.settle();
    let mut request = scene.take_request();
    let status = json!({"conditions": [{"type": "Issued", "status": "True"}], "certificateChain": pem_of(&["a"])});
    merge(&mut request, &json!({"spec": {"stubPKCS10Request": "b3RoZXI="}, "status": status}));
    scene.world.put(Side::Tenant, &REQUESTS.of(&request), request);
    scene.settle();
    assert_eq!(scene.file("chain"), None);
    assert_eq!(scene.world.objects.keys().filter(|(_, address)| address.resource == REQUESTS).count(), 2);
}
