//! Logging in to a tenant with one's identity on the host, and the credential plugin by which kubectl does so again.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{Key, Resource, VIRTUAL_CLUSTER_LOGIN};
use sublet_runtime::api::Api;
use tokio::time::{sleep, timeout};

use super::file;
use crate::host::{Flags, Pinned, explained};
use crate::output;

const REVIEW: Resource = Resource::new("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews");
const PLUGIN_API: &str = "client.authentication.k8s.io/v1";
/// Longer than a change of the operator's leader.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(45);
/// A certificate is replaced this long before it expires, for slow requests and for clocks that differ.
const MARGIN: Duration = Duration::from_mins(1);

#[derive(clap::Args)]
pub struct Arguments {
    /// The tenant
    name: String,
    /// Its UID. A new tenant of the same name has other keys
    #[arg(long)]
    uid: Option<String>,
}

/// The tenant's CAs, and an `ExecCredential`.
async fn request(host: &Api, cluster: &Key) -> Result<(String, Value)> {
    let review =
        host.create(&REVIEW.at("", ""), &json!({"apiVersion": REVIEW.api_version, "kind": REVIEW.kind})).await?;
    let (user, key) = (review.at("status.userInfo"), KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?);
    let login = json!({
        "apiVersion": VIRTUAL_CLUSTER_LOGIN.api_version,
        "kind": VIRTUAL_CLUSTER_LOGIN.kind,
        "metadata": {"generateName": format!("{}-", cluster.name)},
        "spec": {
            "clusterName": cluster.name,
            "username": user["username"],
            "groups": user.items("groups"),
            "publicKey": key.public_key_pem(),
        },
    });
    let created = host.create(&VIRTUAL_CLUSTER_LOGIN.at(&cluster.namespace, ""), &login).await.map_err(explained)?;
    let answered = timeout(ANSWER_TIMEOUT, answer(host, &created)).await;
    let status = answered.context("Sublet's operator does not answer: see `sublet doctor`")??;
    let credential = json!({
        "clientCertificateData": status["certificate"],
        "clientKeyData": key.serialize_pem(),
        "expirationTimestamp": format!("{:.0}", status.time("expiresAt").context("it has no expiry")? - MARGIN),
    });
    let credential = json!({"apiVersion": PLUGIN_API, "kind": "ExecCredential", "status": credential});
    Ok((status.text("certificateAuthority").to_owned(), credential))
}

async fn answer(host: &Api, created: &Value) -> Result<Value> {
    let mut pause = Duration::from_millis(20);
    loop {
        sleep(pause).await;
        let login = host.get(&VIRTUAL_CLUSTER_LOGIN.of(created)).await?.context("the login was deleted")?;
        if let Some(refusal) = login.at("status.refusal").as_str() {
            bail!("{refusal}");
        } else if login.has("status.certificate") {
            return Ok(login["status"].clone());
        }
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

/// kubectl runs its plugin for every command. Whatever chooses the host or the user is in the file's name.
fn cache(pinned: &Pinned, cluster: &Key, uid: &str) -> Option<PathBuf> {
    let name = hash(&[&json!([pinned.arguments, pinned.environment]).to_string(), &cluster.to_string(), uid]);
    Some(std::env::home_dir()?.join(".kube/cache/sublet").join(name))
}

async fn renew(host: &Api, pinned: &Pinned, cluster: &Key, uid: &str) -> Result<(String, Value)> {
    let (authority, credential) =
        request(host, cluster).await.with_context(|| format!("cannot log in to {cluster}"))?;
    // With a read-only home, each command logs in anew.
    let _ = cache(pinned, cluster, uid).map(|path| file::replace(&path, &credential.to_string()));
    Ok((authority, credential))
}

/// The tenant's CAs, and a kubeconfig's `user` that runs the plugin. It logs in once, so that a refusal shows now.
pub async fn user(host: &Api, pinned: &Pinned, cluster: &Value) -> Result<(String, Value)> {
    let key = Key::of(cluster);
    let (authority, _) = renew(host, pinned, &key, cluster.uid()).await?;
    let own =
        ["credential".into(), key.name, format!("--namespace={}", key.namespace), format!("--uid={}", cluster.uid())];
    let environment: Vec<_> =
        pinned.environment.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
    let exec = json!({
        "apiVersion": PLUGIN_API,
        "command": "sublet",
        "args": own.iter().chain(&pinned.arguments).collect::<Vec<_>>(),
        "env": environment,
        "interactiveMode": "IfAvailable",
        "installHint": "Put the command `sublet` on the PATH.",
    });
    Ok((authority, json!({"exec": exec})))
}

/// `sublet credential`.
pub async fn run(flags: &Flags, Arguments { name, uid }: Arguments) -> Result<()> {
    let (pinned, key, uid) = (flags.pinned()?, Key::new(&flags.namespace().await, &name), uid.unwrap_or_default());
    let kept = cache(&pinned, &key, &uid).and_then(|path| std::fs::read_to_string(path).ok()?.parse::<Value>().ok());
    let credential = match kept.filter(|kept| kept.time("status.expirationTimestamp") > Some(Timestamp::now())) {
        Some(kept) => kept,
        None => renew(&flags.connect().await?.api, &pinned, &key, &uid).await?.1,
    };
    output::print(&credential.to_string())
}
