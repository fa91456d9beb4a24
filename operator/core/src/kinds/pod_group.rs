//! Gang scheduling. A PodGroup is copied, and the host's scheduler places its pods' copies together or not at all.
//!
//! A Workload only holds templates for the tenant's controllers, so it stays in the tenant.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::pod::lack::Lack;
use super::pod::translate::priority_class;
use crate::json::Json;
use crate::resource::{Key, POD_GROUP};
use crate::settings::Settings;
use crate::sync::fields::{self, Fields};
use crate::sync::{Context, Kind, Side, copy};

const GATE: &str = "GenericWorkload";
/// The first minor version with the beta API. The alpha versions differ in each release.
const SINCE: u32 = 37;

const TABLE: &[Fields] = &[
    Fields {
        paths: &["spec"],
        passed: "disruptionMode schedulingConstraints schedulingPolicy",
        translated: "preemptionPolicy priority priorityClassName workloadRef",
        refused: &[
            ("parentCompositePodGroupName", "CompositePodGroups are not copied to the host"),
            ("resourceClaims", "give the pods a ResourceClaim to share, or a template"),
        ],
    },
    Fields { paths: &["spec.schedulingPolicy"], passed: "basic gang", translated: "", refused: &[] },
];

/// Whether a tenant of this version, with these feature gates, is to serve PodGroups.
pub fn is_served(minor: u32, gates: &BTreeMap<String, bool>) -> bool {
    minor >= SINCE && gates.get(GATE) == Some(&true)
}

pub(super) fn kind(settings: &Settings) -> Option<Kind> {
    settings.pod_groups.then(|| Kind::copied(POD_GROUP, plan))
}

/// Why no pod of this tenant can be in a PodGroup, if none can.
pub(super) fn unavailable(settings: &Settings) -> Option<String> {
    (!settings.pod_groups).then(|| {
        format!(
            "spec.schedulingGroup is not supported in this tenant: it needs Kubernetes 1.{SINCE} and the feature gate \
             {GATE}, here and on the host"
        )
    })
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    let kept = copy::keep(cx, POD_GROUP, key, |cx, group, mut wanted| {
        fields::check(TABLE, group)?;
        wanted.set("spec", group["spec"].pick(&["disruptionMode", "schedulingConstraints", "schedulingPolicy"]));
        // The scheduler wants the pods' priority, and it cannot be edited.
        let class = match copy::held(cx, POD_GROUP, group) {
            Some(held) => held.at("spec.priorityClassName").clone(),
            None => json!(priority_class(cx, group).map(|class| &class.name)),
        };
        wanted.set("spec.priorityClassName", class);
        Ok(Some(wanted))
    });
    // Until the host's scheduler has seen the group, the status may be that of the tenant's.
    if let Some((group, held)) = kept.filter(|(_, held)| held.has("status.conditions")) {
        let status = copy::status(cx, &group, &held);
        cx.set_status(POD_GROUP, &group, &status);
    }
}

/// A host that serves no PodGroups would drop the pod's field, and schedule it alone.
pub(super) fn await_group(cx: &Context<'_>, pod: &Value) -> Result<(), Lack> {
    if !pod.has("spec.schedulingGroup") {
        return Ok(());
    }
    unavailable(cx.settings).map_or(Ok(()), |why| Err(Lack::Refused(why)))?;
    let name = pod.text("spec.schedulingGroup.podGroupName");
    let awaited = |problem: &str| Lack::Awaited(format!("podgroup {name:?} {problem}"));
    let group = cx.get(Side::Tenant, &POD_GROUP.at(pod.namespace(), name)).ok_or_else(|| awaited("not found"))?;
    fields::check(TABLE, &group).map_err(|why| Lack::Refused(format!("podgroup {name:?}: {why}")))?;
    if copy::held(cx, POD_GROUP, &group).is_some_and(|held| copy::is_copy_of(&held, &group)) {
        return Ok(());
    }
    Err(awaited(&format!("has no copy on the host, which must serve {} with the gate {GATE}", POD_GROUP.api_version)))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::scheduling::v1beta1::{PodGroupSchedulingPolicy, PodGroupSpec};

    use super::*;
    use crate::resource::POD;
    use crate::settings::PriorityClass;
    use crate::testing::World;

    #[test]
    fn every_field_of_a_pod_group_is_classified() {
        fields::assert_classified::<PodGroupSpec>(TABLE, "spec");
        fields::assert_classified::<PodGroupSchedulingPolicy>(TABLE, "spec.schedulingPolicy");
    }

    #[test]
    fn a_pod_waits_for_its_groups_copy_which_has_the_hosts_priority_class_and_no_workload() {
        let (mut world, key) = (World::new(), Key::new("shop", "gang"));
        let pod = POD.at("shop", "a").object(json!({"spec": {"schedulingGroup": {"podGroupName": "gang"}}}));
        assert!(matches!(await_group(&world.context(), &pod), Err(Lack::Refused(why)) if why.contains(GATE)));

        world.settings.pod_groups = true;
        world.settings.priority_classes.push(PriorityClass { name: "hosts".into(), value: 10, preempts: true });
        let policy = json!({"gang": {"minCount": 2}});
        let spec = json!({
            "schedulingPolicy": policy, "priorityClassName": "own", "priority": 50,
            "workloadRef": {"workloadName": "w"},
        });
        world.put(Side::Tenant, &POD_GROUP.keyed(&key), json!({"metadata": {"uid": "g"}, "spec": spec}));
        assert!(matches!(await_group(&world.context(), &pod), Err(Lack::Awaited(what)) if what.contains("no copy")));

        let kind = kind(&world.settings).unwrap();
        world.create_planned(&kind, &key);
        assert!(await_group(&world.context(), &pod).is_ok());
        let held = &world.objects[&(Side::Host, world.context().copy_address(POD_GROUP, &key))];
        assert_eq!(held["spec"], json!({"schedulingPolicy": policy, "priorityClassName": "hosts"}));
        world.settings.priority_classes.clear();
        assert_eq!(world.writes(&kind, &key), [""; 0]);
    }
}
