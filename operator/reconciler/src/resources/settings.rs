//! What a syncer is told of its tenant's spec and class.

use k8s_openapi::api::core::v1::LimitRangeSpec;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use serde_json::json;
use sublet_core::bounds::{Bounds, Limits, Offer};
use sublet_core::certificate_apis::GATES;
use sublet_core::kinds::pod_group;
use sublet_core::quantity::{canonical, thousandths};
use sublet_core::resource::Key;
use sublet_core::settings::{self, NodeSettings, OperatorEndpoint, QuotaSettings, Settings};
use sublet_core::sharing::{Served, Sharing};
use sublet_crds::Quantity;

use super::secrets::{Issued, PLUGIN_CA};
use crate::kinds::Kind;
use crate::names::{ACCEPT_STORE, WORKLOADS, hostname};
use crate::observe::Observed;
use crate::options::NAME;
use crate::resolve::{self, Config};
use crate::rotation::Subject;
use crate::versions::minor;

/// Annotation on a syncer's Deployment: every resource that its tenant has ever shared.
pub const EVER_SHARED: &str = "sublet.dev/ever-shared";

/// Annotation on a syncer's Deployment: its tenant has been offered a DeviceClass, and so may have mirrors to remove.
pub const EVER_HAD_DEVICES: &str = "sublet.dev/ever-had-devices";

/// Annotations in the same sense: its tenant may have bindings, or a ResourceQuota and a LimitRange, to remove.
pub const EVER_HAD_HOST_ROLES: &str = "sublet.dev/ever-had-host-roles";
pub const EVER_HAD_QUOTA: &str = "sublet.dev/ever-had-quota";

pub fn settings(config: &Config<'_>, observed: &Observed<'_>, issued: &Issued) -> Settings {
    let Config { spec, class, names, in_use: (version, components), .. } = config;
    let offered =
        observed.list::<PriorityClass>().filter(|one| class.priority_classes.iter().any(|name| name == one.name()));
    let priority_class = |one: PriorityClass| settings::PriorityClass {
        name: one.name().to_owned(),
        value: one.value.unwrap_or_default().into(),
        preempts: one.preemption_policy.as_deref() != Some("Never"),
    };
    // CoreDNS is upgraded last.
    let dns_image = components.dns.as_ref().filter(|_| class.images.dns.is_none()).unwrap_or(&config.versions.dns);
    // The CA outlasts the last plugin, and shows that the tenant may have RBAC objects to remove.
    let has_had_plugins = issued.cas.0.contains_key(&format!("{PLUGIN_CA}.crt"));
    let plugins = config.plugins().into_iter().map(|plugin| (plugin.name.clone(), plugin.tenant_rules.clone()));
    let token_generation = issued.rotation(Subject::ServiceAccountKey).and_then(|rotation| rotation.in_force);
    let gates = spec.control_plane.feature_gates.iter().filter(|(gate, _)| GATES.contains(&gate.as_str()));
    Settings {
        id: names.id.clone(),
        namespace_uid: observed.workloads.as_ref().map_or("", Kind::uid).to_owned(),
        api_address: observed.cluster_ip().unwrap_or_default().to_owned(),
        api_authority: issued.syncer.get("ca.crt").to_owned(),
        syncer_name: hostname(&names.syncer()),
        syncer_authority: issued.syncer.get("tls-ca.crt").to_owned(),
        minor: minor(version),
        host_minor: observed.host_minor,
        image: config.install.image.clone(),
        dns_image: config.image(dns_image),
        cluster_domain: spec.cluster_domain.clone(),
        run_as: config.install.run_as,
        ephemeral: spec.control_plane.storage.ephemeral,
        accepted_store: config.cluster.annotation(ACCEPT_STORE).map(str::to_owned),
        restored_at: observed.restore().restored_at,
        nodes: NodeSettings {
            selector: config.nodes.clone(),
            show: spec.nodes.show,
            own_nodes: spec.nodes.own_nodes,
            write_back: spec.nodes.write_back,
            kubelet_addresses: spec.nodes.kubelet_addresses,
        },
        priority_classes: offered.map(priority_class).collect(),
        device_classes: device_classes(config, observed),
        schedulers: class.workloads.schedulers.clone(),
        pod_groups: pod_group::is_served(minor(version).min(observed.host_minor), &spec.control_plane.feature_gates),
        allowed_annotations: class.sync.allowed_annotations.clone(),
        ignored_annotations: class.sync.ignored_annotations.clone(),
        endpoint_ranges: config.endpoint_ranges(),
        gateways: class.network.gateways.clone(),
        isolation: config.isolation(),
        plugins: has_had_plugins.then(|| plugins.collect()),
        cloud_identity: class.cloud_identity.clone(),
        bounds: bounds(config),
        host_roles: Some(spec.access.host_roles.clone())
            .filter(|roles| !roles.is_empty() || ever(observed, EVER_HAD_HOST_ROLES)),
        quota: Some(quota(config)).filter(|quota| *quota != QuotaSettings::default() || ever(observed, EVER_HAD_QUOTA)),
        logs: sublet_core::logs::Access {
            is_granted: class.workloads.container_logs,
            is_privileged: class.pod_security == sublet_crds::PodSecurity::Privileged,
        },
        cost_labels: json!(config.cost_labels(WORKLOADS)),
        sharing: sharing(config, observed),
        dns_replicas: (config.replicas > 1).then_some(2),
        token_generation: token_generation.map(|generation| generation.to_string()),
        certificate_gates: gates.map(|(gate, on)| (gate.clone(), *on)).collect(),
        operator: observed.operator_ca.map(|authority| OperatorEndpoint {
            hostname: hostname(&Key::new(&config.install.namespace, NAME)),
            authority: authority.clone(),
        }),
        components: super::component_metrics::components(config),
        syncer_ip: String::new(),
    }
}

