//! The Job that runs Helm once, in the workload namespace. There it is confined as the tenant's pods are.

use std::time::Duration;

use k8s_openapi::ByteString;
use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::api::core::v1::{Container, EnvVarSource, PodSpec, Secret, SecretKeySelector};
use sublet_core::names::WORKLOAD_ACCOUNT;
use sublet_core::pod_spec::{self, default, env, env_from, literal, strings};
use sublet_core::resource::Key;
use sublet_crds::Chart;
use sublet_runtime::api::url;

use super::desired::{node_affinity, read_only_mount, requirements, secret_volume};
use crate::charts::{ARCHIVE, CA, DIGEST, PASSWORD, REVISION, Step, USERNAME, VALUES};
use crate::names::{BOOTSTRAP_USER, HELM};
use crate::observe::Observed;
use crate::pki::{self, Keys, Leaf};
use crate::resolve::Config;
use crate::rotation::trusted;

const DEFAULT_IMAGE: &str = "docker.io/alpine/helm:4.2.0";
const DEFAULT_TIMEOUT: u32 = 300;
const FILES: &str = "/bootstrap";
const KUBECONFIG: &str = "kubeconfig";

fn timeout(step: &Step) -> u32 {
    step.chart.as_ref().and_then(|chart| chart.timeout_seconds).unwrap_or(DEFAULT_TIMEOUT)
}

/// Helm's timeout is for each of the hooks before, the objects, and the hooks after. The pod also has to start.
fn deadline_seconds(step: &Step) -> u32 {
    timeout(step).saturating_mul(3).saturating_add(600)
}

/// The Job's files, with a certificate for the tenant's API that ends soon after the Job must.
pub fn secret(config: &Config<'_>, observed: &Observed<'_>, key: Key, step: &Step) -> Result<Secret, pki::Error> {
    let (cas, mut keys) = (observed.keys(&config.names.cas()), Keys::default());
    let lifetime = Duration::from_secs(deadline_seconds(step).into()) + Duration::from_hours(1);
    let leaf = Leaf::client("tls", "ca", BOOTSTRAP_USER, Some("system:masters"));
    keys.issue(&leaf, &cas, &Keys::default(), observed.now, lifetime)?;
    keys.set("ca.crt", trusted(&cas, "ca.crt"));
    let kubeconfig = format!(
        include_str!("kubeconfig.yaml"),
        name = HELM,
        server = url(observed.cluster_ip().unwrap_or_default(), 443),
        authority = keys.base64("ca.crt"),
        certificate = keys.base64("tls.crt"),
        key = keys.base64("tls.key")
    );
    let files = step.inputs.files.clone().into_iter().chain([(KUBECONFIG.to_owned(), kubeconfig.into_bytes())]);
    let data = Some(files.map(|(name, bytes)| (name, ByteString(bytes))).collect());
    Ok(Secret { metadata: config.metadata(HELM, key), data, ..default() })
}

/// It mounts the Secret of its own name. The operator repeats it, and so can first clear what a killed Helm has left.
pub fn job(config: &Config<'_>, key: Key, step: &Step, is_retry: bool) -> Job {
    let (workloads, helm) = (&config.class.workloads, container(config, &key, step));
    // Some network plugins admit a pod to a protected repository only once its status shows its IP. Helm can be
    // quicker than that at every attempt, unless the kubelet has an init container to report first.
    let pause =
        is_retry.then(|| vec![Container { name: "version".into(), args: Some(strings(&["version"])), ..helm.clone() }]);
    let pod = PodSpec {
        restart_policy: Some("Never".into()),
        service_account_name: Some(WORKLOAD_ACCOUNT.into()),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        termination_grace_period_seconds: Some(5),
        runtime_class_name: workloads.runtime_class_name.clone(),
        host_users: workloads.force_user_namespaces.then_some(false),
        security_context: Some(pod_spec::pod_security_context(config.install.run_as)),
        affinity: node_affinity(&config.nodes),
        tolerations: Some(workloads.tolerations.clone()),
        init_containers: pause,
        containers: vec![helm],
        volumes: Some(vec![secret_volume("files", &key.name)]),
        ..default()
    };
    let spec = JobSpec {
        backoff_limit: Some(0),
        active_deadline_seconds: Some(deadline_seconds(step).into()),
        template: pod_spec::template(config.template_metadata(HELM), pod),
        ..default()
    };
    Job { metadata: config.metadata(HELM, key), spec: Some(spec), status: None }
}

