//! A VirtualCluster's spec under what its class gives or requires. The stored spec is never changed.

use sublet_core::catalogue;
use sublet_core::sleep::can_sleep;
use sublet_crds::{Setting, Sleep, SleepSchedule, TenantDefaults, VirtualCluster, VirtualClusterSpec};

use crate::kinds::Kind;

/// Annotation on a VirtualCluster: the release that its class's upgrade has given it.
pub const CLASS_VERSION: &str = "sublet.dev/class-version";

/// Orders releases.
pub fn rank(release: &str) -> (Option<u32>, Option<u32>) {
    (catalogue::minor(release), catalogue::patch(release))
}

/// Whether a `spec.version` leaves it to the class to choose this release.
pub fn leaves_open(version: Option<&str>, release: &str) -> bool {
    version.is_none_or(|own| catalogue::patch(own).is_none() && catalogue::minor(own) == catalogue::minor(release))
}

/// The annotation's release, if it counts. A tenant can write it, but gains no more than by `spec.version`.
pub fn class_version(cluster: &VirtualCluster) -> Option<&str> {
    let (given, running) = (cluster.annotation(CLASS_VERSION)?, cluster.running_version()?);
    let is_release = catalogue::patch(given).is_some() && given.chars().all(|c| c.is_ascii_digit() || c == '.');
    (is_release && rank(given) >= rank(running) && leaves_open(cluster.spec.version.as_deref(), given)).then_some(given)
}

pub fn in_force(mut cluster: VirtualCluster, defaults: &TenantDefaults) -> VirtualCluster {
    let is_required = |setting| defaults.required.contains(&setting);
    if let Some(release) = class_version(&cluster) {
        cluster.spec.version = Some(release.to_owned());
    }
    if let Some(given) = defaults.sleep.as_ref().filter(|_| can_sleep(&cluster)) {
        cluster.spec.sleep = sleep(&cluster.spec.sleep, given, is_required(Setting::Sleep));
    }
    cluster.spec.sleep.after_idle_seconds.take_if(|seconds| *seconds == 0);
    let access = &mut cluster.spec.access;
    if access.oidc.is_empty() || is_required(Setting::Oidc) {
        access.oidc.clone_from(&defaults.oidc);
    }
    if access.audit.is_none() || is_required(Setting::Audit) {
        access.audit.clone_from(&defaults.audit);
    }
    cluster
}

/// A tenant may always sleep sooner than is required.
fn sleep(own: &Sleep, given: &Sleep, is_required: bool) -> Sleep {
    let longest = given.after_idle_seconds.filter(|seconds| is_required && *seconds > 0);
    let is_allowed = |seconds: &u32| longest.is_none_or(|longest| (1..=longest).contains(seconds));
    let has_schedule = |sleep: &Sleep| sleep.schedule != SleepSchedule::default();
    let keeps_schedule = has_schedule(own) && !(is_required && has_schedule(given));
    Sleep {
        after_idle_seconds: own.after_idle_seconds.filter(is_allowed).or(given.after_idle_seconds),
        schedule: if keeps_schedule { own } else { given }.schedule.clone(),
        wake_on_traffic: own.wake_on_traffic.or(given.wake_on_traffic),
    }
}

