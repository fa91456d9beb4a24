//! How a PV of the tenant's own reaches the host: as an inline volume of a pod's copy, wherever that can say it all.

use serde_json::{Value, json};

use crate::bounds::Bounds;
use crate::json::Json;
use crate::volumes::sources;

const LEGACY_MOUNT_OPTIONS: &str = "volume.beta.kubernetes.io/mount-options";

#[derive(Debug)]
pub enum Mount {
    /// The source of a pod's volume.
    Inline(Value),
    /// The spec of a PV on the host.
    HostPv(Value),
}

/// An error is why no pod can mount the PV.
pub fn mount(bounds: &Bounds, pv: &Value) -> Result<Mount, String> {
    let spec = sources::check(&bounds.volume_sources, &pv["spec"])?;
    if pv.annotation(LEGACY_MOUNT_OPTIONS).is_some() {
        return Err(format!("it has the annotation {LEGACY_MOUNT_OPTIONS}: use spec.mountOptions"));
    }
    let needs_pv = spec.has("csi")
        || bounds.restricted
        || !spec.items("mountOptions").is_empty()
        || spec.has("nodeAffinity")
        || spec.text("volumeMode") == "Block"
        || spec.texts("accessModes").any(|mode| mode == "ReadWriteOncePod");
    Ok(if needs_pv { Mount::HostPv(spec) } else { Mount::Inline(json!({"nfs": spec["nfs"]})) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::merge;

    #[test]
    fn an_export_is_inline_unless_only_a_pv_can_say_what_it_has() {
        let allowed = json!({"nfs": [{"server": "nfs.test", "path": "/a"}], "mountOptions": ["ro"]});
        let mut bounds = Bounds { volume_sources: serde_json::from_value(allowed).unwrap(), ..Bounds::default() };
        let plain = json!({"spec": {"nfs": {"server": "nfs.test", "path": "/a", "readOnly": true}}});
        assert!(matches!(mount(&bounds, &plain), Ok(Mount::Inline(source)) if source == plain["spec"]));
        for terms in [
            json!({"mountOptions": ["ro"]}),
            json!({"nodeAffinity": {"required": {}}}),
            json!({"accessModes": ["ReadWriteOncePod"]}),
        ] {
            let mut pv = plain.clone();
            merge(&mut pv["spec"], &terms);
            assert!(matches!(mount(&bounds, &pv), Ok(Mount::HostPv(spec)) if spec == pv["spec"]), "{terms}");
        }
        bounds.restricted = true;
        assert!(matches!(mount(&bounds, &plain), Ok(Mount::HostPv(_))));
    }
}
