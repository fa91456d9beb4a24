//! What each of vcluster's settings becomes. To carry over another, add a line to [`RULES`].

use Rule::{Always, Class, Cluster, Given, Hint, Ignored, Later, Only, With};
use serde_json::{Value, json};
use sublet_core::json::{Json, merge, without_nulls};
use sublet_core::settings::OLDEST_MINOR;

use super::{Converted, access, day_two, sharing};

pub const MISFIT: &str = "Sublet's field does not take this value";
const VOLUME: &str = "controlPlane.statefulSet.persistence.volumeClaim";
const WRITE_BACK: &str = "sync.fromHost.nodes.syncBackChanges";
const LIMIT_RANGE: &str = "policies.limitRange";
const TOO_OLD: &str = "Sublet runs 1.32 and later, so the tenant gets 1.32; check that its manifests work there";
const UPSTREAM: &str = "Sublet runs Kubernetes' own images; see the class's images";
const IN_USE: &str = "Sublet copies only those that a pod or another copy uses";
const OWN_PVS: Rule = Hint(
    "pods mount a tenant's own PVs only within the class's workloads.volumeSources, and its workloads.hostVolumes \
     offers the host's",
);
const PROVISIONED: Rule = Hint("only the host's StorageClasses provision; a tenant's own can only bind its own PVs");
const PRIORITIES: Rule = Hint(
    "a tenant's own PriorityClasses count among its own pods; for a priority on the host, list the host's in the \
     class's priorityClasses",
);
const SCHEDULED: Rule = Hint("the host's scheduler places pods, so the tenant needs none of these");
const DEVICES: Rule = Hint("list the host's DeviceClasses in the class's workloads.deviceClasses");
/// The sections that only the format before vcluster 0.20 has.
const LEGACY: &str = "affinity annotations api centralAdmission controller coredns defaultImageRegistry embeddedEtcd \
    etcd fallbackHostDns globalAnnotations headless ingress init isolation labels mapServices monitoring \
    multiNamespaceMode nodeSelector noopSyncer openshift podAnnotations podDisruptionBudget podLabels \
    podSecurityContext priorityClassName proLicenseSecret proxy scheduler securityContext service serviceAccount \
    storage syncer tolerations vcluster volumes workloadServiceAccount";
/// The same, under `sync`.
const LEGACY_SYNC: &str = "configmaps csidrivers csinodes csistoragecapacities endpoints events fake-nodes \
    fake-persistentvolumes generic hoststorageclasses ingressclasses ingresses networkpolicies nodes \
    persistentvolumeclaims persistentvolumes poddisruptionbudgets pods priorityclasses secrets serviceaccounts \
    services storageclasses volumesnapshots";
const PLUGINS: Rule = Hint("Sublet's plugins speak another protocol; see docs/admins/plugins.md");
const RENDER: Rule = Hint("render it, and name a ConfigMap or Secret with the result in bootstrap.sources");
const SHARE: Rule = Hint("share its CRDs by sync.customResources, in the class and the spec");

/// An error is the hint with which the setting is listed.
pub type Outcome = Result<(), &'static str>;

