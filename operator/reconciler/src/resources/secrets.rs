//! A tenant's keys. The CAs are in the operator's namespace, and all else is derived from them.

use k8s_openapi::api::core::v1::{Pod, Secret};
use sublet_core::kinds::metrics;
use sublet_core::names::SYNCER_USER;
use sublet_core::plugin;
use sublet_core::resource::Key;
use sublet_core::settings::CLUSTER_DOMAIN;
use sublet_crds::POOL_LABEL;

use super::desired::secret;
use super::expose;
use super::replicas::has_served;
use crate::encryption;
use crate::kinds::Kind;
use crate::names::{CONTROL_PLANE, SYNCER, hostname};
use crate::observe::Observed;
use crate::pki::{Error, Keys, Leaf, certificates};
use crate::pods::PodExt;
use crate::records::EtcdAccount;
use crate::resolve::Config;
use crate::resolve::external_etcd::admin_keys;
use crate::rotation::{self, CAS, Rotation, Stage, Subject, trusted};

const MASTERS: Option<&str> = Some("system:masters");
/// What pods are to trust, once there has been a rotation. `ca.crt` signs, so it can hold only one certificate.
pub const BUNDLE: &str = "ca-bundle.crt";
/// Only the plugins' port trusts this CA, and that port trusts no other.
pub const PLUGIN_CA: &str = "plugin-ca";
/// An entry of the CA Secret: when it was made in place of one that was lost.
const REBUILT: &str = "rebuilt";
/// Annotation on the control plane's pod template, which holds that time.
pub const REBUILT_AT: &str = "sublet.dev/cas-rebuilt-at";

pub struct Issued {
    pub cas: Keys,
    pub control_plane: Keys,
    pub syncer: Keys,
    /// The admin kubeconfig's certificate.
    pub admin: Keys,
}

impl Issued {
    pub fn rotation(&self, subject: Subject) -> Option<Rotation> {
        Rotation::read(&self.cas, subject)
    }

    /// The annotations that tell which of the control plane's pods have the keys of a rotation that is under way, or
    /// of a rebuilt CA Secret.
    pub fn rotation_stamps(&self) -> impl Iterator<Item = (String, String)> {
        let own =
            [(encryption::ANNOTATION, encryption::stamp(&self.cas)), (REBUILT_AT, self.cas.0.get(REBUILT).cloned())];
        self.syncer_stamps().chain(own.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))))
    }

    /// Those for the keys that the syncer has too.
    pub fn syncer_stamps(&self) -> impl Iterator<Item = (String, String)> {
        Subject::ALL.into_iter().filter_map(|subject| Some((subject.annotation(), self.rotation(subject)?.stamp()?)))
    }
}

/// When the first CA expires, and when the first other certificate. It needs no valid spec and no class.
pub fn first_expiries(observed: &Observed<'_>) -> [Option<i64>; 2] {
    let (names, expiry) = (&observed.names, |secret: &Key| observed.keys(secret).first_expiry());
    [expiry(&names.cas()), [names.pki(), names.kubeconfig(), names.syncer()].iter().filter_map(expiry).min()]
}

