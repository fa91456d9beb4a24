//! The control plane's containers: unmodified upstream programs.

use k8s_openapi::api::core::v1::{
    ConfigMapKeySelector, Container, EnvVar, EnvVarSource, EphemeralContainer, HTTPGetAction, ResourceRequirements,
};
use serde_json::json;
use sublet_core::pod_spec::{self, container_port, default, env, env_from, env_from_field, http_get, probe};
use sublet_core::quantity::exceeds;
use sublet_core::settings::API_PORT;
use sublet_crds::{ControlPlaneResources, Tuning};

use super::configuration::{self, CONFIG, DATA, PKI, SHUTDOWN_DELAY_SECONDS, is_tuned_for_density};
use super::desired::{amount, mount, read_only_mount, requirements};
use super::replicas::Replicas;
use super::secrets::Issued;
use super::{first_release, issuer};
use crate::names::{ETCD_CLIENT_PORT, ETCD_HEALTH_PORT};
use crate::observe::Observed;
use crate::pods::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER};
use crate::resolve::Config;

pub fn all(config: &Config<'_>, observed: &Observed<'_>, replicas: &Replicas, issued: &Issued) -> Vec<Container> {
    let (images, keeps_requests) = (&config.class.images, first_release::keeps_requests(config, observed));
    let program = |name, image: &str, command| Container {
        command: Some(command),
        env: Some(variables(config, name)),
        resources: Some(resources(config, name, keeps_requests)),
        volume_mounts: Some(vec![read_only_mount("pki", PKI), read_only_mount("config", CONFIG)]),
        ..pod_spec::container(name, image)
    };
    let kubernetes = |name, image: &Option<String>, command| {
        program(
            name,
            &format!("{}:v{}", config.image(image.as_deref().unwrap_or(name)), config.stage.kubernetes),
            command,
        )
    };
    let liveness = |get| Some(probe(get, 20, 15, Some(8)));

    let mut etcd = Container {
        ports: Some(vec![container_port("etcd-metrics", ETCD_HEALTH_PORT)]),
        // An API server that has lost its etcd takes long to stop.
        lifecycle: Some(pod_spec::sleep_before_stop(
            2 + if replicas.is_replicated { SHUTDOWN_DELAY_SECONDS } else { 0 },
        )),
        liveness_probe: liveness(http_get("/health?exclude=NOSPACE&serializable=true", ETCD_HEALTH_PORT)),
        ..program(ETCD, &config.image(&config.stage.etcd), configuration::etcd(config, replicas))
    };
    if config.spec.control_plane.storage.ephemeral {
        etcd.security_context = Some(pod_spec::with_writable_root());
    } else {
        etcd.volume_mounts.get_or_insert_default().push(mount("data", DATA));
    }
    if replicas.is_replicated {
        etcd.env.get_or_insert_default().extend(membership(config));
    }

    let https = |path| HTTPGetAction { scheme: Some("HTTPS".into()), ..http_get(path, API_PORT) };
    let jwks_uri = issuer::jwks_uri(config, observed);
    let api_server = Container {
        ports: Some(vec![container_port("https", API_PORT)]),
        security_context: Some(pod_spec::with_net_bind_service()),
        startup_probe: Some(pod_spec::startup_probe(https("/readyz"))),
        readiness_probe: Some(probe(https("/readyz"), if is_tuned_for_density(config) { 10 } else { 5 }, 5, None)),
        liveness_probe: liveness(https("/livez?exclude=etcd")),
        ..kubernetes(API_SERVER, &images.api_server, configuration::api_server(config, replicas, jwks_uri.as_deref()))
    };
    let manager = configuration::controller_manager(config, replicas, issued);
    let containers = [
        config.external_etcd().is_none().then_some(etcd),
        Some(api_server),
        Some(kubernetes(CONTROLLER_MANAGER, &images.controller_manager, manager)),
        config
            .spec
            .nodes
            .own_nodes
            .then(|| kubernetes(SCHEDULER, &images.scheduler, configuration::scheduler(config, replicas))),
    ];
    containers.into_iter().flatten().collect()
}

