//! Which host and which namespace, chosen as kubectl chooses them.

use std::path::{PathBuf, absolute};

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::NonEmptyStringValueParser;
use kube::Config;
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{Address, Resource, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM};
use sublet_runtime::api::{self, Api, Filter};

use crate::{output, wait};

/// Before a name, says that it is a claim's. It is how kubectl prints one.
pub const CLAIM_PREFIX: &str = "virtualclusterclaim.sublet.dev/";

const TOKEN: &str = "SUBLET_TOKEN";

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Host options")]
pub struct Flags {
    /// The host's namespace. Default: the context's
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The kubeconfig's context for the host
    #[arg(long, global = true)]
    context: Option<String>,
    /// The host's kubeconfig. Default: $KUBECONFIG, or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A bearer token for the host, in place of the kubeconfig's credentials
    #[arg(long, global = true, env = TOKEN, hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    token: Option<String>,
    /// A user of the host to impersonate
    #[arg(long = "as", global = true, value_name = "USER", value_parser = NonEmptyStringValueParser::new())]
    as_user: Option<String>,
    /// A group of that user. Repeat it for more
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
}

pub struct Pinned {
    pub arguments: Vec<String>,
    pub environment: Vec<(&'static str, String)>,
    /// There is none in a pod.
    pub context: Option<String>,
    /// The kubeconfig that kubectl writes to.
    pub own_file: Option<PathBuf>,
}

pub struct Host {
    pub api: Api,
    pub namespace: String,
}

impl Flags {
    async fn config(&self) -> Result<Config> {
        let mut options = KubeConfigOptions::default();
        options.context.clone_from(&self.context);
        Ok(match (&self.kubeconfig, &self.context) {
            (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await?,
        })
    }

    /// An API server would prefer the kubeconfig's certificate to the token, so that is not sent.
    fn identity(&self, mut configured: AuthInfo) -> Result<AuthInfo> {
        ensure!(self.as_user.is_some() || self.as_group.is_empty(), "--as-group needs --as");
        if let Some(token) = &self.token {
            configured = AuthInfo { token: Some(token.trim().into()), ..AuthInfo::default() };
        }
        if self.as_user.is_some() {
            configured.impersonate.clone_from(&self.as_user);
            configured.impersonate_groups = Some(self.as_group.clone());
            (configured.impersonate_uid, configured.impersonate_user_extra) = (None, None);
        }
        Ok(configured)
    }

    /// An empty namespace would mean all of them.
    fn chosen(&self) -> Option<String> {
        self.namespace.clone().filter(|namespace| !namespace.is_empty())
    }

    pub async fn connect(&self) -> Result<Host> {
        // These errors repeat their causes, so the chain is dropped.
        let mut config = Box::pin(self.config()).await.map_err(|error| anyhow!("cannot find the host: {error}"))?;
        config.auth_info = self.identity(config.auth_info)?;
        let namespace = self.chosen().unwrap_or_else(|| config.default_namespace.clone());
        Ok(Host { api: Api::new(config)?, namespace })
    }

    /// The arguments and the environment with which a later `sublet` reaches this host as this user, wherever it runs
    /// and whichever context is current by then.
    pub fn pinned(&self) -> Result<Pinned> {
        let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
        let default = || std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect();
        let own_files: Vec<_> = listed.map_or_else(default, |list| std::env::split_paths(&list).collect());
        let own_files = own_files
            .iter()
            .filter(|file| !file.as_os_str().is_empty())
            .map(absolute)
            .collect::<Result<Vec<_>, _>>()?;
        let files =
            self.kubeconfig.as_ref().map_or(Ok(own_files.clone()), |file| absolute(file).map(|file| vec![file]))?;
        let current = || {
            files
                .iter()
                .find_map(|file| Kubeconfig::read_from(file).ok()?.current_context.filter(|name| !name.is_empty()))
        };
        let context = self.context.clone().or_else(current);
        let flags = context.iter().map(|name| ("context", name)).chain(self.as_user.iter().map(|name| ("as", name)));
        let flags = flags.chain(self.as_group.iter().map(|name| ("as-group", name)));
        let arguments = flags.map(|(flag, value)| format!("--{flag}={value}")).collect();
        let list = std::env::join_paths(&files)?.to_string_lossy().into_owned();
        let environment =
            [("KUBECONFIG", list)].into_iter().chain(self.token.clone().map(|token| (TOKEN, token))).collect();
        Ok(Pinned { arguments, environment, context, own_file: own_files.into_iter().next() })
    }

    /// For commands that only print, and so work with no kubeconfig.
    pub async fn namespace(&self) -> String {
        match self.chosen() {
            Some(namespace) => namespace,
            None => Box::pin(self.config()).await.map_or_else(|_| "default".into(), |config| config.default_namespace),
        }
    }
}

/// A 404 that names no object means that the whole API is missing.
pub fn explained(error: api::Error) -> anyhow::Error {
    match &error {
        api::Error::Refused { code: 404, status } if !status.has("details.name") => {
            anyhow!("this cluster does not serve that part of Sublet's API: check the context, or run `sublet doctor`")
        }
        _ => error.into(),
    }
}

impl Host {
    pub fn address(&self, name: &str) -> Address {
        VIRTUAL_CLUSTER.at(&self.namespace, name)
    }

