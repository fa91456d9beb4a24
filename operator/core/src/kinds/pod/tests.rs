use std::time::Duration;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::placement::{narrow, repels, selects};
use super::*;
use crate::json::merge;
use crate::kinds::node::Altered;
use crate::names;
use crate::resource::{Address, SECRET, SERVICE};
use crate::selector::Selector;
use crate::testing::{World, labels, seeded, selector};

const NOTHING: [&str; 0] = [];

struct Scene {
    world: World,
    pod: Address,
    copy: Address,
}

impl Scene {
    /// A pod that has just been copied.
    fn new(changes: &Value) -> Self {
        let (mut world, pod) = (World::new(), POD.at("shop", "web.1"));
        let dns = world.context().copy_address(SERVICE, &dns::key());
        world.put(Side::Host, &dns, json!({"spec": {"clusterIP": "10.96.0.53"}}));
        let spec = json!({"schedulerName": "default-scheduler", "containers": [{"name": "main", "image": "app:1"}]});
        let fields = json!({"metadata": {"uid": "pod-uid"}, "spec": spec, "status": {"phase": "Pending", "qosClass": "BestEffort"}});
        merge(world.put(Side::Tenant, &pod, fields), changes);
        world.create_planned(&kind(), &pod.key);
        Self { copy: world.context().copy_address(POD, &pod.key), world, pod }
    }

    fn running() -> Self {
        let mut scene = Self::new(&json!({}));
        for side in [Side::Tenant, Side::Host] {
            let status = json!({"phase": "Running", "qosClass": "BestEffort", "startTime": "2027-01-01T00:00:00Z"});
            scene.edit(side, &json!({"spec": {"nodeName": "node1"}, "status": status}));
        }
        assert_eq!(scene.writes(), NOTHING);
        scene
    }

    fn place(&self, side: Side) -> (Side, Address) {
        (side, if side == Side::Host { self.copy.clone() } else { self.pod.clone() })
    }

    fn edit(&mut self, side: Side, patch: &Value) {
        let place = self.place(side);
        let object = self.world.objects.get_mut(&place).unwrap();
        merge(object, patch);
        if side == Side::Host {
            trim_copy(object);
        }
    }

    fn remove(&mut self, side: Side) -> Option<Value> {
        self.world.objects.remove(&self.place(side))
    }

    fn writes(&self) -> Vec<String> {
        self.world.writes(&kind(), &self.pod.key)
    }
}

