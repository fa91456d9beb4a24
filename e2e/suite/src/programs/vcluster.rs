//! A stand-in for a running vcluster, with none of its code: a real API server with a real Helm release in it, and on
//! the host its control plane, pods and PVCs under vcluster's names and labels. Its copies are created once, here.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sublet_core::access::kubeconfig;
use sublet_core::json::{Json, merge};
use sublet_core::resource::{
    Address, CLUSTER_ROLE_BINDING, POD, PVC, Resource, SECRET, SERVICE, SERVICE_CIDR, VIRTUAL_CLUSTER,
};
use sublet_runtime::api::Filter;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

use crate::{Cluster, Space, eventually, unique};

pub const NAME: &str = "dev";
pub const SHOP: &str = "shop";
pub const MARKER: &str = "vcluster.loft.sh/managed-by=dev";
/// The name that the vcluster's settings add to its certificate.
pub const EXTRA_NAME: &str = "api.shop.test";

pub struct StandIn {
    /// Its namespace on the host.
    pub home: Space,
    /// Its own API.
    pub source: Cluster,
    /// The chart of the release `shop`.
    pub chart: String,
    pub volumes: usize,
}

pub fn host_name(name: &str) -> String {
    format!("{name}-x-{SHOP}-x-{NAME}")
}

