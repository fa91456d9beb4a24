//! The flags and files of the upstream programs.
//!
//! A change here restarts every tenant's API server when Sublet is upgraded, so a snapshot test pins it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sublet_core::certificate_apis::runtime_config;
use sublet_core::json::Json;
use sublet_core::pod_spec::literal;
use sublet_core::settings::{API_PORT, SYNCER_PORT};
use sublet_core::{access, activity, names};
use sublet_crds::Tuning;

use super::component_metrics::{CONTROLLER_MANAGER_PORT, SCHEDULER_PORT, serving_flags};
use super::replicas::Replicas;
use super::secrets::{BUNDLE, Issued};
use super::{audit_policy, issuer};
use crate::names::{ETCD_CLIENT_PORT, ETCD_HEALTH_PORT, ETCD_PEER_PORT, hostname};
use crate::oidc;
use crate::records::EtcdAccount;
use crate::resolve::Config;
use crate::rotation::Subject;
use crate::versions::{etcd, minor};

pub const PKI: &str = "/etc/sublet/pki";
pub const CONFIG: &str = "/etc/sublet/config";
pub const DATA: &str = "/var/lib/etcd";
/// How long a stopping API server still serves, while the host takes it out of its Service.
pub const SHUTDOWN_DELAY_SECONDS: i64 = 3;
const AUTHENTICATION: &str = "authentication.json";
const AUDIT_POLICY: &str = "audit-policy.json";
const AUDIT_WEBHOOK: &str = "audit-activity.json";
/// In memory that only the pod's containers share. It saves etcd and the API server some seventy TLS connections.
const ETCD_SOCKET: &str = "unix:///dev/shm/etcd";

/// The host runs these controllers, for its nodes and its PVs.
const HOSTS_CONTROLLERS: [&str; 5] = [
    "node-ipam-controller",
    "ttl-controller",
    "persistentvolume-binder-controller",
    "persistentvolume-attach-detach-controller",
    "persistentvolume-expander-controller",
];

struct Command(Vec<String>);

impl Command {
    /// `keys` are the flags that name a file of the control plane's Secret.
    fn new(program: &str, flags: &[(&str, &str)], keys: &[(&str, &str)]) -> Self {
        let flags =
            flags.iter().filter(|(_, value)| !value.is_empty()).map(|(flag, value)| format!("--{flag}={value}"));
        let keys = keys.iter().map(|(flag, file)| format!("--{flag}={PKI}/{file}"));
        Self([format!("/usr/local/bin/{program}")].into_iter().chain(flags).chain(keys).collect())
    }

    /// Adds flags at the end, in place of any of the same names.
    fn set_if(&mut self, condition: bool, flags: &[(&str, &str)]) {
        for (flag, value) in flags.iter().filter(|_| condition) {
            self.0.retain(|word| !word.starts_with(&format!("--{flag}=")));
            self.0.push(format!("--{flag}={}", literal(value)));
        }
    }

    fn with_metrics(mut self, config: &Config<'_>, port: u16) -> Self {
        for (flag, value) in serving_flags(port, PKI) {
            self.set_if(config.spec.control_plane.metrics, &[(flag, &value)]);
        }
        self
    }
}

pub fn is_tuned_for_density(config: &Config<'_>) -> bool {
    config.spec.control_plane.optimize_for == Some(Tuning::Density)
}

fn feature_gates(config: &Config<'_>) -> String {
    let gates = config.spec.control_plane.feature_gates.iter().map(|(gate, on)| format!("{gate}={on}"));
    gates.collect::<Vec<_>>().join(",")
}

/// A feature gate alone enables no beta API.
fn beta_apis(config: &Config<'_>) -> String {
    let gates = &config.spec.control_plane.feature_gates;
    let certificates = Some(runtime_config(gates)).filter(|apis| !apis.is_empty());
    let pod_groups = sublet_core::kinds::pod_group::is_served(minor(&config.stage.kubernetes), gates)
        .then(|| format!("{}=true", sublet_core::resource::POD_GROUP.api_version));
    certificates.into_iter().chain(pod_groups).collect::<Vec<_>>().join(",")
}

