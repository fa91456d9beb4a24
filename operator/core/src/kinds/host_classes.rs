//! The host's StorageClasses, IngressClasses, RuntimeClasses and ServiceCIDRs, mirrored in the tenant.

use serde_json::{Value, json};

use crate::json::Json;
use crate::names;
use crate::resource::{INGRESS_CLASS, RUNTIME_CLASS, Resource, SERVICE_CIDR, STORAGE_CLASS};
use crate::settings::Settings;
use crate::sync::{Context, Kind, Side, mirror};

pub const DEFAULT_SNAPSHOT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";
const DEFAULT_MARKS: [&str; 3] = [
    "storageclass.kubernetes.io/is-default-class",
    "ingressclass.kubernetes.io/is-default-class",
    DEFAULT_SNAPSHOT_CLASS,
];
/// Annotation on a mirror: the host's [`DEFAULT_MARKS`] as a JSON object. A mark that differs is the tenant's choice.
const HOST_MARKS: &str = "sublet.dev/host-defaults";
/// What `kubectl apply` and charts leave on what they install.
pub const APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
pub const CHART_LABELS: [&str; 2] = ["app.kubernetes.io/name", "app.kubernetes.io/managed-by"];
/// The first minor version that serves ServiceCIDRs.
const RANGES_SINCE: u32 = 33;
/// The ServiceCIDR that the tenant's API server creates itself.
const FIRST_RANGE: &str = "kubernetes";
/// The handler that a node's default runtime stands in for, since none isolates less.
const DEFAULT_HANDLER: &str = "runc";

/// What runs the pods of a RuntimeClass in the tenant.
pub enum Runtime {
    /// The host's RuntimeClass of this name.
    Class(String),
    NodeDefault,
    /// Nothing does, for this reason.
    Missing(String),
}

pub fn kinds(settings: &Settings) -> Vec<Kind> {
    let mut kinds = vec![
        mirror::kind_with_advice(STORAGE_CLASS, show_storage_class, |cx, class| {
            // Such a class serves the tenant's own PVs.
            let is_static = class["provisioner"] == "kubernetes.io/no-provisioner"
                && cx.get(Side::Host, &STORAGE_CLASS.of(class)).is_none();
            own_class(cx, STORAGE_CLASS, class).filter(|_| !is_static)
        }),
        mirror::kind_with_advice(INGRESS_CLASS, show_ingress_class, |_, class| {
            let is_installed =
                class.annotation(APPLIED).is_some() || CHART_LABELS.iter().any(|key| class.label(key).is_some());
            (mirror::is_mirror(class) && is_installed).then(ingress_class_is_hosts)
        }),
        mirror::kind_with_advice(RUNTIME_CLASS, show_runtime_class, |cx, class| match runtime_of(cx, class) {
            Runtime::Missing(why) => Some(format!("pods of this RuntimeClass will not start: {why}")),
            Runtime::Class(_) | Runtime::NodeDefault => None,
        }),
    ];
    if settings.minor >= RANGES_SINCE {
        kinds.push(mirror::kind_with_advice(
            SERVICE_CIDR,
            |_, range| (range.name() != FIRST_RANGE).then(|| range.pick(&["spec"])),
            |_, range| {
                (range.name() != FIRST_RANGE && !mirror::is_mirror(range))
                    .then(|| "the host allocates every ClusterIP, and takes none from this ServiceCIDR".to_owned())
            },
        ));
    }
    kinds
}

/// Parameters are left out: they name the host's Secrets and accounts.
fn show_storage_class(cx: &Context<'_>, class: &Value) -> Option<Value> {
    let fields = ["provisioner", "reclaimPolicy", "volumeBindingMode", "allowVolumeExpansion", "allowedTopologies"];
    cx.settings.bounds.storage_classes.includes(class.name()).then(|| shown(cx, STORAGE_CLASS, class, &fields))
}

fn show_ingress_class(cx: &Context<'_>, class: &Value) -> Option<Value> {
    let offered = cx.settings.bounds.ingress_classes.includes(class.name());
    offered.then(|| shown(cx, INGRESS_CLASS, class, &["spec.controller"]))
}

fn show_runtime_class(cx: &Context<'_>, class: &Value) -> Option<Value> {
    offers_runtime(cx, class).then(|| class.pick(&["handler", "overhead", "scheduling"]))
}

fn offers_runtime(cx: &Context<'_>, class: &Value) -> bool {
    cx.settings.bounds.runtime_class.as_ref().is_none_or(|forced| forced == class.name())
}

/// A RuntimeClass of the tenant's own goes by its handler, since the host's of the same name may isolate less.
pub fn runtime_of(cx: &Context<'_>, class: &Value) -> Runtime {
    if mirror::is_mirror(class) {
        return Runtime::Class(class.name().to_owned());
    }
    let handler = class.text("handler");
    let classes = cx.view().list(Side::Host, RUNTIME_CLASS, "");
    let fitting = classes.iter().filter(|hosts| offers_runtime(cx, hosts) && hosts.text("handler") == handler);
    let chosen = fitting.map(Json::name).min_by_key(|name| (*name != class.name(), *name));
    // Another RuntimeClass with that handler could tie the pod to some of the nodes.
    let needs_none = handler == DEFAULT_HANDLER && cx.settings.bounds.runtime_class.is_none();
    match chosen {
        Some(name) if name == class.name() || !needs_none => Runtime::Class(name.to_owned()),
        _ if needs_none => Runtime::NodeDefault,
        _ => Runtime::Missing(format!("none of the host's RuntimeClasses on offer has the handler {handler}")),
    }
}

