//! A plugin on the host: a Deployment in the operator's namespace, with its identities and its rights.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy};
use k8s_openapi::api::core::v1::{Container, PodSpec, ServiceAccount};
use k8s_openapi::api::rbac::v1::Role;
use serde_json::json;
use sublet_core::names::hash;
use sublet_core::pod_spec::{self, default, env, match_labels};
use sublet_core::resource::ROLE;
use sublet_core::{access, plugin};
use sublet_crds::Plugin;
use sublet_runtime::api::url;

use super::desired::{Desired, Group, MetadataExt, read_only_mount, requirements, role_binding, secret, secret_volume};
use super::replicas::Replicas;
use super::secrets::{Issued, PLUGIN_CA};
use crate::names::{INPUTS, PLUGIN, hostname};
use crate::observe::Observed;
use crate::pki::{Error, Keys, Leaf, YEAR};
use crate::resolve::Config;

/// Label on a plugin's objects and pods: its name.
pub const PLUGIN_NAME: &str = "sublet.dev/plugin";
/// Annotation on a plugin's pods: its [`revision`].
pub const REVISION: &str = "sublet.dev/plugin-revision";
const FILES: &str = "/etc/sublet/plugin";

/// Changes with the program that a plugin runs.
pub fn revision(plugin: &Plugin) -> String {
    hash(&[&plugin.image, &plugin.command.join("\n"), &plugin.args.join("\n")])
}

pub fn objects(
    config: &Config<'_>,
    observed: &Observed<'_>,
    replicas: &Replicas,
    issued: &Issued,
) -> Result<Vec<Group>, Error> {
    let mut groups = Vec::new();
    for plugin in config.plugins() {
        let metadata = |key| config.metadata(PLUGIN, key).with_labels([(PLUGIN_NAME, &plugin.name)]);
        let (key, role) =
            (config.names.plugin(&plugin.name), config.names.in_workloads(&format!("sublet-plugin-{}", plugin.name)));
        let (keys, rules) = (keys(config, observed, issued, plugin)?, Some(access::plugin_rules(&plugin.host_rules)));
        let spec = deployment(config, replicas, plugin, &keys);
        groups.extend([
            vec![Desired::of(&ServiceAccount { metadata: metadata(key.clone()), ..default() })],
            vec![
                Desired::of(&Role { metadata: metadata(role.clone()), rules }),
                Desired::of(&role_binding(metadata(role.clone()), ROLE, &role.name, key.clone())),
            ],
            vec![
                Desired::of(&secret(metadata(key.clone()), &keys)),
                Desired::of(&Deployment { metadata: metadata(key), spec, status: None }),
            ],
        ]);
    }
    Ok(groups)
}

fn keys(config: &Config<'_>, observed: &Observed<'_>, issued: &Issued, plugin: &Plugin) -> Result<Keys, Error> {
    let (mut keys, earlier) = (Keys::default(), observed.keys(&config.names.plugin(&plugin.name)));
    let (subject, user) = (plugin::subject(&plugin.name, &revision(plugin)), plugin::user(&plugin.name));
    for leaf in [Leaf::client("tls", PLUGIN_CA, &subject, None), Leaf::client("tenant", "ca", &user, None)] {
        keys.issue(&leaf, &issued.cas, &earlier, observed.now, YEAR)?;
    }
    // A plugin trusts for the tenant's API what the syncer does.
    let server = url(observed.cluster_ip().unwrap_or_default(), 443);
    let cluster = json!({"server": server, "certificate-authority-data": issued.syncer.base64("ca.crt")});
    let user =
        json!({"client-certificate-data": keys.base64("tenant.crt"), "client-key-data": keys.base64("tenant.key")});
    keys.set("kubeconfig", format!("{:#}", access::kubeconfig("tenant", &cluster, "plugin", &user)));
    keys.set("ca.crt", issued.syncer.get("tls-ca.crt"));
    Ok(keys)
}

fn deployment(config: &Config<'_>, replicas: &Replicas, plugin: &Plugin, keys: &Keys) -> DeploymentSpec {
    let (install, name) = (config.install, config.names.plugin(&plugin.name).name);
    let syncer = url(&hostname(&config.names.syncer()), plugin::PORT);
    let resources = plugin.resources.as_ref().map(requirements);
    let container = Container {
        command: Some(plugin.command.clone()),
        args: Some(plugin.args.clone()),
        env: Some(vec![env("SUBLET_PLUGIN_FILES", FILES), env("SUBLET_SYNCER_URL", &syncer)]),
        resources: Some(resources.unwrap_or_else(|| pod_spec::resources("10m", "16Mi", Some("256Mi")))),
        volume_mounts: Some(vec![read_only_mount("files", FILES)]),
        // Many programs need /tmp, and an emptyDir would make every drain ask for a flag.
        security_context: Some(pod_spec::with_writable_root()),
        ..pod_spec::container(PLUGIN, &plugin.image)
    };
    let pod = PodSpec {
        volumes: Some(vec![secret_volume("files", &name)]),
        service_account_name: Some(name),
        enable_service_links: Some(false),
        termination_grace_period_seconds: Some(5),
        security_context: Some(pod_spec::pod_security_context(install.run_as)),
        image_pull_secrets: Some(install.pull_secrets()),
        containers: vec![container],
        ..default()
    };
    let annotations = [(REVISION, revision(plugin)), (INPUTS, super::inputs::of_keys(keys))];
    let metadata =
        config.template_metadata(PLUGIN).with_labels([(PLUGIN_NAME, &plugin.name)]).with_annotations(annotations);
    let mut selector = config.selector(PLUGIN);
    selector.insert(PLUGIN_NAME.into(), plugin.name.clone());
    DeploymentSpec {
        replicas: Some(replicas.plugins),
        revision_history_limit: Some(0),
        // Two versions of a controller must not write at once, and a plugin has no standby mode to start in.
        strategy: Some(DeploymentStrategy { type_: Some("Recreate".into()), rolling_update: None }),
        selector: match_labels(selector),
        template: pod_spec::template(metadata, pod),
        ..default()
    }
}