#[derive(Clone, Copy)]
pub enum Rule {
    /// The value goes to this field of the VirtualCluster's spec.
    Cluster(&'static str),
    /// The value goes to this field of the class's spec.
    Class(&'static str),
    With(fn(&Value, &mut Converted) -> Outcome),
    /// A switch for what Sublet always does. Off is vcluster's default, so it is ignored.
    Given,
    /// A switch for what Sublet always does. Off is listed as having no equivalent.
    Always,
    /// Sublet behaves as with this value. Another is listed with this hint.
    Only(&'static str, &'static str),
    /// It concerns only vcluster's own programs.
    Ignored,
    /// [`after`] reads it.
    Later,
    /// No equivalent, and what to do instead.
    Hint(&'static str),
}

/// By the path in vcluster's `chart/values.yaml`. A rule for a section covers all that is in it.
#[rustfmt::skip]
pub const RULES: &[(&str, Rule)] = &[
    ("controlPlane.advanced.defaultImageRegistry", Class("images.registry")),
    ("controlPlane.advanced.podDisruptionBudget", Hint("three replicas come with a PodDisruptionBudget")),
    ("controlPlane.advanced.virtualScheduler", Hint("the host schedules; nodes.ownNodes runs a scheduler for the tenant's own nodes")),
    ("controlPlane.backingStore.database.embedded.enabled", Given),
    ("controlPlane.backingStore.database.external", Hint("Sublet always uses etcd")),
    ("controlPlane.backingStore.etcd.deploy.enabled", Given),
    ("controlPlane.backingStore.etcd.deploy.statefulSet.highAvailability.replicas", With(day_two::replicas)),
    ("controlPlane.backingStore.etcd.deploy.statefulSet.image", Hint("see the class's images.etcd")),
    ("controlPlane.backingStore.etcd.deploy.statefulSet.persistence.volumeClaim.enabled", With(volume)),
    ("controlPlane.backingStore.etcd.deploy.statefulSet.persistence.volumeClaim.retentionPolicy", Cluster("deletionPolicy")),
    ("controlPlane.backingStore.etcd.deploy.statefulSet.persistence.volumeClaim.size", Cluster("controlPlane.storage.size")),
    ("controlPlane.backingStore.etcd.deploy.statefulSet.persistence.volumeClaim.storageClass", Cluster("controlPlane.storage.storageClassName")),
    ("controlPlane.backingStore.etcd.deploy.statefulSet.resources", Cluster("controlPlane.resources.etcd")),
    ("controlPlane.backingStore.etcd.embedded.enabled", Given),
    ("controlPlane.backingStore.etcd.external", With(day_two::external_etcd)),
    ("controlPlane.coredns.deployment.image", Hint("see the class's images.dns")),
    ("controlPlane.coredns.enabled", Always),
    ("controlPlane.distro.k3s.enabled", Given),
    ("controlPlane.distro.k3s.image.tag", With(version)),
    ("controlPlane.distro.k8s.apiServer.enabled", Always),
    ("controlPlane.distro.k8s.apiServer.extraArgs", With(access::api_server_flags)),
    ("controlPlane.distro.k8s.controllerManager.enabled", Always),
    ("controlPlane.distro.k8s.controllerManager.extraArgs", With(feature_gates)),
    ("controlPlane.distro.k8s.enabled", Ignored),
    ("controlPlane.distro.k8s.image.registry", Only("ghcr.io", UPSTREAM)),
    ("controlPlane.distro.k8s.image.repository", Only("loft-sh/kubernetes", UPSTREAM)),
    ("controlPlane.distro.k8s.image.tag", With(version)),
    ("controlPlane.distro.k8s.scheduler", Hint("the host schedules; nodes.ownNodes runs a scheduler for the tenant's own nodes")),
    ("controlPlane.distro.k8s.version", With(version)),
    ("controlPlane.hostPathMapper", Hint("to collect logs, set the chart's logAgent.enabled and the class's workloads.containerLogs")),
    ("controlPlane.ingress", With(access::ingress)),
    ("controlPlane.ingress.spec.ingressClassName", Class("expose.ingressClassName")),
    (access::NAMES, Later),
    ("controlPlane.service", With(access::service)),
    ("controlPlane.service.enabled", Always),
    ("controlPlane.service.spec.type", Only("ClusterIP", "see expose, which takes NodePort and LoadBalancer")),
    ("controlPlane.serviceMonitor", Hint("Sublet's chart has the monitors; see docs/admins/monitoring.md")),
    ("controlPlane.statefulSet.highAvailability.replicas", With(day_two::replicas)),
    ("controlPlane.statefulSet.image", Ignored),
    ("controlPlane.statefulSet.persistence.volumeClaim.enabled", With(volume)),
    ("controlPlane.statefulSet.persistence.volumeClaim.retentionPolicy", Cluster("deletionPolicy")),
    ("controlPlane.statefulSet.persistence.volumeClaim.size", Cluster("controlPlane.storage.size")),
    ("controlPlane.statefulSet.persistence.volumeClaim.storageClass", Cluster("controlPlane.storage.storageClassName")),
    // They are for one container that holds every program, of which the API server needs the most.
    ("controlPlane.statefulSet.resources", Cluster("controlPlane.resources.apiServer")),
    ("controlPlane.statefulSet.scheduling.nodeSelector", With(control_plane_nodes)),
    ("controlPlane.statefulSet.scheduling.priorityClassName", Cluster("controlPlane.priorityClassName")),
    ("controlPlane.statefulSet.scheduling.tolerations", Cluster("controlPlane.tolerations")),
    ("controlPlane.tlsRoute", With(access::tls_route)),
    ("deletion.auto", Hint("ttlSeconds deletes a tenant, counting from its creation")),
    ("deletion.prevent", Cluster("deletionProtection")),
    ("experimental.deploy.vcluster.helm", With(super::charts::releases)),
    ("experimental.deploy.vcluster.manifests", With(sharing::manifests)),
    ("experimental.deploy.vcluster.manifestsTemplate", RENDER),
    ("exportKubeConfig", Hint("the Secret is NAME-kubeconfig; see `sublet kubeconfig`")),
    ("integrations.argoCD", Hint("set argocd, and in the class the namespace that Argo CD runs in")),
    ("integrations.certManager", Hint("see the class in config/samples/cert-manager.yaml")),
    ("integrations.externalSecrets", SHARE),
    ("integrations.istio", SHARE),
    ("integrations.kubeVirt", SHARE),
    ("integrations.metricsServer.enabled", Given),
    ("integrations.metricsServer.nodes", Always),
    ("integrations.metricsServer.pods", Always),
    ("networking.advanced.clusterDomain", Cluster("clusterDomain")),
    ("networking.replicateServices.fromHost", With(sharing::services)),
    ("networking.replicateServices.toHost", With(sharing::exports)),
    ("plugin", PLUGINS),
    ("plugins", PLUGINS),
    ("policies.centralAdmission", Hint("the host's admission policies can select copies by the class's sync.namespaceLabels")),
    ("policies.limitRange.default", Class("workloads.limitRange.defaults.limits")),
    ("policies.limitRange.defaultRequest", Class("workloads.limitRange.defaults.requests")),
    ("policies.limitRange.enabled", Given),
    ("policies.limitRange.max", Class("workloads.limitRange.max")),
    ("policies.limitRange.min", Class("workloads.limitRange.min")),
    ("policies.networkPolicy.enabled", With(isolation)),
    ("policies.podSecurityStandard", Class("podSecurity")),
    ("policies.resourceQuota.enabled", Given),
    ("policies.resourceQuota.quota", Class("workloads.quota")),
    ("privateNodes", Hint("nodes.ownNodes lets a tenant register nodes, which you must join yourself")),
    ("rbac", Hint("the chart gives every syncer the same rights")),
    ("sleep.auto.afterInactivity", With(day_two::idle)),
    ("sleep.auto.schedule", Cluster("sleep.schedule.sleep")),
    ("sleep.auto.timezone", Cluster("sleep.schedule.timeZone")),
    ("sleep.auto.wakeup.schedule", Cluster("sleep.schedule.wake")),
    ("sleepMode.autoSleep.afterInactivity", With(day_two::idle)),
    ("sleepMode.autoSleep.schedule", Cluster("sleep.schedule.sleep")),
    ("sleepMode.autoWakeup.schedule", Cluster("sleep.schedule.wake")),
    ("sleepMode.enabled", Given),
    ("sleepMode.timeZone", Cluster("sleep.schedule.timeZone")),
    ("snapshots.auto", With(day_two::snapshots)),
    ("snapshots.auto.retention.maxSnapshots", Cluster("backups.keep")),
    ("snapshots.auto.schedule", Cluster("backups.schedule")),
    ("snapshots.auto.timezone", Cluster("backups.timeZone")),
    ("sync.fromHost.configMaps.enabled", Given),
    ("sync.fromHost.configMaps.mappings.byName", With(sharing::config_maps)),
    ("sync.fromHost.csiDrivers", SCHEDULED),
    ("sync.fromHost.csiNodes", SCHEDULED),
    ("sync.fromHost.csiStorageCapacities", SCHEDULED),
    ("sync.fromHost.customResources", With(sharing::mirrored)),
    ("sync.fromHost.deviceClasses", DEVICES),
    ("sync.fromHost.events.enabled", Always),
    ("sync.fromHost.gateways.enabled", Given),
    ("sync.fromHost.gateways.mappings.byName", With(gateways)),
    ("sync.fromHost.ingressClasses.enabled", Given),
    ("sync.fromHost.nodes.enabled", Ignored),
    ("sync.fromHost.nodes.selector.all", With(all_nodes)),
    ("sync.fromHost.nodes.selector.labels", With(nodes)),
    (WRITE_BACK, With(write_back)),
    ("sync.fromHost.priorityClasses", Hint("the host's are not mirrored; create them in the tenant, and list them in the class's priorityClasses")),
    ("sync.fromHost.runtimeClasses.enabled", Given),
    ("sync.fromHost.secrets.enabled", Given),
    ("sync.fromHost.secrets.mappings.byName", With(sharing::secrets)),
    ("sync.fromHost.storageClasses.enabled", Always),
    ("sync.toHost.configMaps.all", Only("false", IN_USE)),
    ("sync.toHost.configMaps.enabled", Always),
    ("sync.toHost.customResources", With(sharing::copied)),
    ("sync.toHost.endpointSlices.enabled", Always),
    ("sync.toHost.endpoints.enabled", Always),
    ("sync.toHost.gatewayApi.enabled", Ignored),
    ("sync.toHost.gatewayApi.httpRoutes.enabled", Given),
    ("sync.toHost.gatewayApi.tlsRoutes.enabled", Given),
    ("sync.toHost.ingresses.enabled", Given),
    ("sync.toHost.namespaces", Hint("all of a tenant's copies are in one host namespace")),
    ("sync.toHost.networkPolicies.enabled", Given),
    ("sync.toHost.persistentVolumeClaims.enabled", Always),
    ("sync.toHost.persistentVolumes", OWN_PVS),
    ("sync.toHost.podDisruptionBudgets.enabled", Given),
    ("sync.toHost.pods.enabled", Always),
    ("sync.toHost.pods.enforceTolerations", With(tolerations)),
    ("sync.toHost.pods.rewriteHosts", Ignored),
    ("sync.toHost.pods.runtimeClassName", Class("workloads.runtimeClassName")),
    ("sync.toHost.pods.translateImage", Hint("the class's workloads.imageRewrites replace a registry or a path, not a tag")),
    ("sync.toHost.pods.useSecretsForSATokens", Ignored),
    ("sync.toHost.priorityClasses", PRIORITIES),
    ("sync.toHost.resourceClaimTemplates", DEVICES),
    ("sync.toHost.resourceClaims", DEVICES),
    ("sync.toHost.secrets.all", Only("false", IN_USE)),
    ("sync.toHost.secrets.enabled", Always),
    ("sync.toHost.serviceAccounts", Hint("see the class's cloudIdentity")),
    ("sync.toHost.services.enabled", Always),
    ("sync.toHost.storageClasses", PROVISIONED),
    ("sync.toHost.volumeSnapshots.enabled", Given),
    ("telemetry", Ignored),
];

/// The rule for a section of the format before vcluster 0.20.
pub fn legacy(path: &str) -> Option<Rule> {
    let (names, name) = path.strip_prefix("sync.").map_or((LEGACY, path), |name| (LEGACY_SYNC, name));
    let is_legacy = names.split(' ').any(|known| known == name);
    is_legacy.then_some(Hint("this is the format before vcluster 0.20; run `vcluster convert config` first"))
}

impl Rule {
    pub fn apply(self, value: &Value, to: &mut Converted) -> Outcome {
        let written = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match self {
            Cluster(field) => to.cluster.set(field, value.clone()),
            Class(field) => to.class.set(field, value.clone()),
            With(convert) => return convert(value, to),
            Always if written == "false" => return Err("Sublet always does this"),
            Only(usual, hint) if written != usual => return Err(hint),
            Hint(hint) => return Err(hint),
            Given | Always | Only(..) | Ignored | Later => {}
        }
        Ok(())
    }
}

/// Removes the settings that others make void, and adds those that they imply.
pub fn before(settings: &mut Value, to: &mut Converted) {
    // Switching on either of these switches on both, unless the other says no.
    let bounds = [LIMIT_RANGE, "policies.resourceQuota"];
    if bounds.iter().any(|path| is_on(settings.at(path))) {
        to.list("policies", "vcluster's default quota is not carried over; see the class's workloads.quota");
        default_amounts(settings, to);
    } else {
        for path in bounds {
            settings.unset(path);
        }
    }
    // With a separate etcd or database, the control plane's own PVC says nothing about the tenant's data.
    let stores = ["etcd.deploy", "etcd.external", "database.external"];
    let is_elsewhere = stores.iter().any(|store| settings.is(&format!("controlPlane.backingStore.{store}.enabled")));
    if is_elsewhere && settings.unset(VOLUME).is_some() {
        to.list(VOLUME, "only etcd has a PVC");
    }
}

/// A quota on CPU or memory refuses each pod that sets none. vcluster's LimitRange gives such a pod these amounts.
fn default_amounts(settings: &mut Value, to: &mut Converted) {
    if !is_off(settings.at(LIMIT_RANGE)) {
        let mut range = json!({
            "default": {"cpu": "1", "memory": "512Mi", "ephemeral-storage": "8Gi"},
            "defaultRequest": {"cpu": "100m", "memory": "128Mi", "ephemeral-storage": "3Gi"},
        });
        if settings.has(LIMIT_RANGE) {
            merge(&mut range, settings.at(LIMIT_RANGE));
        }
        settings.set(LIMIT_RANGE, range);
    } else if settings
        .entries("policies.resourceQuota.quota")
        .any(|(name, _)| name.ends_with("cpu") || name.ends_with("memory"))
    {
        to.list(LIMIT_RANGE, "it is off, so the quota refuses each pod that lacks a request or limit that it counts");
    }
}

/// What depends on several settings.
pub fn after(settings: &Value, to: &mut Converted) {
    access::address(settings, to);
    day_two::fit_store(to);
    // With no version it would get the host's, which may be many minor versions further.
    if to.unmatched.iter().any(|(_, hint)| *hint == TOO_OLD) {
        to.cluster.set("version", format!("1.{OLDEST_MINOR}"));
    }
    match (to.cluster.is("nodes.writeBack"), to.cluster.at("nodes.selector").clone()) {
        (false, _) => {}
        (true, Value::Null) => {
            to.cluster.unset("nodes.writeBack");
            to.list(WRITE_BACK, "nodes.writeBack needs a selector of dedicated nodes");
        }
        (true, pool) => to.class.set("nodes", json!({"selector": pool, "allowWriteBack": true})),
    }
}

fn version(tag: &Value, to: &mut Converted) -> Outcome {
    // YAML makes a number of an unquoted minor version.
    let written = tag.as_str().map_or_else(|| tag.to_string(), str::to_owned);
    let version = written.trim_start_matches('v').split(['-', '+']).next().unwrap_or_default();
    match version.split('.').map(|part| part.parse::<u32>().ok()).collect::<Vec<_>>()[..] {
        [Some(1), Some(OLDEST_MINOR..)] | [Some(1), Some(OLDEST_MINOR..), Some(_)] => {
            to.cluster.set("version", version);
        }
        [Some(1), Some(_)] | [Some(1), Some(_), Some(_)] => return Err(TOO_OLD),
        _ => return Err("version takes a version such as 1.36 or 1.36.8"),
    }
    Ok(())
}

fn switch(value: &Value) -> Result<bool, &'static str> {
    value.as_bool().or(value.text("").parse().ok()).ok_or(MISFIT)
}

pub fn is_on(section: &Value) -> bool {
    switch(&section["enabled"]) == Ok(true)
}

pub fn is_off(section: &Value) -> bool {
    switch(&section["enabled"]) == Ok(false)
}

fn volume(enabled: &Value, to: &mut Converted) -> Outcome {
    if enabled != "auto" && !switch(enabled)? {
        to.cluster.set("controlPlane.storage.ephemeral", true);
    }
    Ok(())
}

pub fn feature_gates(flags: &Value, to: &mut Converted) -> Outcome {
    for flag in flags.as_array().ok_or(MISFIT)?.iter().map(|flag| flag.text("")) {
        let (name, gates) = flag.split_once('=').unwrap_or((flag, ""));
        if name != "--feature-gates" {
            // A word that is no flag is the value of the one before.
            let listed = name.starts_with('-').then(|| format!("extraArgs {}", name.split(' ').next().unwrap_or(name)));
            to.unmatched.extend(listed.map(|flag| (flag, "Sublet sets its programs' flags itself")));
            continue;
        }
        for gate in gates.split(',') {
            let (gate, state) = gate.trim().split_once('=').ok_or(MISFIT)?;
            to.cluster.map_mut("controlPlane.featureGates").insert(gate.into(), switch(&state.into())?.into());
        }
    }
    Ok(())
}

/// YAML makes a boolean or a number of an unquoted label.
fn selector(labels: &Value) -> Result<Value, &'static str> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let labels: Value =
        labels.as_object().ok_or(MISFIT)?.iter().map(|(key, value)| (key.clone(), text(value))).collect();
    Ok(json!({"matchLabels": labels}))
}

fn control_plane_nodes(labels: &Value, to: &mut Converted) -> Outcome {
    to.cluster.set("controlPlane.nodeSelector", selector(labels)?);
    Ok(())
}

fn nodes(labels: &Value, to: &mut Converted) -> Outcome {
    to.cluster.set("nodes.selector", selector(labels)?);
    to.cluster.set("nodes.show", "All");
    Ok(())
}

fn all_nodes(all: &Value, to: &mut Converted) -> Outcome {
    if switch(all)? {
        to.cluster.set("nodes.show", "All");
    }
    Ok(())
}

fn write_back(wanted: &Value, to: &mut Converted) -> Outcome {
    if switch(wanted)? {
        to.cluster.set("nodes.writeBack", true);
    }
    Ok(())
}

/// Off is vcluster's default, and too little reason to take a tenant's isolation away.
fn isolation(enabled: &Value, _: &mut Converted) -> Outcome {
    if switch(enabled)? { Ok(()) } else { Err("tenants are isolated unless the class sets network.unisolated") }
}

/// Each is `*`, or `key=value:effect` with the last two parts optional.
fn tolerations(written: &Value, to: &mut Converted) -> Outcome {
    for entry in written.as_array().ok_or(MISFIT)? {
        let text = entry.as_str().ok_or(MISFIT)?;
        let (taint, effect) = text.split_once(':').map_or((text, None), |(taint, effect)| (taint, Some(effect)));
        let toleration = match taint.split_once('=') {
            Some((key, value)) => json!({"key": key, "value": value, "effect": effect}),
            None if text == "*" => json!({"operator": "Exists"}),
            None => json!({"key": taint, "operator": effect.map(|_| "Exists"), "effect": effect}),
        };
        to.class.push("workloads.tolerations", without_nulls(toleration));
    }
    Ok(())
}

fn gateways(mappings: &Value, to: &mut Converted) -> Outcome {
    for (on_host, in_tenant) in mappings.as_object().ok_or(MISFIT)? {
        let named = on_host.split_once('/').filter(|(namespace, name)| !namespace.is_empty() && !name.contains('*'));
        let (namespace, name) = named.ok_or("list each Gateway in the class's network.gateways")?;
        to.class.push("network.gateways", json!({"namespace": namespace, "name": name}));
        if in_tenant != on_host {
            to.unmatched.push((format!("the mapping of the Gateway {on_host}"), "routes name it as on the host"));
        }
    }
    Ok(())
}
