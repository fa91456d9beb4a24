//! What cannot be honoured is refused with a reason, and what the host changes or refuses is handled in the open.

use http::Method;
use sublet_core::json::merge;
use sublet_e2e::prelude::*;

use crate::support::{claim, copy_name, create_for, granted, oversized, until_quiet, web_service};

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_at_admission_by_the_name_of_its_field() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("refused").await?;
    let mut external = web_service("web");
    external.set("spec.externalIPs", json!(["192.0.2.1"]));
    let volume = |mut source: Value| {
        source["name"] = json!("data");
        oversized(json!({"spec": {"volumes": [source]}}))
    };
    let iscsi = json!({"targetPortal": "192.0.2.1:3260", "iqn": "iqn.2001-04.test.example:disk", "lun": 0});
    let devices = json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]});
    for (resource, field, fields) in [
        (SERVICE, "externalIPs", external),
        (POD, "resourceClaims", oversized(json!({"spec": devices}))),
        (POD, "nfs", volume(json!({"nfs": {"server": "192.0.2.1", "path": "/"}}))),
        (POD, "iscsi", volume(json!({"iscsi": iscsi}))),
    ] {
        let error = space.create(resource, "refused", fields).await.err().with_context(|| format!("{field} passed"))?;
        assert!(error.to_string().contains("sublet") && error.to_string().contains(field), "{error}");
    }

    let template = oversized(json!({"metadata": {"labels": {"app": "big"}}, "spec": devices}));
    let spec = json!({"selector": {"matchLabels": {"app": "big"}}, "template": template});
    space.create(DEPLOYMENT, "big", json!({"spec": spec})).await?;
    let failing = space.until(DEPLOYMENT, "big", |deployment| deployment.is_condition_true("ReplicaFailure")).await?;
    let why = failing.condition("ReplicaFailure").context("the condition went")?.text("message");
    assert!(why.contains("resourceClaims"), "{why}");
    Ok(())
}

/// The tenant's admin can act as the syncer, whom the admission policies let pass.
#[tokio::test]
async fn what_gets_past_admission_is_refused_by_the_syncer() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("bypassed").await?;
    let as_syncer = ["--as", names::SYNCER_USER, "--as-group=system:masters"];
    let service = space.create(SERVICE, "web", web_service("web")).await?;
    let patch = json!({"metadata": {"labels": {"edited": "yes"}}, "spec": {"externalIPs": ["192.0.2.1"]}}).to_string();
    space.kubectl(&[&as_syncer[..], &["patch", "service", "web", "--patch", patch.as_str()]].concat()).await?;
    let address = tenant.copy_address(SERVICE, &service);
    let copy = tenant.host.until(&address, "follows the edit", |copy| copy.label("edited").is_some()).await?;
    assert!(!copy.has("spec.externalIPs"), "{copy}");
    assert!(space.until_event("web", "Unsupported").await?.text("message").contains("externalIPs"));

    let volume = json!({"name": "data", "nfs": {"server": "192.0.2.1", "path": "/"}});
    let source = json!({"apiGroup": "example.com", "kind": "Archive", "name": "old"});
    let create = [&as_syncer[..], &["create", "--filename=-"]].concat();
    for (resource, name, field, fields) in [
        (POD, "mounter", "nfs", oversized(json!({"spec": {"volumes": [volume]}}))),
        (PVC, "filled", "dataSourceRef", claim(&json!({"dataSourceRef": source}))),
    ] {
        let original = space.at(resource, name).object(fields);
        tenant.kubectl_with_input(&create, &original.to_string()).await?;
        let event = space.until_event(name, "Unsupported").await?;
        assert!(event.text("message").contains(field), "{event}");
        assert_eq!(tenant.host.api.get(&tenant.copy_address(resource, &original)).await?, None);
    }
    Ok(())
}

#[tokio::test]
async fn a_key_that_both_sides_keep_setting_gets_a_warning_and_a_back_off() -> Result<()> {
    const KEY: &str = "example.com/owner";
    let tenant = granted().await?;
    let space = tenant.space("contest").await?;
    let mut fields = web_service("web");
    fields.set_annotation(KEY, "tenant");
    let service = space.create(SERVICE, "web", fields).await?;
    let address = SERVICE.of(&tenant.copy(SERVICE, &service).await?);
    assert_eq!(tenant.host.get(&address).await?.annotation(KEY), Some("tenant"));

    let overwrite = json!({"metadata": {"annotations": {KEY: "host", "example.com/uncontested": "host"}}});
    let warning = eventually("the tenant is warned", async || {
        tenant.host.api.merge(&address, &overwrite).await?;
        space.events("web").await?.into_iter().find(|event| event["reason"] == "Contested").context("not yet")
    })
    .await?;
    assert_eq!(warning["type"], "Warning");
    assert!(warning.text("message").contains(KEY), "{warning}");

    // Without a back-off, the syncer would put its value back before the host's controller looked again.
    eventually("the syncer backs off", async || {
        tenant.host.api.merge(&address, &overwrite).await?;
        throughout(Duration::from_secs(1), "the host's value stays", async || {
            ensure!(tenant.host.get(&address).await?.annotation(KEY) == Some("host"), "it was put back");
            Ok(())
        })
        .await
    })
    .await?;
    assert_eq!(space.get(SERVICE, "web").await?.at("metadata.annotations"), &json!({KEY: "tenant"}));
    let copy =
        tenant.host.until(&address, "is the tenant's again", |copy| copy.annotation(KEY) == Some("tenant")).await?;
    assert_eq!(copy.annotation("example.com/uncontested"), Some("host"));
    Ok(())
}

