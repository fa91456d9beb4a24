//! Replicas, an external etcd, sleep and backups.

use serde_json::{Value, json};
use sublet_core::json::{Json, without_nulls};

use super::Converted;
use super::rules::{MISFIT, Outcome, is_on};
use crate::wait;

const ETCD: &str = "controlPlane.backingStore.etcd.external";
const SNAPSHOTS: &str = "snapshots.auto";
const SHORTEST_IDLE_SECONDS: u64 = 30;

pub fn replicas(count: &Value, to: &mut Converted) -> Outcome {
    match count.as_u64().or(count.text("").parse().ok()) {
        Some(1) => {}
        Some(3) => to.cluster.set("controlPlane.replicas", 3),
        _ => return Err("controlPlane.replicas is 1 or 3"),
    }
    Ok(())
}

pub fn external_etcd(section: &Value, to: &mut Converted) -> Outcome {
    if !is_on(section) {
        return Ok(());
    }
    let place = section.text("endpoint").trim_start_matches("https://");
    let has_port = place.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    if !has_port || place.contains(['/', '@', ',']) {
        return Err("the class's externalEtcd.endpoints are of the form https://HOST:PORT");
    }
    let secret = format!("{}-{}-etcd", to.key.namespace, to.key.name);
    to.class.set("externalEtcd", json!({"endpoints": [format!("https://{place}")], "secretName": secret}));
    to.cluster.set("controlPlane.storage.external", true);
    to.list(ETCD, "make the Secret that the class's externalEtcd names; the tenant starts empty, in its own prefix");
    Ok(())
}

pub fn idle(duration: &Value, to: &mut Converted) -> Outcome {
    let seconds = wait::duration(duration.text("")).ok().ok_or(MISFIT)?.as_secs();
    if seconds < SHORTEST_IDLE_SECONDS {
        return Err("sleep.afterIdleSeconds is at least 30");
    }
    to.cluster.set("sleep.afterIdleSeconds", seconds);
    Ok(())
}

/// Only a bucket of AWS, since other options of the URL may be credentials or name another server.
fn bucket(s3: &Value) -> Option<Value> {
    let url = s3.text("url").strip_prefix("s3://")?;
    let (place, region) = url.split_once("?region=").unwrap_or((url, "us-east-1"));
    if place.contains(['?', '@']) || region.contains('&') {
        return None;
    }
    let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
    Some(without_nulls(json!({
        "endpoint": format!("https://s3.{region}.amazonaws.com"),
        "region": region,
        "bucket": bucket,
        "prefix": (!prefix.is_empty()).then_some(prefix),
        "credentialsSecretName": s3.at("credential.secretName").as_str()?,
    })))
}

pub fn snapshots(section: &Value, to: &mut Converted) -> Outcome {
    let s3 = bucket(section.at("storage.s3")).filter(|_| section.text("storage.type").eq_ignore_ascii_case("s3"));
    let s3 = s3.ok_or("see backups, whose destination is an S3 bucket or a PVC")?;
    let key = format!("{}-backup-key", to.key.name);
    to.cluster.set("backups.destination", json!({"keySecretName": key, "s3": s3}));
    to.list(SNAPSHOTS, "make the two Secrets that backups.destination names, in the VirtualCluster's namespace");
    to.take_rest(SNAPSHOTS, section, &["storage"]);
    Ok(())
}

/// Leaves out the settings that an external or ephemeral etcd rules out.
pub fn fit_store(to: &mut Converted) {
    if to.cluster.is("controlPlane.storage.external") {
        to.cluster.set("controlPlane.storage", json!({"external": true}));
    } else if to.cluster.is("controlPlane.storage.ephemeral") {
        to.cluster.set("controlPlane.storage", json!({"ephemeral": true}));
        if to.cluster.unset("controlPlane.replicas").is_some() {
            to.list("highAvailability.replicas", "an ephemeral etcd has one replica");
        }
        if to.cluster.unset("sleep").is_some() {
            to.list("sleep", "a tenant with an ephemeral etcd cannot sleep");
        }
    }
}
