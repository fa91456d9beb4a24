//! Bootstrap charts, with real Helm, a chart repository and an OCI registry.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use sublet_crds::BOOTSTRAPPED;
use sublet_e2e::nodes::signal;
use sublet_e2e::prelude::*;

use crate::support::create_for;

const REGISTRY: &str = "sublet.test/registry:dev";
/// The kubelet would expand this in an argument.
const PASSWORD: &str = "open$(HOME)sesame";
const HTPASSWD: &str = "robot:$2b$04$OPnSmDoIfPifJM5uSqMxsuRELR8eaaY9q.u1aDtmf4UZSJkmxmWU2";
const PATIENCE: Duration = Duration::from_mins(6);
/// A release shows its values, and refuses to come before the ConfigMap that it `needs`.
const TEMPLATE: &str = r#"
{{- if and .Values.needs (not (lookup "v1" "ConfigMap" "default" (.Values.needs | default ""))) }}
{{- fail (printf "%s is not there yet" .Values.needs) }}
{{- end }}
{{- if .Values.refuse }}{{ fail (printf "no use for %s" .Values.word) }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name }}}
data: {version: {{ .Chart.Version | quote }}, values: {{ toJson .Values | quote }}}
{{- with .Values.pod }}
---
{{ toJson . }}
{{- end }}
"#;

/// Packages the chart `sample` as 1.0.0 and 2.0.0, with a repository's index.
async fn package(host: &Cluster, name: &str) -> Result<PathBuf> {
    let directory = std::env::temp_dir().join("sublet-e2e").join(name);
    std::fs::create_dir_all(directory.join("sample/templates"))?;
    std::fs::write(directory.join("sample/Chart.yaml"), "apiVersion: v2\nname: sample\nversion: 0.0.0\n")?;
    std::fs::write(directory.join("sample/templates/all.yaml"), TEMPLATE)?;
    let path = directory.display().to_string();
    for version in ["1.0.0", "2.0.0"] {
        host.helm(&["package", &format!("{path}/sample"), "--version", version, "--destination", &path]).await?;
    }
    host.helm(&["repo", "index", &path]).await?;
    Ok(directory)
}

fn encoded(directory: &Path, files: &[&str]) -> Result<Value> {
    files.iter().map(|file| Ok((*file, BASE64_STANDARD.encode(std::fs::read(directory.join(file))?)))).collect()
}

/// One pod serves the repository on port 8080, and the registry, with TLS and a login, on 5000. Returns its IP and CA.
async fn serve(space: &Space, directory: &Path) -> Result<(String, String)> {
    let files = encoded(directory, &["index.yaml", "sample-1.0.0.tgz", "sample-2.0.0.tgz"])?;
    space.create(CONFIG_MAP, "charts", json!({"binaryData": files})).await?;
    let script =
        "httpd -p 8080 -h /charts; until [ -e /tmp/ready ]; do sleep 0.2; done; exec /registry serve /tmp/config";
    let container = json!({"image": REGISTRY, "volumeMounts": [{"name": "charts", "mountPath": "/charts"}]});
    let volumes = json!([{"name": "charts", "configMap": {"name": "charts"}}]);
    let server =
        space.run("server", pod(script, json!({"container": container, "spec": {"volumes": volumes}}))).await?;
    let ip = server.text("status.podIP").to_owned();
    let issued = rcgen::generate_simple_self_signed([ip.clone()])?;
    let (certificate, key) = (issued.cert.pem(), issued.signing_key.serialize_pem());
    let config = json!({
        "version": 0.1,
        "storage": {"inmemory": {}},
        "http": {"addr": ":5000", "tls": {"certificate": "/tmp/crt", "key": "/tmp/key"}},
        "auth": {"htpasswd": {"realm": "charts", "path": "/tmp/users"}},
    });
    let files = [("crt", &*certificate), ("key", &*key), ("users", HTPASSWD), ("config", &*config.to_string())]
        .map(|(name, text)| format!("echo '{text}' >/tmp/{name}"));
    space.exec("server", &format!("{}; touch /tmp/ready", files.join("; "))).await?;
    std::fs::write(directory.join("ca.crt"), &certificate)?;
    let (path, target) = (directory.display(), format!("oci://{ip}:5000/platform"));
    let (archive, ca) = (format!("{path}/sample-1.0.0.tgz"), format!("{path}/ca.crt"));
    let push = ["push", &archive, &target, "--ca-file", &ca, "--username", "robot", "--password", PASSWORD];
    eventually("the registry takes the chart", async || space.cluster.helm(&push).await).await?;
    Ok((ip, certificate))
}