pub fn etcd(config: &Config<'_>, replicas: &Replicas) -> Vec<String> {
    let own = config.names.member_url("$(POD_NAME)");
    // An emptyDir would make every drain ask for a flag, so ephemeral data is in the container's own layer.
    let directory = format!("{}/data", if config.spec.control_plane.storage.ephemeral { "/tmp" } else { DATA });
    let flags = [
        ("name", "$(POD_NAME)"),
        ("data-dir", &directory),
        ("listen-client-urls", &format!("https://0.0.0.0:{ETCD_CLIENT_PORT},{ETCD_SOCKET}")),
        ("advertise-client-urls", &format!("{own}:{ETCD_CLIENT_PORT}")),
        ("listen-peer-urls", &format!("https://0.0.0.0:{ETCD_PEER_PORT}")),
        ("initial-advertise-peer-urls", &format!("{own}:{ETCD_PEER_PORT}")),
        ("listen-metrics-urls", &format!("http://0.0.0.0:{ETCD_HEALTH_PORT}")),
        ("client-cert-auth", "true"),
        ("peer-client-cert-auth", "true"),
        // etcd keeps this many writes in memory.
        ("snapshot-count", "5000"),
        ("log-level", "warn"),
    ];
    let keys = [
        ("cert-file", "etcd.crt"),
        ("key-file", "etcd.key"),
        ("trusted-ca-file", "etcd-ca.crt"),
        ("peer-cert-file", "etcd.crt"),
        ("peer-key-file", "etcd.key"),
        ("peer-trusted-ca-file", "etcd-ca.crt"),
    ];
    let mut command = Command::new("etcd", &flags, &keys);
    let slow_timers = [("heartbeat-interval", "400"), ("election-timeout", "2000"), ("backend-batch-interval", "1s")];
    command.set_if(is_tuned_for_density(config) && config.replicas == 1, &slow_timers);
    // That check needs reverse DNS, which lags behind a pod's IP. A peer still needs a certificate from etcd's CA.
    command.set_if(replicas.is_replicated, &[("experimental-peer-skip-client-san-verification", "true")]);
    // If a flag is repeated, the last one wins.
    command.0.extend(config.stage.empties_log.then(|| etcd::SNAPSHOT_AT_ONCE.into()));
    command.0.iter().map(|flag| etcd::spelt_for(&config.stage.etcd, flag)).collect()
}

