//! `sublet create`.

use std::time::Duration;

use anyhow::{Result, bail};
use http::Method;
use serde_json::{Value, json};
use sublet_core::json::{Json, without_nulls};
use sublet_core::reason::Reason;
use sublet_core::resource::{NAMESPACE, VIRTUAL_CLUSTER};
use sublet_crds::BOOTSTRAPPED;

use crate::host::{Flags, Host, explained};
use crate::wait::{self, Step, Timeout};
use crate::{advice, output, status};

/// A repository may fail once or twice, and a chart that fails this often needs a person.
const ATTEMPTS: i64 = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// The tenant's name
    name: String,
    /// Its VirtualClusterClass. Default: default
    #[arg(long)]
    class: Option<String>,
    /// Its Kubernetes version, such as 1.36 or 1.36.8. Default: the class's
    #[arg(long)]
    version: Option<String>,
    /// Uses no PVC, so the tenant starts empty whenever its control plane restarts
    #[arg(long, conflicts_with_all = ["storage_size", "storage_class", "sleep_after"])]
    ephemeral: bool,
    /// The size of etcd's PVC. Default: 10Gi
    #[arg(long, value_name = "SIZE")]
    storage_size: Option<String>,
    /// The host's StorageClass for that PVC
    #[arg(long, value_name = "NAME")]
    storage_class: Option<String>,
    /// The host nodes that it uses, as a label selector
    #[arg(long, value_name = "SELECTOR")]
    nodes: Option<String>,
    /// The replicas of its control plane. Default: 1
    #[arg(long, value_parser = ["1", "3"])]
    replicas: Option<String>,
    /// Opens its API to clients outside the host, if the class allows it
    #[arg(long, value_name = "TYPE", value_parser = ["NodePort", "LoadBalancer", "Ingress", "TLSRoute", "Route"])]
    expose: Option<String>,
    /// Puts it to sleep after this long with no request, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = wait::duration)]
    sleep_after: Option<Duration>,
    /// Deletes it, with its data, this long after its creation, such as 8h
    #[arg(long, value_name = "DURATION", value_parser = wait::duration)]
    ttl: Option<Duration>,
    /// Any other field of the spec, such as nodes.show=InUse. The value is YAML
    #[arg(long, value_name = "FIELD=VALUE", value_parser = setting)]
    set: Vec<(String, Value)>,
    /// Creates the host's namespace if it is missing
    #[arg(long)]
    create_namespace: bool,
    /// Prints the VirtualCluster and creates nothing. With =server, the host checks it first
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "client")]
    #[arg(value_parser = ["client", "server"])]
    dry_run: Option<String>,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"])]
    output: Option<String>,
    #[command(flatten)]
    timeout: Timeout,
}

pub fn setting(text: &str) -> Result<(String, Value), String> {
    let (field, value) = text.split_once('=').ok_or("use the form FIELD=VALUE")?;
    let field = field.strip_prefix("spec.").unwrap_or(field);
    if field.split('.').any(str::is_empty) {
        return Err("name a field, such as nodes.show".into());
    }
    // YAML would take a selector that starts with `!` for a tag, and a version such as 1.34 for a number.
    let is_text = value.starts_with('!') || field == "version" && value.parse::<f64>().is_ok();
    let value = if is_text { Ok(Value::from(value)) } else { serde_saphyr::from_str::<Value>(value) };
    Ok((field.to_owned(), value.map_err(|error| error.to_string())?))
}

fn manifest(namespace: &str, arguments: &Arguments) -> Value {
    let flags = [
        ("className", json!(arguments.class)),
        ("version", json!(arguments.version)),
        ("controlPlane.storage.ephemeral", json!(arguments.ephemeral.then_some(true))),
        ("controlPlane.storage.size", json!(arguments.storage_size)),
        ("controlPlane.storage.storageClassName", json!(arguments.storage_class)),
        ("nodes.selector", json!(arguments.nodes)),
        ("controlPlane.replicas", json!(arguments.replicas.as_ref().and_then(|count| count.parse::<u32>().ok()))),
        ("expose.type", json!(arguments.expose)),
        ("sleep.afterIdleSeconds", json!(arguments.sleep_after.as_ref().map(Duration::as_secs))),
        ("ttlSeconds", json!(arguments.ttl.as_ref().map(Duration::as_secs))),
    ];
    let mut spec = json!({});
    for (field, value) in flags.into_iter().filter(|(_, value)| !value.is_null()) {
        spec.set(field, value);
    }
    for (field, value) in &arguments.set {
        spec.set(field, value.clone());
    }
    VIRTUAL_CLUSTER.at(namespace, &arguments.name).object(json!({"spec": without_nulls(spec)}))
}

/// With strict validation, or a misspelt field would be dropped silently.
async fn post(host: &Host, cluster: &Value, query: &str) -> Result<Value> {
    let path = format!("{}?fieldValidation=Strict{query}", VIRTUAL_CLUSTER.path(&host.namespace));
    host.api.call(Method::POST, &path, "application/json", cluster).await.map_err(explained)
}