fn device_classes(config: &Config<'_>, observed: &Observed<'_>) -> Option<Vec<sublet_crds::DeviceClassGrant>> {
    let offered = &config.class.workloads.device_classes;
    (ever(observed, EVER_HAD_DEVICES) || !offered.is_empty()).then(|| offered.clone())
}

fn ever(observed: &Observed<'_>, annotation: &str) -> bool {
    observed.syncer.as_ref().is_some_and(|syncer| syncer.annotation(annotation).is_some())
}

fn quota(config: &Config<'_>) -> QuotaSettings {
    // These count the objects on the host, and the tenant has others of the same kinds.
    let is_of_copies =
        |name: &str| ["configmaps", "secrets"].contains(&name) || name.starts_with("count/") && name != "count/pods";
    let mut hard = resolve::quota::chosen(config.class, config.spec);
    hard.retain(|name, _| !is_of_copies(name));
    QuotaSettings { hard, limit_range: super::workloads::limit_range(config).map(as_stored) }
}

/// With its quantities as an API server spells them, or the syncer would patch them for ever.
fn as_stored(mut spec: LimitRangeSpec) -> LimitRangeSpec {
    for item in &mut spec.limits {
        let lists = [&mut item.default, &mut item.default_request, &mut item.min, &mut item.max];
        for list in lists {
            list.take_if(|amounts| amounts.is_empty());
            for amount in list.iter_mut().flat_map(|amounts| amounts.values_mut()) {
                amount.0 = thousandths(&json!(amount)).map_or_else(|| amount.0.clone(), canonical);
            }
        }
    }
    spec
}

fn sharing(config: &Config<'_>, observed: &Observed<'_>) -> Sharing {
    let (resources, _) = resolve::sharing::resolve(config, observed);
    let ever = observed.syncer.as_ref().and_then(|syncer| serde_json::from_str(syncer.annotation(EVER_SHARED)?).ok());
    let mut retired: Vec<Served> = ever.unwrap_or_default();
    retired.retain(|old| resources.iter().all(|shared| shared.grant.name != old.name()));
    Sharing { resources, retired }
}

/// The host enforces the quota and the LimitRange, and the syncer these.
fn bounds(config: &Config<'_>) -> Bounds {
    let class = config.class;
    let (workloads, limits, usual) = (&class.workloads, &class.limits, Limits::default());
    let bytes = |size: Option<&Quantity>| usize::try_from(thousandths(&json!(size?))? / 1000).ok();
    Bounds {
        tolerations: workloads.tolerations.iter().map(|toleration| json!(toleration)).collect(),
        runtime_class: workloads.runtime_class_name.clone(),
        force_user_namespaces: workloads.force_user_namespaces,
        sidecar_injection: workloads.sidecar_injection,
        image_rewrites: workloads.image_rewrites.clone(),
        storage_classes: Offer(workloads.storage_classes.clone()),
        volume_sources: config.volume_sources(),
        offered_volumes: config.offered_volumes.clone(),
        allow_retain: workloads.host_volumes.allow_retain,
        restricted: class.pod_security == sublet_crds::PodSecurity::Restricted,
        ingress_classes: Offer(workloads.ingress_classes.clone()),
        service_types: Offer(class.network.service_types.clone()),
        host_names: class
            .network
            .host_names
            .as_ref()
            .map(|patterns| patterns.iter().map(|pattern| config.fill(pattern)).collect()),
        limits: Limits {
            requests_per_second: limits.requests_per_second.unwrap_or(usual.requests_per_second),
            pod_burst: limits.pod_burst.unwrap_or(usual.pod_burst),
            any_pod_bursts: limits.pod_burst.is_some(),
            objects: limits.objects.and_then(|count| usize::try_from(count).ok()).unwrap_or(usual.objects),
            object_size: bytes(limits.object_size.as_ref()).unwrap_or(usual.object_size),
            total_size: bytes(limits.total_size.as_ref()).unwrap_or(usual.total_size),
        },
    }
}
