//! A tenant whose store is a prefix in a shared etcd.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use sublet_e2e::prelude::*;

use crate::backups::small_claim;
use crate::support::{owned_by, sublet};

struct Etcd {
    url: String,
    /// Holds `ca.crt`, and a certificate and a key for each identity.
    files: PathBuf,
}

impl Drop for Etcd {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.files);
    }
}

impl Etcd {
    /// Runs one member with authentication off. The operator's Secret gets the name of the namespace.
    async fn start(home: &Space) -> Result<Self> {
        let service = json!({"selector": {"app": "etcd"}, "ports": [{"port": 2379}]});
        let service = home.create(SERVICE, "etcd", json!({"spec": service})).await?;
        let (address, signer) = (service.text("spec.clusterIP"), KeyPair::generate()?);
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let (authority, authority_key) = (params.self_signed(&signer)?.pem(), signer.serialize_pem());
        let (issuer, mut files) = (Issuer::new(params, signer), json!({"ca.crt": authority}));
        for name in ["server", "root"] {
            let (mut leaf, key) = (CertificateParams::new(vec![address.to_owned()])?, KeyPair::generate()?);
            leaf.distinguished_name.push(DnType::CommonName, name);
            files[format!("{name}.crt")] = json!(leaf.signed_by(&key, &issuer)?.pem());
            files[format!("{name}.key")] = json!(key.serialize_pem());
        }

        let etcd = Self { url: format!("https://{address}:2379"), files: std::env::temp_dir().join(&home.name) };
        std::fs::create_dir_all(&etcd.files)?;
        for (name, text) in files.entries("") {
            std::fs::write(etcd.files.join(name), text.text(""))?;
        }
        home.create(SECRET, "etcd", json!({"stringData": files})).await?;
        let command = format!(
            "/usr/local/bin/etcd --data-dir=/tmp/data --listen-client-urls=https://0.0.0.0:2379 \
             --advertise-client-urls={} --client-cert-auth --trusted-ca-file=/tls/ca.crt \
             --cert-file=/tls/server.crt --key-file=/tls/server.key --log-level=warn",
            etcd.url
        );
        let container = json!({
            "image": format!("registry.k8s.io/{}", home.cluster.versions("1.34").await?.etcd),
            "command": command.split(' ').collect::<Vec<_>>(),
            "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
        });
        let volumes = json!([{"name": "tls", "secret": {"secretName": "etcd"}}]);
        let server =
            json!({"metadata": {"labels": {"app": "etcd"}}, "spec": {"volumes": volumes}, "container": container});
        home.run("etcd", pod("", server)).await?;
        eventually("etcd answers", async || etcd.run("root", "put /sublet/neighbour/key private").await).await?;

        let entries = json!({
            "ca.crt": authority, "client-ca.crt": authority, "client-ca.key": authority_key,
            "username": "root", "password": "word",
        });
        let mut secret = json!({"metadata": owned_by(home).await?, "stringData": entries});
        secret.set_label(names::COMPONENT, "etcd");
        home.cluster.create(&SECRET.at(OPERATOR_NAMESPACE, &home.name), secret).await?;
        Ok(etcd)
    }