fn container(config: &Config<'_>, secret: &Key, step: &Step) -> Container {
    let mut variables = vec![env("HOME", "/tmp"), env("KUBECONFIG", &format!("{FILES}/{KUBECONFIG}"))];
    variables.extend(pod_spec::go_memory_limit());
    for entry in [USERNAME, PASSWORD].into_iter().filter(|entry| step.inputs.files.contains_key(*entry)) {
        let source = SecretKeySelector { name: secret.name.clone(), key: entry.into(), optional: None };
        variables.push(env_from(entry, EnvVarSource { secret_key_ref: Some(source), ..default() }));
    }
    let resources = config.class.bootstrap.resources.as_ref();
    Container {
        command: Some(strings(&["helm"])),
        args: Some(arguments(step)),
        env: Some(variables),
        working_dir: Some("/tmp".into()),
        volume_mounts: Some(vec![read_only_mount("files", FILES)]),
        resources: Some(resources.map_or_else(|| pod_spec::resources("50m", "128Mi", None), requirements)),
        // An emptyDir for its cache would make `kubectl drain` ask for a flag.
        security_context: Some(pod_spec::with_writable_root()),
        ..pod_spec::container(HELM, &config.image(config.class.images.helm.as_deref().unwrap_or(DEFAULT_IMAGE)))
    }
}

/// A user's text is either the value of a flag, after `=`, or comes after `--`. So none of it can be a flag.
fn arguments(step: &Step) -> Vec<String> {
    let Key { namespace, name } = &step.release;
    let common = [flag("namespace", namespace), format!("--timeout={}s", timeout(step))];
    let Some(chart) = &step.chart else {
        let verb = strings(&["uninstall", "--ignore-not-found", "--wait=watcher"]);
        return verb.into_iter().chain(common).chain(["--".to_owned(), literal(name)]).collect();
    };
    let mut words = strings(&["upgrade", "--install", "--create-namespace", "--history-max=5", "--hide-notes"]);
    // The spec decides, and not the last revision's values or an edit by hand.
    words.extend(strings(&["--reset-values", "--server-side=true", "--force-conflicts"]));
    words.extend(common);
    words.push(format!("--labels={DIGEST}={},{REVISION}={}", step.inputs.digest, step.revision));
    if !chart.skip_wait {
        words.extend(strings(&["--wait=watcher", "--wait-for-jobs"]));
    }
    let files = &step.inputs.files;
    words.extend(files.keys().filter(|file| file.starts_with(VALUES)).map(|file| format!("--values={FILES}/{file}")));
    words.extend(files.contains_key(CA).then(|| format!("--ca-file={FILES}/{CA}")));
    // The kubelet fills these in, so that the pod's spec has no credential.
    let login = [USERNAME, PASSWORD].into_iter().filter(|entry| files.contains_key(*entry));
    words.extend(login.map(|entry| format!("--{entry}=$({entry})")));
    words.extend(chart.plain_http.then(|| "--plain-http".to_owned()));
    words.extend(chart.version.as_deref().map(|version| flag("version", version)));
    let (repository, reference) = locate(chart);
    words.extend(repository.map(|url| flag("repo", url)));
    words.extend(["--".to_owned(), literal(name), literal(&reference)]);
    words
}

fn flag(name: &str, value: &str) -> String {
    format!("--{name}={}", literal(value))
}

/// The URL for `--repo`, and the chart as Helm takes it.
fn locate(chart: &Chart) -> (Option<&str>, String) {
    let name = chart.chart.as_ref().unwrap_or(&chart.name);
    match chart.repository.as_deref() {
        None => (None, format!("{FILES}/{ARCHIVE}")),
        Some(registry) if registry.starts_with("oci://") => {
            (None, format!("{}/{name}", registry.trim_end_matches('/')))
        }
        repository => (repository, name.clone()),
    }
}