async fn offer(space: &Space, address: &Address, mut fields: Value) -> Result<Value> {
    fields.set_label(names::BOOTSTRAP, "true");
    create_for(&space.cluster, &space.name, address, fields).await
}

/// Returns the VirtualCluster, once the condition for its current spec has this reason.
async fn until_reason(tenant: &Tenant, reason: &str) -> Result<Value> {
    within(PATIENCE, &format!("{BOOTSTRAPPED} has the reason {reason}"), async || {
        let cluster = tenant.host.get(&tenant.address).await?;
        let condition = cluster.condition(BOOTSTRAPPED).cloned().unwrap_or_default();
        let is_current = condition["observedGeneration"] == cluster["metadata"]["generation"];
        ensure!(is_current && condition["reason"] == reason, "{condition} {}", cluster["status"]["charts"]);
        Ok(cluster)
    })
    .await
}

/// The chart's version and the values that a release was rendered with.
async fn rendered(tenant: &Tenant, namespace: &str, release: &str) -> Result<(String, Value)> {
    let shown = tenant.get(&CONFIG_MAP.at(namespace, release)).await?;
    Ok((shown.text("data.version").to_owned(), shown.text("data.values").parse()?))
}

/// That leaves the release pending. Then the pod becomes healthy, and the release has to be installed anew.
async fn kill_helm_while_it_waits_for(tenant: &Tenant, last: &Address) -> Result<()> {
    let host = &tenant.host;
    within(PATIENCE, "the last chart's pod runs", async || {
        let (pod, cluster) = (tenant.api.get(last).await?.unwrap_or_default(), host.get(&tenant.address).await?);
        ensure!(pod.text("status.phase") == "Running", "{}", cluster["status"]);
        let charts = cluster.items("status.charts");
        assert!(!cluster.is_condition_true(BOOTSTRAPPED) && !Value::from(charts).to_string().contains("not there yet"));
        Ok(())
    })
    .await?;
    let record = SECRET.at("apps", "sh.helm.release.v1.packed.v1");
    let pending = tenant.get(&record).await?;
    assert_eq!(pending.label("status"), Some("pending-install"));
    let helm = Filter { labels: "sublet.dev/component=helm", fields: "status.phase=Running" };
    let running =
        eventually("Helm's pod runs", async || host.api.list(POD, &tenant.id, helm).await?.pop().context("none"));
    let running = running.await?;
    signal(&running, "helm", "KILL").await?;
    tenant.kubectl(&["--namespace=apps", "exec", "slow", "--", "touch", "/tmp/healthy"]).await?;
    until_reason(tenant, "Ready").await?;
    assert_ne!(tenant.get(&record).await?.uid(), pending.uid());
    Ok(())
}