/// One tenant does for all of these, since each puts a rule on the workload namespace.
#[tokio::test]
async fn a_strict_host_changes_and_refuses_copies_without_misleading_the_tenant() -> Result<()> {
    let class = Cluster::host().await?.class(json!({"podSecurity": "restricted"})).await?;
    let spec = json!({"className": class, "controlPlane": {"storage": {"ephemeral": true}}});
    let tenant = Tenant::own("strict", spec).await?;
    let space = tenant.space("strict").await?;

    quota_admits_a_guaranteed_member(&tenant, &space).await.context("under a quota")?;
    quota_refusal_reaches_the_pod(&tenant, &space).await.context("over a quota")?;
    defaults_stay_on_the_host(&tenant, &space).await.context("under a LimitRange")?;
    default_class_stays_in_the_tenant(&tenant, &space).await.context("with a StorageClass of the tenant's")?;
    until_quiet(&tenant).await.context("after the host changed a copy")?;
    status_flows_past_a_refused_update(&tenant, &space).await.context("under an admission policy")?;

    let mut seen = space.list(EVENT, "").await?;
    let pods = space.list(POD, "").await?;
    seen.extend(pods.iter().map(|pod| pod["status"].clone()));
    let seen = Value::from(seen).to_string();
    for name in pods.iter().map(copy_name).chain([tenant.id.clone()]) {
        assert!(!seen.contains(&name), "the host's name {name} shows in {seen}");
    }
    Ok(())
}