#[test]
fn the_copy_of_a_pod_is_a_stored_format() {
    let field = |path: &str| json!({"name": "A", "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let term = json!({"topologyKey": "zone", "labelSelector": {"matchLabels": {"app.kubernetes.io/instance": "shop"}}});
    let scene = Scene::new(&json!({
        "metadata": {
            "labels": {"app": "web", "app.kubernetes.io/instance": "shop"},
            "annotations": {"example.com/acts-on-the-host": "yes"},
            "ownerReferences": [{"kind": "StatefulSet", "uid": "set-uid", "controller": true}],
        },
        "spec": {
            "serviceAccountName": "reader",
            "hostname": "web-0",
            "subdomain": "peers",
            "priority": 5,
            "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
            "containers": [{"name": "main", "image": "app:1", "env": [field("metadata.name")], "envFrom": [{"secretRef": {"name": "keys"}}]}],
            "volumes": [{"name": "api", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}],
        },
    }));
    insta::assert_snapshot!(format!("{:#}", scene.world.objects[&scene.place(Side::Host)]));
}

#[test]
fn a_field_that_this_release_does_not_know_is_refused() {
    let scene = Scene::new(&json!({"spec": {"futureField": true}}));
    assert_eq!(scene.writes(), ["tenant merge Pod/status"]);
    assert!(scene.world.plan(&kind(), &scene.pod.key).events[0].text("message").contains("spec.futureField"));
}

#[test]
fn what_host_admission_changed_stays_until_the_tenant_edits_it() {
    let mut scene = Scene::running();
    let rewritten = json!([{"name": "main", "image": "mirror/app:1", "resources": {"requests": {"cpu": "1"}}}]);
    scene.edit(Side::Host, &json!({"metadata": {"labels": {"injected": "yes"}}, "spec": {"containers": rewritten}}));
    assert_eq!(scene.writes(), NOTHING);
    scene.edit(Side::Tenant, &json!({"spec": {"containers": [{"name": "main", "image": "app:2"}]}}));
    assert_eq!(scene.writes(), ["host merge Pod"]);
}

#[test]
fn a_copy_is_deleted_only_if_the_same_etcd_lacks_its_pod_now() {
    let mut scene = Scene::running();
    let pod = scene.remove(Side::Tenant);
    assert_eq!(scene.writes(), ["host delete(1) Pod"]);
    let other_store = ((Side::Tenant, NAMESPACE.at("", "kube-system")), Some(json!({"metadata": {"uid": "another"}})));
    for doubt in [(scene.place(Side::Tenant), pod), other_store] {
        scene.world.live = [doubt].into();
        assert_eq!(scene.writes(), NOTHING);
    }
}

#[test]
fn a_lost_copy_is_made_again_unless_the_pod_had_started() {
    let mut waiting = Scene::new(&json!({}));
    waiting.remove(Side::Host);
    assert_eq!(waiting.writes(), ["host create Pod"]);

    let mut started = Scene::running();
    started.remove(Side::Host);
    assert_eq!(started.writes(), NOTHING, "the pod's node is not known to be the host's");
    started.world.put(Side::Host, &NODE.at("", "node1"), json!({}));
    assert_eq!(started.writes(), ["tenant merge Pod/status", "tenant delete(0) Pod"]);
}

#[test]
fn a_pod_whose_copy_is_gone_shows_no_running_container_and_is_deleted_until_the_tenant_allows_it() {
    for is_seen_to_go in [false, true] {
        let mut scene = Scene::running();
        let running = json!({"name": "main", "ready": true, "state": {"running": {}}});
        for side in [Side::Tenant, Side::Host] {
            scene.edit(side, &json!({"status": {"containerStatuses": [running]}}));
        }
        scene.world.put(Side::Host, &NODE.at("", "node1"), json!({}));
        scene.world.departed = scene.remove(Side::Host).filter(|_| is_seen_to_go);
        let actions = scene.world.plan(&kind(), &scene.pod.key).chains.concat();
        let Verb::Merge(patch) = &actions[0].verb else { panic!("{actions:?}") };
        let container = &patch["status"]["containerStatuses"][0];
        assert!(container.has("state.terminated") && !container.is("ready"), "{container}");

        scene.edit(Side::Tenant, patch);
        assert_eq!(scene.writes(), ["tenant delete(0) Pod"]);
    }
}

#[test]
fn a_pod_whose_copy_was_deleted_gracefully_is_deleted_until_the_tenant_allows_it() {
    // The tenant takes the status, and refuses the deletion.
    let refuse = |scene: &mut Scene| {
        let actions = scene.world.plan(&kind(), &scene.pod.key).chains.concat();
        assert!(actions.iter().any(|action| matches!(action.verb, Verb::Delete { .. })), "{actions:?}");
        for action in actions {
            if let (Side::Tenant, Verb::Merge(patch)) = (action.side, &action.verb) {
                scene.edit(Side::Tenant, patch);
            }
        }
    };
    for (seen, last) in [
        (&["Running", "Succeeded", "Succeeded"][..], "Succeeded"),
        (&["Running"][..], "Succeeded"),
        (&["Failed"][..], "Failed"),
        (&[][..], "Failed"),
    ] {
        let mut scene = Scene::running();
        scene.world.put(Side::Host, &NODE.at("", "node1"), json!({}));
        let stopping = json!({"deletionTimestamp": "2027-01-01T00:01:00Z", "deletionGracePeriodSeconds": 30});
        scene.edit(Side::Host, &json!({"metadata": stopping}));
        for phase in seen {
            scene.edit(Side::Host, &json!({"status": {"phase": phase}}));
            refuse(&mut scene);
        }
        scene.edit(Side::Host, &json!({"status": {"phase": last}}));
        scene.world.departed = scene.remove(Side::Host);
        refuse(&mut scene);
        scene.world.departed = None;
        assert_eq!(scene.writes(), ["tenant delete(0) Pod"], "after {seen:?}");
        assert!(!scene.world.objects[&scene.place(Side::Tenant)].is_condition_true(status::DISRUPTION));
    }
}

#[test]
fn a_pod_that_its_kubelet_evicted_outlives_its_copy() {
    let mut scene = Scene::running();
    let evicted = json!({"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"});
    scene.edit(Side::Tenant, &json!({"status": {"phase": "Failed", "conditions": [evicted]}}));
    scene.world.put(Side::Host, &NODE.at("", "node1"), json!({}));
    scene.remove(Side::Host);
    assert_eq!(scene.writes(), NOTHING);
}

#[test]
fn the_hosts_collection_of_a_finished_copy_keeps_the_tenants_pod() {
    let mut scene = Scene::running();
    scene.edit(Side::Host, &json!({"status": {"phase": "Succeeded"}}));
    scene.world.departed = scene.remove(Side::Host);
    assert_eq!(scene.writes(), ["tenant merge Pod/status"]);
    scene.edit(Side::Tenant, &json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(scene.writes(), NOTHING);
}

#[test]
fn the_hosts_later_disruption_is_carried_up_only_if_it_has_another_cause() {
    let disrupted = |reason, time| {
        let condition =
            json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": time});
        json!({"status": {"conditions": [condition]}})
    };
    let mut scene = Scene::running();
    scene.edit(Side::Tenant, &disrupted("EvictionByEvictionAPI", "2027-01-01T00:01:00Z"));
    scene.edit(Side::Host, &disrupted("EvictionByEvictionAPI", "2027-01-01T00:01:01Z"));
    assert_eq!(scene.writes(), NOTHING);
    scene.edit(Side::Host, &disrupted("TerminationByKubelet", "2027-01-01T00:01:01Z"));
    assert_eq!(scene.writes(), ["tenant merge Pod/status"]);
}

#[test]
fn the_order_of_conditions_is_worth_no_write() {
    let with = |kinds: &[&str]| {
        let conditions: Vec<_> = kinds.iter().map(|kind| json!({"type": kind, "status": "True"})).collect();
        json!({"status": {"conditions": conditions}})
    };
    let mut scene = Scene::running();
    scene.edit(Side::Host, &with(&["Initialized", "Ready"]));
    // An eviction, like most controllers, adds its condition at the end.
    for added in ["DisruptionTarget", "example.com/gate"] {
        scene.edit(Side::Tenant, &with(&["Initialized", "Ready", added]));
        assert_eq!(scene.writes(), NOTHING, "after {added}");
    }
    scene.edit(Side::Host, &with(&["Ready"]));
    assert_eq!(scene.writes(), ["tenant merge Pod/status"]);
}

#[test]
fn a_deletion_is_observed_when_the_kubelet_has_observed_it_whichever_side_began_it() {
    let deleted = json!({"metadata": {"generation": 4, "deletionTimestamp": "2027-01-01T00:01:00Z"}});
    for sides in [[Side::Tenant, Side::Host], [Side::Host, Side::Tenant]] {
        let mut scene = Scene::running();
        for side in sides {
            scene.edit(side, &json!({"metadata": {"generation": 3}, "status": {"observedGeneration": 3}}));
        }
        // The syncer has noted a deletion that begins on the host, which is a write of its own.
        scene
            .edit(Side::Tenant, &json!({"status": {"conditions": [{"type": status::COPY_DELETED, "status": "True"}]}}));
        let writes_status = |scene: &Scene| scene.writes().contains(&"tenant merge Pod/status".to_owned());
        for side in sides {
            scene.edit(side, &deleted);
            assert!(!writes_status(&scene), "after {side:?} of {sides:?}");
        }
        scene.edit(Side::Host, &json!({"status": {"observedGeneration": 4}}));
        assert!(writes_status(&scene));
    }
}

#[test]
fn the_kubelets_word_that_it_has_seen_a_deletion_shares_a_write_or_follows_within_thirty_seconds() {
    let ready = |status, seen| json!({"type": "Ready", "status": status, "observedGeneration": seen});
    let stopping_for = |seconds: u64| {
        let mut scene = Scene::running();
        let end = scene.world.context().now + Duration::from_secs(60 - seconds);
        let metadata = json!({"generation": 2, "deletionTimestamp": end, "deletionGracePeriodSeconds": 60});
        let evicted = json!({"type": "DisruptionTarget", "status": "True"});
        for (side, seen, conditions) in
            [(Side::Tenant, 1, json!([ready("True", 1), evicted])), (Side::Host, 2, json!([ready("True", 2)]))]
        {
            let status = json!({"observedGeneration": seen, "conditions": conditions});
            scene.edit(side, &json!({"metadata": metadata, "status": status}));
        }
        scene
    };
    let mut scene = stopping_for(3);
    assert_eq!(scene.writes(), NOTHING);
    assert_eq!(scene.world.plan(&kind(), &scene.pod.key).wake_after, Some(Duration::from_secs(27)));
    scene.edit(Side::Host, &json!({"status": {"conditions": [ready("False", 2)]}}));
    assert_eq!(scene.writes(), ["tenant merge Pod/status"]);
    assert_eq!(stopping_for(30).writes(), ["tenant merge Pod/status"]);
}

#[test]
fn a_pods_tokens_stay_while_it_stops_and_go_once_it_has_finished() {
    let mut scene = Scene::running();
    let volume = json!({"name": "api", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}});
    scene.edit(Side::Tenant, &json!({"spec": {"volumes": [volume]}}));
    let name = token::secret_name(&scene.world.objects[&scene.place(Side::Tenant)]);
    let secret = scene.world.context().on_host(SECRET, &name);
    let fresh = json!({"metadata": {"annotations": {"sublet.dev/renew-at": "2999-01-01T00:00:00Z"}}});
    scene.world.put(Side::Host, &secret, fresh);
    let stopping = json!({"deletionTimestamp": scene.world.context().now, "deletionGracePeriodSeconds": 1});
    let mut writes_in = |phase: &str| {
        for side in [Side::Tenant, Side::Host] {
            scene.edit(side, &json!({"metadata": stopping, "status": {"phase": phase}}));
        }
        scene.writes()
    };
    assert_eq!(writes_in("Running"), NOTHING);
    assert_eq!(writes_in("Succeeded"), ["host delete Secret"]);
    scene.world.objects.remove(&(Side::Host, secret));
    assert_eq!(scene.writes(), NOTHING);
}

#[test]
fn a_token_is_readable_by_whom_a_kubelet_would_let_read_it() {
    let as_user = |user: i64| json!({"securityContext": {"runAsUser": user}});
    let container = |user: i64| json!([{"name": format!("as-{user}"), "securityContext": {"runAsUser": user}}]);
    for (mut spec, default_mode, mode) in [
        (json!({}), 0o400, None),
        (as_user(1000), 0o400, Some(0o644)),
        (as_user(1000), 0o644, None),
        (as_user(0), 0o644, Some(0o600)),
        (json!({"securityContext": {"runAsUser": 1000, "fsGroup": 3000}}), 0o644, Some(0o600)),
        (json!({"containers": container(1000)}), 0o440, Some(0o644)),
        (json!({"containers": container(1000), "initContainers": container(1001)}), 0o400, None),
    ] {
        let projected = json!({"defaultMode": default_mode, "sources": [{"serviceAccountToken": {"path": "token"}}]});
        spec.set("volumes", json!([{"name": "api", "projected": projected}]));
        let scene = Scene::new(&json!({"spec": spec}));
        let items =
            scene.world.objects[&scene.place(Side::Host)].each("spec.volumes[].projected.sources[].secret.items[]");
        assert_eq!(items[0].int("mode"), mode, "{spec}");
    }
}

#[test]
fn what_a_new_copy_does_not_honor_gets_an_event() {
    let told = |spec: &Value| -> String {
        let mut scene = Scene::new(&json!({"spec": spec}));
        scene.remove(Side::Host);
        scene.world.plan(&kind(), &scene.pod.key).events.iter().map(|event| event.text("message")).collect()
    };
    assert_eq!(told(&json!({"hostname": "web", "priority": 0})), "");
    let apart = |namespaces: &[&str], selector: &Value| {
        let term = json!({"labelSelector": {}, "namespaces": namespaces, "namespaceSelector": selector});
        let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        json!({"hostname": "web", "affinity": affinity})
    };
    let team = json!({"matchLabels": {"team": "a"}});
    assert_eq!(told(&apart(&[], &team)), "");
    assert_eq!(told(&apart(&["shop"], &json!({}))), "");
    let servers = json!({"nameservers": ["192.0.2.1", "192.0.2.2", "192.0.2.3"]});
    for (spec, words) in [
        (json!({}), "the hostname is web-1"),
        (apart(&["shop"], &team), "the namespaces that match now"),
        (json!({"priority": -10}), "the priority -10"),
        (json!({"dnsConfig": servers}), "192.0.2.3 is left out"),
    ] {
        assert!(told(&spec).contains(words), "{spec}: {}", told(&spec));
    }
}

#[test]
fn a_resource_is_left_out_of_the_copy_only_if_no_host_node_has_it() {
    let seat = "example.com/seat";
    let container = json!({"name": "main", "image": "app:1", "resources": {"requests": {seat: "1"}}});
    for on_host in [false, true] {
        let mut scene = Scene::new(&json!({"spec": {"containers": [container]}}));
        scene.remove(Side::Host);
        scene.world.facts.push((Topic::TenantResource(seat.into()), Value::Null));
        scene.world.facts.extend(on_host.then(|| (Topic::HostResource(seat.into()), Value::Null)));
        assert_eq!(scene.writes().is_empty(), !on_host);
        let granted = nomination::Nomination { node: "node1".into(), granted: true, ..Default::default() };
        scene.world.facts.push((Topic::Nominated("pod-uid".into()), json!(granted)));
        scene.world.create_planned(&kind(), &scene.pod.key);
        let spec = scene.world.objects[&scene.place(Side::Host)]["spec"].to_string();
        assert_eq!((spec.contains(seat), spec.contains("node1")), (on_host, !on_host));
    }
}

#[test]
fn a_pod_whose_node_has_no_room_fails_unless_a_kubelet_would_run_it_or_a_copy_is_leaving() {
    let (ports, cordon) = ("1 node(s) didn't have free ports", "1 node(s) were unschedulable");
    for (message, is_leaving, fails) in [(ports, false, true), (ports, true, false), (cordon, false, false)] {
        let mut scene = Scene::new(&json!({"spec": {"nodeName": "node1"}}));
        scene.world.put(Side::Host, &NODE.at("", "node1"), json!({}));
        scene.world.create_planned(&kind(), &scene.pod.key);
        let verdict = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        scene.edit(Side::Host, &json!({"status": {"phase": "Pending", "conditions": [verdict]}}));
        if is_leaving {
            let mut other = Scene::running();
            other.edit(Side::Host, &json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}}));
            scene.world.facts.extend(other.world.plan(&kind(), &other.pod.key).facts);
        }
        scene.world.facts.push((Topic::RejectedAt("pod-uid".into()), json!(0)));
        let action = scene.world.plan(&kind(), &scene.pod.key).chains.concat().pop().unwrap();
        let Verb::Merge(patch) = &action.verb else { panic!("{action:?}") };
        assert_eq!(patch.text("status.reason") == "NodePorts", fails, "{patch}");
        scene.edit(Side::Tenant, patch);
        assert_eq!(scene.writes() == ["host delete(1) Pod"], fails);
    }
}

