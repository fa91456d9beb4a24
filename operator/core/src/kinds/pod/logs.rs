//! A log shipper: a pod with a `hostPath` under `/var/log`. Its copy mounts the tenant's own container logs instead.

use std::path::Path;

use serde_json::{Value, json};

use super::fields::CONTAINERS;
use crate::json::Json;
use crate::logs::{self, VIEWS, View};
use crate::resource::{ADMISSION_POLICY, ADMISSION_POLICY_BINDING, POD, PVC};
use crate::settings::Settings;
use crate::sync::fields::{NOT_HONORED, validation};
use crate::sync::{Context, Side, mirror};

const POLICY: &str = "sublet-log-shippers";
const VAR_LOG: &str = "/var/log";
/// Annotation on a copy, and the file in a volume: what the pod reads as `/etc/machine-id`.
const MACHINE_ID: (&str, &str) = ("sublet.dev/machine-id", "machine-id");
/// Where shippers keep their state, or look for other runtimes' logs, the journal and the node's metrics.
const EMPTIED: [&str; 5] = ["/proc", "/run/log", "/sys", "/var/lib", VAR_LOG];
const NOT_GRANTED: &str = "the VirtualClusterClass does not allow a hostPath under /var/log; ask the host's admin to \
                           set workloads.containerLogs, which shows this cluster's container logs there";

/// What a copy has in place of a `hostPath`.
#[derive(Clone, Copy, PartialEq)]
enum StandIn {
    /// An emptyDir, with each view mounted in it.
    VarLog,
    View(View),
    MachineId,
    Empty,
}

fn host_path(volume: &Value) -> &Path {
    Path::new(volume.text("hostPath.path"))
}

fn view_at(path: &Path) -> Option<View> {
    VIEWS.into_iter().find(|view| path.starts_with(Path::new(VAR_LOG).join(view.directory)))
}

fn is_shipper(pod: &Value) -> bool {
    let is_logs = |path: &Path| path == Path::new(VAR_LOG) || view_at(path).is_some();
    pod.items("spec.volumes").iter().map(host_path).any(is_logs)
}

/// For a shipper's volume. `None` leaves it as it is.
fn stand_in(settings: &Settings, volume: &Value) -> Result<Option<StandIn>, String> {
    let path = host_path(volume);
    let is_directory = ["", "Directory", "DirectoryOrCreate"].contains(&volume.text("hostPath.type"));
    Ok(Some(match view_at(path) {
        Some(view) if is_directory && path.parent() == Some(Path::new(VAR_LOG)) => StandIn::View(view),
        None if is_directory && path == Path::new(VAR_LOG) => StandIn::VarLog,
        None if settings.logs.is_privileged || !volume.has("hostPath") => return Ok(None),
        None if path == Path::new("/etc/machine-id") => StandIn::MachineId,
        None if is_directory && EMPTIED.iter().any(|root| path.starts_with(root)) => StandIn::Empty,
        _ => {
            return Err(format!(
                "the volume {} has the hostPath {}, which a log shipper cannot have in a tenant. Remove it; the \
                 container logs are in the directories /var/log, /var/log/pods and /var/log/containers",
                volume.text("name"),
                path.display(),
            ));
        }
    }))
}

fn stand_ins<'a>(settings: &Settings, pod: &'a Value) -> Vec<(&'a Value, StandIn)> {
    let volumes = if settings.logs.is_granted && is_shipper(pod) { pod.items("spec.volumes") } else { &[] };
    volumes.iter().filter_map(|volume| Some((volume, stand_in(settings, volume).ok()??))).collect()
}

fn stand_in_of(stand_ins: &[(&Value, StandIn)], name: &str) -> Option<StandIn> {
    stand_ins.iter().find(|(volume, _)| volume["name"] == name).map(|(_, stand_in)| *stand_in)
}

