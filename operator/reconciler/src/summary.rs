//! The parts of a status that say what a tenant may have, and what it uses.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim, Pod, ResourceQuota};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use sublet_core::activity::ACTIVE_AT;
use sublet_core::json::Json;
use sublet_core::names::COMPONENT;
use sublet_core::resource::{CONFIG_MAP, Key};
use sublet_core::sleep::{Phase, State};
use sublet_core::usage::{STORAGE, Total};
use sublet_core::workload::is_finished;
use sublet_crds::{ClassOffer, Imposition, Setting, Usage, VirtualClusterBackup};

use crate::names::{CONTROL_PLANE, SYNCER};
use crate::observe::Observed;
use crate::resolve::allowed::admits;

/// A status write has the tenant reconciled again, so figures that keep changing would keep it busy.
const USAGE_PERIOD: Duration = Duration::from_secs(10);
const LAST_USE_PERIOD: Duration = Duration::from_mins(10);
/// The fields of a class that its tenants may read. None names another tenant, a Secret or an address.
const SHOWN: [&str; 22] = [
    "backups.required",
    "backups.schedule",
    "controlPlane.allowedPriorityClasses",
    "controlPlane.allowedTaints",
    "controlPlane.maxResources",
    "controlPlane.maxStorage",
    "defaults.sleep.afterIdleSeconds",
    "defaults.sleep.schedule.sleep",
    "drain.maxHoldSeconds",
    "expose.types",
    "maxTenantsPerNamespace",
    "network.hostNames",
    "network.serviceTypes",
    "plugins[].name",
    "sync.customResources[].name",
    "sync.imports[].name",
    "ttl.maxSeconds",
    "upgrade.version",
    "upgrade.window.schedule",
    "workloads.deviceClasses[].name",
    "workloads.ingressClasses",
    "workloads.storageClasses",
];

/// It is of the class that has admitted the tenant: naming another neither reveals that, nor ends a requirement.
pub fn offer(observed: &Observed<'_>) -> Option<ClassOffer> {
    let (class, home) =
        (&observed.admitting_class, observed.get::<Namespace>(&Key::new("", &observed.names.key.namespace)));
    if observed.workloads.is_none() && !admits(class, &home.unwrap_or_default()) {
        return None;
    }
    let (defaults, fields) = (&class.defaults, json!(class));
    let settings = [
        (Setting::Oidc, !defaults.oidc.is_empty()),
        (Setting::Audit, defaults.audit.is_some()),
        (Setting::Sleep, defaults.sleep.is_some()),
    ];
    // A claim has to be able to destroy its tenant.
    let protection =
        (!observed.cluster.is_pooled()).then_some((Setting::DeletionProtection, defaults.deletion_protection));
    let imposition = |(setting, is_set): (Setting, bool)| {
        let required = defaults.required.contains(&setting).then_some(Imposition::Required);
        Some((json!(setting).text("").to_owned(), required.or(is_set.then_some(Imposition::Default))?))
    };
    let bound = |path: &str| {
        let values = fields.each(path);
        let value = if path.contains("[]") {
            Some(json!(values)).filter(|_| !values.is_empty())
        } else {
            values.first().copied().cloned()
        };
        let value = value.filter(|value| ![Value::Null, json!(false), json!({})].contains(value))?;
        Some((path.trim_end_matches("[].name").to_owned(), sublet_core::quantity::text(&value)))
    };
    Some(ClassOffer {
        sizes: class.workloads.sizes.clone(),
        max_quota: class.workloads.max_quota.clone(),
        settings: settings.into_iter().chain(protection).filter_map(imposition).collect(),
        bounds: SHOWN.into_iter().chain(["podSecurity"]).filter_map(bound).collect(),
    })
}

pub fn usage(observed: &Observed<'_>) -> Option<Usage> {
    observed.workloads.as_ref()?;
    let earlier = observed.cluster.status.as_ref().and_then(|status| status.usage.as_ref());
    let changed_at = earlier.and_then(|earlier| earlier.changed_at.clone());
    if changed_at.as_ref().is_some_and(|time| observed.now < time.0 + USAGE_PERIOD) {
        return earlier.cloned();
    }
    let (mut workloads, mut own) = (observed.report.requests.clone(), Total::default());
    // The syncer stops before the pods do.
    workloads.retain(|name, _| name == STORAGE || State::current(&observed.cluster).phase != Phase::Asleep);
    let is_own = |object: &&Value| object.label(COMPONENT).is_some_and(|one| [CONTROL_PLANE, SYNCER].contains(&one));
    observed.list_json::<Pod>().filter(is_own).filter(|pod| !is_finished(pod)).for_each(|pod| own.add_pod(pod));
    observed.list_json::<PersistentVolumeClaim>().filter(is_own).for_each(|pvc| own.add_pvc(pvc));
    let used =
        observed.get::<ResourceQuota>(&observed.names.in_workloads("sublet")).and_then(|quota| quota.status?.used);
    let quota: BTreeMap<_, _> = used.into_iter().flatten().map(|(name, amount)| (name, amount.0)).collect();
    let usage = Usage { changed_at, workloads, control_plane: own.quantities(), quota };
    Some(if earlier == Some(&usage) { usage } else { Usage { changed_at: Some(Time(observed.now)), ..usage } })
}

/// It is coarse, so that a tenant in use costs few writes.
pub fn last_used_at(observed: &Observed<'_>) -> Option<Time> {
    observed.cluster.spec.sleep.after_idle_seconds?;
    let earlier = observed.cluster.status.as_ref().and_then(|status| status.last_used_at.clone());
    let request = observed.json(&CONFIG_MAP.keyed(&observed.names.report())).and_then(|report| report.time(ACTIVE_AT));
    let is_news = |time: &Timestamp| earlier.as_ref().is_none_or(|earlier| *time >= earlier.0 + LAST_USE_PERIOD);
    request.max(observed.signals.traffic_at).filter(is_news).map(Time).or(earlier)
}

pub fn last_backup_at(observed: &Observed<'_>) -> Option<Time> {
    observed.list::<VirtualClusterBackup>().filter_map(|backup| backup.status?.completed_at).max()
}
