//! Puts Sublet on a host that is running.

use anyhow::Result;
use serde_json::{Value, json};

use crate::host::Host;
use crate::image::{self, Reference};
use crate::process::{Run, step};
use crate::workspace::Executables;

pub const NAMESPACE: &str = "sublet-system";
pub const CHART: &str = "charts/sublet";

pub fn deploy(host: &Host, programs: &Executables) -> Result<()> {
    match &host.image {
        Some(image) => install(host, image),
        None => install(host, &supply_local_host(host, programs)?),
    }
}

pub fn install(host: &Host, Reference { repository, tag }: &Reference) -> Result<()> {
    step("Installing Sublet");
    let mut helm = host.command("helm");
    helm.args(["upgrade", "--install", "sublet"]).arg(host.workspace.root.join(CHART));
    // Tests edit the release's objects, and so come to own some of their fields.
    helm.args(["--namespace", NAMESPACE, "--create-namespace", "--force-conflicts", "--wait", "--timeout=3m"]);
    helm.arg("--set-string").arg(format!("image.repository={repository},image.tag={tag}"));
    if let Some(values) = &host.values {
        helm.arg("--values").arg(values);
    }
    if host.is_local() {
        helm.arg("--set=operator.kubeletInsecureTLS=true");
        // No pod would start on the tests' simulated nodes, which have a taint.
        helm.arg(r#"--set-json=logAgent={"enabled": true, "tolerations": [], "maxUnavailable": "100%"}"#);
        helm.arg("--set-json").arg(format!("defaultClass.spec={}", local_class(host)?));
    }
    if let Err(error) = helm.read() {
        host.kubectl(&["get", "pods,events", "--namespace", NAMESPACE]).run()?;
        return Err(error);
    }
    host.kubectl(&["wait", "--for=create", "virtualclusterclass/default", "--timeout=2m"]).read()?;
    Ok(())
}

/// What the local host's default class says besides the chart's: the versions that it has images of, and requests
/// that fit all tenants of a run on its nodes.
fn local_class(host: &Host) -> Result<Value> {
    let versions: Value = host.workspace.local_host("versions").read()?.parse()?;
    let small = json!({"requests": {"cpu": "20m", "memory": "64Mi"}});
    let resources = json!({"etcd": small, "apiServer": small, "controllerManager": small, "scheduler": small});
    Ok(json!({"versions": versions, "controlPlane": {"resources": resources}}))
}

/// Loads the images. Returns Sublet's.
fn supply_local_host(host: &Host, programs: &Executables) -> Result<Reference> {
    step("Loading the images");
    let workspace = host.workspace;
    let (sublet, fixture) = (image::archive(workspace, "sublet-local"), image::archive(workspace, "fixture"));
    let reference = image::sublet(workspace, programs.get("sublet")?, &sublet)?;
    image::fixture(workspace, programs.get("fixture")?, &fixture)?;
    workspace.local_host("load").args([sublet, fixture]).run()?;
    Ok(reference)
}
