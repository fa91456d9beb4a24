//! Which of a tenant's own PVs may reach the host. The syncer checks to give a reason, and the operator to enforce.

use serde_json::{Value, json};
use sublet_crds::{CsiVolumes, NfsExport, VolumeSources};

use crate::bounds::refusal;
use crate::json::Json;

/// The fields of a PV's spec that its PV on the host gets.
const PASSED: [&str; 7] = ["accessModes", "capacity", "csi", "mountOptions", "nfs", "nodeAffinity", "volumeMode"];
/// Those that count only in the tenant.
const LOCAL: [&str; 3] = ["claimRef", "persistentVolumeReclaimPolicy", "storageClassName"];
const CSI_FIELDS: [&str; 5] = ["driver", "fsType", "readOnly", "volumeAttributes", "volumeHandle"];
/// A driver passes it to `mount -t`, and runs `mkfs.TYPE`.
const FILESYSTEMS: [&str; 3] = ["ext3", "ext4", "xfs"];
/// In bytes. The spec travels in the syncer's report.
const MAX_SIZE: usize = 8 << 10;

/// The part of a PV's spec that the host gets, or why the class does not allow it.
pub fn check(allowed: &VolumeSources, spec: &Value) -> Result<Value, String> {
    let mut fields = spec.entries("").map(|(field, _)| field);
    match fields.find(|field| !PASSED.contains(field) && !LOCAL.contains(field)) {
        Some(field @ "volumeAttributesClassName") => return Err(format!("it has {field}, which is not supported")),
        Some(source) => return Err(format!("its source is {source}, and only nfs and csi can reach the host")),
        None if spec.has("csi") == spec.has("nfs") => return Err("it needs one source, nfs or csi".into()),
        None if spec.has("csi") => check_csi(&allowed.csi, &spec["csi"])?,
        None => check_nfs(&allowed.nfs, &spec["nfs"])?,
    }
    let is_allowed = |option: &&str| allowed.mount_options.iter().any(|pattern| matches(pattern, option));
    if let Some(option) = spec.texts("mountOptions").find(|option| !is_allowed(option)) {
        return Err(refusal(&format!("the mount option {option:?}"), &allowed.mount_options));
    }
    let passed = spec.pick(&PASSED);
    if passed.to_string().len() > MAX_SIZE {
        return Err(format!("its spec is larger than {} KiB", MAX_SIZE >> 10));
    }
    Ok(passed)
}

/// The class's patterns for one VirtualCluster.
pub fn filled(allowed: &VolumeSources, fill: impl Fn(&str) -> String) -> VolumeSources {
    let mut filled = allowed.clone();
    let of_csi = filled.csi.iter_mut().flat_map(|CsiVolumes { volume_handles, volume_attributes, .. }| {
        volume_handles.iter_mut().chain(volume_attributes.values_mut().flatten())
    });
    for pattern in filled.nfs.iter_mut().map(|export| &mut export.path).chain(of_csi) {
        *pattern = fill(pattern);
    }
    filled
}

/// What a final `*` stands for has no separator of options or of a handle's parts, and leads up no directory.
fn matches(pattern: &str, text: &str) -> bool {
    let Some(prefix) = pattern.strip_suffix('*') else { return pattern == text };
    let is_plain = |ending: &str| ending.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    text.strip_prefix(prefix).is_some_and(is_plain) && !text.contains("..")
}

fn check_csi(allowed: &[CsiVolumes], csi: &Value) -> Result<(), String> {
    if let Some((field, _)) = csi.entries("").find(|(field, _)| !CSI_FIELDS.contains(field)) {
        return Err(format!("it has csi.{field}, and a tenant's PV cannot refer to anything on the host"));
    }
    let (driver, filesystem) = (csi.text("driver"), csi.text("fsType"));
    if !filesystem.is_empty() && !FILESYSTEMS.contains(&filesystem) {
        return Err(format!("its fsType is {filesystem:?}, and only {} are supported", json!(FILESYSTEMS)));
    }
    let verdicts: Vec<_> = allowed.iter().filter(|one| one.driver == driver).map(|one| check_entry(one, csi)).collect();
    if verdicts.iter().any(Result::is_ok) {
        return Ok(());
    }
    let drivers: Vec<_> = allowed.iter().map(|one| one.driver.clone()).collect();
    verdicts.into_iter().next().unwrap_or_else(|| Err(refusal(&format!("the CSI driver {driver}"), &drivers)))
}

