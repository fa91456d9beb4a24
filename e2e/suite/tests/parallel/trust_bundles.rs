//! `clusterTrustBundle` projections, which are filled from the tenant's own bundles.

use sublet_core::catalogue::minor;
use sublet_core::certificate_apis::trust_bundles;
use sublet_e2e::prelude::*;

const SIGNER: &str = "example.com/roots";

fn new_ca() -> Result<String> {
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    Ok(params.self_signed(&rcgen::KeyPair::generate()?)?.pem())
}

#[tokio::test]
async fn a_pod_waits_for_the_tenants_trust_bundle_and_follows_it() -> Result<()> {
    let gates = json!({"ClusterTrustBundle": true, "ClusterTrustBundleProjection": true});
    let tenant = Tenant::own("trust", json!({"controlPlane": {"featureGates": gates}})).await?;
    let version = minor(tenant.until_ready().await?.text("status.version")).context("the tenant has no version")?;
    let bundles = trust_bundles(version, &serde_json::from_value(gates)?).context("the tenant is too old")?;
    let space = tenant.space("trust").await?;
    let sources = json!([
        {"clusterTrustBundle": {"path": "roots", "signerName": SIGNER, "labelSelector": {}}},
        {"clusterTrustBundle": {"path": "absent", "name": "absent", "optional": true}},
    ]);
    let mounted = json!({
        "spec": {"volumes": [{"name": "trust", "projected": {"sources": sources}}]},
        "container": {"volumeMounts": [{"name": "trust", "mountPath": "/trust"}]},
    });
    let client = space.create(POD, "client", pod("sleep 3600", mounted)).await?;
    eventually("an Event names the signer", async || {
        let events = space.events("client").await?;
        ensure!(events.iter().any(|event| event.text("message").contains(SIGNER)), "the pod has {events:?}");
        Ok(())
    })
    .await?;

    let publish = async |name: &str, text: &str| {
        let fields = json!({"spec": {"signerName": SIGNER, "trustBundle": text}});
        tenant.create(&bundles.at("", &format!("example.com:roots:{name}")), fields).await
    };
    let (first, second) = (new_ca()?, new_ca()?);
    publish("first", &first).await?;
    space.until(POD, "client", |client| client.is_condition_true("Ready")).await?;
    assert_eq!(space.exec("client", "cat /trust/absent /trust/roots").await?.trim(), first.trim());

    publish("both", &format!("{first}{second}")).await?;
    eventually("the pod reads each CA once", async || {
        tenant.refresh_volumes(&client).await?;
        let roots = space.exec("client", "cat /trust/roots").await?;
        ensure!([&first, &second].map(|ca| roots.matches(ca.trim()).count()) == [1, 1], "it reads {roots}");
        Ok(())
    })
    .await
}
