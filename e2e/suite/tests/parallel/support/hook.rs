//! Admission by the webhook fixture.

use base64::prelude::{BASE64_STANDARD, Engine};
use sublet_e2e::prelude::*;

use super::{only_in, owned_by};

pub const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

/// The one that the webhook fixture assigns.
pub const ASSIGNED_USER: i64 = 1_000_770_000;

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
