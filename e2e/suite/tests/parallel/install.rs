//! The chart, the Kustomize install and the samples.

use std::collections::BTreeMap;

use sublet_core::json::difference;
use sublet_e2e::prelude::*;

const CONFIG: &str = "../../config";

/// The objects of a YAML stream, by kind and name.
pub fn objects(yaml: &str) -> Result<BTreeMap<String, Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml)?;
    let objects = documents.into_iter().filter(|document| document.has("kind"));
    Ok(objects.map(|object| (format!("{} {}", object.text("kind"), Key::of(&object)), object)).collect())
}

pub async fn helm_template(host: &Cluster, settings: &[&str]) -> Result<String> {
    let template = ["template", "sublet", CHART, "--include-crds", "--namespace", OPERATOR_NAMESPACE];
    host.helm(&[&template, settings].concat()).await
}

#[tokio::test]
async fn helm_and_kustomize_give_the_same_objects() -> Result<()> {
    let host = Cluster::host().await?;
    let chart = objects(&helm_template(&host, &["--no-hooks"]).await?)?;
    let mut kustomized = objects(&host.kubectl(&["kustomize", CONFIG]).await?)?;
    assert!(kustomized.remove(&format!("Namespace {OPERATOR_NAMESPACE}")).is_some(), "Kustomize makes no namespace");
    assert!(chart.contains_key("CustomResourceDefinition virtualclusters.sublet.dev"));
    assert!(chart.contains_key(&format!("Deployment {OPERATOR_NAMESPACE}/sublet")));
    assert_eq!(difference(&json!(chart), &json!(kustomized)), None);
    Ok(())
}

/// Argo CD renders the chart at every sync, and would see anything random in it as drift.
#[tokio::test]
async fn the_chart_renders_the_same_every_time() -> Result<()> {
    let host = Cluster::host().await?;
    assert_eq!(helm_template(&host, &[]).await?, helm_template(&host, &[]).await?);
    Ok(())
}

#[tokio::test]
async fn the_image_is_a_setting_of_the_chart() -> Result<()> {
    let host = Cluster::host().await?;
    let settings = ["--set=image.repository=mirror.test/sublet", "--set=image.tag=pinned"];
    let rendered = helm_template(&host, &settings).await?;
    assert!(!rendered.contains("ghcr.io"), "the default registry is still named");
    let deployment = &objects(&rendered)?[&format!("Deployment {OPERATOR_NAMESPACE}/sublet")];
    assert_eq!(deployment.each("spec.template.spec.containers[].image"), ["mirror.test/sublet:pinned"]);
    Ok(())
}

#[tokio::test]
async fn the_host_accepts_every_sample() -> Result<()> {
    let space = Cluster::host().await?.space("samples").await?;
    let mut samples = Vec::new();
    for file in std::fs::read_dir(format!("{CONFIG}/samples"))? {
        // The sample CI job has a directory, and a test that runs it.
        let path = file?.path();
        if path.is_file() {
            samples.extend(objects(&std::fs::read_to_string(path)?)?.into_values());
        }
    }
    // A dry run does not make the samples' own namespace, so they go into one that exists.
    for sample in &mut samples {
        sample.unset("metadata.namespace");
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": samples}).to_string();
    let apply = ["apply", "--dry-run=server", "--namespace", &space.name, "--filename=-", "--output=name"];
    let applied = space.cluster.kubectl_with_input(&apply, &list).await?;
    for kind in ["virtualcluster.sublet.dev/", "virtualclusterclass.sublet.dev/"] {
        assert!(applied.contains(kind), "no sample is a {kind}: {applied}");
    }
    Ok(())
}
