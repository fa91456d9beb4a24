//! Credentials for a tenant, and a kubeconfig made from them.

mod exec;
pub mod file;
pub mod login;
mod signing;
mod tunnel;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
pub use exec::exec;
use serde_json::{Value, json};
use sublet_core::access::kubeconfig;
use sublet_core::json::without_nulls;
use sublet_core::resource::{Key, SECRET};
use sublet_runtime::api::{self, Api, Credentials};
pub use tunnel::Tunnel;

use crate::host::Flags;
use crate::wait;

/// The shortest lifetime that the CSR API accepts.
const SHORTEST_LIFE: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub struct Identity {
    /// Logs in as you are on the host, with a certificate that kubectl renews. It needs no Secret
    #[arg(long, conflicts_with = "user")]
    pub login: bool,
    /// Has the tenant sign a short-lived certificate for this user. Default: the admin's certificate
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// One of that user's groups. Repeat it for more
    #[arg(long, requires = "user", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    group: Vec<String>,
    /// How long that certificate is valid: at least 10m. It cannot be revoked
    #[arg(long, requires = "user", default_value = "1h", value_parser = wait::duration)]
    duration: Duration,
}

fn decoded(object: &Value) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(object.as_str()?).ok()?).ok()
}

/// The Secret also holds a kubeconfig, but whoever can write it could put a command there.
fn admin(secret: &Value) -> Result<Credentials> {
    credentials_in(secret, ["ca.crt", "tls.crt", "tls.key"])
}

/// From the entries of a Secret that have these names.
pub fn credentials_in(secret: &Value, [authority, certificate, key]: [&str; 3]) -> Result<Credentials> {
    let pem = |entry: &str| {
        let text = decoded(&secret["data"][entry]).filter(|text| text.contains("-----BEGIN "));
        text.with_context(|| format!("the Secret {} has no PEM under {entry}", Key::of(secret)))
    };
    Ok(Credentials { authority: pem(authority)?, certificate: pem(certificate)?, key: pem(key)? })
}

pub async fn admin_credentials(host: &Api, cluster: &Key) -> Result<Credentials> {
    let Key { namespace, name } = cluster;
    let secret = host.get(&SECRET.at(namespace, &format!("{name}-kubeconfig"))).await?;
    let missing = || format!("{cluster} has no kubeconfig yet: see `sublet status {name} -n {namespace}`");
    admin(&secret.with_context(missing)?)
}

impl Identity {
    pub const ADMIN: Self = Self { login: false, user: None, group: Vec::new(), duration: SHORTEST_LIFE };

    pub async fn access(&self, host: &Api, cluster: &Value, flags: &Flags) -> Result<Access> {
        if self.login {
            let (authority, user) = login::user(host, &flags.pinned()?, cluster).await?;
            return Ok(Access { authority, role: "login".into(), user });
        }
        let credentials = self.credentials(host, &Key::of(cluster)).await?;
        Ok(Access::with_certificate(self.user.as_deref().unwrap_or("admin"), credentials))
    }

    async fn credentials(&self, host: &Api, cluster: &Key) -> Result<Credentials> {
        ensure!(self.duration >= SHORTEST_LIFE, "--duration must be at least 10m");
        let admin = admin_credentials(host, cluster).await.map_err(|error| {
            let is_forbidden = error.downcast_ref::<api::Error>().is_some_and(|error| error.code() == Some(403));
            if is_forbidden {
                error.context("you cannot read the admin's kubeconfig, but may be able to use --login")
            } else {
                error
            }
        })?;
        let Some(user) = &self.user else { return Ok(admin) };
        let tunnel = Tunnel::open(host, cluster, 0).await?;
        let tenant = Api::connect(&tunnel.url(), "localhost", &admin)?;
        let signed = signing::issue(&tenant, user, &self.group, self.duration).await;
        let (certificate, key) = signed.with_context(|| format!("cannot get a certificate for {user}"))?;
        Ok(Credentials { certificate, key, ..admin })
    }
}

/// All of a kubeconfig but its server.
pub struct Access {
    authority: String,
    /// It ends the name of the kubeconfig's user.
    role: String,
    user: Value,
}

impl Access {
    fn with_certificate(role: &str, Credentials { authority, certificate, key }: Credentials) -> Self {
        let [certificate, key] = [certificate, key].map(|pem| BASE64_STANDARD.encode(pem));
        Self {
            authority,
            role: role.into(),
            user: json!({"client-certificate-data": certificate, "client-key-data": key}),
        }
    }

    pub fn kubeconfig(&self, name: &str, server: &str, server_name: Option<&str>) -> Value {
        let authority = BASE64_STANDARD.encode(&self.authority);
        let cluster =
            json!({"server": server, "tls-server-name": server_name, "certificate-authority-data": authority});
        without_nulls(kubeconfig(name, &cluster, &format!("{name}-{}", self.role), &self.user))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_in_the_secret_can_add_a_command_to_the_kubeconfig() {
        let planted = BASE64_STANDARD.encode("-----BEGIN X-----\n    exec: {command: planted}");
        let mut secret = json!({"data": {"value": planted, "ca.crt": planted, "tls.crt": planted, "tls.key": planted}});
        let config =
            Access::with_certificate("admin", admin(&secret).unwrap()).kubeconfig("dev", "https://127.0.0.1:1", None);
        assert!(!config.to_string().contains("planted"));
        assert_eq!(config["users"][0]["user"].as_object().unwrap().len(), 2);
        secret["data"]["tls.key"] = json!("");
        assert!(admin(&secret).is_err());
    }
}
