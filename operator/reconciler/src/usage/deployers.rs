//! What the objects of Flux and Argo CD say that they have failed to apply.
//!
//! A tool's polling and its attempt at a new commit both begin with reads, so the tenant's API cannot tell them apart.

use std::time::Duration;

use jiff::SignedDuration;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{Address, Key, Resource};

use super::signals::Deployer;

pub const KUSTOMIZATION: Resource = Resource::new("kustomize.toolkit.fluxcd.io/v1", "Kustomization", "kustomizations");
pub const HELM_RELEASE: Resource = Resource::new("helm.toolkit.fluxcd.io/v2", "HelmRelease", "helmreleases");
pub const APPLICATION: Resource = Resource::new("argoproj.io/v1alpha1", "Application", "applications");
pub const SOURCES: [Resource; 4] = [
    Resource::new("source.toolkit.fluxcd.io/v1", "GitRepository", "gitrepositories"),
    Resource::new("source.toolkit.fluxcd.io/v1", "OCIRepository", "ocirepositories"),
    Resource::new("source.toolkit.fluxcd.io/v1", "Bucket", "buckets"),
    Resource::new("source.toolkit.fluxcd.io/v1", "HelmChart", "helmcharts"),
];
/// Argo CD's Git webhook sets it, and the controller removes it at once.
pub const REFRESH: &str = "argocd.argoproj.io/refresh";

/// helm-controller's longest backoff, which failed polls of a sleeping tenant soon reach.
const HELM_RETRY: Duration = Duration::from_mins(15);
/// Argo CD polls every three minutes, and backs off for no longer.
const ARGOCD_RETRY: Duration = Duration::from_mins(3);
const LONGEST_RETRY: Duration = Duration::from_hours(24);
const KUBECONFIG: &str = "spec.kubeConfig.secretRef.name";

/// Reads another of the watched objects.
pub type Get<'a> = &'a dyn Fn(&Address) -> Option<Value>;

pub fn trim_source(source: &mut Value) {
    *source = source.pick(&["metadata.name", "metadata.namespace", "status.artifact.revision"]);
}

/// Nothing is kept that changes with each poll, nor anything of an object that deploys into the host.
pub fn trim_flux(object: &mut Value) {
    let mut kept = object.pick(&["metadata.name", "metadata.namespace"]);
    if object.has(KUBECONFIG) {
        let ready = object.condition("Ready").map(|ready| ready.pick(&["type", "status", "reason"]));
        let brief = |entry: &Value| {
            entry.pick(&["digest", "lastReconciledStatus", "chartVersion", "ociDigest", "configDigest"])
        };
        let history: Value = object.items("status.history").iter().map(brief).collect();
        let built = object.items("status.history").first().map(|latest| latest.at("metadata.revision").clone());
        kept = object.pick(&[
            "metadata.name",
            "metadata.namespace",
            "metadata.uid",
            "metadata.generation",
            "metadata.deletionTimestamp",
            "spec.dependsOn",
            "spec.interval",
            "spec.kubeConfig.secretRef.name",
            "spec.retryInterval",
            "spec.sourceRef",
            "spec.suspend",
            "status.helmChart",
            "status.lastAppliedRevision",
            "status.lastAttemptedConfigDigest",
            "status.lastAttemptedRevision",
            "status.lastAttemptedRevisionDigest",
            "status.observedGeneration",
        ]);
        kept.set("status.conditions", json!([ready]));
        kept.set("status.history", history);
        kept.set("builtRevision", built);
    }
    *object = kept;
}

/// Sources may hold whole files of Helm values, so only their hashes are kept.
pub fn trim_application(application: &mut Value) {
    let sources = |holder: &Value| match holder.items("sources") {
        [] => hash(&[&holder["source"].to_string()]),
        several => hash(&[&json!(several).to_string()]),
    };
    let (automated, operation) = (application.at("spec.syncPolicy.automated"), application.at("status.operationState"));
    let trimmed = json!({
        "metadata": application["metadata"].pick(&["name", "namespace", "uid"]),
        "destination": application.at("spec.destination"),
        "isAutomated": automated.is_object() && automated["enabled"] != false,
        "isPermitted": application.condition("InvalidSpecError").is_none(),
        "isRefreshed": application.annotation(REFRESH).is_some(),
        "sync": application.at("status.sync.status"),
        "sources": sources(&application["spec"]),
        "syncedSources": sources(&operation["syncResult"]),
        "operation": operation.pick(&["phase", "startedAt", "operation.initiatedBy.automated"]),
        "revisions": operation.pick(&["operation.sync.revision", "operation.sync.revisions"]),
    });
    *application = trimmed;
}

/// The name of the VirtualCluster or claim whose Secret a Flux object uses. Flux looks for it in the object's namespace.
pub fn flux_target(object: &Value) -> Option<Key> {
    Some(Key::new(object.namespace(), object.text(KUBECONFIG).strip_suffix("-kubeconfig")?))
}