pub fn cas(config: &Config<'_>, observed: &Observed<'_>) -> Result<Secret, Error> {
    let (mut keys, now) = (observed.keys(&config.names.cas()), observed.now);
    let is_new = keys.0.is_empty();
    if is_new {
        // Should this Secret be lost, etcd's data must stay readable, and clients and tokens valid. The CAs that guard
        // the syncer and etcd are not taken from a namespace that the operator does not trust.
        keys = observed.keys(&config.names.pki());
        keys.0.retain(|name, _| {
            ["ca.crt", "ca.key", "sa.key", "sa.pub"]
                .iter()
                .chain(&encryption::ENTRIES)
                .any(|kept| *kept == name.as_str())
        });
        if observed.control_plane.set.is_some() {
            keys.set(REBUILT, now.to_string());
        }
    }
    for name in CAS.into_iter().chain((!config.spec.plugins.is_empty()).then_some(PLUGIN_CA)) {
        keys.ensure_ca(name, now)?;
    }
    keys.ensure_key_pair("sa")?;
    let asked = &config.spec.control_plane.key_generations;
    let encryption_generation = asked.encryption.filter(|_| !is_spare_before_restore(config, observed));
    if let Some(generation) = encryption_generation.filter(|_| keys.get(encryption::KEY).is_empty()) {
        encryption::record(&mut keys, generation, Stage::Rotated);
    }
    keys.ensure_random(encryption::KEY);
    encryption::advance(&mut keys, encryption_generation, observed);
    for (subject, asked) in Subject::ALL.into_iter().zip([asked.authority, asked.service_account]) {
        if let Some(generation) = asked.filter(|_| is_new) {
            Rotation { generation, ..Rotation::default() }.write(&mut keys, subject);
        }
        let is_rolled_out = |stamp: &str| all_pods_have(observed, &subject.annotation(), stamp);
        rotation::advance(&mut keys, subject, asked, config.key_overlap(), now, is_rolled_out)?;
    }
    Ok(secret(config.metadata(SYNCER, config.names.cas()), &keys))
}

/// The restore brings the backup's encryption key, which the pool's other tenants get too. So a key of its own has to
/// come afterwards.
fn is_spare_before_restore(config: &Config<'_>, observed: &Observed<'_>) -> bool {
    config.cluster.label(POOL_LABEL).is_some() && config.spec.backups.restore.is_some() && !has_served(observed)
}

fn all_pods_have(observed: &Observed<'_>, annotation: &str, stamp: &str) -> bool {
    let has_it = |pod: &Pod| pod.is_serving() && pod.annotation(annotation) == Some(stamp);
    let syncers: Vec<_> = observed.pods(SYNCER).into_iter().filter(|pod| !pod.is_finished()).map(Some).collect();
    let all_have = |pods: &[Option<Pod>]| !pods.is_empty() && pods.iter().all(|pod| pod.as_ref().is_some_and(has_it));
    all_have(&observed.control_plane.replicas) && all_have(&syncers)
}