#[tokio::test]
async fn charts_of_a_class_and_a_tenant_are_installed_in_order_upgraded_and_removed() -> Result<()> {
    let host = Cluster::host().await?;
    let space = host.space("charts").await?;
    let (name, directory) = (&space.name, package(&host, &space.name).await?);
    let (ip, ca) = serve(&space, &directory).await?;
    let login = json!({"stringData": {"username": "robot", "password": PASSWORD, "ca.crt": ca}});
    offer(&space, &SECRET.at(OPERATOR_NAMESPACE, name), login).await?;
    let first = CONFIG_MAP.at("default", "first").object(json!({})).to_string();
    offer(&space, &CONFIG_MAP.at(OPERATOR_NAMESPACE, name), json!({"data": {"first.json": first}})).await?;
    let agent = json!({
        "name": "agent", "repository": format!("oci://{ip}:5000/platform"), "chart": "sample", "version": "1.0.0",
        "secretName": name, "values": {"needs": "first"},
    });
    let class = json!({
        "podSecurity": "restricted",
        "network": {"privateRanges": [format!("{ip}/32")]},
        "bootstrap": {"sources": [{"kind": "ConfigMap", "name": name}], "charts": [agent]},
    });
    let tenant = Tenant::own("charts", json!({"className": host.class(class).await?})).await?;

    let home = &tenant.address.key.namespace;
    let archive = json!({"binaryData": encoded(&directory, &["sample-2.0.0.tgz"])?});
    offer(&space, &CONFIG_MAP.at(home, name), archive).await?;
    let values = "\u{feff}word: from-a-secret\r\nsize: 1\r\n";
    offer(&space, &SECRET.at(home, name), json!({"stringData": {"values.yaml": values}})).await?;
    let confined = json!({
        "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "runAsNonRoot": true, "runAsUser": 1000,
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let probe = json!({"exec": {"command": ["test", "-e", "/tmp/healthy"]}, "periodSeconds": 1, "timeoutSeconds": 10});
    let slow = pod("sleep 9999", json!({"container": {"securityContext": confined, "readinessProbe": probe}}));
    let mut web = json!({
        "name": "web", "repository": format!("http://{ip}:8080"), "chart": "sample", "version": "1.0.0",
        "valuesFrom": [{"kind": "Secret", "name": name}], "values": {"needs": "agent", "size": 2},
    });
    let last = POD.at("apps", "slow");
    let packed = json!({
        "name": "packed", "namespace": "apps", "configMapName": name,
        "values": {"needs": "web", "pod": last.object(slow)},
    });
    let edit = async |charts: Value| tenant.edit(json!({"bootstrap": {"charts": charts}})).await;
    let refusal = edit(json!([web, web])).await.err().context("two charts of one name were accepted")?;
    assert!(refusal.to_string().contains("two charts have the same name"), "{refusal}");
    edit(json!([web, packed])).await?;

    kill_helm_while_it_waits_for(&tenant, &last).await?;
    let cluster = until_reason(&tenant, "Ready").await?;
    assert_eq!(cluster.each("status.charts[].name"), ["agent", "web", "packed"]);
    assert_eq!(cluster.each("status.charts[].state"), ["Installed"; 3]);
    let wanted = json!({"needs": "agent", "size": 2, "word": "from-a-secret"});
    assert_eq!(rendered(&tenant, "default", "web").await?, ("1.0.0".into(), wanted));
    assert_eq!(rendered(&tenant, "apps", "packed").await?.0, "2.0.0");

    web.set("values.refuse", true);
    edit(json!([web])).await?;
    let failed = until_reason(&tenant, "ChartFailed").await?;
    let message = failed.condition(BOOTSTRAPPED).map_or("", |condition| condition.text("message"));
    assert!(message.contains("default/web") && message.contains("no use for ***"), "{message}");
    assert!(tenant.api.get(&CONFIG_MAP.at("apps", "packed")).await?.is_none(), "the removed chart stays");

    web.set("version", "2.0.0");
    web.unset("values");
    edit(json!([web])).await?;
    let cluster = until_reason(&tenant, "Ready").await?;
    let wanted = json!({"size": 1, "word": "from-a-secret"});
    assert_eq!(rendered(&tenant, "default", "web").await?, ("2.0.0".into(), wanted));
    assert_eq!(cluster.each("status.charts[].revision"), [1, 2]);
    eventually("no Job is left", async || {
        ensure!(host.api.list(JOB, &tenant.id, Filter::ALL).await?.is_empty(), "there is one");
        Ok(())
    })
    .await?;
    Ok(std::fs::remove_dir_all(directory)?)
}