#[test]
fn a_pod_fails_if_its_node_lacks_its_labels_now_and_a_controllers_pod_waits_first() {
    let (node, message) = (NODE.at("", "node1"), "1 node(s) didn't match Pod's node affinity/selector");
    let mut scene = Scene::new(&json!({"spec": {"nodeName": "node1", "nodeSelector": {"disk": "ssd"}}}));
    scene.world.put(Side::Host, &node, json!({}));
    scene.world.put(Side::Tenant, &node, json!({})).set_label(names::MIRROR, "true");
    scene.world.create_planned(&kind(), &scene.pod.key);
    let verdict = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
    scene.edit(Side::Host, &json!({"status": {"phase": "Pending", "conditions": [verdict]}}));
    let fails = |world: &World, key: &Key| {
        world.plan(&kind(), key).chains.concat().iter().any(|action| {
            matches!(&action.verb, Verb::Merge(patch)
                if patch.text("status.phase") == "Failed" && patch.text("status.reason") == "NodeAffinity")
        })
    };
    assert!(fails(&scene.world, &scene.pod.key));

    let owner = json!({"kind": "ReplicaSet", "uid": "set-uid", "controller": true});
    scene.edit(Side::Tenant, &json!({"metadata": {"ownerReferences": [owner]}}));
    assert!(!fails(&scene.world, &scene.pod.key));
    assert_eq!(scene.world.plan(&kind(), &scene.pod.key).wake_after, Some(Duration::from_secs(15)));
    scene.world.facts.push((Topic::RejectedAt("pod-uid".into()), json!(0)));
    assert!(fails(&scene.world, &scene.pod.key));

    let labelled = node.object(json!({"metadata": {"labels": {"disk": "ssd"}}}));
    scene.world.live.insert((Side::Tenant, node), Some(labelled));
    assert!(!fails(&scene.world, &scene.pod.key));
}

