//! A PV of the tenant's own reaches the host only as an inline volume of a pod's copy, so the syncer creates no PV.

use serde_json::{Value, json};
use sublet_crds::{NfsExport, VolumeSources};

use crate::bounds::refusal;
use crate::json::Json;

const LEGACY_MOUNT_OPTIONS: &str = "volume.beta.kubernetes.io/mount-options";
/// The fields of a PV's spec that are not its source.
const TERMS: &str = "accessModes capacity claimRef mountOptions nodeAffinity persistentVolumeReclaimPolicy \
                     storageClassName volumeAttributesClassName volumeMode";

/// The source of the volume that stands for the PV in a copy, or why there can be none.
pub fn source(allowed: &VolumeSources, pv: &Value, is_read_only: bool) -> Result<Value, String> {
    if !pv.has("spec.nfs") {
        let mut fields = pv.entries("spec").map(|(field, _)| field);
        let source = fields.find(|field| !TERMS.split_whitespace().any(|term| term == *field)).unwrap_or("unknown");
        return Err(format!(
            "its source is {source}, and of a tenant's own PVs only those on NFS exports that the VirtualClusterClass \
             allows reach the host"
        ));
    }
    let (server, path) = (pv.text("spec.nfs.server"), pv.text("spec.nfs.path"));
    if !allowed.nfs.iter().any(|export| export.server == server && covers(export, path)) {
        let describe = |export: &NfsExport| {
            format!("{}:{}{}", export.server, export.path, if export.subdirectories { " and below" } else { "" })
        };
        let offered: Vec<_> = allowed.nfs.iter().map(describe).collect();
        return Err(refusal(&format!("the NFS export {server}:{path}"), &offered));
    }
    // Each may restrict access, so none is dropped.
    let terms = [
        (!pv.items("spec.mountOptions").is_empty() || pv.annotation(LEGACY_MOUNT_OPTIONS).is_some(), "mountOptions"),
        (pv.has("spec.nodeAffinity"), "nodeAffinity"),
        (pv.text("spec.volumeMode") == "Block", "the volumeMode Block"),
        (pv.texts("spec.accessModes").any(|mode| mode == "ReadWriteOncePod"), "ReadWriteOncePod"),
    ];
    if let Some((_, term)) = terms.into_iter().find(|(is_set, _)| *is_set) {
        return Err(format!("it has {term}, which the host cannot honour, since it mounts the PV as an inline volume"));
    }
    Ok(json!({"nfs": {"server": server, "path": path, "readOnly": is_read_only || pv.is("spec.nfs.readOnly")}}))
}

fn covers(export: &NfsExport, path: &str) -> bool {
    steps(&export.path)
        .zip(steps(path))
        .is_some_and(|(bound, asked)| asked == bound || export.subdirectories && asked.starts_with(&bound))
}

/// `None` for a path whose text does not say where it leads.
fn steps(path: &str) -> Option<Vec<&str>> {
    let steps: Vec<_> = path.strip_prefix('/')?.split('/').filter(|step| !step.is_empty()).collect();
    let is_plain = |step: &&str| {
        !matches!(*step, "." | "..") && step.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@+=".contains(c))
    };
    steps.iter().all(is_plain).then_some(steps)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::merge;

    fn allowed(subdirectories: bool) -> VolumeSources {
        VolumeSources { nfs: vec![NfsExport { server: "nfs.test".into(), path: "/teams/a".into(), subdirectories }] }
    }

    fn pv(server: &str, path: &str) -> Value {
        json!({"spec": {"nfs": {"server": server, "path": path}}})
    }

    #[test]
    fn only_an_allowed_export_is_mounted_and_no_path_leads_out_of_it() {
        let passes = |below, server, path| source(&allowed(below), &pv(server, path), false).is_ok();
        assert!(passes(false, "nfs.test", "/teams//a/") && passes(true, "nfs.test", "/teams/a/web"));
        assert!(!passes(false, "nfs.test", "/teams/a/web") && !passes(true, "other.test", "/teams/a"));
        for path in ["/teams", "/teams/ab", "/teams/a/..", "/teams/a/../b", "/teams/a/..\\b", "teams/a", ""] {
            assert!(!passes(true, "nfs.test", path), "{path}");
        }
        let why = source(&VolumeSources::default(), &pv("nfs.test", "/teams/a"), false).unwrap_err();
        assert!(why.ends_with("nfs.test:/teams/a; it offers none"), "{why}");
    }

    #[test]
    fn a_volume_is_read_only_if_the_pv_or_the_pod_says_so() {
        for (of_pv, of_pod) in [(false, false), (true, false), (false, true)] {
            let mut pv = pv("nfs.test", "/teams/a");
            pv.set("spec.nfs.readOnly", of_pv);
            assert_eq!(source(&allowed(false), &pv, of_pod).unwrap().is("nfs.readOnly"), of_pv || of_pod);
        }
    }

    #[test]
    fn what_an_inline_volume_cannot_say_is_refused_by_name() {
        for (name, spec) in [
            ("mountOptions", json!({"mountOptions": ["ro"]})),
            ("nodeAffinity", json!({"nodeAffinity": {"required": {}}})),
            ("ReadWriteOncePod", json!({"accessModes": ["ReadWriteOncePod"]})),
            ("hostPath", json!({"nfs": null, "accessModes": [], "hostPath": {"path": "/no-such-directory"}})),
        ] {
            let mut pv = pv("nfs.test", "/teams/a");
            merge(&mut pv, &json!({"spec": spec}));
            let why = source(&allowed(false), &pv, false).unwrap_err();
            assert!(why.contains(name), "{why}");
        }
    }
}