/// The VirtualCluster that an Application deploys into, by the server or the name in its cluster Secret.
pub fn argocd_target(application: &Value) -> Option<Key> {
    let cluster = match application.text("destination.server") {
        "" => application.text("destination.name"),
        server => server.strip_prefix("https://")?.trim_end_matches('/').strip_suffix(".svc")?,
    };
    let (name, namespace) = cluster.split_once('.')?;
    application.is("isPermitted").then(|| Key::new(namespace, name))
}

/// `None` if a Kustomization or `HelmRelease` has nothing left to apply.
pub fn of_flux(resource: Resource, object: &Value, get: Get<'_>) -> Option<Deployer> {
    let is_current = object.is_observed() && !object.is_terminating();
    if object.is("spec.suspend") || is_current && object.is_condition_true("Ready") {
        return None;
    }
    let attempted = object.text("status.lastAttemptedRevision");
    let unattempted = blocked_revision(resource, object, get).filter(|revision| revision != attempted);
    let (digest, values) =
        (object.text("status.lastAttemptedRevisionDigest"), object.text("status.lastAttemptedConfigDigest"));
    let (is_applied, retry) = if resource == HELM_RELEASE {
        let released = object.items("status.history").first();
        let released = released.map(|last| ["chartVersion", "ociDigest", "configDigest"].map(|field| last.text(field)));
        (released == Some([attempted, digest, values]), HELM_RETRY)
    } else {
        let retry = ["spec.retryInterval", "spec.interval"].map(|field| object.text(field).parse::<SignedDuration>());
        let retry = retry.into_iter().flatten().next().map_or(LONGEST_RETRY, SignedDuration::unsigned_abs);
        let is_applied = attempted == object.text("status.lastAppliedRevision") || builds_the_same(object);
        (is_applied, retry.clamp(Duration::from_secs(1), LONGEST_RETRY))
    };
    let has_failed = object.condition("Ready").is_some_and(|ready| ready["status"] == "False");
    let is_waiting = object.is_terminating() || has_failed && (!is_current || !is_applied || unattempted.is_some());
    let generation = format!("{} {}", object.at("metadata.generation"), object.is_terminating());
    let change = hash(&[object.uid(), &generation, unattempted.as_deref().unwrap_or(attempted), digest, values]);
    Some(Deployer { object: resource.of(object).to_string(), waiting: is_waiting.then_some(change), retry })
}

/// A commit to another path of the repository builds what was last applied, and nothing else has been tried since.
fn builds_the_same(kustomization: &Value) -> bool {
    let history = kustomization.items("status.history");
    let mut same = history.iter().take_while(|entry| entry["digest"] == history[0]["digest"]);
    kustomization["builtRevision"] == *kustomization.at("status.lastAttemptedRevision")
        && same.any(|entry| entry["lastReconciledStatus"] == "ReconciliationSucceeded")
}

/// The source's revision, if the object waits for another that deploys into the same tenant. That one fails its polls
/// while the tenant sleeps, so Flux never attempts the revision.
fn blocked_revision(resource: Resource, object: &Value, get: Get<'_>) -> Option<String> {
    object.condition("Ready").filter(|ready| ready["reason"] == "DependencyNotReady")?;
    let key = |reference: &Value| {
        Key::new(reference["namespace"].as_str().unwrap_or(object.namespace()), reference.text("name"))
    };
    let mut dependencies = object.items("spec.dependsOn").iter().filter_map(|other| get(&resource.keyed(&key(other))));
    dependencies.find(|other| flux_target(other) == flux_target(object))?;
    let source = if let Some((namespace, name)) = object.text("status.helmChart").split_once('/') {
        SOURCES[3].at(namespace, name)
    } else {
        let reference = object.at("spec.sourceRef");
        SOURCES.into_iter().find(|source| reference["kind"] == source.kind)?.keyed(&key(reference))
    };
    get(&source)?.at("status.artifact.revision").as_str().map(str::to_owned)
}

/// Once its cache of a cluster has expired, Argo CD renders nothing for one that it cannot reach, and so records no new
/// revision. Only an edit of the sources, or a `refresh` that was asked for meanwhile, then tells of a commit.
pub fn of_argocd(application: &Value, refresh: Option<&str>) -> Deployer {
    let (sync, sources, operation) = (application.text("sync"), application.text("sources"), &application["operation"]);
    let is_blind = sync == "Unknown" && application.is("isAutomated");
    let change = if is_blind && (refresh.is_some() || sources != application.text("syncedSources")) {
        Some(refresh.unwrap_or_default().to_owned())
    } else if sync == "Synced" || ["", "Succeeded"].contains(&operation.text("phase")) {
        None
    } else if operation.is("operation.initiatedBy.automated") {
        Some(application["revisions"].to_string())
    } else {
        Some(operation["startedAt"].to_string())
    };
    // One with nothing to apply is still listed, so that its last change is remembered when it is next Unknown.
    Deployer {
        object: APPLICATION.of(application).to_string(),
        retry: if change.is_some() || sync == "OutOfSync" { ARGOCD_RETRY } else { Duration::ZERO },
        waiting: change.map(|change| hash(&[application.uid(), sources, &change])),
    }
}
