//! What a container finds around it: variables, files and its identity.

use sublet_e2e::prelude::*;

use super::{ZONE, compare, environment, events, hosts, outline, resolver};
use crate::support::web_service;

/// The mode, owner and lines of each file under `/mnt`.
async fn files(space: &Space, name: &str) -> Result<Value> {
    let script = r#"for f in $(find -L /mnt -type f ! -path '*/..*'); do
        echo "@@$f"; stat -Lc '%a %u:%g' "$f"; cat "$f"; echo
    done"#;
    let text = space.exec(name, script).await?;
    let file = |block: &str| {
        // A known difference: the annotations that a kubelet adds for itself are in no API object.
        let mut lines = block.lines().filter(|line| !line.is_empty() && !line.starts_with("kubernetes.io/config."));
        let (path, access) = (lines.next().unwrap_or_default().to_owned(), lines.next());
        let lines: Vec<_> = lines.collect();
        (path, json!({"access": access, "lines": lines}))
    };
    Ok(text.split("@@").skip(1).map(file).collect())
}

async fn every_reference(space: &Space) -> Result<Value> {
    space.kubectl(&["create", "--filename=tests/data/every-reference.yaml"]).await?;
    let reader = space.until(POD, "reader", |pod| pod.is_condition_true("Ready")).await?;
    let identity = "test -s /mnt/scratch/argument && id && pwd && hostname -f && find /mnt/scratch -type d \
        && cd /var/run/secrets/kubernetes.io/serviceaccount && ls && cat namespace";
    let identity = eventually("the container has run its command", async || space.exec("reader", identity).await);
    let mut seen = json!({"identity": identity.await?, "status": outline(&reader)});
    seen["addresses"] = reader["status"].pick(&["hostIP", "hostIPs", "podIP", "podIPs"]);
    seen["spec"] = reader["spec"].pick(&["nodeName", "dnsPolicy", "hostname", "imagePullSecrets", "tolerations"]);
    seen["metadata"] = reader["metadata"].pick(&["labels", "annotations", "finalizers", "ownerReferences"]);
    seen["environment"] = environment(space, "reader").await?;
    seen["files"] = files(space, "reader").await?;
    seen["hosts"] = hosts(space, "reader").await?.into();
    seen["resolver"] = resolver(space, "reader").await?;
    seen["events"] = json!(events(space, "reader", &["Scheduled", "Pulled", "Created", "Started"], 4).await?);

    let edit = json!({"labels": {"app": null, "tier": "edited"}, "annotations": {"example.com/note": "edited"}});
    space.merge(POD, "reader", json!({"metadata": edit})).await?;
    let followed =
        "cd /mnt; grep -q edited self/labels && grep -q edited self/annotations && grep -q edited projected/note";
    eventually("the files follow the edit", async || space.exec("reader", followed).await).await?;
    seen["edited"] = files(space, "reader").await?;
    Ok(seen)
}