fn check(cx: &Context<'_>, pod: &Value, spec: &Value) -> Result<(), String> {
    if !cx.settings.logs.is_granted {
        return Err(NOT_GRANTED.into());
    }
    for volume in pod.items("spec.volumes") {
        stand_in(cx.settings, volume)?;
    }
    let stand_ins = stand_ins(cx.settings, pod);
    for mount in CONTAINERS.iter().flat_map(|path| pod.each(path)).flat_map(|found| found.items("volumeMounts")) {
        let (name, is_part) = (mount.text("name"), mount.has("subPath") || mount.has("subPathExpr"));
        if is_part && stand_in_of(&stand_ins, name).is_some_and(|stand_in| stand_in != StandIn::Empty) {
            return Err(format!("the volume {name} cannot be mounted with a subPath in a tenant; mount all of it"));
        }
    }
    // The node maps the user IDs of a volume, but not those of the mounts in it.
    if spec["hostUsers"] == false {
        return Err("a pod in a user namespace (hostUsers: false) cannot read the container logs in /var/log".into());
    }
    let is_bound = |view: &View| {
        let pvc = cx.get(Side::Host, &PVC.at(cx.settings.id.as_str(), view.pvc));
        pvc.is_some_and(|pvc| pvc.text("status.phase") == "Bound" && !pvc.is_terminating())
    };
    if !VIEWS.iter().all(is_bound) {
        return Err("the host has no volume with this cluster's container logs yet. If this lasts, the \
                    VirtualCluster's condition Reconciled says why"
            .into());
    }
    Ok(())
}

/// Replaces a shipper's volumes in the spec of its copy, or says why it cannot run.
pub fn redirect(cx: &Context<'_>, pod: &Value, spec: &mut Value) -> Result<(), String> {
    let access = cx.settings.logs;
    if !is_shipper(pod) || access.is_privileged && !access.is_granted {
        return Ok(());
    }
    check(cx, pod, spec)?;
    let stand_ins = stand_ins(cx.settings, pod);
    spec.retain("volumes", |volume| stand_in_of(&stand_ins, volume.text("name")).is_none());
    for (volume, stand_in) in stand_ins {
        let mut source = match stand_in {
            StandIn::View(_) => continue,
            StandIn::VarLog | StandIn::Empty => json!({"emptyDir": {}}),
            StandIn::MachineId => {
                let field = json!({"fieldPath": format!("metadata.annotations['{}']", MACHINE_ID.0)});
                json!({"downwardAPI": {"items": [{"path": MACHINE_ID.1, "fieldRef": field}]}})
            }
        };
        source.set("name", volume.text("name"));
        spec.push("volumes", source);
    }
    for View { pvc, .. } in VIEWS {
        spec.push("volumes", json!({"name": pvc, "persistentVolumeClaim": {"claimName": pvc, "readOnly": true}}));
    }
    if !access.is_privileged {
        for ports in ["initContainers[].ports[]", "containers[].ports[]"] {
            spec.visit(ports, &mut |port| port.map_mut("").retain(|field, _| !field.starts_with("host")));
        }
    }
    Ok(())
}

pub fn redirect_mounts(settings: &Settings, pod: &Value, container: &mut Value) {
    let stand_ins = stand_ins(settings, pod);
    if stand_ins.is_empty() {
        return;
    }
    let written = container.unset("volumeMounts").unwrap_or_default();
    let paths: Vec<_> = written.items("").iter().map(|mount| Path::new(mount.text("mountPath"))).collect();
    // The agent mounts each new container's logs while the shipper runs.
    let of_view = |view: View, path: &Path| {
        let name = view.pvc;
        json!({"name": name, "mountPath": path, "readOnly": true, "mountPropagation": "HostToContainer"})
    };
    for (mount, path) in written.items("").iter().zip(&paths) {
        let (mut mount, stand_in) = (mount.clone(), stand_in_of(&stand_ins, mount.text("name")));
        let has_mounts_in_it = paths.iter().any(|other| other != path && other.starts_with(path));
        if stand_in == Some(StandIn::VarLog) || stand_in == Some(StandIn::Empty) && has_mounts_in_it {
            // The runtime has to create those mount points.
            mount = mount.pick(&["name", "mountPath", "subPath", "subPathExpr"]);
        }
        match stand_in {
            Some(StandIn::View(view)) => mount = of_view(view, path),
            Some(StandIn::MachineId) => mount.set("subPath", MACHINE_ID.1),
            _ => {}
        }
        container.push("volumeMounts", mount);
        for view in VIEWS.into_iter().filter(|_| stand_in == Some(StandIn::VarLog)) {
            let inner = path.join(view.directory);
            if !paths.contains(&inner.as_path()) {
                container.push("volumeMounts", of_view(view, &inner));
            }
        }
    }
}

