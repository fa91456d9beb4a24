//! The ConfigMaps, Secrets and PVCs that a pod refers to.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::fields::CONTAINERS;
use crate::json::Json;
use crate::kinds::pvc::inline::{self, Mount};
use crate::kinds::pvc::{hosted, own};
use crate::kinds::{config, links};
use crate::reason::Reason;
use crate::report::Problem;
use crate::resource::{CONFIG_MAP, Key, PVC, Resource, SECRET};
use crate::sync::{Context, Side, copy};
use crate::volumes;

/// Annotation on a copy: the volumes that it has inline, where its pod has the PVC of a PV of the tenant's own.
const INLINED: &str = "sublet.dev/inlined-volumes";
/// Annotation on a PV: a group that the kubelet adds to a pod that mounts it.
const GROUP: &str = "pv.beta.kubernetes.io/gid";
const IN_CONTAINER: [(Resource, &str); 4] = [
    (CONFIG_MAP, "env[].valueFrom.configMapKeyRef.name"),
    (CONFIG_MAP, "envFrom[].configMapRef.name"),
    (SECRET, "env[].valueFrom.secretKeyRef.name"),
    (SECRET, "envFrom[].secretRef.name"),
];
const IN_SPEC: [(Resource, &str); 6] = [
    (CONFIG_MAP, "volumes[].configMap.name"),
    (CONFIG_MAP, "volumes[].projected.sources[].configMap.name"),
    (SECRET, "imagePullSecrets[].name"),
    (SECRET, "volumes[].csi.nodePublishSecretRef.name"),
    (SECRET, "volumes[].projected.sources[].secret.name"),
    (SECRET, "volumes[].secret.secretName"),
];

fn named(pod: &Value) -> BTreeSet<(Resource, Key)> {
    let containers = CONTAINERS.iter().flat_map(|path| pod.each(path)).map(|container| (container, &IN_CONTAINER[..]));
    let mut named = BTreeSet::new();
    for (holder, paths) in containers.chain([(&pod["spec"], &IN_SPEC[..])]) {
        for (resource, path) in paths {
            let written = holder.each(path).into_iter().map(|name| name.text("")).filter(|name| !name.is_empty());
            named.extend(written.map(|name| (*resource, Key::new(pod.namespace(), name))));
        }
    }
    named
}

pub fn state(cx: &mut Context<'_>, pod: &Value) {
    for (resource, key) in named(pod) {
        cx.uses(resource.kind, key);
    }
    cx.uses(links::KIND, links::key_for(pod));
}

/// Copies what the pod needs before the pod itself, so that the kubelet finds it at the first try.
pub fn copy_missing(cx: &mut Context<'_>, pod: &Value) {
    for (resource, key) in named(pod) {
        if cx.get(Side::Host, &cx.copy_address(resource, &key)).is_none() {
            config::copy(cx, resource, &key);
        }
    }
    links::make_if_missing(cx, &links::key_for(pod));
}

pub fn rename_in_container(namespace: &str, container: &mut Value) {
    for (_, path) in IN_CONTAINER {
        container.visit(path, &mut |name| copy::rename(namespace, name));
    }
}

pub fn rename_in_spec(pod: &Value, spec: &mut Value) {
    spec.visit("volumes[]", &mut |volume| {
        // The tenant's own controllers create and garbage-collect the PVC of an ephemeral volume.
        if let Some(name) = pvc_name(pod, volume).filter(|_| volume.unset("ephemeral").is_some()) {
            volume.set("persistentVolumeClaim", json!({"claimName": name}));
        }
    });
    for path in IN_SPEC.iter().map(|(_, path)| *path).chain(["volumes[].persistentVolumeClaim.claimName"]) {
        spec.visit(path, &mut |name| copy::rename(pod.namespace(), name));
    }
}

fn pvc_name(pod: &Value, volume: &Value) -> Option<String> {
    let ephemeral = volume.has("ephemeral").then(|| format!("{}-{}", pod.name(), volume.text("name")));
    ephemeral.or_else(|| volume.at("persistentVolumeClaim.claimName").as_str().map(str::to_owned))
}

/// Delays a pod while it could be given the PV of an earlier PVC of the same name.
pub fn await_claims(cx: &Context<'_>, pod: &Value) -> Result<(), Problem> {
    for volume in pod.items("spec.volumes") {
        let Some(name) = pvc_name(pod, volume) else { continue };
        let key = Key::new(pod.namespace(), &name);
        let copy = cx.get(Side::Host, &cx.copy_address(PVC, &key));
        let problem = match cx.get(Side::Tenant, &PVC.keyed(&key)) {
            None => "not found",
            Some(pvc) if pvc.is_terminating() => "is being deleted",
            Some(pvc) if volume.has("ephemeral") && pvc.controller().is_none_or(|owner| owner["uid"] != pod.uid()) => {
                "was not created for this pod"
            }
            Some(pvc) if own::has_own_pv(&pvc) => continue,
            Some(pvc) if own::needs_own_pv(&pvc) => "is not bound",
            Some(pvc) if copy.is_some_and(|copy| !copy::is_copy_of(&copy, &pvc)) => {
                "awaits the removal of an earlier one"
            }
            Some(_) => continue,
        };
        return Err(Reason::Unschedulable.because(format!("persistentvolumeclaim {name:?} {problem}")));
    }
    Ok(())
}

