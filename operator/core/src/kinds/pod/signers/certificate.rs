//! Has the tenant's signers issue and refresh the certificate of each `podCertificate` projection.
//!
//! Each has a Secret, which holds all its state. A key is stored there before its request is created, so a syncer can
//! restart at any step.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::pem;
use super::projections::{CERTIFICATE, FAILED_MOUNT, sources};
use crate::json::{Json, timestamp, without_nulls};
use crate::kinds::pod::owned_secret::OwnedSecret;
use crate::names::{HostName, hash};
use crate::resource::{Address, Key, NODE, POD, Resource, SERVICE_ACCOUNT};
use crate::sync::{Context, Side, Verb};
use crate::workload::node_name;

/// Of one pod.
pub const MOST: usize = 32;
pub const KEY_TYPES: [&str; 6] = ["RSA3072", "RSA4096", "ECDSAP256", "ECDSAP384", "ECDSAP521", "ED25519"];
/// A projection's paths, each with its entry of the Secret.
pub const FILES: [(&str, &str); 3] =
    [("credentialBundlePath", BUNDLE), ("keyPath", KEY), ("certificateChainPath", CHAIN)];

const BUNDLE: &str = "credential-bundle";
const KEY: &str = "key";
const CHAIN: &str = "certificate-chain";
/// The entries that no pod mounts: the key that awaits its certificate, and its PKCS #10 request.
const NEXT_KEY: &str = "next-key";
const NEXT_STUB: &str = "next-stub";

/// Annotation on the Secret: the name of the request for the next key.
const REQUEST: &str = "sublet.dev/request";
const RENEW_AT: &str = "sublet.dev/renew-at";
const NOT_AFTER: &str = "sublet.dev/not-after";
/// Annotation on the Secret: the type of the condition that ended a request, a space, and the Event's message.
const REFUSAL: &str = "sublet.dev/refusal";

const KEY_RETRY: Duration = Duration::from_secs(2);
const ACCOUNT_RETRY: Duration = Duration::from_secs(10);
/// How long a signer may take before the pod gets an Event.
const SLOW_AFTER: Duration = Duration::from_secs(10);
const OVERDUE_AFTER: Duration = Duration::from_mins(10);
/// An API server enforces stricter bounds than these three, but the syncer does not trust the tenant's.
const SHORTEST_USE: Duration = Duration::from_mins(1);
const LONGEST_USE: Duration = Duration::from_hours(91 * 24);
const MOST_CHAIN_BYTES: usize = 128 << 10;

pub fn secret_name(pod: &Value, index: usize) -> HostName {
    HostName::beside(&Key::of(pod), &format!("certificate/{}/{index}", pod.uid()))
}

pub fn keep(cx: &mut Context<'_>, resource: Resource, pod: &Value, copy: &Value) {
    for (index, (volume, source)) in sources(pod, CERTIFICATE).into_iter().enumerate() {
        let secret = OwnedSecret::read(cx, pod, copy, &secret_name(pod, index));
        Projection { resource, pod, volume, source, secret }.keep(cx);
    }
}

/// Whether `delay` has passed since `time`. If not, the pod is planned again when it has.
fn has_passed(cx: &mut Context<'_>, time: Option<Timestamp>, delay: Duration) -> bool {
    let Some(due) = time.and_then(|time| time.checked_add(delay).ok()) else { return false };
    if due > cx.now {
        cx.wake_at(due);
    }
    due <= cx.now
}

struct Projection<'a> {
    resource: Resource,
    pod: &'a Value,
    volume: &'a str,
    source: &'a Value,
    secret: OwnedSecret<'a>,
}