pub fn issue(config: &Config<'_>, observed: &Observed<'_>) -> Result<Issued, Error> {
    let (names, cas) = (config.names, observed.keys(&config.names.cas()));
    let issue = |secret: Key, cas: &Keys, leaves: &[Leaf<'_>]| {
        let (mut keys, earlier) = (Keys::default(), observed.keys(&secret));
        let issued = leaves
            .iter()
            .try_for_each(|leaf| keys.issue(leaf, cas, &earlier, observed.now, config.certificate_lifetime()));
        issued.map(|()| keys)
    };
    let bundle = |names: &[&str]| names.iter().map(|name| trusted(&cas, &format!("{name}.crt"))).collect::<String>();

    let etcd_hosts = vec![format!("*.{}", hostname(&names.members())), "127.0.0.1".into(), "etcd".into()];
    let leaves = [
        Leaf::server("apiserver", "ca", api_hosts(config, observed)),
        Leaf::server("etcd", "etcd-ca", etcd_hosts),
        Leaf::client("etcd-client", "etcd-ca", "kube-apiserver", None),
        Leaf::client("front-proxy", "front-proxy-ca", "front-proxy-client", None),
        Leaf::client("kubelet-client", "kubelet-ca", "kube-apiserver-kubelet-client", MASTERS),
        Leaf::client("controller-manager", "ca", "system:kube-controller-manager", None),
        Leaf::client("scheduler", "ca", "system:kube-scheduler", None),
    ];
    let mut control_plane = issue(names.pki(), &cas, &leaves)?;
    for name in ["ca.crt", "ca.key", "sa.key"] {
        control_plane.set(name, cas.get(name));
    }
    for name in encryption::ENTRIES.into_iter().filter(|name| !cas.get(name).is_empty()) {
        control_plane.set(name, cas.get(name));
    }
    for name in ["etcd-ca.crt", "front-proxy-ca.crt", "sa.pub"] {
        control_plane.set(name, trusted(&cas, name));
    }
    if Rotation::read(&cas, Subject::Cas).is_some() {
        control_plane.set(BUNDLE, bundle(&["ca"]));
    }
    let own = certificates(control_plane.get("apiserver.crt")).next().unwrap_or_default().to_owned();
    control_plane.set("apiserver.crt", own + cas.get("ca.chain"));
    // A node of the tenant's own has a certificate from the CSR API, and looks up the API server's in this bundle.
    let scrapers = config.class.monitoring.client_certificates.as_ref().map(|pem| format!("{}\n", pem.trim()));
    control_plane.set("nodes-ca.crt", bundle(&["ca", "kubelet-ca"]) + &scrapers.unwrap_or_default());
    control_plane.set("encryption.json", encryption::configuration(&cas));
    if let Some((etcd, workloads)) = config.external_etcd().zip(observed.workloads.as_ref()) {
        let (admin, user) = (admin_keys(observed, etcd).unwrap_or_default(), EtcdAccount::wanted(etcd, workloads).user);
        control_plane.0.extend(issue(names.pki(), &admin, &[Leaf::client("store", "client-ca", &user, None)])?.0);
        control_plane.set("store-ca.crt", admin.get("ca.crt"));
    }

    let syncer_hosts = vec![hostname(&names.syncer()), format!("{}.kube-system.svc", metrics::SERVICE_NAME)];
    let leaves = [Leaf::server("tls", "kubelet-ca", syncer_hosts), Leaf::client("client", "ca", SYNCER_USER, MASTERS)];
    let mut syncer = issue(names.syncer(), &cas, &leaves)?;
    syncer.set("ca.crt", bundle(&["ca"]));
    syncer.set("tls-ca.crt", bundle(&["kubelet-ca"]));
    syncer.set("callers.crt", bundle(&["kubelet-ca", "front-proxy-ca"]));
    if !config.spec.plugins.is_empty() {
        syncer.set(plugin::CALLERS, bundle(&[PLUGIN_CA]));
    }

    let mut admin = issue(names.kubeconfig(), &cas, &[Leaf::client("tls", "ca", "kubernetes-admin", MASTERS)])?;
    admin.set("ca.crt", bundle(&["ca"]));
    Ok(Issued { cas, control_plane, syncer, admin })
}

fn api_hosts(config: &Config<'_>, observed: &Observed<'_>) -> Vec<String> {
    let mut hosts = Vec::from(["localhost", "127.0.0.1"].map(str::to_owned));
    let in_tenant = (&Key::new("default", "kubernetes"), config.cluster_domain());
    for (service, domain) in [in_tenant, (&config.names.key, CLUSTER_DOMAIN)] {
        let (Key { namespace, name }, full) = (service, hostname(service));
        hosts.extend([name.clone(), format!("{name}.{namespace}"), format!("{full}.{domain}"), full]);
    }
    let service = observed.service.as_ref();
    hosts.extend(service.and_then(|service| service.spec.as_ref()?.cluster_ips.clone()).unwrap_or_default());
    hosts.extend(expose::hosts(config, service));
    hosts.extend(config.spec.control_plane.cert_sans.iter().cloned().map(expose::canonical));
    hosts
}

/// Beside the kubeconfigs `value` and `external`, it has their certificate as PEM, for clients that take no kubeconfig.
pub fn kubeconfig(config: &Config<'_>, observed: &Observed<'_>, issued: &Issued) -> Secret {
    let (mut keys, name) = (issued.admin.clone(), &config.names.key.name);
    let [authority, certificate, key] = ["ca.crt", "tls.crt", "tls.key"].map(|entry| keys.base64(entry));
    let external = expose::endpoint(config, observed.service.as_ref()).map(|server| ("external", server));
    for (entry, server) in [("value", config.names.api_url())].into_iter().chain(external) {
        let text = format!(
            include_str!("kubeconfig.yaml"),
            name = name,
            server = server,
            authority = authority,
            certificate = certificate,
            key = key
        );
        keys.set(entry, text);
    }
    secret(config.metadata(CONTROL_PLANE, config.names.kubeconfig()), &keys)
}
