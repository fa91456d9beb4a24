//! What a class allows a VirtualCluster, for the webhook and the reconcile alike.
//!
//! The author of a VirtualCluster may not read classes, so each message says what is allowed instead. An excess
//! completes the sentence "the class NAME does not allow ...".

use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;
use sublet_core::json::Json;
use sublet_core::quantity::{self, exceeds};
use sublet_core::resource::Key;
use sublet_core::selector::Selector;
use sublet_crds::{
    ControlPlane, ControlPlaneBounds, Resources, VirtualClusterClass, VirtualClusterClassSpec, VirtualClusterSpec,
};

use crate::kinds::Kind;
use crate::observe::Observed;
use crate::versions::{Request, covers};

pub fn admits(class: &VirtualClusterClassSpec, home: &Namespace) -> bool {
    let Some(written) = &class.namespace_selector else { return false };
    let labels = json!(home.metadata.labels);
    Selector::parse("spec.namespaceSelector", &written.0).is_ok_and(|selector| selector.matches(&labels))
}

/// For a message: which of these classes the VirtualClusters of a namespace may name.
pub fn usable_classes(classes: impl IntoIterator<Item = VirtualClusterClass>, home: &Namespace) -> String {
    let usable = classes.into_iter().filter(|class| admits(&class.spec, home));
    let names: Vec<_> = usable.map(|class| class.name().to_owned()).collect();
    if names.is_empty() {
        "no class admits this namespace".to_owned()
    } else {
        format!("this namespace may use: {}", names.join(", "))
    }
}

/// Naming a class must not reveal what it offers to other namespaces.
pub fn available_versions(observed: &Observed<'_>) -> Vec<String> {
    let home = observed.get::<Namespace>(&Key::new("", &observed.names.key.namespace)).unwrap_or_default();
    let class = observed.class.as_ref().filter(|class| admits(&class.spec, &home));
    class.map(|class| Request::available(&class.spec, observed.host_minor)).unwrap_or_default()
}

pub fn forbidden_version(class: &VirtualClusterClassSpec, host_minor: u32, release: &str) -> Option<String> {
    let is_allowed = class.allowed_versions.as_ref()?.iter().any(|entry| covers(entry, release));
    (!is_allowed).then(|| format!("the version {release}; {}", Request::offer(class, host_minor)))
}

/// An excess for each of `asked` that the class's list `field` lacks.
fn unlisted(what: &str, asked: &[&str], field: &str, listed: &[&str]) -> Vec<String> {
    let offer = if listed.is_empty() { "is empty".to_owned() } else { format!("has only {}", listed.join(", ")) };
    let lacking = asked.iter().filter(|name| !listed.contains(name));
    lacking.map(|name| format!("{what} {name}: its {field} {offer}")).collect()
}

fn names<'a, T>(all: impl IntoIterator<Item = T>, name: impl Fn(T) -> &'a String) -> Vec<&'a str> {
    all.into_iter().map(|one| name(one).as_str()).collect()
}

/// All that stalls a tenant of this class, except its version, its namespace and its time to live.
pub fn excesses(class: &VirtualClusterClassSpec, spec: &VirtualClusterSpec) -> Vec<String> {
    let mut found = control_plane(&class.control_plane, &spec.control_plane);
    if spec.control_plane.storage.external && class.external_etcd.is_none() {
        found.push("spec.controlPlane.storage.external: it has no externalEtcd".into());
    }
    if let Some(expose) = &spec.expose {
        let (asked, types) = (json!(expose.kind), json!(class.expose.types));
        let types: Vec<_> = types.texts("").collect();
        found.extend(unlisted("spec.expose.type", &[asked.text("")], "expose.types", &types));
    }
    if spec.nodes.write_back && !(class.nodes.allow_write_back && class.nodes.selector.is_some()) {
        found.push("spec.nodes.writeBack, which needs its nodes.allowWriteBack and nodes.selector".into());
    }
    found.extend(super::backups::overridden(&spec.backups, &class.backups));
    let (asked, declared) = (names(&spec.plugins, |one| &one.name), names(&class.plugins, |one| &one.name));
    found.extend(unlisted("the plugin", &asked, "list of plugins", &declared));
    match (&spec.argocd, &class.argocd) {
        (None, _) => {}
        (Some(_), None) => found.push("spec.argocd: it names no Argo CD".into()),
        (Some(argocd), Some(grant)) => {
            let (keys, listed) = (names(argocd.labels.keys(), |key| key), names(&grant.allowed_labels, |key| key));
            found.extend(unlisted("the spec.argocd.labels key", &keys, "argocd.allowedLabels", &listed));
        }
    }
    found
}

/// It stalls only a tenant that has never run. Any other expires in time anyway, and may need a last backup first.
pub fn excess_ttl(class: &VirtualClusterClassSpec, spec: &VirtualClusterSpec) -> Option<String> {
    let most = class.ttl.max_seconds.filter(|most| spec.ttl_seconds > Some(*most))?;
    Some(format!("a spec.ttlSeconds above its ttl.maxSeconds, {most}"))
}

/// The excesses of `spec.sync`, which stall no tenant.
pub fn unshared(class: &VirtualClusterClassSpec, spec: &VirtualClusterSpec) -> Vec<String> {
    let (asked, granted) = (&spec.sync, &class.sync);
    let mut found = unlisted(
        "the custom resource",
        &names(&asked.custom_resources, |one| &one.name),
        "sync.customResources",
        &names(&granted.custom_resources, |one| &one.name),
    );
    let (imports, listed) = (names(&asked.imports, |one| &one.name), names(&granted.imports, |one| &one.name));
    found.extend(unlisted("the import", &imports, "sync.imports", &listed));
    if !asked.exports.is_empty() && !granted.allow_exports {
        found.push("spec.sync.exports, which needs its sync.allowExports".into());
    }
    found
}

