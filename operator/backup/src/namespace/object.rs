//! An object as an API server stores it in etcd: JSON for a custom resource, and protobuf for any other.
//!
//! An API server also takes both in a request, so nothing is converted. Kubernetes never changes a field's number.

use base64::prelude::{BASE64_STANDARD, Engine};
use salsa20::XSalsa20;
use salsa20::cipher::{KeyIvInit, StreamCipher};
use serde_json::{Map, Value, json};
use sublet_core::json::{Json, without_nulls};

use super::protobuf::Message;

const PROTOBUF: &[u8] = b"k8s\0";
const SECRETBOX: &[u8] = b"k8s:enc:secretbox:v1:sublet:";

pub const METADATA: u64 = 1;
pub const LABELS: u64 = 11;
pub const ANNOTATIONS: u64 = 12;

pub struct Object {
    /// The whole of a custom resource. Of any other, its kind and what is read of its metadata.
    pub head: Value,
    /// Unless it is a custom resource.
    pub message: Option<Message>,
}

/// The file is authenticated as a whole, so the box's own tag is not checked. A wrong key gives no [`PROTOBUF`].
fn open_secretbox(sealed: &[u8], key: &str) -> Option<Vec<u8>> {
    let (nonce, rest) = sealed.split_at_checked(24)?;
    // The stream's first bytes make the key of the tag, which comes before the ciphertext.
    let mut bytes = [&[0; 32][..], rest.get(16..)?].concat();
    XSalsa20::new_from_slices(&BASE64_STANDARD.decode(key).ok()?, nonce).ok()?.apply_keystream(&mut bytes);
    Some(bytes.split_off(32))
}

fn head(kind: &Message, metadata: &Message) -> Value {
    let map = |field| -> Map<_, _> {
        metadata.children(field).map(|entry| (entry.text(1).to_owned(), entry.text(2).into())).collect()
    };
    let owner = |one: Message| {
        json!({
            "kind": one.text(1), "name": one.text(3), "uid": one.text(4), "apiVersion": one.text(5),
            "controller": one.has(6).then(|| one.is(6)), "blockOwnerDeletion": one.has(7).then(|| one.is(7)),
        })
    };
    let manager = |one: Message| {
        json!({
            "manager": one.text(1), "operation": one.text(2), "apiVersion": one.text(3), "fieldsType": one.text(6),
            "fieldsV1": serde_json::from_slice::<Value>(one.child(7).bytes(1)).ok(), "subresource": one.text(8),
        })
    };
    let metadata = json!({
        "name": metadata.text(1), "namespace": metadata.text(3), "uid": metadata.text(5),
        "deletionTimestamp": metadata.has(9).then_some("set"), "labels": map(LABELS), "annotations": map(ANNOTATIONS),
        "ownerReferences": metadata.children(13).map(owner).map(without_nulls).collect::<Vec<_>>(),
        "managedFields": metadata.children(17).map(manager).collect::<Vec<_>>(),
    });
    without_nulls(json!({"apiVersion": kind.text(1), "kind": kind.text(2), "metadata": metadata}))
}

impl Object {
    /// `key` is the one that encrypts Secrets.
    pub fn decode(stored: &[u8], key: &str) -> Option<Self> {
        let opened = stored.strip_prefix(SECRETBOX).and_then(|sealed| open_secretbox(sealed, key));
        let stored = opened.as_deref().unwrap_or(stored);
        let Some(envelope) = stored.strip_prefix(PROTOBUF) else {
            return Some(Self { head: serde_json::from_slice(stored).ok()?, message: None });
        };
        let envelope = Message::parse(envelope)?;
        let message = Message::parse(envelope.bytes(2))?;
        Some(Self { head: head(&envelope.child(1), &message.child(METADATA)), message: Some(message) })
    }

    pub fn kind(&self) -> &str {
        self.head.text("kind")
    }

    /// Its kind, unless it is a custom resource, which may have any.
    pub fn built_in(&self) -> Option<(&str, &Message)> {
        Some((self.kind(), self.message.as_ref()?))
    }

    /// The content type and the body that create it in this namespace, or as this Namespace. It gets no owners.
    pub fn request(&self, namespace: &str) -> (&'static str, Vec<u8>) {
        let Some(mut message) = self.message.clone() else {
            let mut object = self.head.clone();
            for field in ["uid", "resourceVersion", "ownerReferences", "managedFields"] {
                object.unset(&format!("metadata.{field}"));
            }
            object.set("metadata.namespace", namespace);
            return ("application/json", object.to_string().into());
        };
        message.edit(METADATA, |metadata| {
            // uid, resourceVersion, the time and the grace period of a deletion, ownerReferences and managedFields.
            metadata.remove(&[5, 6, 9, 10, 13, 17]);
            metadata.set(if self.kind() == "Namespace" { 1 } else { 3 }, namespace);
        });
        let (mut kind, mut envelope) = (Message::default(), Message::default());
        kind.set(1, self.head.text("apiVersion"));
        kind.set(2, self.kind());
        envelope.set(1, kind.encode());
        envelope.set(2, message.encode());
        ("application/vnd.kubernetes.protobuf", [PROTOBUF, &envelope.encode()].concat())
    }
}
