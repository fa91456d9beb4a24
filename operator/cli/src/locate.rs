//! `sublet locate`. It reads only the host.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::{ROUTES, TLS_ROUTE};
use sublet_core::names::{self, HostName, TenantId};
use sublet_core::resource::{self as kinds, Key, Resource};
use sublet_core::sync::copy::{is_copy, original_key};
use sublet_runtime::api::Filter;

use crate::host::Host;
use crate::output::{self, row};

/// The kinds that have copies, and their short names.
const KINDS: [(Resource, &str); 15] = [
    (kinds::POD, "po"),
    (kinds::SERVICE, "svc"),
    (kinds::CONFIG_MAP, "cm"),
    (kinds::SECRET, "secret"),
    (kinds::PVC, "pvc"),
    (kinds::PDB, "pdb"),
    (kinds::INGRESS, "ing"),
    (kinds::NETWORK_POLICY, "netpol"),
    (kinds::ENDPOINT_SLICE, "endpointslice"),
    (kinds::RESOURCE_CLAIM, "resourceclaim"),
    (kinds::POD_GROUP, "podgroup"),
    (ROUTES[0], "httproute"),
    (ROUTES[1], "grpcroute"),
    (TLS_ROUTE, "tlsroute"),
    (Resource::new("snapshot.storage.k8s.io/v1", "VolumeSnapshot", "volumesnapshots"), "vs"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// The object's kind, such as pod, svc or pvc
    #[arg(value_parser = kind)]
    kind: Resource,
    /// The object, as NAME or NAMESPACE/NAME: the host's, or with --in the tenant's
    object: String,
    /// The tenant that has the object
    #[arg(long = "in", value_name = "TENANT", add = crate::completions::tenants())]
    tenant: Option<String>,
    /// Looks for the copy in every host namespace
    #[arg(short = 'A', long, conflicts_with = "tenant")]
    all_namespaces: bool,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"])]
    output: Option<String>,
}

fn kind(word: &str) -> Result<Resource, String> {
    let is_named = |name: &str| name.eq_ignore_ascii_case(word);
    let found = KINDS.into_iter().find(|(kind, short)| is_named(kind.kind) || is_named(kind.plural) || is_named(short));
    let all = || KINDS.map(|(kind, _)| kind.plural).join(", ");
    found.map(|(kind, _)| kind).ok_or_else(|| format!("these kinds have copies on the host: {}", all()))
}

fn key(object: &str, namespace: &str) -> Key {
    let (namespace, name) = object.split_once('/').unwrap_or((namespace, object));
    Key::new(namespace, name)
}

fn place(kind: Resource, cluster: &Key, original: &Key) -> Value {
    json!({
        "kind": kind.kind,
        "cluster": cluster.to_string(),
        "tenant": {"namespace": original.namespace, "name": original.name},
        "host": {"namespace": TenantId::of(cluster), "name": HostName::of(original)},
    })
}

async fn to_host(host: &Host, tenant: &str, kind: Resource, original: &Key) -> Result<Value> {
    let cluster = Key::of(&host.cluster(tenant).await?);
    let address = kind.at(TenantId::of(&cluster).as_str(), HostName::of(original).as_str());
    match host.api.get(&address).await {
        Ok(Some(_)) => {}
        Ok(None) => bail!("the host has no copy of {} {original}; it would be {}", kind.kind, address.key),
        Err(error) if error.code() == Some(403) => output::note("You may not read the copy, so it may not exist."),
        Err(error) => return Err(error.into()),
    }
    Ok(place(kind, &cluster, original))
}

/// Anyone can annotate a namespace of their own, but its name proves whose it is.
fn owner(namespace: &Value) -> Option<Key> {
    let cluster = key(namespace.annotation(names::CLUSTER)?, "");
    (TenantId::of(&cluster).as_str() == namespace.name()).then_some(cluster)
}

async fn to_tenant(host: &Host, kind: Resource, wanted: &Key) -> Result<Vec<Value>> {
    let fields = format!("metadata.name={}", wanted.name);
    let objects = host.api.list(kind, &wanted.namespace, Filter::fields(&fields)).await?;
    ensure!(!objects.is_empty(), "the host has no {} {wanted}; for an object of a tenant, add --in TENANT", kind.kind);
    let mut places = Vec::new();
    for copy in objects.iter().filter(|object| is_copy(kind, object)) {
        let namespace = host.api.get(&kinds::NAMESPACE.at("", copy.namespace())).await?;
        let origin = namespace.as_ref().and_then(owner).zip(original_key(copy));
        places.extend(origin.map(|(cluster, original)| place(kind, &cluster, &original)));
    }
    Some(places)
        .filter(|places| !places.is_empty())
        .with_context(|| format!("{} {wanted} is no tenant's copy", kind.kind))
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let (mut kind, object) = (arguments.kind, &arguments.object);
    if kind == TLS_ROUTE
        && host
            .api
            .get_path(&format!("{}?limit=1", kind.path(&host.namespace)))
            .await
            .is_err_and(|error| error.code() == Some(404))
    {
        kind = ROUTES[2];
    }
    let places = if let Some(tenant) = &arguments.tenant {
        vec![to_host(host, tenant, kind, &key(object, "default")).await?]
    } else {
        to_tenant(host, kind, &key(object, if arguments.all_namespaces { "" } else { host.namespace.as_str() })).await?
    };
    let fields = ["cluster", "tenant.namespace", "tenant.name", "host.namespace", "host.name"];
    let mut rows = vec![row(&["TENANT", "NAMESPACE", "NAME", "HOST-NAMESPACE", "HOST-NAME"])];
    rows.extend(places.iter().map(|place| row(&fields.map(|field| place.text(field)))));
    output::show(arguments.output.as_deref(), &json!(places), || output::table(&rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_are_named_as_for_kubectl() {
        assert!(
            ["pvc", "PersistentVolumeClaim", "persistentvolumeclaims"].iter().all(|word| kind(word) == Ok(kinds::PVC))
        );
        assert!(kind("deployment").unwrap_err().contains("pods"));
    }

    #[test]
    fn a_namespace_cannot_claim_to_be_a_tenants() {
        let cluster = Key::new("team", "dev");
        let named = |name: &str| json!({"metadata": {"name": name, "annotations": {names::CLUSTER: "team/dev"}}});
        assert_eq!(owner(&named("mine")), None);
        assert_eq!(owner(&named(TenantId::of(&cluster).as_str())), Some(cluster));
    }
}