async fn install_control_plane(home: &Space, charts: &Path) -> Result<Cluster> {
    let host = &home.cluster;
    let minor = format!("1.{}", host.api.get_path("/version").await?.text("minor"));
    let (versions, range) = (host.versions(&minor).await?, host.get(&SERVICE_CIDR.at("", "kubernetes")).await?);
    let range = &range["spec"]["cidrs"][0];
    let values = json!({
        "standIn": {"kubernetes": versions.kubernetes, "etcd": versions.etcd, "serviceRange": range},
        "controlPlane": {"proxy": {"extraSANs": [EXTRA_NAME]}},
    });
    let chart = charts.join("vcluster").display().to_string();
    host.helm(&["install", NAME, &chart, "--namespace", &home.name, &format!("--set-json={values}")]).await?;
    home.ready_pods("app=vcluster", 1).await?;

    let (secret, service) = (home.get(SECRET, "vc-dev").await?, home.get(SERVICE, NAME).await?);
    let server = json!({
        "server": format!("https://{}", service.text("spec.clusterIP")),
        "tls-server-name": "localhost",
        "certificate-authority-data": secret["data"]["certificate-authority"],
    });
    let tokens = String::from_utf8(BASE64_STANDARD.decode(secret.text("data.tokens"))?)?;
    let path = std::env::temp_dir().join(unique("sublet-e2e-vcluster"));
    std::fs::write(&path, kubeconfig(NAME, &server, NAME, &json!({"token": tokens.split(',').next()})).to_string())?;
    let source = Cluster::open(&path).await?;
    let admin = json!({
        "roleRef": {"apiGroup": CLUSTER_ROLE_BINDING.group(), "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "User", "name": "admin"}],
    });
    let address = CLUSTER_ROLE_BINDING.at("", "admin");
    eventually("the stand-in answers", async || source.create_if_absent(&address, admin.clone()).await).await?;
    Ok(source)
}

impl StandIn {
    /// `charts` is the directory `e2e/suite/tests/data`.
    pub async fn start(host: &Cluster, charts: &Path, volumes: usize) -> Result<Self> {
        let home = host.space("vcluster").await?;
        let source = Box::pin(install_control_plane(&home, charts)).await?;
        let stand_in = Self { home, source, chart: charts.join(SHOP).display().to_string(), volumes };
        Box::pin(stand_in.install_shop()).await?;
        Ok(stand_in)
    }

    pub fn tenant(&self) -> Address {
        VIRTUAL_CLUSTER.at(&self.home.name, "dev-sublet")
    }

    async fn copy(&self, resource: Resource, original: &Value) -> Result<Value> {
        let owner = self.home.get(SERVICE, NAME).await?;
        let mut copy = original.pick(&["metadata.labels", "spec"]);
        let metadata = json!({
            "labels": {"vcluster.loft.sh/managed-by": NAME, "vcluster.loft.sh/namespace": SHOP},
            "annotations": {
                "vcluster.loft.sh/object-name": original.name(),
                "vcluster.loft.sh/object-namespace": SHOP,
                "vcluster.loft.sh/object-uid": original.uid(),
            },
            "ownerReferences": [SERVICE.owner(NAME, owner.uid(), original.controller().is_some())],
        });
        merge(&mut copy, &json!({"metadata": metadata}));
        copy.visit("spec.volumes[].persistentVolumeClaim.claimName", &mut |name| {
            *name = host_name(name.text("")).into();
        });
        self.home.create(resource, &host_name(original.name()), copy).await
    }

    async fn install_shop(&self) -> Result<()> {
        let (source, ports) = (&self.source, json!([{"port": 80, "targetPort": 8080}]));
        let spec = json!({"type": "NodePort", "selector": {"app": "web"}, "ports": ports});
        let service = self.copy(SERVICE, &json!({"metadata": {"name": "web"}, "spec": spec})).await?["spec"].take();
        let (address, port) = (&service["clusterIP"], &service["ports"][0]["nodePort"]);
        let values = json!({"volumes": self.volumes, "clusterIP": address, "nodePort": port});
        let values = format!("--set-json={values}");
        source.helm(&["install", SHOP, &self.chart, "--namespace", SHOP, "--create-namespace", &values]).await?;
        let pods = eventually("the stand-in's controllers have created the pods", async || {
            let pods = source.api.list(POD, SHOP, Filter::ALL).await?;
            ensure!(pods.len() == self.volumes + 1, "there are {}", pods.len());
            Ok(pods)
        })
        .await?;
        let claims = source.api.list(PVC, SHOP, Filter::ALL).await?;
        for (resource, originals) in [(PVC, &claims), (POD, &pods)] {
            for original in originals {
                self.copy(resource, original).await?;
            }
        }
        for claim in &claims {
            let copy =
                self.home.until(PVC, &host_name(claim.name()), |copy| copy.text("status.phase") == "Bound").await?;
            source.api.merge(&PVC.of(claim), &copy.pick(&["spec.volumeName"])).await?;
            source.api.merge(&PVC.of(claim).part("status"), &copy.pick(&["status"])).await?;
        }
        self.home.ready_pods(MARKER, pods.len()).await.map(drop)
    }

    /// Starts `sublet migrate` in the stand-in's namespace.
    pub fn spawn(&self, words: &str) -> Result<Child> {
        let mut command = self.home.cluster.command("sublet");
        command.args(["migrate", "--namespace", &self.home.name]).args(words.split(' '));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().context("cannot start sublet")
    }

    /// What `sublet migrate` prints, if it succeeds.
    pub async fn migrate(&self, words: &str) -> Result<String> {
        let output = self.spawn(words)?.wait_with_output().await?;
        let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
        ensure!(output.status.success(), "sublet migrate {words}: {stdout}{stderr}");
        Ok(stdout)
    }

    /// Deletes the stand-in and its tenants, and waits for those.
    pub async fn remove(self) -> Result<()> {
        self.home.kubectl(&["delete", "virtualclusters", "--all", "--timeout=5m"]).await?;
        self.home.cluster.kubectl(&["delete", "namespace", &self.home.name, "--wait=false"]).await?;
        Ok(std::fs::remove_file(&self.source.kubeconfig)?)
    }
}

/// Reads a run's progress until it begins this step.
pub async fn until_step(run: &mut Child, step: &str) -> Result<()> {
    let (mut lines, mut said) = (BufReader::new(run.stderr.as_mut().context("it has no output")?).lines(), Vec::new());
    while let Some(line) = lines.next_line().await? {
        if line.contains(&format!("s  {step}: ")) {
            return Ok(());
        }
        said.push(line);
    }
    anyhow::bail!("sublet migrate has ended before the step {step}: {}", said.join("\n"))
}
