//! The tenant's DNS: CoreDNS as an ordinary Deployment, so that names resolve while the control plane is down.

mod corefile;
mod spread;

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::core::v1::{
    Affinity, ConfigMapVolumeSource, Container, ContainerPort, PodAntiAffinity, PodSecurityContext, PodSpec,
    PodTemplateSpec, Probe, ResourceRequirements, Service, ServiceAccount, ServicePort, ServiceSpec, Sysctl, Volume,
    VolumeMount,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::reservation;
use crate::json::{Json, merge};
use crate::pod_spec::{self, Labels, container_port, default, http_get, match_labels, strings};
use crate::reason::Reason;
use crate::report::Problem;
use crate::resource::{CLUSTER_ROLE, CLUSTER_ROLE_BINDING, DEPLOYMENT, Key, PDB, SERVICE, SERVICE_ACCOUNT};
use crate::sync::{Context, Kind, Side, Topic, Verb, mirror};
use crate::{access, names, workload};

const NAMESPACE: &str = "kube-system";
const NAME: &str = "coredns";
const ROLE: &str = "system:coredns";
/// What is recorded of a pod that is Ready with another image or configuration than it should have.
const OUTDATED: &str = "outdated";

/// The name of the Service.
pub fn key() -> Key {
    Key::new(NAMESPACE, "kube-dns")
}

pub fn kind() -> Kind {
    let watches = [SERVICE_ACCOUNT, CLUSTER_ROLE, CLUSTER_ROLE_BINDING, DEPLOYMENT].map(mirror::fixtures);
    Kind::new("DNS", watches, plan).standing([key(), spread::key()])
}

/// The DNS ClusterIP. It is read from the host, where it survives whatever the tenant does to the Service.
pub(super) fn address(cx: &Context<'_>) -> Option<String> {
    Some(cx.get(Side::Host, &cx.copy_address(SERVICE, &key()))?.text("spec.clusterIP").to_owned())
}

/// Records a DNS pod's problem: null if it is Ready with the image and configuration that it should have.
pub(super) fn observe(cx: &mut Context<'_>, found: &Value) {
    if found.namespace() == NAMESPACE && found.label("k8s-app") == Some("kube-dns") && !workload::is_finished(found) {
        let mut fact = fact(found, &cx.settings.dns_image, corefile::rolled_out(cx).as_deref());
        if fact["reason"] == Reason::Starting.as_str()
            && let Some(why) = super::user_namespaces::missing_on_node(cx, found)
        {
            merge(&mut fact, &json!(Reason::Crashing.because(why)));
        }
        cx.state(Topic::DnsPods, fact);
        spread::observe(cx, found);
    }
}

fn fact(pod: &Value, image: &str, revision: Option<&str>) -> Value {
    let has_image = pod.items("spec.containers").iter().any(|container| container.text("image") == image);
    let is_current = has_image && pod.annotation(corefile::REVISION) == revision;
    if pod.is_condition_true("Ready") {
        return json!((!is_current).then_some(OUTDATED));
    }
    let Problem { reason, message } = workload::pod_problem(pod);
    json!({"reason": reason, "message": message, "current": is_current})
}

/// Why names do not resolve, or why a new pod does not start, according to what [`observe`] has recorded.
pub fn problem(pods: &[Value]) -> Option<Problem> {
    let stated = |fact: &Value| serde_json::from_value::<Problem>(fact.clone()).ok();
    if pods.contains(&Value::Null) {
        None
    } else if pods.contains(&json!(OUTDATED)) {
        let mut of_new = pods.iter().filter(|fact| fact["current"] == true).filter_map(stated);
        let Problem { reason, message } = of_new.find(|problem| problem.reason != Reason::Starting)?;
        Some(Problem { reason, message: format!("a new CoreDNS does not start, so the old one still runs: {message}") })
    } else {
        pods.first().and_then(stated).or_else(|| Some(Reason::Starting.because("kube-system/coredns has no pod yet")))
    }
}

fn labels() -> Labels {
    pod_spec::labels(&[("k8s-app", "kube-dns")])
}

fn metadata() -> ObjectMeta {
    ObjectMeta { labels: Some(labels()), ..default() }
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    if *key == spread::key() {
        return spread::plan(cx);
    }
    keep_service(cx, key);
    mirror::fix(cx, SERVICE_ACCOUNT.at(NAMESPACE, NAME), json!(ServiceAccount::default()));
    let rules = vec![
        access::rule("", &["endpoints", "namespaces", "pods", "services"], &["list", "watch"]),
        access::rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"]),
    ];
    mirror::fix(cx, CLUSTER_ROLE.at("", ROLE), json!(ClusterRole { rules: Some(rules), ..default() }));
    let subjects = Some(vec![access::service_account(Key::new(NAMESPACE, NAME))]);
    let binding = ClusterRoleBinding { role_ref: access::role_ref(CLUSTER_ROLE, ROLE), subjects, ..default() };
    mirror::fix(cx, CLUSTER_ROLE_BINDING.at("", ROLE), json!(binding));
    keep_pdb(cx);
    // CoreDNS reads the API's ClusterIP only at startup.
    let mut annotations = pod_spec::labels(&[("sublet.dev/api-address", &cx.settings.api_address)]);
    let mut pod = pod(cx);
    if let Some(revision) = corefile::keep(cx) {
        annotations.insert(corefile::REVISION.into(), revision);
        corefile::mount_custom(&mut pod);
        if let Some(problem) = problem(&cx.view().facts(&Topic::DnsPods)) {
            corefile::report(cx, &problem);
        }
    }
    let metadata_of_pods = Some(ObjectMeta { annotations: Some(annotations), ..metadata() });
    let template = PodTemplateSpec { metadata: metadata_of_pods, spec: Some(pod) };
    let spec = DeploymentSpec { replicas: replicas(cx), selector: match_labels(labels()), template, ..default() };
    let deployment = Deployment { metadata: metadata(), spec, status: None };
    mirror::fix(cx, DEPLOYMENT.at(NAMESPACE, NAME), json!(deployment));
}

/// Sublet scales CoreDNS when the control plane becomes replicated, and leaves it to the tenant from then on.
fn replicas(cx: &Context<'_>) -> Option<i32> {
    let initial = cx.settings.dns_replicas?.cast_signed();
    let current = cx.get(Side::Tenant, &DEPLOYMENT.at(NAMESPACE, NAME)).unwrap_or_default();
    let record: Value = serde_json::from_str(current.annotation(names::FIELDS).unwrap_or_default()).unwrap_or_default();
    let chosen = current.int("spec.replicas").filter(|_| record.has("spec.replicas"));
    Some(chosen.and_then(|chosen| i32::try_from(chosen).ok()).unwrap_or(initial))
}

fn keep_service(cx: &mut Context<'_>, key: &Key) {
    let port = |name: &str, port, protocol: &str| ServicePort {
        name: Some(name.into()),
        port,
        protocol: Some(protocol.into()),
        ..default()
    };
    let ports = Some(vec![port("dns", 53, "UDP"), port("dns-tcp", 53, "TCP"), port("metrics", 9153, "TCP")]);
    let service = |cluster_ip| {
        let spec = ServiceSpec { selector: Some(labels()), ports, cluster_ip, ..default() };
        SERVICE.keyed(key).object(json!(Service { metadata: metadata(), spec: Some(spec), status: None }))
    };
    let existing = cx.get(Side::Tenant, &SERVICE.keyed(key));
    if let Some(address) = address(cx) {
        let kept = existing.map_or(Some(address), |existing| existing.at("spec.clusterIP").as_str().map(str::to_owned));
        mirror::fix(cx, SERVICE.keyed(key), service(kept));
    } else if existing.is_none()
        && let Some(reserved) = reservation::for_address(&cx.settings.id, &service(None), &Value::Null)
    {
        cx.write(Side::Host, cx.copy_address(SERVICE, key), Verb::Create(reserved));
    }
}

/// Only a tenant with a replicated control plane has one.
fn keep_pdb(cx: &mut Context<'_>) {
    let address = PDB.at(NAMESPACE, "sublet-dns");
    if cx.settings.dns_replicas.is_some() {
        let spec = PodDisruptionBudgetSpec {
            selector: Some(match_labels(labels())),
            max_unavailable: Some(IntOrString::Int(1)),
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
            ..default()
        };
        mirror::fix(cx, address, json!(PodDisruptionBudget { spec: Some(spec), ..default() }));
    } else if let Some(left) = cx.get(Side::Tenant, &address)
        && left.label(mirror::FIXTURE).is_some()
        && !left.is_terminating()
    {
        cx.delete(Side::Tenant, PDB, &left, None);
    }
}

fn pod(cx: &Context<'_>) -> PodSpec {
    // So that an upgrade of Sublet replaces no pod, a Deployment that lacks the node selector and the memory limit gets
    // them with its next image.
    let current = cx.get(Side::Tenant, &DEPLOYMENT.at(NAMESPACE, NAME)).unwrap_or_default();
    let current = current.at("spec.template.spec");
    let is_recent = current.has("nodeSelector") || current["containers"][0]["image"] != *cx.settings.dns_image;
    // The tenant knows its own load.
    let resources = serde_json::from_value::<ResourceRequirements>(current["containers"][0]["resources"].clone());
    let udp = ContainerPort { protocol: Some("UDP".into()), ..container_port("dns", 53) };
    let container = Container {
        name: NAME.into(),
        image: Some(cx.settings.dns_image.clone()),
        args: Some(strings(&["-conf", "/etc/coredns/Corefile"])),
        env: is_recent.then(|| pod_spec::go_memory_limit().into()),
        ports: Some(vec![udp, container_port("dns-tcp", 53)]),
        resources: Some(resources.unwrap_or_else(|_| pod_spec::resources("10m", "32Mi", Some("256Mi")))),
        security_context: Some(pod_spec::with_net_bind_service()),
        volume_mounts: Some(vec![VolumeMount {
            name: "config".into(),
            mount_path: "/etc/coredns".into(),
            ..default()
        }]),
        startup_probe: Some(pod_spec::startup_probe(http_get("/ready", 8181))),
        readiness_probe: Some(Probe {
            http_get: Some(http_get("/ready", 8181)),
            timeout_seconds: Some(5),
            ..default()
        }),
        // An evicted pod keeps answering until its replacement does.
        lifecycle: Some(pod_spec::sleep_before_stop(6)),
        ..default()
    };
    // Port 53 itself, so that the usual NetworkPolicy for DNS works unchanged.
    let sysctls = Some(vec![Sysctl { name: "net.ipv4.ip_unprivileged_port_start".into(), value: "53".into() }]);
    let preferred = Some(vec![pod_spec::preference(pod_spec::HOSTNAME, labels())]);
    let apart = PodAntiAffinity { preferred_during_scheduling_ignored_during_execution: preferred, ..default() };
    let config_map = Some(ConfigMapVolumeSource { name: NAME.into(), ..default() });
    PodSpec {
        service_account_name: Some(NAME.into()),
        dns_policy: Some("Default".into()),
        enable_service_links: Some(false),
        priority_class_name: Some("system-cluster-critical".into()),
        node_selector: is_recent.then(pod_spec::linux),
        affinity: cx.settings.dns_replicas.map(|_| Affinity { pod_anti_affinity: Some(apart), ..default() }),
        security_context: Some(PodSecurityContext { sysctls, ..pod_spec::pod_security_context(cx.settings.run_as) }),
        containers: vec![container],
        volumes: Some(vec![Volume { name: "config".into(), config_map, ..default() }]),
        ..default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::World;

    /// Makes an edit of the tenant's, and returns the Deployment after the plan's patch.
    fn edited(world: &mut World, edit: impl FnOnce(&mut Value)) -> Value {
        let place = (Side::Tenant, DEPLOYMENT.at(NAMESPACE, NAME));
        edit(world.objects.get_mut(&place).unwrap());
        for action in world.plan(&kind(), &key()).chains.into_iter().flatten().filter(|one| one.address == place.1) {
            let Verb::Merge(patch) = action.verb else { panic!("the Deployment is replaced") };
            merge(world.objects.get_mut(&place).unwrap(), &patch);
        }
        world.objects[&place].clone()
    }

    #[test]
    fn an_image_that_does_not_start_is_reported_although_an_old_pod_serves() {
        let dns = |image: &str, status: &Value| {
            fact(&json!({"spec": {"containers": [{"image": image}]}, "status": status}), "new", None)
        };
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        let waiting = json!({"reason": "ErrImagePull", "message": "not found"});
        let not_pulled = json!({"containerStatuses": [{"state": {"waiting": waiting}}]});

        let Problem { reason, message } = problem(&[dns("old", &ready), dns("new", &not_pulled)]).unwrap();
        assert_eq!(reason, Reason::ImagePullFailed);
        assert!(message.contains("the old one still runs") && message.contains("not found"), "{message}");
        assert_eq!(problem(&[dns("old", &not_pulled)]).unwrap().reason, Reason::ImagePullFailed);

        assert_eq!(problem(&[dns("old", &ready), dns("new", &json!({}))]), None);
        assert_eq!(problem(&[dns("old", &ready), dns("old", &not_pulled)]), None);
        assert_eq!(problem(&[dns("new", &ready), dns("new", &not_pulled)]), None);
    }

    #[test]
    fn an_evicted_pod_answers_for_a_while_and_its_replacement_prefers_another_node() {
        let mut world = World::new();
        world.settings.dns_replicas = Some(2);
        let spec = pod(&world.context());
        assert_eq!(spec.containers[0].lifecycle, Some(pod_spec::sleep_before_stop(6)));
        let apart = spec.affinity.unwrap().pod_anti_affinity.unwrap();
        let preferred = apart.preferred_during_scheduling_ignored_during_execution.unwrap();
        assert_eq!(preferred, [pod_spec::preference(pod_spec::HOSTNAME, labels())]);
    }

    #[test]
    fn the_tenant_chooses_the_replicas_and_resources_of_coredns_but_not_its_image() {
        let mut world = World::new();
        world.settings.dns_image = "coredns:1".into();
        world.create_planned(&kind(), &key());
        assert_eq!(edited(&mut world, |dns| dns.set("spec.replicas", 1)).int("spec.replicas"), Some(1));
        world.settings.dns_replicas = Some(2);
        assert_eq!(edited(&mut world, |_| {}).int("spec.replicas"), Some(2));

        let change = json!({"image": "other", "resources": {"limits": {"memory": "1Gi"}}});
        let dns = edited(&mut world, |dns| {
            dns.set("spec.replicas", 5);
            dns.visit("spec.template.spec.containers[]", &mut |container| merge(container, &change));
        });
        assert_eq!(dns.int("spec.replicas"), Some(5));
        assert_eq!(dns.each("spec.template.spec.containers[].resources.limits.memory"), ["1Gi"]);
        assert_eq!(dns.each("spec.template.spec.containers[].image"), ["coredns:1"]);
    }
}