pub fn api_server(config: &Config<'_>, replicas: &Replicas, jwks_uri: Option<&str>) -> Vec<String> {
    let flags = [
        ("advertise-address", "$(POD_IP)"),
        ("secure-port", &API_PORT.to_string()),
        ("etcd-servers", ETCD_SOCKET),
        ("authorization-mode", "Node,RBAC"),
        ("allow-privileged", "true"),
        ("profiling", "false"),
        ("feature-gates", &feature_gates(config)),
        ("runtime-config", &beta_apis(config)),
        ("enable-admission-plugins", "NodeRestriction"),
        ("disable-admission-plugins", if config.spec.nodes.own_nodes { "" } else { "TaintNodesByCondition" }),
        ("admission-control-config-file", &format!("{CONFIG}/admission.json")),
        // The host allocates ClusterIPs and node ports, so the tenant must accept any of them.
        ("service-cluster-ip-range", &config.service_ranges.join(",")),
        ("service-node-port-range", "1-65535"),
        ("endpoint-reconciler-type", "none"),
        ("kubelet-preferred-address-types", "InternalDNS,InternalIP,ExternalDNS,ExternalIP,Hostname"),
        ("service-account-issuer", &config.issuer()),
        (issuer::JWKS_FLAG, jwks_uri.unwrap_or_default()),
        ("requestheader-allowed-names", "front-proxy-client"),
        ("requestheader-username-headers", "X-Remote-User"),
        ("requestheader-group-headers", "X-Remote-Group"),
        ("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
        ("shutdown-watch-termination-grace-period", "1s"),
        ("shutdown-send-retry-after", "true"),
    ];
    let keys = [
        ("tls-cert-file", "apiserver.crt"),
        ("tls-private-key-file", "apiserver.key"),
        ("client-ca-file", "nodes-ca.crt"),
        ("encryption-provider-config", "encryption.json"),
        ("kubelet-certificate-authority", "nodes-ca.crt"),
        ("kubelet-client-certificate", "kubelet-client.crt"),
        ("kubelet-client-key", "kubelet-client.key"),
        ("requestheader-client-ca-file", "front-proxy-ca.crt"),
        ("proxy-client-cert-file", "front-proxy.crt"),
        ("proxy-client-key-file", "front-proxy.key"),
        ("service-account-key-file", "sa.pub"),
        ("service-account-signing-key-file", "sa.key"),
    ];
    let mut command = Command::new("kube-apiserver", &flags, &keys);
    // The cache has several timers for each resource.
    command.set_if(is_tuned_for_density(config), &[("watch-cache", "false")]);
    let external = [
        ("etcd-servers", &*config.external_etcd().map(|etcd| etcd.endpoints.join(",")).unwrap_or_default()),
        ("etcd-prefix", &EtcdAccount::prefix(&config.names.id)),
        ("etcd-cafile", &format!("{PKI}/store-ca.crt")),
        ("etcd-certfile", &format!("{PKI}/store.crt")),
        ("etcd-keyfile", &format!("{PKI}/store.key")),
        // Compaction is of the whole etcd, and API servers agree on it through a key outside their prefix.
        ("etcd-compaction-interval", "0"),
    ];
    command.set_if(config.external_etcd().is_some(), &external);
    command.set_if(replicas.is_replicated, &[("shutdown-delay-duration", &format!("{SHUTDOWN_DELAY_SECONDS}s"))]);
    let access = &config.spec.access;
    command.set_if(!access.oidc.is_empty(), &[("authentication-config", &format!("{CONFIG}/{AUTHENTICATION}"))]);
    let policy = ("audit-policy-file", &*format!("{CONFIG}/{AUDIT_POLICY}"));
    // The host's log collector finds it on the standard output.
    command.set_if(access.audit.is_some(), &[policy, ("audit-log-path", "-")]);
    let activity = [
        policy,
        ("audit-webhook-config-file", &format!("{CONFIG}/{AUDIT_WEBHOOK}")),
        ("audit-webhook-batch-max-wait", "5s"),
        ("audit-webhook-initial-backoff", "1s"),
        // The policy of an audit log may record whole objects.
        ("audit-webhook-truncate-enabled", "true"),
        ("audit-webhook-truncate-max-batch-size", "1048576"),
    ];
    command.set_if(config.spec.sleep.after_idle_seconds.is_some(), &activity);
    command.0
}

pub fn controller_manager(config: &Config<'_>, replicas: &Replicas, issued: &Issued) -> Vec<String> {
    let lifecycle = (!config.spec.nodes.own_nodes).then_some("node-lifecycle-controller");
    let off = HOSTS_CONTROLLERS.into_iter().chain(lifecycle);
    let flags = [
        ("kubeconfig", &*format!("{CONFIG}/controller-manager.json")),
        ("controllers", &off.fold("*".to_owned(), |list, controller| list + ",-" + controller)),
        ("use-service-account-credentials", "true"),
        ("leader-elect", "false"),
        ("secure-port", "0"),
        ("kube-api-qps", "100"),
        ("kube-api-burst", "200"),
        ("feature-gates", &feature_gates(config)),
    ];
    let keys = [
        ("root-ca-file", "ca.crt"),
        ("cluster-signing-cert-file", "ca.crt"),
        ("cluster-signing-key-file", "ca.key"),
        ("service-account-private-key-file", "sa.key"),
    ];
    let mut command =
        Command::new("kube-controller-manager", &flags, &keys).with_metrics(config, CONTROLLER_MANAGER_PORT);
    // It holds the API's whole schema, only to warn of type errors in admission policies. The flag's lists add up.
    let unneeded = "--controllers=-validatingadmissionpolicy-status-controller";
    command.0.extend(is_tuned_for_density(config).then(|| unneeded.into()));
    command.set_if(replicas.is_replicated, &[("leader-elect", "true")]);
    command.set_if(issued.rotation(Subject::Cas).is_some(), &[("root-ca-file", &format!("{PKI}/{BUNDLE}"))]);
    command.0
}

pub fn scheduler(config: &Config<'_>, replicas: &Replicas) -> Vec<String> {
    let flags = [
        ("config", &*format!("{CONFIG}/scheduling.json")),
        ("secure-port", "0"),
        ("feature-gates", &feature_gates(config)),
        ("leader-elect", if replicas.is_replicated { "true" } else { "" }),
    ];
    Command::new("kube-scheduler", &flags, &[]).with_metrics(config, SCHEDULER_PORT).0
}

/// A kubeconfig's credentials: one of the control plane's client certificates.
fn credentials(certificate: &str) -> Value {
    let file = |ending: &str| format!("{PKI}/{certificate}.{ending}");
    json!({"client-certificate": file("crt"), "client-key": file("key")})
}

fn kubeconfig(certificate: &str) -> Value {
    let cluster =
        json!({"server": format!("https://127.0.0.1:{API_PORT}"), "certificate-authority": format!("{PKI}/ca.crt")});
    access::kubeconfig("tenant", &cluster, "tenant", &credentials(certificate))
}

/// The data of the ConfigMap. Kubernetes' API types have none of these files.
pub fn files(config: &Config<'_>) -> BTreeMap<String, String> {
    let syncer = format!("{}:{SYNCER_PORT}", hostname(&config.names.syncer()));
    // Pod Security cannot make an exception for a log shipper's hostPath. The host enforces the level on the copies.
    let mode = if config.class.workloads.container_logs { "warn" } else { "enforce" };
    let pod_security = json!({
        "apiVersion": "pod-security.admission.config.k8s.io/v1",
        "kind": "PodSecurityConfiguration",
        "defaults": {mode: config.class.pod_security},
    });
    let webhooks = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "WebhookAdmissionConfiguration",
        "kubeConfigFile": format!("{CONFIG}/webhooks.json"),
    });
    let plugins = [("PodSecurity", pod_security), ("MutatingAdmissionWebhook", webhooks)];
    let plugins = plugins.map(|(name, configuration)| json!({"name": name, "configuration": configuration}));
    let to_syncer = json!({"name": syncer, "user": credentials("kubelet-client")});
    let mut files = json!({
        "admission.json": {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins},
        "webhooks.json": {"apiVersion": "v1", "kind": "Config", "users": [to_syncer]},
        "controller-manager.json": kubeconfig("controller-manager"),
    });
    if config.spec.nodes.own_nodes {
        let own =
            json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": names::MIRROR, "operator": "DoesNotExist"}]}]});
        let affinity = json!({"addedAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": own}});
        files["scheduler.json"] = kubeconfig("scheduler");
        files["scheduling.json"] = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": format!("{CONFIG}/scheduler.json")},
            "leaderElection": {"leaderElect": false},
            "profiles": [{"pluginConfig": [{"name": "NodeAffinity", "args": affinity}]}],
        });
    }
    if !config.spec.access.oidc.is_empty() {
        files[AUTHENTICATION] = oidc::configuration(&config.spec.access.oidc, minor(&config.versions.kubernetes));
    }
    // The API server tells the syncer of requests, over the mutual TLS that those two already share.
    if config.spec.sleep.after_idle_seconds.is_some() {
        let server = format!("https://{syncer}{}", activity::ROUTE);
        let cluster = json!({"server": server, "certificate-authority": format!("{PKI}/nodes-ca.crt")});
        files[AUDIT_WEBHOOK] = access::kubeconfig("syncer", &cluster, "syncer", &credentials("kubelet-client"));
        files[AUDIT_POLICY] = activity::audit_policy();
    }
    // An API server has one policy for all its audit backends, and that of an audit log comes first.
    if let Some(audit) = &config.spec.access.audit {
        files[AUDIT_POLICY] = audit_policy::policy(audit);
    }
    files.entries("").map(|(name, content)| (name.to_owned(), content.to_string())).collect()
}