/// Ready, and with its manifests and charts. Their first failures are usual: a new CRD takes a moment to be served.
fn usable(cluster: &Value) -> Result<Step> {
    let step = wait::ready(cluster)?;
    // The condition is there from the start if the spec or the class has anything to install.
    if step != Step::Done || cluster.condition(BOOTSTRAPPED).is_none() || cluster.is_condition_true(BOOTSTRAPPED) {
        return Ok(step);
    }
    let reason = cluster.condition(BOOTSTRAPPED).map_or("", |condition| condition.text("reason"));
    let cause = wait::cause(cluster, BOOTSTRAPPED);
    let is_unreadable =
        matches!(Reason::parse(reason), Some(Reason::SourceMissing | Reason::InvalidManifest | Reason::InvalidChart));
    if is_unreadable || cluster.items("status.charts").iter().any(|chart| chart.int("failures") >= Some(ATTEMPTS)) {
        let advice = advice::on(cluster, reason).unwrap_or_default();
        bail!("the tenant runs, but without all its manifests and charts: {cause}\n{advice}");
    }
    Ok(Step::Waiting(cause))
}

/// `Ready` covers only pods, and not the features that the spec asks for.
fn closing_words(cluster: &Value) -> String {
    let (problems, connect) =
        (status::problems(cluster), format!("sublet connect {} -n {}", cluster.name(), cluster.namespace()));
    if problems.is_empty() {
        return format!("It is Ready. Use it with: {connect}");
    }
    let unmet = status::explanations(&problems).join("\n");
    format!("It runs pods, but not all that it asks for works yet. Use it with: {connect}\n{unmet}")
}

pub async fn run(flags: &Flags, arguments: Arguments) -> Result<()> {
    let (name, format) = (&arguments.name, arguments.output.as_deref());
    let cluster = manifest(&flags.namespace().await, &arguments);
    if let Some(side) = &arguments.dry_run {
        if side == "server" {
            post(&flags.connect().await?, &cluster, "&dryRun=All").await?;
        }
        return output::show(format.or(Some("yaml")), &cluster, Vec::new);
    }
    let host = flags.connect().await?;
    let home = NAMESPACE.at("", &host.namespace);
    if arguments.create_namespace && host.api.get(&home).await?.is_none() {
        host.api.create(&home, &home.object(json!({}))).await?;
    }
    post(&host, &cluster, "").await?;
    let cluster = output::tidy(arguments.timeout.until(&host.api, &host.address(name), usable).await?);
    output::show(format, &cluster, || vec![format!("virtualcluster.sublet.dev/{name} created")])?;
    if cluster.is_condition_true("Ready") {
        output::note(&closing_words(&cluster));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_a_field_and_a_yaml_value() {
        assert_eq!(setting("spec.nodes.ownNodes=true"), Ok(("nodes.ownNodes".to_owned(), json!(true))));
        assert_eq!(setting("version=1.34.3").unwrap().1, "1.34.3");
        assert_eq!(setting("nodes.selector=!gpu,zone=a").unwrap().1, "!gpu,zone=a");
        assert!(setting("paused").is_err() && setting("=1").is_err() && setting("a=[").is_err());
    }

    #[test]
    fn a_minor_version_is_no_number() {
        for written in ["version=1.40", "spec.version='1.40'"] {
            assert_eq!(setting(written).unwrap().1, "1.40");
        }
    }

    fn ready_tenant([kind, state, reason]: [&str; 3]) -> Value {
        let ready = json!({"type": "Ready", "status": "True", "reason": "Ready"});
        let conditions = json!([ready, {"type": kind, "status": state, "reason": reason}]);
        json!({"spec": {"bootstrap": {"sources": [{"name": "base"}]}}, "status": {"conditions": conditions}})
    }

    #[test]
    fn create_waits_for_the_manifests_unless_they_cannot_be_read() {
        let step = |state: &str, reason: &str| usable(&ready_tenant([BOOTSTRAPPED, state, reason])).ok();
        assert_eq!(step("True", "Ready"), Some(Step::Done));
        for passing in ["BootstrapPending", "ApplyFailed"] {
            assert_eq!(step("False", passing), Some(Step::Waiting(passing.into())));
        }
        assert_eq!([step("False", "SourceMissing"), step("False", "InvalidManifest")], [None, None]);
    }

    #[test]
    fn create_waits_for_the_classs_chart_and_names_it_once_it_keeps_failing() {
        let mut cluster = ready_tenant([BOOTSTRAPPED, "False", "ChartFailed"]);
        cluster.unset("spec");
        cluster["status"]["conditions"][1]["message"] = json!("the release a/b could not be installed: 404");
        cluster.set("status.charts", json!([{"name": "b", "failures": 2}]));
        assert!(matches!(usable(&cluster), Ok(Step::Waiting(_))));
        cluster.set("status.charts", json!([{"name": "b", "failures": 3}]));
        assert!(usable(&cluster).unwrap_err().to_string().contains("a/b could not be installed: 404"));
    }

    #[test]
    fn create_says_ready_only_if_all_that_was_asked_for_works() {
        assert!(closing_words(&ready_tenant(["Exposed", "True", "Ready"])).starts_with("It is Ready"));
        let words = closing_words(&ready_tenant(["Exposed", "False", "AddressPending"]));
        assert!(words.contains("AddressPending") && !words.contains("It is Ready"), "{words}");
    }
}
