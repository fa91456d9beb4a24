//! What several topics set up or wait for.

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig};
use sublet_e2e::prelude::*;
use tokio::net::TcpStream;

pub const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
/// The one that the webhook fixture assigns.
pub const ASSIGNED_USER: i64 = 1_000_770_000;

/// A neighbour of the shared tenant, for what would disturb other tests there.
pub async fn second_tenant() -> Result<Tenant> {
    Tenant::shared_as("neighbour", json!({})).await
}

pub fn ephemeral() -> Value {
    json!({"controlPlane": {"storage": {"ephemeral": true}}})
}

/// A Service that leads from port 80 to [`WEB`] in the pods with the label `app=APP`.
pub fn web_service(app: &str) -> Value {
    json!({"spec": {"selector": {"app": app}, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]}})
}

/// Waits until a pod fetches `expected` from `server`.
pub async fn until_answer(space: &Space, client: &str, server: &str, expected: &str) -> Result<()> {
    eventually(&format!("{server} answers {expected}"), async || {
        let answer = space.exec(client, &format!("timeout 2 wget -qO- http://{server}")).await?;
        ensure!(answer == expected, "it answers {answer}");
        Ok(())
    })
    .await
}

/// Checks that a TLS port of one of the tenant's own parts serves `path` neither to its admin nor to a stranger.
pub async fn ensure_turned_away(tenant: &Tenant, server: &Value, port: u16, path: &str) -> Result<()> {
    let address = format!("{}:{port}", server.text("status.podIP"));
    TcpStream::connect(&address).await.context("the port is closed, so a refusal would show nothing")?;
    let file = Kubeconfig::read_from(&tenant.kubeconfig)?;
    let mut admin = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    admin.cluster_url = format!("https://{address}").parse()?;
    admin.accept_invalid_certs = true;
    let mut anonymous = admin.clone();
    anonymous.auth_info = AuthInfo::default();
    for caller in [admin, anonymous] {
        let error = Api::new(caller)?.get_path(path).await.err().with_context(|| format!("{port} serves {path}"))?;
        ensure!(matches!(error.code(), None | Some(401 | 403)), "{port}: {error}");
    }
    Ok(())
}

/// Runs the `sublet` command, and returns its exit code, standard output and standard error.
pub async fn try_sublet(host: &Cluster, namespace: &str, line: &str) -> Result<(Option<i32>, String, String)> {
    let output = host.command("sublet").args(["-n", namespace]).args(line.split(' ')).output().await?;
    Ok((output.status.code(), String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
}

/// The output of a `sublet` command that must succeed.
pub async fn sublet(host: &Cluster, namespace: &str, line: &str) -> Result<String> {
    let (code, output, errors) = try_sublet(host, namespace, line).await?;
    ensure!(code == Some(0), "sublet {line} exits with {code:?}: {output}{errors}");
    Ok(output)
}

/// Creates a quota, and waits until it is in force.
pub async fn impose_quota(cluster: &Cluster, address: &Address, hard: Value) -> Result<Value> {
    cluster.create(address, json!({"spec": {"hard": hard}})).await?;
    cluster.until(address, "is counted", |quota| quota.has("status.used")).await
}

/// Metadata for a cluster-scoped object that goes when the test's namespace does.
pub async fn owned_by(space: &Space) -> Result<Value> {
    let namespace = space.cluster.get(&NAMESPACE.at("", &space.name)).await?;
    Ok(json!({"ownerReferences": [NAMESPACE.owner(&space.name, namespace.uid(), false)]}))
}

/// Limits a webhook or a policy to the test's namespace.
pub fn only_in(space: &Space) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": space.name}})
}

/// Makes a namespace as strict as OpenShift's: the restricted level, and a user that admission chooses. `webhooks`
/// lead to the fixture's `/assign-user`, and select a pod that `kubectl run` makes with `flags`.
pub async fn restrict(home: &Space, webhooks: Value, flags: &[&str]) -> Result<()> {
    home.cluster.create(&MUTATING_WEBHOOKS.at("", &home.name), webhooks).await?;
    let mut probe = vec!["run", "probe", "--image", BUSYBOX, "--dry-run=server", "--output=json"];
    probe.extend_from_slice(flags);
    eventually("pods are assigned a user", async || {
        let assigned = home.kubectl(&probe).await?;
        ensure!(assigned.parse::<Value>()?.int("spec.securityContext.runAsUser") == Some(ASSIGNED_USER));
        Ok(())
    })
    .await?;
    let labelled = json!({"metadata": {"labels": {ENFORCE: "restricted"}}});
    home.cluster.api.merge(&NAMESPACE.at("", &home.name), &labelled).await?;
    Ok(())
}

/// The webhook fixture, behind the Service `hook`.
pub struct Hook {
    namespace: String,
    pub authority: String,
}

impl Hook {
    pub async fn start(space: &Space) -> Result<Self> {
        // It also signs ES256 tokens.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = rcgen::CertificateParams::new([format!("hook.{}.svc", space.name)])?.self_signed(&key)?;
        let files = json!({"tls.crt": certificate.pem(), "tls.key": key.serialize_pem()});
        space.create(SECRET, "hook", json!({"stringData": files})).await?;
        let service = json!({"selector": {"app": "hook"}, "ports": [{"port": 443, "targetPort": 8443}]});
        space.create(SERVICE, "hook", json!({"spec": service})).await?;
        let server = json!({
            "metadata": {"labels": {"app": "hook"}},
            "spec": {"volumes": [{"name": "tls", "secret": {"secretName": "hook"}}]},
            "container": {"image": FIXTURE, "volumeMounts": [{"name": "tls", "mountPath": "/tls"}]},
        });
        space.run("hook", pod("exec /fixture webhook", server)).await?;
        Ok(Self { namespace: space.name.clone(), authority: BASE64_STANDARD.encode(certificate.pem()) })
    }

    pub fn client_config(&self, path: &str) -> Value {
        json!({"caBundle": self.authority, "service": {"namespace": self.namespace, "name": "hook", "path": path}})
    }

    /// A webhook configuration that sends the creation of this core resource in `space` to `path`.
    pub async fn admission(&self, path: &str, resource: Resource, space: &Space) -> Result<Value> {
        let rule = json!({
            "apiGroups": [""], "apiVersions": ["v1"], "resources": [resource.plural], "operations": ["CREATE"],
        });
        let webhook = json!({
            "name": "fixture.sublet.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": self.client_config(path),
            "namespaceSelector": only_in(space),
            "rules": [rule],
        });
        Ok(json!({"metadata": owned_by(space).await?, "webhooks": [webhook]}))
    }
}
