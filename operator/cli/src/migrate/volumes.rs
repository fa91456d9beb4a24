//! Moves a PV from one PVC on the host to another, in either direction. No data is copied.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::{self, HostName, TenantId};
use sublet_core::patch::with_resource_version;
use sublet_core::resource::{Address, Key, PV, PVC, STORAGE_CLASS};
use sublet_runtime::api::{Api, Filter};

use super::import::create;
use super::inventory::Item;
use super::journal::Volume;
use super::vcluster;
use super::waiter::{Waiter, all, done_if};

pub const RETAIN: &str = "Retain";
const POLICY: &str = "spec.persistentVolumeReclaimPolicy";
const CLASS: &str = "spec.storageClassName";
const LEGACY_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
const SHAPE: [&str; 5] =
    ["spec.accessModes", "spec.resources", CLASS, "spec.volumeMode", "spec.volumeAttributesClassName"];

impl Volume {
    pub fn pv(&self) -> Address {
        PV.at("", self.claim.text("spec.volumeName"))
    }
}

fn holder(pv: &Value) -> Key {
    Key::new(pv.text("spec.claimRef.namespace"), pv.text("spec.claimRef.name"))
}

async fn pv_of(host: &Api, claim: &Value) -> Result<Value> {
    Ok(host.get(&PV.at("", claim.text("spec.volumeName"))).await?.unwrap_or_default())
}

/// The vcluster's bound PVCs on the host, by their originals. A team can write a PVC, so its PV must agree.
pub async fn find(host: &Api, vcluster: &Key) -> Result<BTreeMap<Key, Volume>> {
    let mut volumes = BTreeMap::new();
    let mut claims = host.list(PVC, &vcluster.namespace, Filter::labels(&vcluster::marker(vcluster))).await?;
    claims.retain(|claim| claim.text("status.phase") == "Bound" && !claim.is_terminating());
    let pvs = all(claims.iter().map(|claim| pv_of(host, claim))).await?;
    for (claim, pv) in claims.into_iter().zip(pvs) {
        if pv.text("spec.claimRef.uid") == claim.uid() {
            let (original, policy) = (vcluster::original(&claim), pv.text(POLICY).to_owned());
            let earlier =
                volumes.insert(original.clone(), Volume { claim: vcluster::saved(PVC, &claim).object, policy });
            ensure!(earlier.is_none(), "two PVCs on the host say that they are the copy of {original}");
        }
    }
    Ok(volumes)
}

/// Gives each PVC the StorageClass of its volume. Returns those that are bound, but to no volume on the host.
pub fn match_up(items: &mut [Item], volumes: &BTreeMap<Key, Volume>) -> Vec<String> {
    let mut missing = Vec::new();
    for pvc in items.iter_mut().filter(|item| item.is(PVC)).map(|item| &mut item.object) {
        if let Some(volume) = volumes.get(&Key::of(pvc)) {
            pvc.set(CLASS, volume.claim.text(CLASS));
            pvc.set("status.phase", "Bound");
            pvc.map_mut("metadata.annotations").remove(LEGACY_CLASS);
        } else if ["Bound", "Lost"].contains(&pvc.text("status.phase")) {
            missing.push(format!("{} has no bound PVC on the host, so it would start empty", PVC.of(pvc)));
        }
    }
    missing
}

/// Takes from each PVC a StorageClass that the host lacks, so that it gets the default. Returns what was changed.
pub async fn fit_classes(host: &Api, items: &mut [Item]) -> Result<Vec<String>> {
    let (classes, mut changed) = (host.list(STORAGE_CLASS, "", Filter::ALL).await?, Vec::new());
    let is_foreign = |claim: &Value| claim.has(CLASS) && !classes.iter().any(|class| class.name() == claim.text(CLASS));
    for item in items {
        let mut fit = |claim: &mut Value| {
            if is_foreign(claim) {
                let class = claim.unset(CLASS).unwrap_or_default();
                changed.push(format!("the host has no StorageClass {class}, so PVCs of it get the host's default"));
            }
        };
        match item.built_in_kind() {
            "PersistentVolumeClaim" => fit(&mut item.object),
            "StatefulSet" => item.object.visit("spec.volumeClaimTemplates[]", &mut fit),
            _ => {}
        }
    }
    changed.sort();
    changed.dedup();
    Ok(changed)
}

pub fn copy_address(id: &TenantId, original: &Key) -> Address {
    PVC.at(id.as_str(), HostName::of(original).as_str())
}