/// The fields of a class's mirror. It is a default if the host's is, unless the tenant has chosen otherwise.
pub fn shown(cx: &Context<'_>, resource: Resource, class: &Value, fields: &[&str]) -> Value {
    let current = cx.get(Side::Tenant, &resource.of(class)).unwrap_or_default();
    let record = current.annotation(HOST_MARKS).and_then(|text| serde_json::from_str::<Value>(text).ok());
    let (mut shown, mut hosts) = (class.pick(fields), json!({}));
    for mark in DEFAULT_MARKS {
        let is_chosen = record.as_ref().is_some_and(|record| record[mark].as_str() != current.annotation(mark));
        shown.set_annotation(mark, if is_chosen { current.annotation(mark) } else { class.annotation(mark) });
        if let Some(value) = class.annotation(mark) {
            hosts[mark] = value.into();
        }
    }
    shown.set_annotation(HOST_MARKS, hosts.to_string());
    shown
}

/// Why a class that the tenant has made itself has no effect. `None` for a mirror.
pub fn own_class(cx: &Context<'_>, resource: Resource, class: &Value) -> Option<String> {
    if mirror::is_mirror(class) {
        return None;
    }
    let (kind, name) = (resource.kind, class.name());
    Some(if cx.get(Side::Host, &resource.of(class)).is_some() {
        format!("the tenant's own {kind} {name} has no effect: the host uses its own {kind} of that name")
    } else {
        format!("the {kind} {name} exists only in the tenant, so nothing will act on it: use one of the host's")
    })
}

pub fn ingress_class_is_hosts() -> String {
    format!(
        "this IngressClass mirrors the host's, and its Ingresses go to the host's controller. Give a controller in the \
         tenant another class name, or first make this class yours: kubectl label ingressclass NAME {}-",
        names::MIRROR
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::merge;
    use crate::resource::Key;
    use crate::sync::Verb;
    use crate::testing::World;

    /// Sets the default mark on one side, and returns the mirror's after the plan's patch.
    fn mark_after(world: &mut World, side: Side, value: Option<&str>) -> Option<String> {
        let address = STORAGE_CLASS.at("", "fast");
        let edit = json!({"metadata": {"annotations": {DEFAULT_MARKS[0]: value}}});
        merge(world.objects.get_mut(&(side, address.clone())).unwrap(), &edit);
        let plan = world.plan(&kinds(&world.settings)[0], &address.key);
        let mirror = world.objects.get_mut(&(Side::Tenant, address)).unwrap();
        for action in plan.chains.into_iter().flatten() {
            let Verb::Merge(patch) = action.verb else { panic!("the mirror is replaced") };
            merge(mirror, &patch);
        }
        mirror.annotation(DEFAULT_MARKS[0]).map(str::to_owned)
    }

    #[test]
    fn the_default_class_is_the_hosts_until_the_tenant_chooses() {
        let (mut world, address) = (World::new(), STORAGE_CLASS.at("", "fast"));
        world.put(Side::Host, &address, json!({"metadata": {"uid": "host-uid"}}));
        let kinds = kinds(&world.settings);
        world.create_planned(&kinds[0], &address.key);
        for (side, set, expected) in [
            (Side::Host, Some("true"), Some("true")),
            (Side::Tenant, Some("false"), Some("false")),
            (Side::Tenant, None, None),
            (Side::Tenant, Some("true"), Some("true")),
            (Side::Host, None, None),
            (Side::Tenant, Some("true"), Some("true")),
            (Side::Host, Some("false"), Some("true")),
        ] {
            assert_eq!(mark_after(&mut world, side, set).as_deref(), expected, "{side:?} sets {set:?}");
            assert_eq!(world.writes(&kinds[0], &address.key), [""; 0]);
        }
    }

    #[test]
    fn an_ingress_class_that_was_installed_over_a_mirror_has_an_event_until_it_is_the_tenants() {
        let (mut world, key) = (World::new(), Key::new("", "nginx"));
        let (kinds, place) = (kinds(&world.settings), (Side::Tenant, INGRESS_CLASS.keyed(&key)));
        world.put(Side::Host, &place.1, json!({"spec": {"controller": "k8s.io/ingress-nginx"}}));
        world.create_planned(&kinds[1], &key);
        assert!(world.plan(&kinds[1], &key).events.is_empty());
        world.objects.get_mut(&place).unwrap().set_label(CHART_LABELS[0], "ingress-nginx");
        assert_eq!(world.plan(&kinds[1], &key).events[0].text("message"), ingress_class_is_hosts());
        world.objects.get_mut(&place).unwrap().set_label(names::MIRROR, Value::Null);
        let plan = world.plan(&kinds[1], &key);
        assert!(plan.events.is_empty() && plan.chains.is_empty(), "{plan:?}");
    }
}