#[tokio::test]
async fn a_container_sees_the_same_variables_files_and_identity() -> Result<()> {
    let seen = compare("references", every_reference).await?;
    for (variable, value) in [
        ("NAME", "reader"),
        ("NAMESPACE", "<namespace>"),
        ("POD_UID", "<uid of reader>"),
        ("INSTANCE", "shop"),
        ("ACCOUNT", "reader"),
        ("SECRET_phrase", "open sesame"),
        ("KUBERNETES_SERVICE_HOST", "<cluster address of kubernetes>"),
        ("DATA_STORE_PORT_7946_UDP", "udp://<cluster address of data-store>:7946"),
        ("EXPANDED", "<cluster address of data-store> round $(NAME) $(UNKNOWN)"),
    ] {
        assert_eq!(seen["environment"][variable], value, "{variable}");
    }
    assert_eq!(seen["files"]["/mnt/self/uid"]["lines"], json!(["<uid of reader>"]));
    assert_eq!(seen["files"]["/mnt/projected/deep/phrase"]["lines"], json!(["open sesame"]));
    assert_eq!(seen["edited"]["/mnt/self/labels"]["lines"][1], r#"tier="edited""#);
    assert_eq!(seen["resolver"]["nameservers"], json!(["<cluster address of kube-dns>", "192.0.2.53"]));
    assert_eq!(seen["resolver"]["options"], json!(["edns0", "ndots:2"]));
    assert!(seen.text("identity").contains("/mnt/scratch/<namespace>/reader"), "{}", seen["identity"]);
    Ok(())
}

async fn token_files(space: &Space) -> Result<Value> {
    let projected = json!({"defaultMode": 0o400, "sources": [{"serviceAccountToken": {"path": "token"}}]});
    let with = |context: Value| {
        let spec = json!({"securityContext": context, "volumes": [{"name": "own", "projected": projected}]});
        pod(WEB, json!({"spec": spec, "container": {"volumeMounts": [{"name": "own", "mountPath": "/mnt"}]}}))
    };
    let (user, group) = (with(json!({"runAsUser": 1000})), with(json!({"runAsUser": 1000, "fsGroup": 3000})));
    tokio::try_join!(space.run("user", user), space.run("group", group))?;
    let files = "/mnt/token /var/run/secrets/kubernetes.io/serviceaccount/token";
    let read = format!("cat {files} > /dev/null && echo read");
    // A known difference: the files are root's, and so without an fsGroup they have another mode.
    Ok(json!({
        "user": space.exec("user", &read).await?,
        "group": space.exec("group", &format!("{read} && stat -Lc %a:%g {files}")).await?,
    }))
}

#[tokio::test]
async fn a_pod_that_is_not_root_reads_its_token_whatever_the_volumes_mode() -> Result<()> {
    let seen = compare("modes", token_files).await?;
    assert_eq!(seen, json!({"user": "read", "group": "read\n640:3000\n640:3000"}));
    Ok(())
}

async fn clashing_variables(space: &Space) -> Result<Value> {
    space.create(SERVICE, "redis", web_service("redis")).await?;
    space.create(CONFIG_MAP, "settings", json!({"data": {"REDIS_PORT": "6379"}})).await?;
    let container = json!({"envFrom": [{"configMapRef": {"name": "settings"}}]});
    let unlinked = json!({"enableServiceLinks": false, "automountServiceAccountToken": false});
    space.run("unlinked", pod(WEB, json!({"spec": unlinked}))).await?;
    space.run("linked", pod(WEB, json!({"container": container}))).await?;
    Ok(json!({
        "linked": environment(space, "linked").await?,
        "unlinked": environment(space, "unlinked").await?,
        "token": space.exec("unlinked", "test -e /var/run/secrets && echo mounted || echo absent").await?,
    }))
}

#[tokio::test]
async fn service_variables_yield_to_env_from_and_can_be_switched_off() -> Result<()> {
    let seen = compare("links", clashing_variables).await?;
    assert_eq!(seen["linked"]["REDIS_PORT"], "6379");
    assert_eq!(seen["linked"]["REDIS_SERVICE_PORT_HTTP"], "80");
    assert!(!seen.has("unlinked.REDIS_SERVICE_HOST") && seen.has("unlinked.KUBERNETES_SERVICE_HOST"));
    assert_eq!(seen["token"], "absent");
    Ok(())
}

async fn missing_references(space: &Space) -> Result<Value> {
    let variable = json!({"name": "PHRASE", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "phrase"}}});
    space.create(POD, "variable", pod(WEB, json!({"container": {"env": [variable]}}))).await?;
    let spec = json!({"nodeSelector": {ZONE: "c"}, "volumes": [{"name": "map", "configMap": {"name": "late"}}]});
    let container = json!({"volumeMounts": [{"name": "map", "mountPath": "/mnt"}]});
    space.create(POD, "volume", pod(WEB, json!({"spec": spec, "container": container}))).await?;

    let failure = eventually("the mount fails for want of the ConfigMap", async || {
        let lines = events(space, "volume", &["FailedMount"], 1).await?;
        lines.into_iter().find(|line| line.contains("not found")).context("it fails for another reason")
    });
    let failure = failure.await?;
    space.create(CONFIG_MAP, "late", json!({"data": {"colour": "green"}})).await?;
    let blames_secret = |reason: &Value| reason.text("message").contains("not found");
    let stuck = |pod: &Value| pod.each("status.containerStatuses[].state.waiting").into_iter().any(blames_secret);
    let waiting = outline(&space.until(POD, "variable", stuck).await?);
    space.until(POD, "volume", |pod| pod.is_condition_true("Ready")).await?;
    Ok(json!({"waiting": waiting, "failure": failure, "mounted": files(space, "volume").await?}))
}

#[tokio::test]
async fn a_missing_reference_is_reported_under_the_name_that_the_pod_gave() -> Result<()> {
    let seen = compare("missing", missing_references).await?;
    assert_eq!(seen["waiting"]["containerStatuses"][0].text("state.waiting.message"), r#"secret "absent" not found"#);
    assert!(seen.text("failure").ends_with(r#"configmap "late" not found"#), "{seen}");
    assert_eq!(seen["mounted"]["/mnt/colour"]["lines"], json!(["green"]));
    Ok(())
}