fn check_entry(allowed: &CsiVolumes, csi: &Value) -> Result<(), String> {
    let within = |what: &str, patterns: &[String], value: &str| {
        let is_allowed = patterns.iter().any(|pattern| matches(pattern, value));
        if is_allowed { Ok(()) } else { Err(refusal(&format!("the {what} {value:?}"), patterns)) }
    };
    within("volumeHandle", &allowed.volume_handles, csi.text("volumeHandle"))?;
    let bounds = &allowed.volume_attributes;
    if let Some((key, _)) = csi.entries("volumeAttributes").find(|(key, _)| !bounds.contains_key(*key)) {
        return Err(refusal(&format!("the volume attribute {key}"), &bounds.keys().cloned().collect::<Vec<_>>()));
    }
    // One that is left out may widen access, as a missing subdirectory does.
    bounds.iter().try_for_each(|(key, patterns)| within(key, patterns, csi["volumeAttributes"][key].text("")))
}

fn check_nfs(allowed: &[NfsExport], nfs: &Value) -> Result<(), String> {
    let (server, path) = (nfs.text("server"), nfs.text("path"));
    if allowed.iter().any(|export| export.server == server && covers(export, path)) {
        return Ok(());
    }
    let describe = |export: &NfsExport| {
        format!("{}:{}{}", export.server, export.path, if export.subdirectories { " and below" } else { "" })
    };
    Err(refusal(&format!("the NFS export {server}:{path}"), &allowed.iter().map(describe).collect::<Vec<_>>()))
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

    #[test]
    fn only_an_allowed_export_is_mounted_and_no_path_leads_out_of_it() {
        let spec = |server: &str, path: &str| json!({"nfs": {"server": server, "path": path}});
        let passes = |subdirectories, server, path| {
            let nfs = vec![NfsExport { server: "nfs.test".into(), path: "/teams/a".into(), subdirectories }];
            check(&VolumeSources { nfs, ..VolumeSources::default() }, &spec(server, path)).is_ok()
        };
        assert!(passes(false, "nfs.test", "/teams//a/") && passes(true, "nfs.test", "/teams/a/web"));
        assert!(!passes(false, "nfs.test", "/teams/a/web") && !passes(true, "other.test", "/teams/a"));
        for path in ["/teams", "/teams/ab", "/teams/a/..", "/teams/a/../b", "/teams/a/..\\b", "teams/a", ""] {
            assert!(!passes(true, "nfs.test", path), "{path}");
        }
        let why = check(&VolumeSources::default(), &spec("nfs.test", "/teams/a")).unwrap_err();
        assert!(why.ends_with("nfs.test:/teams/a; it offers none"), "{why}");
    }

    #[test]
    fn each_part_of_a_csi_pv_that_is_beyond_the_class_is_refused_by_name() {
        let attributes = json!({"subDir": ["{name}/*"], "tier": ["", "cold"]});
        let entry = json!({"driver": "files.test", "volumeHandles": ["{name}_*"], "volumeAttributes": attributes});
        let allowed = serde_json::from_value(json!({"csi": [entry], "mountOptions": ["ro", "rsize=*"]})).unwrap();
        let allowed = filled(&allowed, |pattern| pattern.replace("{name}", "dev"));
        let within = json!({
            "csi": {"driver": "files.test", "volumeHandle": "dev_1", "volumeAttributes": {"subDir": "dev/a"}},
            "mountOptions": ["ro", "rsize=4096"],
        });
        assert_eq!(check(&allowed, &within).as_ref(), Ok(&within));
        for (name, change) in [
            ("CSI driver", json!({"csi": {"driver": "other.test"}})),
            ("volumeHandle", json!({"csi": {"volumeHandle": "prod_1"}})),
            ("volumeHandle", json!({"csi": {"volumeHandle": "dev_1#other"}})),
            ("subDir", json!({"csi": {"volumeAttributes": {"subDir": "dev/../prod"}}})),
            ("subDir", json!({"csi": {"volumeAttributes": {"subDir": null}}})),
            ("tier", json!({"csi": {"volumeAttributes": {"tier": "hot"}}})),
            ("attribute server", json!({"csi": {"volumeAttributes": {"server": "other.test"}}})),
            ("nodeStageSecretRef", json!({"csi": {"nodeStageSecretRef": {"name": "a", "namespace": "b"}}})),
            ("fsType", json!({"csi": {"fsType": "nfs"}})),
            ("mount option", json!({"mountOptions": ["suid"]})),
            ("mount option", json!({"mountOptions": ["rsize=1,suid"]})),
            ("hostPath", json!({"csi": null, "hostPath": {"path": "/no-such-directory"}})),
            ("one source", json!({"nfs": {}})),
            ("8 KiB", json!({"nodeAffinity": {"required": "n".repeat(MAX_SIZE)}})),
        ] {
            let mut spec = within.clone();
            merge(&mut spec, &change);
            let why = check(&allowed, &spec).unwrap_err();
            assert!(why.contains(name), "{why}");
        }
    }
}