/// Each program's resources, with the name of its field.
pub fn programs(asked: &ControlPlane) -> impl Iterator<Item = (&str, &Resources)> {
    let sublet_crds::ControlPlaneResources { etcd, api_server, controller_manager, scheduler } = &asked.resources;
    let all = [
        ("apiServer", api_server),
        ("controllerManager", controller_manager),
        ("etcd", etcd),
        ("scheduler", scheduler),
    ];
    all.into_iter().filter_map(|(program, resources)| Some((program, resources.as_ref()?)))
}

/// With no key, a toleration is for every taint.
fn taint(key: &str) -> &str {
    if key.is_empty() { "every taint" } else { key }
}

fn control_plane(bounds: &ControlPlaneBounds, asked: &ControlPlane) -> Vec<String> {
    let mut found = Vec::new();
    if let Some(taints) = &bounds.allowed_taints {
        let own = asked.tolerations.iter().filter(|toleration| !bounds.tolerations.contains(toleration));
        let keys: Vec<_> = own.map(|toleration| taint(toleration.key.as_deref().unwrap_or_default())).collect();
        let listed: Vec<_> = taints.iter().map(|key| taint(key)).collect();
        found.extend(unlisted("spec.controlPlane.tolerations for", &keys, "controlPlane.allowedTaints", &listed));
    }
    if let (Some(name), Some(listed)) = (&asked.priority_class_name, &bounds.allowed_priority_classes)
        && asked.priority_class_name != bounds.priority_class_name
    {
        let (what, field) = ("spec.controlPlane.priorityClassName", "controlPlane.allowedPriorityClasses");
        found.extend(unlisted(what, &[name.as_str()], field, &names(listed, |one| one)));
    }
    for (program, Resources { requests, limits }) in programs(asked) {
        for (name, amount) in requests.iter().chain(limits) {
            if let Some(most) =
                bounds.max_resources.get(name).map(|most| json!(most)).filter(|most| exceeds(&json!(amount), most))
            {
                found.push(format!("spec.controlPlane.resources.{program} above {name} {}", quantity::text(&most)));
            }
        }
    }
    if let (Some(size), Some(most)) = (&asked.storage.size, &bounds.max_storage)
        && exceeds(&json!(size), &json!(most))
    {
        let [size, most] = [size, most].map(|amount| quantity::text(&json!(amount)));
        found.push(format!("spec.controlPlane.storage.size {size} above {most}"));
    }
    found
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::Value;

    use super::*;

    fn bounds() -> ControlPlaneBounds {
        let written = json!({
            "tolerations": [{"key": "pool"}], "allowedTaints": ["spot"],
            "priorityClassName": "usual", "allowedPriorityClasses": [],
            "maxResources": {"memory": "128Mi"}, "maxStorage": "4Gi",
        });
        ControlPlaneBounds::deserialize(&written).unwrap()
    }

    #[test]
    fn a_minor_version_covers_its_releases_and_no_other() {
        assert!(covers("1.34", "1.34.3") && covers("v1.34.3", "1.34.3"));
        assert!(!covers("1.3", "1.34.3") && !covers("1.34.3", "1.34.30"));
    }

    #[test]
    fn only_what_is_beyond_the_bounds_is_an_excess() {
        let within = json!({
            "tolerations": [{"key": "pool"}, {"key": "spot"}], "priorityClassName": "usual",
            "resources": {"etcd": {"limits": {"memory": "0.125Gi", "cpu": 64}}},
        });
        assert!(control_plane(&bounds(), &ControlPlane::deserialize(&within).unwrap()).is_empty());
        let beyond = [
            ("tolerations", json!([{"operator": "Exists"}])),
            ("priorityClassName", json!("system-node-critical")),
            ("resources", json!({"apiServer": {"requests": {"memory": "129Mi"}}})),
            ("storage", json!({"size": "5G"})),
        ];
        for (field, value) in beyond {
            let asked = ControlPlane::deserialize(&json!({field: value})).unwrap();
            assert!(control_plane(&bounds(), &asked)[0].contains(field));
            assert!(control_plane(&ControlPlaneBounds::default(), &asked).is_empty());
        }
    }

    #[test]
    fn the_default_class_grants_no_priority_and_no_toleration() {
        let values: Value = serde_saphyr::from_str(include_str!("../../../../charts/sublet/values.yaml")).unwrap();
        let shipped = ControlPlaneBounds::deserialize(values.at("defaultClass.spec.controlPlane")).unwrap();
        assert!(control_plane(&shipped, &ControlPlane::default()).is_empty());
        for asked in [
            json!({"priorityClassName": "system-cluster-critical"}),
            json!({"tolerations": [{"operator": "Exists"}]}),
            json!({"tolerations": [{"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}]}),
        ] {
            assert!(!control_plane(&shipped, &ControlPlane::deserialize(&asked).unwrap()).is_empty(), "{asked}");
        }
    }

    #[test]
    fn an_excess_says_what_is_allowed_instead() {
        let class = json!({"expose": {"types": ["Ingress", "TLSRoute"]}});
        let spec = json!({"expose": {"type": "NodePort"}, "plugins": [{"name": "cars"}]});
        let (class, spec) = (serde_json::from_value(class).unwrap(), serde_json::from_value(spec).unwrap());
        let wanted = [
            "spec.expose.type NodePort: its expose.types has only Ingress, TLSRoute",
            "the plugin cars: its list of plugins is empty",
        ];
        assert_eq!(excesses(&class, &spec), wanted);
    }
}