impl Projection<'_> {
    fn recorded_time(&self, annotation: &str) -> Option<Timestamp> {
        self.secret.annotation(annotation)?.parse().ok()
    }

    fn warn(&self, cx: &mut Context<'_>, reason: &str, message: &str) {
        cx.warn(POD, self.pod, reason, &format!("volume {:?}: {message}", self.volume));
    }

    fn keep(&self, cx: &mut Context<'_>) {
        let renew_at = self.recorded_time(RENEW_AT);
        if has_passed(cx, renew_at, OVERDUE_AFTER) {
            self.warn(cx, "CertificateOverdueForRefresh", "the certificate's refresh is overdue");
        }
        if has_passed(cx, self.recorded_time(NOT_AFTER), Duration::ZERO) {
            self.warn(cx, "CertificateExpired", "the certificate has expired");
        }
        if let Some((reason, message)) = self.secret.annotation(REFUSAL).and_then(|text| text.split_once(' ')) {
            // It is final, as it is for a kubelet.
            self.warn(cx, reason, message);
        } else if let Some(name) = self.secret.annotation(REQUEST) {
            self.follow(cx, &self.resource.at(self.pod.namespace(), name));
        } else if renew_at.is_none() || has_passed(cx, renew_at, Duration::ZERO) {
            self.store_next_key(cx);
        }
    }

    fn store_next_key(&self, cx: &mut Context<'_>) {
        let Some(pair) = cx.view().key_pair(&self.secret.address.key.name, self.source.text("keyType")) else {
            return cx.wake_at(cx.now + KEY_RETRY);
        };
        let key = BASE64_STANDARD.encode(pem::encode("PRIVATE KEY", &pair.private_key));
        let stub = BASE64_STANDARD.encode(&pair.stub_request);
        let name = format!("req-{}", hash(&[self.pod.uid(), &stub]));
        self.secret.write(cx, &json!({REQUEST: name}), &json!({NEXT_KEY: key, NEXT_STUB: stub}));
    }

    /// The Secret's entries, unless the cache is behind.
    fn entries(&self, cx: &Context<'_>) -> Option<Value> {
        let live = cx.view().live(Side::Host, &self.secret.address)?;
        (live.annotation(REQUEST) == self.secret.annotation(REQUEST)).then(|| live["data"].clone())
    }

    fn follow(&self, cx: &mut Context<'_>, address: &Address) {
        // kube-controller-manager deletes a request after 15 minutes, answered or not.
        let Some(request) = cx.get(Side::Tenant, address) else { return self.create_request(cx, address) };
        if let Some(outcome) = ["Denied", "Failed"].into_iter().find(|outcome| request.is_condition_true(outcome)) {
            let condition = request.condition(outcome).unwrap_or(&Value::Null);
            let why = format!("{:.100}: {:.500}", condition.text("reason"), condition.text("message"));
            self.give_up(cx, outcome, &format!("{address} is {outcome}: {why}"));
        } else if request.is_condition_true("Issued") {
            self.install(cx, address, &request);
        } else if self.secret.annotation(RENEW_AT).is_none()
            && has_passed(cx, request.time("metadata.creationTimestamp"), SLOW_AFTER)
        {
            let signer = self.source.text("signerName");
            self.warn(cx, FAILED_MOUNT, &format!("{address} is not issued yet. Is the signer {signer} running?"));
        }
    }

    fn create_request(&self, cx: &mut Context<'_>, address: &Address) {
        let (pod, account_name) = (self.pod, self.pod.text("spec.serviceAccountName"));
        let account = cx.view().live(Side::Tenant, &SERVICE_ACCOUNT.at(pod.namespace(), account_name));
        let Some(entries) = self.entries(cx) else { return };
        if !entries.has(NEXT_STUB) {
            return self.store_next_key(cx);
        }
        let Some(account) = account else {
            self.warn(cx, FAILED_MOUNT, &format!("ServiceAccount {account_name:?} not found"));
            return cx.wake_at(cx.now + ACCOUNT_RETRY);
        };
        let Some(node) = cx.get(Side::Tenant, &NODE.at("", node_name(pod))) else { return };
        let request = without_nulls(json!({
            "metadata": {"ownerReferences": [POD.owner(pod.name(), pod.uid(), false)]},
            "spec": {
                "signerName": self.source["signerName"],
                "podName": pod.name(),
                "podUID": pod.uid(),
                "serviceAccountName": account_name,
                "serviceAccountUID": account.uid(),
                "nodeName": node.name(),
                "nodeUID": node.uid(),
                "maxExpirationSeconds": self.source["maxExpirationSeconds"],
                "stubPKCS10Request": entries[NEXT_STUB],
                "unverifiedUserAnnotations": self.source["userAnnotations"],
            },
        }));
        cx.write(Side::Tenant, address.clone(), Verb::Create(address.object(request)));
    }

    fn give_up(&self, cx: &mut Context<'_>, reason: &str, message: &str) {
        let annotations = json!({REQUEST: null, REFUSAL: format!("{reason} {message}")});
        self.secret.write(cx, &annotations, &json!({NEXT_KEY: null, NEXT_STUB: null}));
    }

    /// Replaces the key and the chain in one write, so that a pod never has one without the other.
    fn install(&self, cx: &mut Context<'_>, address: &Address, request: &Value) {
        let Some(entries) = self.entries(cx) else { return };
        let key = BASE64_STANDARD.decode(entries.text(NEXT_KEY)).unwrap_or_default();
        if key.is_empty() || request.text("spec.stubPKCS10Request") != entries.text(NEXT_STUB) {
            // Someone has replaced the request, and the certificate is for another key.
            return self.store_next_key(cx);
        }
        let certificates = pem::certificates(request.text("status.certificateChain"));
        let chain: String = certificates.iter().map(|der| pem::encode(pem::CERTIFICATE, der)).collect();
        if chain.is_empty() || chain.len() > MOST_CHAIN_BYTES {
            return self.give_up(cx, "Failed", &format!("{address} has no usable certificateChain"));
        }
        let renew_at = request.time("status.beginRefreshAt").unwrap_or(cx.now);
        let annotations = json!({
            REQUEST: null,
            RENEW_AT: timestamp(renew_at.clamp(cx.now + SHORTEST_USE, cx.now + LONGEST_USE)),
            NOT_AFTER: request.time("status.notAfter").map(timestamp),
        });
        let data = json!({
            BUNDLE: BASE64_STANDARD.encode([key.as_slice(), chain.as_bytes()].concat()),
            KEY: entries[NEXT_KEY],
            CHAIN: BASE64_STANDARD.encode(&chain),
            NEXT_KEY: null,
            NEXT_STUB: null,
        });
        self.secret.write(cx, &annotations, &data);
    }
}