/// The tenant's own settings that are not in force. They stall no tenant, or it could keep them by that.
pub fn overridden(spec: &VirtualClusterSpec, defaults: &TenantDefaults) -> Vec<String> {
    let (is_required, access, own) = (|setting| defaults.required.contains(&setting), &spec.access, &spec.sleep);
    let given = defaults.sleep.as_ref().filter(|_| is_required(Setting::Sleep));
    let kept = given.map_or_else(|| own.clone(), |given| sleep(own, given, true));
    let longest = kept.after_idle_seconds.unwrap_or_default();
    let found = [
        (
            is_required(Setting::Oidc) && !access.oidc.is_empty() && access.oidc != defaults.oidc,
            "a spec.access.oidc of the tenant's own: it requires its providers".to_owned(),
        ),
        (
            is_required(Setting::Audit) && access.audit.is_some() && access.audit != defaults.audit,
            "a spec.access.audit of the tenant's own: it requires its audit policy".to_owned(),
        ),
        (
            own.after_idle_seconds.is_some() && own.after_idle_seconds != kept.after_idle_seconds,
            format!("this spec.sleep.afterIdleSeconds: it requires sleep after at most {longest}"),
        ),
        (
            own.schedule != SleepSchedule::default() && own.schedule != kept.schedule,
            "a spec.sleep.schedule of the tenant's own: it requires its schedule".to_owned(),
        ),
        (
            given.is_some() && spec.control_plane.storage.ephemeral,
            "spec.controlPlane.storage.ephemeral: it requires sleep, and such a tenant cannot sleep".to_owned(),
        ),
    ];
    found.into_iter().filter_map(|(is_found, what)| is_found.then_some(what)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use sublet_core::json::Json;

    use super::*;
    use crate::control_plane::tests::typed;

    fn defaults(required: &[&str]) -> TenantDefaults {
        let oidc = json!([{"issuer": "https://class.test", "audiences": ["a"]}]);
        let sleep = json!({"afterIdleSeconds": 600, "schedule": {"sleep": "@daily"}});
        typed(json!({"oidc": oidc, "audit": {"level": "Request"}, "sleep": sleep, "required": required}))
    }

    /// The issuer, the audit level, the idle time and the schedule, and how many settings are overridden.
    fn outcome(spec: &Value, required: &[&str]) -> Value {
        let (cluster, defaults) = (typed::<VirtualCluster>(json!({"metadata": {}, "spec": spec})), defaults(required));
        let count = overridden(&cluster.spec, &defaults).len();
        let spec = json!(in_force(cluster, &defaults).spec);
        let fields = ["access.audit.level", "sleep.afterIdleSeconds", "sleep.schedule.sleep"].map(|path| spec.at(path));
        json!([spec.each("access.oidc[].issuer"), fields, count])
    }

    #[test]
    fn a_default_gives_way_to_the_tenants_own_and_a_requirement_does_not() {
        let (all, of_class) = (["oidc", "audit", "sleep"], json!(["Request", 600, "@daily"]));
        let access = json!({"oidc": [{"issuer": "https://own.test", "audiences": ["a"]}], "audit": {"level": "None"}});
        let own = json!({"access": access, "sleep": {"afterIdleSeconds": 0, "schedule": {"sleep": ""}}});
        assert_eq!(outcome(&json!({}), &[]), json!([["https://class.test"], of_class, 0]));
        assert_eq!(outcome(&json!({}), &all), json!([["https://class.test"], of_class, 0]));
        assert_eq!(outcome(&own, &[]), json!([["https://own.test"], ["None", null, ""], 0]));
        assert_eq!(outcome(&own, &all), json!([["https://class.test"], of_class, 4]));
    }

    #[test]
    fn a_tenant_may_sleep_sooner_than_required_but_not_later() {
        for (own, kept, count) in [(60, 60, 0), (600, 600, 0), (601, 600, 1)] {
            let found = outcome(&json!({"sleep": {"afterIdleSeconds": own}}), &["sleep"]);
            assert_eq!(json!([found[1][1], found[2]]), json!([kept, count]));
        }
    }

    #[test]
    fn an_ephemeral_tenant_gets_no_sleep_and_is_refused_where_that_is_required() {
        let spec = json!({"controlPlane": {"storage": {"ephemeral": true}}});
        assert_eq!(outcome(&spec, &[]), json!([["https://class.test"], ["Request", null, null], 0]));
        assert_eq!(outcome(&spec, &["sleep"])[2], 1);
    }

    #[test]
    fn the_classs_release_counts_only_where_the_spec_leaves_it_open_and_never_downgrades() {
        for (own, given, expected) in [
            (None, "1.35.2", Some("1.35.2")),
            (Some("1.34"), "1.34.9", Some("1.34.9")),
            (Some("1.34"), "1.35.2", Some("1.34")),
            (Some("1.34.3"), "1.34.9", Some("1.34.3")),
            (None, "1.34.2", None),
            (None, "1.35.2 --flag", None),
        ] {
            let metadata = json!({"annotations": {CLASS_VERSION: given}});
            let cluster =
                typed(json!({"metadata": metadata, "spec": {"version": own}, "status": {"version": "1.34.3"}}));
            assert_eq!(in_force(cluster, &TenantDefaults::default()).spec.version.as_deref(), expected, "{given}");
        }
    }
}