fn variables(config: &Config<'_>, program: &str) -> Vec<EnvVar> {
    let tuning = match config.spec.control_plane.optimize_for {
        Some(Tuning::Speed) => Vec::new(),
        // An idle Go program spends its CPU on timers, and its memory is its live heap plus GOGC percent.
        Some(Tuning::Density) => vec![
            env("GOGC", if program == API_SERVER { "15" } else { "10" }),
            env("GOMAXPROCS", "1"),
            env("GODEBUG", "memprofilerate=0,adaptivestackstart=0"),
        ],
        // Its hundreds of timers would each wake a second core.
        _ if program == CONTROLLER_MANAGER => vec![env("GOGC", "25"), env("GOMAXPROCS", "1")],
        // Most tenants are idle, where this saves a quarter of their memory and costs nothing.
        _ => vec![env("GOGC", "25")],
    };
    let own = [env_from_field("POD_NAME", "metadata.name"), env_from_field("POD_IP", "status.podIP")];
    own.into_iter().chain(pod_spec::go_memory_limit()).chain(tuning).collect()
}

/// The first is required, so that no etcd starts while the members' ConfigMap is missing.
fn membership(config: &Config<'_>) -> [EnvVar; 3] {
    ["MEMBERS", "ETCD_INITIAL_CLUSTER_STATE", "ETCD_INITIAL_CLUSTER"].map(|key| {
        let source = ConfigMapKeySelector {
            name: config.names.members().name,
            key: key.into(),
            optional: Some(key != "MEMBERS"),
        };
        env_from(key, EnvVarSource { config_map_key_ref: Some(source), ..default() })
    })
}

/// A request for CPU is a program's share of a busy node. Those of etcd and the API server are kubeadm's: a starved
/// etcd misses its heartbeats, and a starved API server its probes.
fn resources(config: &Config<'_>, program: &str, keeps_first_requests: bool) -> ResourceRequirements {
    let written = |all: &ControlPlaneResources| match program {
        ETCD => all.etcd.as_ref().map(requirements),
        API_SERVER => all.api_server.as_ref().map(requirements),
        SCHEDULER => all.scheduler.as_ref().map(requirements),
        _ => all.controller_manager.as_ref().map(requirements),
    };
    let (cpu, memory) = match program {
        _ if keeps_first_requests => first_release::requests(program),
        API_SERVER => ("250m", "384Mi"),
        SCHEDULER => ("50m", "64Mi"),
        _ => ("100m", "128Mi"),
    };
    let bounds = &config.class.control_plane;
    let written = written(&config.spec.control_plane.resources).or_else(|| written(&bounds.resources));
    let mut resources = written.unwrap_or_else(|| pod_spec::resources(cpu, memory, None));
    for name in ["cpu", "memory"] {
        let Some(most) = bounds.max_resources.get(name).map(amount) else { continue };
        // Without a limit a program could use more than it may ask for.
        resources.limits.get_or_insert_default().entry(name.into()).or_insert_with(|| most.clone());
        // Only a default can be above the bound.
        let request = resources.requests.as_mut().and_then(|requests| requests.get_mut(name));
        if let Some(request) = request.filter(|request| exceeds(&json!(request), &json!(most))) {
            *request = most;
        }
    }
    resources
}

/// Saves a snapshot of the etcd beside it, on that member's own PV.
pub fn snapshot(name: &str, image: Option<String>, file: &str) -> EphemeralContainer {
    let command = [
        "/usr/local/bin/etcdctl",
        &format!("--endpoints=https://127.0.0.1:{ETCD_CLIENT_PORT}"),
        &format!("--cacert={PKI}/etcd-ca.crt"),
        &format!("--cert={PKI}/etcd-client.crt"),
        &format!("--key={PKI}/etcd-client.key"),
        "--command-timeout=10m",
        "snapshot",
        "save",
        file,
    ];
    let Container { name, security_context, termination_message_policy, .. } = pod_spec::container(name, "");
    let (command, volume_mounts) =
        (Some(pod_spec::strings(&command)), Some(vec![read_only_mount("pki", PKI), mount("data", DATA)]));
    EphemeralContainer {
        name,
        image,
        command,
        volume_mounts,
        security_context,
        termination_message_policy,
        ..default()
    }
}
