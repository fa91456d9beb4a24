//! Finds out which run of Helm a tenant needs next. The operator opens no chart, and dials no repository.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Request;
use http::header::ACCEPT;
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{CONFIG_MAP, Key, SECRET, escape};
use sublet_core::text::decode;
use sublet_crds::{BootstrapKind, Chart, ChartState, ChartStatus};
use sublet_runtime::api::{self, Api};

use super::manifests::{files, parse};
use super::sources::{failed, offered, resource_of};
use crate::apply::Applier;
use crate::charts::{self, ARCHIVE, CA, DIGEST, Entry, Inputs, PASSWORD, Record, Step, Survey, USERNAME, VALUES};

/// The records hold every manifest of their releases.
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
/// A Job gets its files in one Secret, beside its kubeconfig.
const MOST_BYTES: usize = 1_000_000;
const GZIP: [u8; 2] = [0x1f, 0x8b];
/// Hiding shorter values would garble a message, and give them away by the gaps.
const SHORTEST_SECRET: usize = 6;
/// The most values that are hidden, since each costs a pass over every message.
const MOST_SECRETS: usize = 1000;

pub struct Charts {
    pub entries: Vec<Entry>,
    /// The namespace of the class's ConfigMaps and Secrets.
    pub class_home: String,
    /// That of the tenant's own.
    pub home: String,
    /// Whether no Job of Helm runs.
    pub is_idle: bool,
}

fn invalid(why: String) -> Problem {
    Reason::InvalidChart.because(why)
}

impl Charts {
    /// With the survey comes what stops a chart that has its turn from being tried.
    pub async fn survey(&self, host: &Applier, tenant: &Api) -> Result<(Survey, Option<Problem>), Problem> {
        let (secrets, mut gone, mut obstacle) = (self.records(tenant).await?, Vec::new(), None);
        let blank = |Entry { status, .. }: &Entry| ChartStatus {
            state: ChartState::Pending,
            failures: None,
            message: String::new(),
            ..status.clone()
        };
        let mut survey = Survey { statuses: self.entries.iter().map(blank).collect(), next: None };
        for index in charts::turns(&self.entries) {
            let (chart, status) = (&self.entries[index].chart, &mut survey.statuses[index]);
            let release = charts::release_of(status);
            let (record, has_turn) = (Record::newest(&secrets, &release), survey.next.is_none() && obstacle.is_none());
            status.revision = record.as_ref().map(Record::revision);
            let read = match chart {
                Some(chart) => self.inputs(host, chart, status).await,
                // A Job that runs may not have recorded its release yet.
                None if self.is_idle && (status.keep || !record.as_ref().is_some_and(Record::is_removable)) => {
                    gone.push(index);
                    continue;
                }
                None if status.keep => continue,
                None => Ok(Inputs::default()),
            };
            match read {
                Err(Problem { reason, message }) => {
                    let named = Problem { reason, message: format!("the release {release}: {message}") };
                    (status.state, status.message) = (ChartState::Failed, message);
                    obstacle = obstacle.or(has_turn.then_some(named));
                }
                Ok(inputs) if chart.is_some() && record.as_ref().is_some_and(|one| one.is_deployed(&inputs.digest)) => {
                    status.state = ChartState::Installed;
                }
                Ok(inputs) if has_turn => {
                    let mut revision = status.revision.unwrap_or_default().saturating_add(1);
                    let is_in_the_way = |one: &Record<'_>| self.is_idle && one.is_abandoned(Timestamp::now());
                    if let Some(Record(secret)) = record.filter(|one| chart.is_some() && is_in_the_way(one)) {
                        let cleared = clear(tenant, &secrets, secret, &release).await;
                        revision = cleared.map_err(|error| failed(&format!("the release {release}: {error}")))?;
                    }
                    let settings = chart.as_ref().map(|chart| (chart.timeout_seconds, chart.skip_wait));
                    let id = hash(&[&release.to_string(), &inputs.digest, &inputs.login, &format!("{settings:?}")]);
                    survey.next = Some(Step { id, index, release, revision, chart: chart.clone(), inputs });
                }
                Ok(_) => {}
            }
        }
        survey.forget(&gone);
        Ok((survey, obstacle))
    }

    async fn records(&self, tenant: &Api) -> Result<Vec<Value>, Problem> {
        let names: BTreeSet<_> = self.entries.iter().map(|entry| entry.status.name.as_str()).collect();
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let selector = format!("owner=helm,name in ({})", Vec::from_iter(names).join(","));
        let path = format!("{}?labelSelector={}", SECRET.path(""), escape(&selector));
        let list = tenant.exchange(Request::get(path).header(ACCEPT, ONLY_METADATA).body(Vec::new())).await;
        Ok(list.map_err(|error| failed(&format!("Helm's releases cannot be listed: {error}")))?.items("items").to_vec())
    }