/// For every pod of a tenant whose class has the grant.
pub fn annotate(settings: &Settings, pod: &Value, copy: Option<&Value>, wanted: &mut Value) {
    if !settings.logs.is_granted {
        return;
    }
    let mut names = [pod.each("spec.initContainers[].name"), pod.each("spec.containers[].name")].concat();
    // One that the host has refused may have the name of a sidecar of the host's.
    let added = copy.map(|copy| copy.each("spec.ephemeralContainers[].name")).unwrap_or_default();
    names.extend(pod.each("spec.ephemeralContainers[].name").into_iter().filter(|name| added.contains(name)));
    wanted.set_annotation(logs::CONTAINERS, names.iter().map(|name| name.text("")).collect::<Vec<_>>().join(","));
    if stand_ins(settings, pod).iter().any(|(_, stand_in)| *stand_in == StandIn::MachineId) {
        wanted.set_annotation(MACHINE_ID.0, pod.uid().replace('-', ""));
    }
}

/// Tells a shipper's owner of all that its copy has less than it asks for.
pub fn warn(cx: &mut Context<'_>, pod: &Value) {
    let (stand_ins, mut notices) = (stand_ins(cx.settings, pod), Vec::new());
    for (volume, stand_in) in &stand_ins {
        let instead = match stand_in {
            StandIn::View(_) => continue,
            StandIn::VarLog => "an emptyDir with this cluster's logs in pods and containers, and none of the node's",
            StandIn::MachineId => "a file with the pod's UID",
            StandIn::Empty => "an emptyDir, which is deleted with the pod",
        };
        notices.push(format!("the hostPath {} is {instead}", host_path(volume).display()));
    }
    let ports = CONTAINERS.iter().flat_map(|path| pod.each(path)).flat_map(|found| found.items("ports"));
    let ports: Vec<_> = ports.filter_map(|port| Some(port.int("hostPort")?.to_string())).collect();
    if !stand_ins.is_empty() && !ports.is_empty() && !cx.settings.logs.is_privileged {
        let advice = "use a Service with internalTrafficPolicy: Local";
        notices.push(format!("no hostPort ({}) is opened on the node; {advice}", ports.join(", ")));
    }
    if !notices.is_empty() {
        cx.warn(POD, pod, NOT_HONORED, &notices.join("; "));
    }
}

/// Warns whoever installs a shipper without the grant. Pod Security refuses its pods, but Helm reports success.
pub fn keep_policy(cx: &mut Context<'_>) {
    let is_refused = !cx.settings.logs.is_granted && !cx.settings.logs.is_privileged;
    let runs = format!(
        "{} || !object.spec.template.spec.?volumes.orValue([]).exists(volume, \
         volume.?hostPath.?path.orValue('').matches('^/var/log(/pods|/containers)?/?$'))",
        !is_refused
    );
    let rule = json!({
        "apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["daemonsets"],
    });
    let policy = json!({
        "failurePolicy": "Ignore",
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [validation(runs, format!("this DaemonSet's pods cannot run: {NOT_GRANTED}"))],
    });
    mirror::fix(cx, ADMISSION_POLICY.at("", POLICY), json!({"spec": policy}));
    let binding = json!({"policyName": POLICY, "validationActions": ["Warn"]});
    mirror::fix(cx, ADMISSION_POLICY_BINDING.at("", POLICY), json!({"spec": binding}));
}

#[cfg(test)]
mod tests;