/// The pod's volumes whose PVC is bound to a PV of the tenant's own, each with that PVC and any copy of it.
fn own_volumes<'a>(cx: &Context<'_>, pod: &'a Value) -> Vec<(&'a Value, Value, Option<Value>)> {
    let with_pvc = |volume: &'a Value| {
        let pvc = cx.get(Side::Tenant, &PVC.at(pod.namespace(), &pvc_name(pod, volume)?)).filter(own::has_own_pv)?;
        let held = copy::held(cx, PVC, &pvc).filter(|held| copy::is_copy_of(held, &pvc));
        held.as_ref().is_none_or(volumes::names_own_pv).then_some((volume, pvc, held))
    };
    pod.items("spec.volumes").iter().filter_map(with_pvc).collect()
}

fn inlined(volumes: &[(&Value, Value, Option<Value>)]) -> String {
    let without_copy = volumes.iter().filter(|(.., held)| held.is_none());
    without_copy.map(|(volume, ..)| volume.text("name")).collect::<Vec<_>>().join(",")
}

/// Puts the sources of the tenant's own PVs into a new copy, or says why the pod cannot have one of them.
pub fn inline_own_volumes(cx: &Context<'_>, pod: &Value, copy: &mut Value) -> Result<(), Problem> {
    let volumes = own_volumes(cx, pod);
    for (volume, pvc, held) in &volumes {
        let waits = |why: &str| Reason::Unschedulable.because(format!("persistentvolumeclaim {:?} {why}", pvc.name()));
        let pv =
            own::named_pv(cx, pvc).filter(|pv| own::is_claimed_by(pv, pvc)).ok_or_else(|| waits("has lost its PV"))?;
        let mount = inline::mount(&cx.settings.bounds, &pv).map_err(|why| {
            Reason::Unsupported.because(format!(
                "the PV {} of the PVC {} cannot be mounted: {why}",
                pv.name(),
                pvc.name()
            ))
        })?;
        match (mount, held) {
            (_, Some(held)) if hosted::serves(cx, held, pvc, &pv) => {}
            (Mount::Inline(mut source), None) => {
                let is_read_only = volume.is("persistentVolumeClaim.readOnly") || pv.is("spec.nfs.readOnly");
                source["nfs"].set("readOnly", is_read_only);
                source.set("name", volume.text("name"));
                copy.visit("spec.volumes[]", &mut |found| {
                    if found["name"] == source["name"] {
                        found.clone_from(&source);
                    }
                });
            }
            _ => return Err(waits("awaits its copy on the host")),
        }
        if let Some(group) = pv.annotation(GROUP).and_then(|group| group.parse::<u32>().ok()) {
            copy.push("spec.securityContext.supplementalGroups", group.into());
        }
    }
    let names = inlined(&volumes);
    if !names.is_empty() {
        copy.set_annotation(INLINED, names);
    }
    Ok(())
}

/// Whether an unscheduled copy waits for the copy of a PVC that has since been bound in the tenant.
pub fn is_outdated(cx: &Context<'_>, pod: &Value, copy: &Value) -> bool {
    inlined(&own_volumes(cx, pod)) != copy.annotation(INLINED).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use sublet_crds::NfsExport;

    use super::*;
    use crate::resource::{POD, PV};
    use crate::testing::World;

    #[test]
    fn a_copy_gets_an_own_pv_as_an_inline_volume_only_if_the_class_allows_it() {
        let mut world = World::new();
        let annotations = json!({"pv.kubernetes.io/bind-completed": "yes", own::OWN_VOLUME: "true"});
        let pvc = json!({"metadata": {"uid": "pvc-uid", "annotations": annotations}, "spec": {"volumeName": "share"}});
        world.put(Side::Tenant, &PVC.at("shop", "data"), pvc);
        let reference = json!({"namespace": "shop", "name": "data", "uid": "pvc-uid"});
        let spec = json!({"claimRef": reference, "nfs": {"server": "nfs.test", "path": "/a"}});
        world.put(Side::Tenant, &PV.at("", "share"), json!({"spec": spec})).set_annotation(GROUP, "777");
        let volume = json!({"name": "files", "persistentVolumeClaim": {"claimName": "data", "readOnly": true}});
        let pod = POD.at("shop", "web").object(json!({"spec": {"volumes": [volume]}}));
        let mut copy = pod.clone();
        assert!(is_outdated(&world.context(), &pod, &copy));
        let problem = inline_own_volumes(&world.context(), &pod, &mut copy).unwrap_err();
        assert!(problem.message.contains("does not allow the NFS export nfs.test:/a"), "{}", problem.message);

        let export = NfsExport { server: "nfs.test".into(), path: "/a".into(), subdirectories: false };
        world.settings.bounds.volume_sources.nfs.push(export);
        assert!(inline_own_volumes(&world.context(), &pod, &mut copy).is_ok());
        let inlined = json!({"name": "files", "nfs": {"server": "nfs.test", "path": "/a", "readOnly": true}});
        assert_eq!(copy["spec"], json!({"volumes": [inlined], "securityContext": {"supplementalGroups": [777]}}));
        assert!(!is_outdated(&world.context(), &pod, &copy));
    }
}