    /// What etcdctl prints.
    async fn run(&self, identity: &str, command: &str) -> Result<String> {
        let mut etcdctl = tokio::process::Command::new("etcdctl");
        etcdctl.current_dir(&self.files).args(["--endpoints", self.url.as_str(), "--cacert=ca.crt"]);
        etcdctl.args([format!("--cert={identity}.crt"), format!("--key={identity}.key")]).args(command.split(' '));
        let output = etcdctl.output().await?;
        ensure!(output.status.success(), "etcdctl {command}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    async fn denies_tenant(&self, command: &str) -> Result<()> {
        let outcome = self.run("store", command).await;
        ensure!(outcome.as_ref().is_err_and(|error| error.to_string().contains("permission denied")), "{outcome:?}");
        Ok(())
    }
}

#[tokio::test]
#[ignore = "long"]
async fn a_tenant_in_a_shared_etcd_keeps_to_its_own_prefix_through_restores_and_leaves_nothing() -> Result<()> {
    let host = Cluster::host().await?;
    let home = host.space("external").await?;
    let etcd = Etcd::start(&home).await?;
    let class = host.class(json!({"externalEtcd": {"endpoints": [etcd.url], "secretName": home.name}})).await?;
    // If the test fails, etcd goes with the namespace, whose deletion must not then wait for it.
    let control_plane = json!({"optimizeFor": "Speed", "storage": {"external": true}});
    let spec = json!({"className": class, "deletionPolicy": "Retain", "controlPlane": control_plane});
    home.create(VIRTUAL_CLUSTER, "dev", json!({"spec": spec})).await?;
    let address = home.at(VIRTUAL_CLUSTER, "dev");
    let held = host.until_reason(&address, "Ready", "ExternalStoreFailed").await?;
    assert!(held.text("message").contains("authentication is not enabled"), "{held}");
    assert!(host.api.get(&home.at(SECRET, "dev-pki")).await?.is_none());
    for command in ["user add root:word", "auth enable"] {
        etcd.run("root", command).await?;
    }

    let tenant = Tenant::open(&host, &address).await?;
    tenant.until_ready().await?;
    tenant.create(&CONFIG_MAP.at("default", "mine"), json!({})).await?;
    assert!(home.list(PVC, "").await?.is_empty());
    assert!(home.get(POD, "dev-0").await?.items("spec.containers").iter().all(|program| program["name"] != "etcd"));
    let keys = home.get(SECRET, "dev-pki").await?;
    for name in ["store.crt", "store.key"] {
        std::fs::write(etcd.files.join(name), BASE64_STANDARD.decode(keys["data"][name].text(""))?)?;
    }
    let own = format!("/sublet/{}/configmaps/default/mine", tenant.id);
    assert_eq!(etcd.run("store", &format!("get --keys-only {own}")).await?, own);
    for command in ["get /sublet/neighbour/key", "get --prefix /sublet/", "del /sublet/neighbour/key"] {
        etcd.denies_tenant(command).await?;
    }

    for (change, complaint) in [
        (json!({"controlPlane": {"storage": {"external": false}}}), "cannot change"),
        (json!({"controlPlane": {"storage": {"size": "1Gi"}}}), "an external store"),
    ] {
        let refusal = tenant.edit(change).await.unwrap_err().to_string();
        assert!(refusal.contains(complaint), "{refusal}");
    }
    let clone = Box::pin(restores_change_only_their_own_prefix(&home, &tenant, &etcd, spec)).await?;

    for leaving in [&tenant, &clone] {
        leaving.edit(json!({"deletionPolicy": "Delete"})).await?;
        home.delete(VIRTUAL_CLUSTER, &leaving.address.key.name).await?;
    }
    for leaving in [&tenant, &clone] {
        host.until_gone(&leaving.address).await?;
    }
    assert_eq!(etcd.run("root", "get --keys-only --prefix /").await?, "/sublet/neighbour/key");
    for command in ["user list", "role list"] {
        assert_eq!(etcd.run("root", command).await?, "root");
    }
    etcd.denies_tenant(&format!("put {own} back")).await
}

/// A restore and its undo, and beside them a clone with this spec, which is returned.
async fn restores_change_only_their_own_prefix(
    home: &Space,
    tenant: &Tenant,
    etcd: &Etcd,
    mut spec: Value,
) -> Result<Tenant> {
    home.create(SECRET, "backup-key", json!({"stringData": {"key": "0123456789abcdef".repeat(2)}})).await?;
    home.create(PVC, "backups", small_claim()).await?;
    let destination = json!({"keySecretName": "backup-key", "volume": {"claimName": "backups"}});
    tenant.edit(json!({"backups": {"destination": destination}})).await?;
    let (kept, later) = (SECRET.at("default", "kept"), CONFIG_MAP.at("default", "later"));
    let written = tenant.create(&kept, json!({"stringData": {"word": "kept"}})).await?;
    sublet(&home.cluster, &home.name, "backup dev --name first --timeout 2m").await?;
    let backup = home.get(BACKUP, "first").await?;
    spec.set("backups.restore", json!({"file": backup.text("status.file"), "destination": destination}));

    tenant.api.delete(&kept, written.uid(), None).await?;
    let newer = tenant.create(&later, json!({})).await?;
    etcd.run("root", "put /sublet/neighbour/key newer").await?;
    // With the key's revisions, which any write would change.
    let neighbour = async || {
        let reply: Value = etcd.run("root", "get --write-out=json --prefix /sublet/neighbour/").await?.parse()?;
        Result::<Value>::Ok(reply["kvs"].clone())
    };
    let before = neighbour().await?;
    let has_the_backup = async |restored: &Tenant| -> Result<()> {
        let secret = once_restored(restored, &kept).await?.context("the Secret was not restored")?;
        ensure!(secret.uid() == written.uid() && secret.text("data.word") == "a2VwdA==");
        ensure!(once_restored(restored, &later).await?.is_none(), "the objects are not the backup's");
        Ok(())
    };
    let restore_and_undo = async {
        sublet(&home.cluster, &home.name, "restore dev --latest --timeout 5m").await?;
        has_the_backup(tenant).await?;
        sublet(&home.cluster, &home.name, "restore dev --undo --timeout 5m").await?;
        let undone = once_restored(tenant, &later).await?.context("the restore was not undone")?;
        ensure!(undone.uid() == newer.uid(), "it is another ConfigMap");
        ensure!(once_restored(tenant, &kept).await?.is_none(), "the undo left an object of the backup");
        anyhow::Ok(())
    };
    let clone = async {
        let address = home.at(VIRTUAL_CLUSTER, "clone");
        home.cluster.create(&address, json!({"spec": spec})).await?;
        within(Duration::from_mins(5), "the clone is restored", async || {
            let cluster = home.cluster.get(&address).await?;
            ensure!(cluster.is_condition_true("Restored"), "{}", cluster["status"]);
            Ok(())
        })
        .await?;
        let clone = Tenant::open(&home.cluster, &address).await?;
        has_the_backup(&clone).await.context("in the clone")?;
        anyhow::Ok(clone)
    };
    let ((), clone) = tokio::try_join!(Box::pin(restore_and_undo), Box::pin(clone))?;

    let key = format!("/sublet/{}/secrets/default/kept", clone.id);
    ensure!(etcd.run("root", &format!("get --keys-only {key}")).await? == key, "the clone lacks {key}");
    ensure!(before.is_array() && neighbour().await? == before, "the neighbour's prefix was touched");
    Ok(clone)
}

/// Waits until the tenant serves again, and reads an object.
async fn once_restored(tenant: &Tenant, address: &Address) -> Result<Option<Value>> {
    tenant.until_holding(&["Restored", "Ready", "StoreIntact"]).await?;
    eventually("the API answers", async || Ok(tenant.api.get(address).await?)).await
}