/// The PVC that the syncer takes for its own copy of the tenant's `pvc`. `store` is the UID of its `kube-system`.
pub fn copy(id: &TenantId, store: &str, pvc: &Value, volume: Option<&Volume>) -> Value {
    let mut copy = volume.map_or(pvc, |volume| &volume.claim).pick(&SHAPE);
    copy.set("metadata.labels", json!({names::TENANT: id, names::NAMESPACE: pvc.namespace()}));
    let identity = json!({names::NAME: pvc.name(), names::UID: pvc.uid(), names::KIND: PVC.kind, names::STORE: store});
    copy.set("metadata.annotations", identity);
    if let Some(volume) = volume {
        copy.set("spec.volumeName", volume.pv().key.name);
        // Without one it would get the default class, which need not be its PV's.
        copy.set(CLASS, volume.claim.text(CLASS));
    }
    copy_address(id, &Key::of(pvc)).object(copy)
}

pub async fn set_policy(host: &Api, pv: &Address, policy: &str) -> Result<()> {
    let mut patch = json!({});
    patch.set(POLICY, policy);
    host.merge(pv, &patch).await.with_context(|| format!("cannot set the reclaim policy of {pv} to {policy}"))?;
    Ok(())
}

/// Puts a PV's policy back, unless that would delete it. Returns a warning then.
pub async fn restore_policy(host: &Api, volume: &Volume) -> Result<Option<String>> {
    let Some(pv) = host.get(&volume.pv()).await?.filter(|pv| pv.text(POLICY) != volume.policy) else { return Ok(None) };
    let claim = host.get(&PVC.keyed(&holder(&pv))).await?;
    if claim.is_none_or(|claim| claim.uid() != pv.text("spec.claimRef.uid")) || pv.text("status.phase") != "Bound" {
        return Ok(Some(format!("{} has no PVC any more, and is retained; delete it when you like", volume.pv())));
    }
    set_policy(host, &volume.pv(), &volume.policy).await.map(|()| None)
}

/// Takes a PV from the PVC `from`, which is deleted, and binds it to `to`, which is created.
pub async fn rebind(host: &Api, from: &Key, to: &Value, waiter: Waiter) -> Result<()> {
    let (target, address) = (PVC.of(to), PV.at("", to.text("spec.volumeName")));
    let pv = host.get(&address).await?.with_context(|| format!("{address} is gone"))?;
    let is_ours = [from, &target.key].contains(&&holder(&pv));
    ensure!(is_ours, "{address} now belongs to the PVC {}, which is no part of this migration", holder(&pv));
    if pv.text(POLICY) != RETAIN {
        set_policy(host, &address, RETAIN).await?;
    }
    let is_on_pv = |claim: &Value| claim.text("spec.volumeName") == address.key.name;
    if let Some(old) = host.get(&PVC.keyed(from)).await?.filter(is_on_pv) {
        waiter.remove(host, &PVC.of(&old), old.uid()).await?;
    }
    if let Some(leaving) = host.get(&target).await?.filter(Json::is_terminating) {
        waiter.remove(host, &target, leaving.uid()).await?;
    }
    // The claimRef always names a PVC, so no other can take the PV. It gets its UID from the host's binder.
    let reserve = async || {
        let (pv, claim) = (host.get(&address).await?.unwrap_or_default(), host.get(&target).await?.unwrap_or_default());
        ensure!(claim.is_null() || is_on_pv(&claim), "{target} exists, and is not for {address}; delete it");
        if holder(&pv) == target.key && ["", claim.uid()].contains(&pv.text("spec.claimRef.uid")) {
            // If the binder meets the PVC before it has seen this, it tries again only at its next pass, in up to 15 s.
            let is_seen = !claim.is_null() || pv.text("status.phase") == "Available";
            return Ok(done_if(is_seen, format!("{address} to be Available")));
        }
        let Key { namespace, name } = &target.key;
        let reference = json!({"namespace": namespace, "name": name, "uid": null, "resourceVersion": null});
        match host.merge(&address, &with_resource_version(&pv, json!({"spec": {"claimRef": reference}}))).await {
            Err(error) if error.code() != Some(409) => Err(error.into()),
            _ => Ok(done_if(false, format!("{address} to settle"))),
        }
    };
    waiter.until(reserve).await?;
    create(host, &target, to).await.with_context(|| format!("cannot create {target}"))?;
    let is_bound = async || {
        let claim = host.get(&target).await?.unwrap_or_default();
        Ok(done_if(claim.text("status.phase") == "Bound", format!("{target} to be bound to {address}")))
    };
    waiter.until(is_bound).await
}

/// vcluster's PVC as it is created again. With the marks of a binding, the host would take it to have lost its PV.
pub fn unbound(volume: &Volume) -> Value {
    let mut claim = volume.claim.clone();
    claim.map_mut("metadata.annotations").retain(|key, _| !key.starts_with("pv.kubernetes.io/"));
    claim.set(CLASS, volume.claim.text(CLASS));
    claim
}