    async fn inputs(&self, host: &Applier, chart: &Chart, status: &ChartStatus) -> Result<Inputs, Problem> {
        let is_twin = |other: &Entry| {
            other.status.from_class && other.status.name == status.name && other.status.namespace == status.namespace
        };
        if !status.from_class && self.entries.iter().any(is_twin) {
            return Err(invalid("the class imposes a release of this name, and a tenant cannot replace it".into()));
        }
        let (home, mut inputs) = (if status.from_class { &self.class_home } else { &self.home }, Inputs::default());
        if let Some(name) = &chart.config_map_name {
            let mut all = files(&offered(host, &CONFIG_MAP.at(home, name)).await?).into_values();
            let archive = all.next().filter(|first| first.starts_with(&GZIP) && all.next().is_none());
            let why = || invalid(format!("the ConfigMap {name} must have one entry, a file from `helm package`"));
            inputs.files.insert(ARCHIVE.into(), archive.ok_or_else(why)?);
        }
        for (index, source) in chart.values_from.iter().enumerate() {
            let (address, key) = (resource_of(source.kind).at(home, &source.name), source.key.as_deref());
            let (key, is_secret) = (key.unwrap_or("values.yaml"), source.kind == BootstrapKind::Secret);
            let file = files(&offered(host, &address).await?).remove(key);
            let file = file.ok_or_else(|| invalid(format!("{address} has no entry {key}")))?;
            // A megabyte of YAML would hold up every reconcile.
            let read = tokio::task::spawn_blocking(move || values(&file, is_secret)).await;
            let read = read.map_err(|error| failed(&error))?;
            let (text, secrets) = read.map_err(|why| invalid(format!("{address}, entry {key}: {why}")))?;
            inputs.files.insert(format!("{VALUES}{index}"), text.into_bytes());
            inputs.secrets.extend(secrets);
        }
        let inline = json!(chart.values).to_string();
        inputs.files.insert(format!("{VALUES}{}", chart.values_from.len()), inline.into_bytes());
        let origin = json!([chart.repository, chart.chart.as_ref().unwrap_or(&chart.name), chart.version]).to_string();
        let contents: Vec<_> = inputs.files.values().map(|file| BASE64_STANDARD.encode(file)).collect();
        inputs.digest = hash(&[&origin, &contents.join(" ")]);
        if let Some(name) = &chart.secret_name {
            add_login(&mut inputs, &offered(host, &SECRET.at(home, name)).await?)?;
        }
        inputs.login.push_str(if chart.plain_http { " plain" } else { "" });
        inputs.secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let size: usize = inputs.files.values().map(Vec::len).sum();
        if size > MOST_BYTES {
            return Err(invalid(format!("its archive and values have {size} bytes, and the limit is {MOST_BYTES}")));
        }
        Ok(inputs)
    }
}

/// Deletes the record of a run that was killed, and returns the next revision. Helm then goes on from the one before,
/// and adopts what the killed run has created.
async fn clear(tenant: &Api, secrets: &[Value], killed: &Value, release: &Key) -> api::Result<u32> {
    let others: Vec<_> = secrets.iter().filter(|other| *other != killed).cloned().collect();
    let before = Record::newest(&others, release);
    if let Some(Record(secret)) = &before {
        // Its objects may have been changed since, so it must not pass for installed.
        tenant.merge(&SECRET.of(secret), &json!({"metadata": {"labels": {DIGEST: "interrupted"}}})).await?;
    }
    tenant.delete(&SECRET.of(killed), killed.uid(), None).await?;
    Ok(before.map_or(1, |before| before.revision().saturating_add(1)))
}

fn add_login(inputs: &mut Inputs, secret: &Value) -> Result<(), Problem> {
    let mut login = files(secret);
    login.retain(|name, _| [USERNAME, PASSWORD, CA].contains(&name.as_str()));
    if login.is_empty() || login.contains_key(USERNAME) != login.contains_key(PASSWORD) {
        let name = secret.name();
        return Err(invalid(format!("the Secret {name} must have {USERNAME} and {PASSWORD}, or {CA}, or all three")));
    }
    // `--from-file` keeps the line end that an editor adds.
    for file in login.values_mut() {
        while file.pop_if(|last| b"\r\n".contains(last)).is_some() {}
    }
    let password = login.get(PASSWORD).map(|password| String::from_utf8_lossy(password).into_owned());
    inputs.secrets.extend(password.filter(|password| password.len() >= SHORTEST_SECRET));
    inputs.login = format!("{} {}", secret.uid(), secret.text("metadata.resourceVersion"));
    inputs.files.extend(login);
    Ok(())
}

/// A file of values as UTF-8, and if it is a Secret's, the strings in it as a template may write them.
fn values(file: &[u8], is_secret: bool) -> Result<(String, Vec<String>), String> {
    let documents = parse(file, is_secret)?;
    if documents.iter().any(|document| !document.is_object() && !document.is_null()) {
        return Err("it is not a mapping of values".into());
    }
    let (mut rest, mut secrets) = (if is_secret { documents } else { Vec::new() }, Vec::new());
    while let Some(value) = rest.pop().filter(|_| secrets.len() < MOST_SECRETS) {
        let text = match value {
            Value::Object(fields) => {
                rest.extend(fields.into_values());
                continue;
            }
            Value::Array(items) => {
                rest.extend(items);
                continue;
            }
            Value::String(text) => text,
            other => other.to_string(),
        };
        if text.len() >= SHORTEST_SECRET {
            let quoted = json!(text).to_string();
            secrets.extend([BASE64_STANDARD.encode(&text), quoted[1..quoted.len() - 1].to_owned(), text]);
        }
    }
    Ok((decode(file).unwrap_or_default(), secrets))
}
