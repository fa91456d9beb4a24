//! Service-account tokens: issued by the tenant, kept in one host Secret per pod, and renewed as a kubelet would.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::is_finished;
use super::owned_secret::{OwnedSecret, ROLE};
use crate::json::{Json, timestamp, without_nulls};
use crate::names::{self, HostName};
use crate::resource::{Key, POD, SERVICE_ACCOUNT};
use crate::sync::Context;

const SOURCES: &str = "volumes[].projected.sources[]";
const RENEW_AT: &str = "sublet.dev/renew-at";
const GENERATION: &str = "sublet.dev/key-generation";
const LONGEST_USE: Duration = Duration::from_hours(24);

/// It has the pod's UID in it, so that no later pod of the same name can mount these tokens.
pub fn secret_name(pod: &Value) -> HostName {
    HostName::beside(&Key::of(pod), &format!("token/{}", pod.uid()))
}

/// Drops the tokens from a host Secret that holds them. They are only ever replaced whole.
pub fn trim(secret: &mut Value) {
    if secret.label(names::ROLE) == Some(ROLE) {
        secret.unset("data");
    }
}

pub fn redirect(pod: &Value, spec: &mut Value) {
    let mut index = 0;
    spec.visit("volumes[].projected", &mut |volume| {
        let defaults = volume.pick(&["defaultMode", "defaultUser"]);
        volume.visit("sources[]", &mut |source| {
            if let Some(token) = source.unset("serviceAccountToken") {
                let (key, mode) = (format!("token-{index}"), mode(pod, &defaults, &token));
                let item = json!({"key": key, "path": token["path"], "user": token["user"], "mode": mode});
                source.set("secret", json!({"name": secret_name(pod), "items": [item]}));
                index += 1;
            }
        });
    });
}

/// The mode of a token's file, unless the volume's default will do.
///
/// A kubelet ignores that default for a token if it knows the pod's user or group: the file is 0600 and the user's, and
/// an `fsGroup` adds the group's access. A Secret's file is root's, so another user can read it only as "others".
pub(super) fn mode(pod: &Value, volume: &Value, token: &Value) -> Option<i64> {
    let user = only_user(pod);
    if pod.has("spec.securityContext.fsGroup") || token.has("user") || volume.has("defaultUser") || user == Some(0) {
        return Some(0o600);
    }
    let is_unreadable = volume.int("defaultMode").is_some_and(|mode| mode & 0o004 == 0);
    (user.is_some() && is_unreadable).then_some(0o644)
}

/// The user of every container, if the spec gives them all the same one.
fn only_user(pod: &Value) -> Option<i64> {
    let of_pod = pod.int("spec.securityContext.runAsUser");
    let containers = pod.items("spec.initContainers").iter().chain(pod.items("spec.containers"));
    let mut users = containers.map(|container| container.int("securityContext.runAsUser").or(of_pod));
    let first = users.next().flatten()?;
    users.all(|user| user == Some(first)).then_some(first)
}

/// For a bound pod only, because a token names its node.
pub fn keep(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    let sources = pod["spec"].each(&format!("{SOURCES}.serviceAccountToken"));
    if sources.is_empty() {
        return;
    }
    let secret = OwnedSecret::read(cx, pod, copy, &secret_name(pod));
    if is_finished(copy) {
        return secret.delete(cx);
    }
    let generation = cx.settings.token_generation.clone();
    let is_current = secret.annotation(GENERATION) == generation.as_deref();
    let renew_at = secret.annotation(RENEW_AT).filter(|_| is_current).and_then(|time| time.parse().ok());
    if let Some(renew_at) = renew_at.filter(|renew_at| *renew_at > cx.now) {
        return cx.wake_at(renew_at);
    }
    let seconds = |source: &Value| source["expirationSeconds"].as_u64().unwrap_or(3600);
    let account = SERVICE_ACCOUNT.at(pod.namespace(), pod.text("spec.serviceAccountName")).part("token");
    let issue = |(index, source): (usize, &&Value)| {
        let request = without_nulls(json!({"spec": {
            "audiences": source["audience"].as_str().map(|audience| [audience]),
            "expirationSeconds": seconds(source),
            "boundObjectRef": {"apiVersion": "v1", "kind": POD.kind, "name": pod.name(), "uid": pod.uid()},
        }}));
        let token = BASE64_STANDARD.encode(cx.view().ask(&account, &request)?.text("status.token"));
        Some((format!("token-{index}"), token))
    };
    let issued: Vec<_> = sources.iter().enumerate().map(issue).collect();
    let Some(data) = issued.into_iter().collect::<Option<Value>>() else { return };
    let shortest = sources.iter().map(|source| seconds(source)).min().unwrap_or_default();
    let renew_at = timestamp(cx.now + Duration::from_secs(shortest / 5 * 4).min(LONGEST_USE));
    secret.write(cx, &json!({RENEW_AT: renew_at, GENERATION: generation}), &data);
}