#[test]
fn a_phase_that_is_put_back_gets_an_event() {
    let mut scene = Scene::running();
    scene.edit(Side::Tenant, &json!({"status": {"phase": "Failed"}}));
    assert_eq!(scene.writes(), ["tenant merge Pod/status"]);
    assert!(scene.world.plan(&kind(), &scene.pod.key).events[0].text("message").contains("status.phase"));
}

#[test]
fn a_daemon_pod_that_is_marked_as_failed_stays_so_until_its_daemon_set_deletes_it() {
    let mut scene = Scene::running();
    let owners = json!([{"kind": "DaemonSet", "name": "agent", "uid": "set-uid", "controller": true}]);
    scene.edit(Side::Tenant, &json!({"metadata": {"ownerReferences": owners}, "status": {"phase": "Failed"}}));
    assert!(!scene.writes().iter().any(|write| write.starts_with("tenant")), "{:?}", scene.writes());
    let events = scene.world.plan(&kind(), &scene.pod.key).events;
    assert!(!events.iter().any(|event| event.text("message").contains("status.phase")), "{events:?}");
    scene.remove(Side::Tenant);
    assert_eq!(scene.writes(), ["host delete(1) Pod"]);
}

#[test]
fn a_cordon_holds_whatever_label_the_node_has_and_needs_no_field_once_the_label_is_right() {
    for (label, needs_field) in [(None, true), (Some("3038458432867313744"), true), (Some("node1"), false)] {
        let labels = label.map_or_else(|| json!({}), |label| json!({names::NODE: label}));
        let taints = vec![json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"})];
        let node = Altered { name: "node1".into(), host_labels: labels.clone(), labels, taints, ..Altered::default() };
        let placement = narrow(&json!({}), &Selector::default(), std::slice::from_ref(&node));
        assert!(!selects(&placement, &node.name, &node.host_labels), "{label:?} passes {placement}");
        assert_eq!(placement.to_string().contains("matchFields"), needs_field, "{placement}");
    }
}

fn altered(index: usize) -> impl Strategy<Value = Altered> {
    (labels(), labels(), any::<bool>()).prop_map(move |(mut host_labels, added, tainted)| {
        let name = format!("node{index}");
        host_labels[names::NODE] = name.as_str().into();
        let mut labels = host_labels.clone();
        merge(&mut labels, &added);
        let taints = tainted.then(|| json!({"key": "tenants", "effect": "NoSchedule"})).into_iter().collect();
        Altered { name, host_labels, labels, taints, ..Altered::default() }
    })
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn the_host_picks_exactly_the_selected_nodes_that_the_tenants_view_allows(
        nodes in [altered(1), altered(2)], by_label in labels(), terms in prop::collection::vec(selector(), 0..3),
        selection in selector(), tolerant: bool, pinned: bool,
    ) {
        let mut spec = json!({"nodeSelector": by_label, "nodeName": pinned.then_some("node1")});
        spec.set("tolerations", tolerant.then(|| json!([{"operator": "Exists"}])));
        for term in terms.iter().map(Selector::structured) {
            spec.push("affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms", term);
        }
        let placement = narrow(&spec, &selection, &nodes);
        for node in &nodes {
            let admitted = if pinned { node.name == "node1" } else { !node.taints.iter().any(|taint| repels(taint, &spec)) };
            let allowed = selection.matches(&node.host_labels) && admitted && selects(&spec, &node.name, &node.labels);
            prop_assert_eq!(selects(&placement, &node.name, &node.host_labels), allowed, "{} by {}", node.name, placement);
        }
    }
}

#[test]
fn a_deletion_that_was_cut_off_halfway_is_finished_unless_a_finalizer_holds_it() {
    let mut scene = Scene::running();
    scene.remove(Side::Host);
    scene.world.put(Side::Host, &NODE.at("", "node1"), json!({}));
    let metadata = json!({"deletionTimestamp": "2027-01-01T00:01:00Z", "deletionGracePeriodSeconds": 0});
    scene.edit(Side::Tenant, &json!({"metadata": metadata, "status": {"phase": "Failed"}}));
    assert!(matches!(&scene.writes()[..], [write] if write.contains("delete")), "{:?}", scene.writes());
    scene.edit(Side::Tenant, &json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    assert_eq!(scene.writes(), NOTHING);
}

#[test]
fn a_field_that_an_older_host_would_drop_is_refused() {
    let mut scene = Scene::new(&json!({"spec": {"resources": {"limits": {"memory": "1Gi"}}}}));
    assert!(scene.remove(Side::Host).is_some());
    scene.world.settings.host_minor = 33;
    let plan = scene.world.plan(&kind(), &scene.pod.key);
    assert!(
        plan.events[0]
            .text("message")
            .contains("spec.resources is not supported in a tenant: the host runs Kubernetes 1.33")
    );
    assert_eq!(scene.writes(), ["tenant merge Pod/status"]);
}

#[test]
fn a_resize_of_the_whole_pod_reaches_the_host() {
    let mut scene = Scene::running();
    (scene.world.settings.minor, scene.world.settings.host_minor) = (36, 36);
    scene.edit(Side::Tenant, &json!({"spec": {"resources": {"limits": {"memory": "2Gi"}}}}));
    let actions = scene.world.plan(&kind(), &scene.pod.key).chains.concat();
    let resize = actions.iter().find(|action| action.address.subresource == Some("resize")).unwrap();
    let Verb::MergeLists(patch) = &resize.verb else { panic!("{resize:?}") };
    assert_eq!(patch.text("spec.resources.limits.memory"), "2Gi");
    scene.edit(Side::Host, &patch.pick(&["metadata"]));
    assert_eq!(scene.writes(), NOTHING);
}

#[test]
fn a_status_leaves_out_what_the_tenant_would_refuse_or_should_not_see() {
    let mut scene = Scene::running();
    scene.world.settings.minor = 37;
    let status = json!({
        "nominatedNodeName": "node1",
        "extendedResourceClaimStatus": {"resourceClaimName": "hosts"},
        "volumeHealth": [{"name": "injected"}],
        "allocatedResources": {"cpu": "1"},
    });
    scene.edit(Side::Host, &json!({"status": status}));
    assert_eq!(scene.writes(), NOTHING);
}

#[test]
fn a_toleration_compares_numbers_with_lt_and_gt() {
    let taint = json!({"key": "sla", "value": "950", "effect": "NoSchedule"});
    let tolerant = |operator: &str| json!({"tolerations": [{"key": "sla", "operator": operator, "value": "900"}]});
    assert!(!repels(&taint, &tolerant("Gt")) && repels(&taint, &tolerant("Lt")));
}

#[test]
fn a_cordon_holds_before_the_operator_has_labelled_the_node() {
    let node = Altered { name: "node1".into(), taints: vec![node::cordon_taint()], ..Altered::default() };
    let placement = narrow(&json!({}), &Selector::default(), &[node]);
    assert!(!selects(&placement, "node1", &json!({})) && selects(&placement, "node2", &json!({})));
}