    pub async fn find(&self, name: &str) -> Result<Option<Value>> {
        ensure!(!name.is_empty(), "the name is empty");
        match self.api.get_path(&self.address(name).path()).await {
            Err(api::Error::Refused { code: 404, status }) if status.has("details.name") => Ok(None),
            result => result.map(Some).map_err(explained),
        }
    }

    /// The VirtualCluster of this name, or else the claim.
    pub async fn cluster_or_claim(&self, name: &str) -> Result<Option<(Resource, Value)>> {
        let of_claim = name.strip_prefix(CLAIM_PREFIX);
        if of_claim.is_none()
            && let Some(cluster) = self.find(name).await?
        {
            return Ok(Some((VIRTUAL_CLUSTER, cluster)));
        }
        ensure!(of_claim != Some(""), "the name is empty");
        match self.api.get(&VIRTUAL_CLUSTER_CLAIM.at(&self.namespace, of_claim.unwrap_or(name))).await {
            // A role that covers only VirtualClusters must not turn a misspelt name into a refusal.
            Err(error) if of_claim.is_none() && error.code() == Some(403) => Ok(None),
            result => Ok(result?.map(|claim| (VIRTUAL_CLUSTER_CLAIM, claim))),
        }
    }

    pub fn lacks(&self, name: &str) -> String {
        let what = match name.strip_prefix(CLAIM_PREFIX) {
            Some(claim) => format!("VirtualClusterClaim {claim}"),
            None => format!("VirtualCluster {name}"),
        };
        format!("the namespace {} has no {what}", self.namespace)
    }

    /// The VirtualCluster that a claim holds.
    pub async fn held_by(&self, claim: &Value) -> Result<Option<Value>> {
        let name = claim.text("status.virtualClusterName");
        if name.is_empty() { Ok(None) } else { self.find(name).await }
    }

    /// The VirtualCluster of this name, or else the one that the claim of this name holds.
    pub async fn cluster(&self, name: &str) -> Result<Value> {
        let (resource, object) = self.cluster_or_claim(name).await?.with_context(|| self.lacks(name))?;
        if resource == VIRTUAL_CLUSTER {
            return Ok(object);
        }
        let tenant = self.held_by(&object).await?;
        tenant.with_context(|| format!("the claim {} has no tenant: {}", object.name(), wait::cause(&object, "Ready")))
    }

    pub fn note_none_found(&self, everywhere: bool) {
        let place = if everywhere { "any namespace".into() } else { format!("the namespace {}", self.namespace) };
        output::note(&format!("No VirtualClusters found in {place}."));
    }

    pub async fn clusters(&self, everywhere: bool, labels: &str) -> Result<Vec<Value>> {
        let namespace = if everywhere { "" } else { self.namespace.as_str() };
        self.api.list(VIRTUAL_CLUSTER, namespace, Filter::labels(labels)).await.map_err(explained)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_claims_name_stands_for_its_tenant_unless_a_virtualcluster_has_it() {
        let client = sublet_testing::client(|path, _| match path.rsplit('/').take(2).collect::<Vec<_>>()[..] {
            [name @ ("ci-a" | "dev"), "virtualclusters"] => (200, json!({"metadata": {"name": name}})),
            ["mine" | "dev", "virtualclusterclaims"] => (200, json!({"status": {"virtualClusterName": "ci-a"}})),
            ["waiting", "virtualclusterclaims"] => (200, json!({})),
            _ => (404, json!({"message": "not found", "details": {"name": "it"}})),
        });
        let host = Host { api: Api::from_client(client), namespace: "team".into() };
        assert_eq!(host.cluster("dev").await.unwrap().name(), "dev");
        assert_eq!(host.cluster(&format!("{CLAIM_PREFIX}dev")).await.unwrap().name(), "ci-a");
        assert_eq!(host.cluster("mine").await.unwrap().name(), "ci-a");
        assert!(host.cluster("waiting").await.unwrap_err().to_string().contains("has no tenant"));
        assert!(host.cluster(CLAIM_PREFIX).await.is_err());
    }
}
