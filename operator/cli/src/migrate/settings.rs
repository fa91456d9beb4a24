//! The VirtualCluster and the class for a source, from its settings.

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use miniz_oxide::inflate::decompress_to_vec_with_limit;
use serde_json::{Value, json};
use sublet_core::json::{Json, merge, without_nulls};
use sublet_core::names::hash;
use sublet_core::resource::{CLASS, Key, SECRET, SERVICE};
use sublet_core::settings::{CLUSTER_DOMAIN, OLDEST_MINOR};
use sublet_crds::DEFAULT_CLASS;
use sublet_runtime::api::{Api, Filter};

use super::Options;
use super::inventory::Item;
use crate::convert::{self, Converted};

/// Gzip's, with no optional field, as Go writes it.
const GZIP_HEADER: usize = 10;
const RELEASE_LIMIT: usize = 64 << 20;
const SANS: &str = "spec.controlPlane.certSANs";

pub struct Target {
    pub cluster: Value,
    /// The spec of its class.
    pub class: Value,
    pub prerequisites: Vec<Item>,
    /// What the settings ask of the class, unless that is nothing.
    pub asked: Option<Value>,
    /// The code with which the admin agrees to a new class. The settings are the team's, and may change after the plan.
    pub grant: Option<String>,
    pub unmatched: Vec<String>,
}

pub fn release_values(secret: &Value) -> Result<Value> {
    let zipped = BASE64_STANDARD.decode(BASE64_STANDARD.decode(secret.text("data.release"))?)?;
    ensure!(zipped.starts_with(&[0x1f, 0x8b, 8, 0]), "it is not in Helm's format");
    let text = decompress_to_vec_with_limit(zipped.get(GZIP_HEADER..).unwrap_or_default(), RELEASE_LIMIT);
    let release: Value = serde_json::from_slice(&text.map_err(|error| anyhow!("{error}"))?)?;
    Ok(if release["config"].is_object() { release["config"].clone() } else { json!({}) })
}

/// Helm's release has only what was chosen. vcluster's own Secret has every default too.
pub async fn read(host: &Api, vcluster: Option<&Key>, options: &Options) -> Result<Value> {
    if let Some(file) = &options.values {
        return convert::read(file).with_context(|| format!("cannot read {}", file.display()));
    }
    let Some(Key { namespace, name }) = vcluster else { return Ok(json!({})) };
    let labels = format!("owner=helm,name={name},status=deployed");
    if let Some(release) = host.list(SECRET, namespace, Filter::labels(&labels)).await?.last() {
        return release_values(release).with_context(|| format!("cannot read {}; give --values", SECRET.of(release)));
    }
    let address = SECRET.at(namespace, &format!("vc-config-{name}"));
    let secret =
        host.get(&address).await?.with_context(|| format!("there is no Helm release or {address}; give --values"))?;
    let text = BASE64_STANDARD.decode(secret["data"]["config.yaml"].text(""))?;
    convert::parse(&text).with_context(|| format!("cannot read {address}; give --values"))
}

/// The names at which clients reach the vcluster's Service.
async fn addresses(host: &Api, vcluster: &Key) -> Result<Vec<String>> {
    let Some(service) = host.get(&SERVICE.keyed(vcluster)).await? else { return Ok(Vec::new()) };
    let short = format!("{}.{}", vcluster.name, vcluster.namespace);
    let mut names = vec![vcluster.name.clone(), format!("{short}.svc"), format!("{short}.svc.{CLUSTER_DOMAIN}"), short];
    for path in ["spec.clusterIPs[]", "status.loadBalancer.ingress[].ip", "status.loadBalancer.ingress[].hostname"] {
        names.extend(service.each(path).into_iter().map(|name| name.text("").to_owned()).filter(|name| name != "None"));
    }
    Ok(names)
}

/// The tenant's hostname behind an Ingress or a route. If the certificate has it already, the start restarts nothing.
fn routed_hostname(cluster: &Value, class: &Value) -> Option<String> {
    let key = Key::of(cluster);
    let in_domain = || Some(format!("{}.{}.{}", key.name, key.namespace, class.at("expose.domain").as_str()?));
    let hostname = class.at("expose.hostnames")[key.to_string()].as_str().map(str::to_owned).or_else(in_domain);
    hostname.filter(|_| !matches!(cluster.text("spec.expose.type"), "" | "NodePort" | "LoadBalancer"))
}

pub async fn target(
    host: &Api,
    key: &Key,
    vcluster: Option<&Key>,
    settings: Value,
    minor: u32,
    options: &Options,
) -> Result<Target> {
    let mut converted = Converted::of(key.clone(), settings);
    converted.cluster.set("version", format!("1.{}", minor.max(OLDEST_MINOR)));
    if vcluster.is_none() && options.values.is_none() {
        converted.cluster.unset("nodes");
    }
    let mut objects = converted.objects().into_iter();
    let (own_class, mut cluster) = objects.next().zip(objects.next()).context("the settings give no VirtualCluster")?;
    let mut prerequisites: Vec<_> = objects.map(|secret| Item::new(SECRET, secret)).collect();

    let name = options.class.as_deref().unwrap_or(DEFAULT_CLASS);
    let base = host.get(&CLASS.at("", name)).await.map_err(crate::host::explained)?;
    let mut class = base.with_context(|| format!("the host has no VirtualClusterClass {name}"))?["spec"].take();
    let asked = (converted.class != json!({})).then_some(converted.class);
    let grant = asked.as_ref().filter(|_| options.class.is_none()).map(|asked| hash(&[&asked.to_string()]));
    if grant.is_some() {
        merge(&mut class, &own_class["spec"]);
        prerequisites.insert(0, Item::new(CLASS, CLASS.of(&own_class).object(json!({"spec": class}))));
    } else {
        cluster.set("spec.className", name);
    }
    for (field, value) in &options.set {
        ensure!(!["className", "paused"].contains(&field.as_str()), "--set cannot change {field}");
        cluster.set(&format!("spec.{field}"), value.clone());
    }
    let mut names = if let Some(vcluster) = vcluster { addresses(host, vcluster).await? } else { Vec::new() };
    names.extend(routed_hostname(&cluster, &class));
    for name in names {
        if !cluster.texts(SANS).any(|known| known == name) {
            cluster.push(SANS, name.into());
        }
    }
    let unmatched = converted.unmatched.iter().map(|(path, hint)| format!("the setting {path}: {hint}")).collect();
    Ok(Target { cluster: without_nulls(cluster), class, prerequisites, asked, grant, unmatched })
}