/// A pod that meets the `restricted` level.
fn restricted(changes: &Value) -> Value {
    let user = json!({"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}});
    let bare = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let mut all = json!({"spec": {"securityContext": user}, "container": {"securityContext": bare}});
    merge(&mut all, changes);
    pod(WEB, all)
}

fn guaranteed(cpu: &str) -> Value {
    let amounts = json!({"cpu": cpu, "memory": "32Mi"});
    restricted(&json!({"container": {"resources": {"requests": amounts, "limits": amounts}}}))
}

/// Waits until a pod says that the host refused it, and checks that it gives `cause`.
async fn until_refused(space: &Space, name: &str, cause: &str) -> Result<()> {
    let refused = |pod: &Value| pod.condition("PodScheduled").is_some_and(|each| each["reason"] == "HostRefused");
    let pending = space.until(POD, name, refused).await?;
    let why = pending.condition("PodScheduled").context("the condition went")?.text("message");
    ensure!(pending.text("status.phase") == "Pending" && why.contains(cause), "it has {}", pending["status"]);
    let event = space.until_event(name, "HostRefused").await?;
    ensure!(event["type"] == "Warning" && event.text("message").contains(cause), "it has the Event {event}");
    Ok(())
}

async fn quota_admits_a_guaranteed_member(tenant: &Tenant, space: &Space) -> Result<()> {
    let quota = QUOTA.at(&tenant.id, "compute");
    let hard = json!({"requests.cpu": "10", "limits.cpu": "10", "requests.memory": "10Gi", "limits.memory": "10Gi"});
    tenant.host.create(&quota, json!({"spec": {"hard": hard}})).await?;
    tenant.host.until(&quota, "is counted", |quota| quota.has("status.used")).await?;

    let mut template = guaranteed("20m");
    template.set_label("app", "db");
    let set = json!({"serviceName": "db", "selector": {"matchLabels": {"app": "db"}}, "template": template});
    space.create(STATEFUL_SET, "db", json!({"spec": set})).await?;
    let member = space.until(POD, "db-0", |pod| pod.is_condition_true("Ready")).await?;
    let copy = tenant.copy(POD, &member).await?;
    for side in [&member, &copy] {
        ensure!(side.text("status.qosClass") == "Guaranteed", "{} is {}", side.name(), side.at("status.qosClass"));
    }
    // A known difference: the copy of a pod with a subdomain has an init container, of the image that the host has.
    let syncer = tenant.syncer_pod().await?;
    ensure!(copy.each("spec.initContainers[].name") == ["sublet"], "the copy is {copy}");
    ensure!(copy.each("spec.initContainers[].image") == syncer.each("spec.containers[].image"), "the copy is {copy}");
    ensure!(!member.has("spec.initContainers") && !member.has("status.initContainerStatuses"), "the pod is {member}");
    Ok(())
}

async fn quota_refusal_reaches_the_pod(tenant: &Tenant, space: &Space) -> Result<()> {
    let greedy = space.create(POD, "greedy", guaranteed("1000")).await?;
    until_refused(space, "greedy", "exceeded quota").await?;

    let quota = tenant.host.get(&QUOTA.at(&tenant.id, "compute")).await?;
    tenant.host.api.delete(&QUOTA.of(&quota), quota.uid(), None).await?;
    tenant.copy(POD, &greedy).await?;
    let judged = |pod: &Value| pod.condition("PodScheduled").is_some_and(|each| each["reason"] == "Unschedulable");
    space.until(POD, "greedy", judged).await?;
    space.delete(POD, "greedy").await
}

/// A known difference: the copy gets the host's defaults, and with them another QoS class, which the tenant never sees.
async fn defaults_stay_on_the_host(tenant: &Tenant, space: &Space) -> Result<()> {
    let limits = json!([{"type": "Container", "defaultRequest": {"cpu": "5m", "memory": "8Mi"}}]);
    tenant.host.create(&LIMIT_RANGE.at(&tenant.id, "defaults"), json!({"spec": {"limits": limits}})).await?;
    until_dry_run(tenant, &json!({}), |outcome| outcome.contains("8Mi")).await?;

    let probe =
        json!({"exec": {"command": ["test", "!", "-e", "/tmp/sick"]}, "periodSeconds": 1, "timeoutSeconds": 10});
    let modest = space.run("modest", restricted(&json!({"container": {"readinessProbe": probe}}))).await?;
    let copy = tenant.copy(POD, &modest).await?;
    ensure!(copy.text("status.qosClass") == "Burstable", "the host gave no defaults: {copy}");
    ensure!(
        modest.text("status.qosClass") == "BestEffort" && modest.text("status.phase") == "Running",
        "it is {modest}"
    );
    for path in [
        "spec.containers[].resources.requests",
        "status.containerStatuses[].resources.requests",
        "status.containerStatuses[].allocatedResources",
    ] {
        ensure!(modest.each(path).is_empty(), "the host's defaults show in {path}: {modest}");
    }
    Ok(())
}

/// Waits until the host's answer to the dry run of a pod passes `test`, since admission reads its rules from a cache.
async fn until_dry_run(tenant: &Tenant, changes: &Value, test: impl Fn(&str) -> bool) -> Result<()> {
    let path = format!("{}?dryRun=All", POD.path(&tenant.id));
    let mut trial = POD.at(&tenant.id, "trial").object(restricted(changes));
    trial.set("spec.serviceAccountName", names::WORKLOAD_ACCOUNT);
    eventually("the host's rule is in force", async || {
        let reply = tenant.host.api.call(Method::POST, &path, "application/json", &trial).await;
        let outcome = reply.map_or_else(|error| error.to_string(), |admitted| admitted["spec"].to_string());
        ensure!(test(&outcome), "the host answers {outcome}");
        Ok(())
    })
    .await
}

async fn default_class_stays_in_the_tenant(tenant: &Tenant, space: &Space) -> Result<()> {
    let address = STORAGE_CLASS.at("", &space.name);
    let mut class = json!({"provisioner": "example.com/none"});
    class.set_annotation("storageclass.kubernetes.io/is-default-class", "true");
    tenant.create(&address, class).await?;
    // The round trip of a claim gives the syncer its chance to act on the class.
    space.create(PVC, "data", claim(&json!({"storageClassName": "standard"}))).await?;
    space.until(PVC, "data", |data| data.text("status.phase") == "Bound").await?;

    let classes = tenant.host.api.list(STORAGE_CLASS, "", Filter::ALL).await?;
    ensure!(classes.iter().all(|class| class["provisioner"] != "example.com/none"), "the host has {classes:?}");
    tenant.get(&address).await.map(drop)
}

async fn status_flows_past_a_refused_update(tenant: &Tenant, space: &Space) -> Result<()> {
    const CAUSE: &str = "deadlines are not allowed here";
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["pods"]});
    let namespaces = json!({"matchLabels": {"kubernetes.io/metadata.name": tenant.id}});
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": namespaces},
        "validations": [{"expression": "!has(object.spec.activeDeadlineSeconds)", "message": CAUSE}],
    });
    let binding = json!({"policyName": space.name, "validationActions": ["Deny"]});
    for (resource, spec) in [(ADMISSION_POLICY, policy), (ADMISSION_POLICY_BINDING, binding)] {
        create_for(&tenant.host, &tenant.id, &resource.at("", &space.name), json!({"spec": spec})).await?;
    }
    let deadline = json!({"spec": {"activeDeadlineSeconds": 3600}});
    until_dry_run(tenant, &deadline, |outcome| outcome.contains(CAUSE)).await?;

    space.create(POD, "timed", restricted(&deadline)).await?;
    until_refused(space, "timed", CAUSE).await?;

    space.merge(POD, "modest", deadline).await?;
    let event = space.until_event("modest", "HostRefused").await?;
    ensure!(event.text("message").contains(CAUSE), "it has the Event {event}");
    space.exec("modest", "touch /tmp/sick").await?;
    space.until(POD, "modest", |pod| !pod.is_condition_true("Ready")).await?;
    space.exec("modest", "rm /tmp/sick").await?;
    space
        .until(POD, "modest", |pod| pod.is_condition_true("Ready") && pod.is_condition_true("PodScheduled"))
        .await
        .map(drop)
}
