//! How pods start, change and end.

use sublet_e2e::prelude::*;

use super::{compare, events, outline};
use crate::support::oversized;

const GATE: &str = "example.com/admitted";

fn has_ended(pod: &Value) -> bool {
    matches!(pod.text("status.phase"), "Succeeded" | "Failed")
        && !pod.each("status.containerStatuses[].state.terminated").is_empty()
}

/// A strategic merge patch of a pod, or of one of its subresources.
async fn patch(space: &Space, address: Address, changes: Value) -> Result<Value> {
    Ok(space.cluster.api.merge_lists(&address, &changes).await?)
}

fn own_name() -> Value {
    json!([{"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}])
}

fn staged_pod() -> Value {
    let mounts = json!([{"name": "shared", "mountPath": "/mnt"}]);
    let helper = |name: &str, script: &str| {
        let command = ["sh", "-c", script];
        json!({"name": name, "image": BUSYBOX, "command": command, "env": own_name(), "volumeMounts": mounts})
    };
    let mut sidecar = helper("sidecar", "echo sidecar $NAME >> /mnt/order; exec sleep 3600");
    sidecar["restartPolicy"] = json!("Always");
    sidecar["startupProbe"] = json!({"exec": {"command": ["grep", "sidecar", "/mnt/order"]}, "periodSeconds": 1});
    let container = json!({
        "volumeMounts": mounts,
        "ports": [{"name": "http", "containerPort": 8080}],
        "lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", "echo hook $(hostname) >> /mnt/order"]}}},
        "readinessProbe": {"httpGet": {"port": "http"}, "periodSeconds": 1, "timeoutSeconds": 10},
        "livenessProbe": {"tcpSocket": {"port": "http"}, "timeoutSeconds": 10},
    });
    let spec = json!({
        "initContainers": [helper("prepare", "echo init $NAME >> /mnt/order"), sidecar],
        "readinessGates": [{"conditionType": GATE}],
        "volumes": [{"name": "shared", "emptyDir": {}}],
    });
    pod(WEB, json!({"spec": spec, "container": container}))
}

async fn stages(space: &Space) -> Result<Value> {
    let address = space.at(POD, "staged");
    space.create(POD, "staged", staged_pod()).await?;
    let gated = space.until(POD, "staged", |pod| pod.is_condition_true("ContainersReady")).await?;

    let gate = |status: &str| json!({"status": {"conditions": [{"type": GATE, "status": status, "reason": "Judged"}]}});
    patch(space, address.clone().part("status"), gate("True")).await?;
    let admitted = space.until(POD, "staged", |pod| pod.is_condition_true("Ready")).await?;
    patch(space, address.clone().part("status"), gate("False")).await?;
    space.until(POD, "staged", |pod| !pod.is_condition_true("Ready")).await?;

    let addition = json!({
        "name": "debugger",
        "image": BUSYBOX,
        "command": ["sh", "-c", "echo debugger $NAME $KUBERNETES_SERVICE_HOST >> /mnt/order"],
        "env": own_name(),
        "volumeMounts": [{"name": "shared", "mountPath": "/mnt"}],
    });
    patch(space, address.part("ephemeralcontainers"), json!({"spec": {"ephemeralContainers": [addition]}})).await?;
    let has_run = |pod: &Value| !pod.each("status.ephemeralContainerStatuses[].state.terminated").is_empty();
    let debugged = space.until(POD, "staged", has_run).await?;
    Ok(json!({
        "gated": outline(&gated),
        "admitted": outline(&admitted),
        "debugged": outline(&debugged),
        "order": space.exec("staged", "cat /mnt/order").await?,
        "events": events(space, "staged", &["Started"], 4).await?,
    }))
}

#[tokio::test]
async fn init_sidecar_and_ephemeral_containers_and_readiness_gates_work_alike() -> Result<()> {
    let seen = compare("stages", stages).await?;
    let order = "init staged\nsidecar staged\nhook staged\ndebugger staged <cluster address of kubernetes>";
    assert_eq!(seen["order"], order);
    assert_eq!(seen.text("gated.conditions.Ready.reason"), "ReadinessGatesNotReady");
    assert_eq!(seen["debugged"]["conditions"][GATE]["status"], "False");
    Ok(())
}

/// The local host has no cgroups in which to resize a running container. So one resize comes before the pod is
/// scheduled, and the other is one that the kubelet must turn down.
async fn updates(space: &Space) -> Result<Value> {
    let address = space.at(POD, "edited");
    let main = |mut fields: Value| {
        fields["name"] = json!("main");
        json!({"spec": {"containers": [fields]}})
    };
    let cpu = |amount: &str| main(json!({"resources": {"requests": {"cpu": amount}}}));
    let container = json!({"image": "sublet.test/absent:dev", "imagePullPolicy": "Never"});
    space.create(POD, "edited", oversized(json!({"container": container}))).await?;
    space.until(POD, "edited", |pod| pod.condition("PodScheduled").is_some()).await?;

    patch(space, address.clone().part("resize"), cpu("5m")).await?;
    let lacks_image =
        |pod: &Value| pod.each("status.containerStatuses[].state.waiting.reason") == ["ErrImageNeverPull"];
    let waiting = space.until(POD, "edited", lacks_image).await?;
    patch(space, address.clone(), main(json!({"image": BUSYBOX}))).await?;
    let running = space.until(POD, "edited", |pod| pod.is_condition_true("Ready")).await?;

    patch(space, address.clone().part("resize"), cpu("999")).await?;
    let pending = space.until(POD, "edited", |pod| pod.is_condition_true("PodResizePending")).await?;
    patch(space, address.clone().part("resize"), cpu("5m")).await?;
    space.until(POD, "edited", |pod| pod.condition("PodResizePending").is_none()).await?;

    patch(space, address, json!({"spec": {"activeDeadlineSeconds": 1}})).await?;
    let current = |pod: &Value| pod.at("status.observedGeneration") == pod.at("metadata.generation");
    let ended = space.until(POD, "edited", |pod| has_ended(pod) && current(pod)).await?;
    Ok(json!({
        "waiting": outline(&waiting),
        "running": outline(&running),
        "allocated": running.each("status.containerStatuses[].allocatedResources"),
        "resize": pending.condition("PodResizePending").map(|condition| condition.text("reason")),
        "ended": ended.pick(&["metadata.generation", "status.phase", "status.reason", "status.message"]),
    }))
}

#[tokio::test]
async fn resizes_a_new_image_and_a_deadline_take_effect_in_place() -> Result<()> {
    let seen = compare("updates", updates).await?;
    assert_eq!(seen.text("running.phase"), "Running");
    assert_eq!(seen["resize"], "Infeasible");
    assert_eq!(seen.text("ended.status.reason"), "DeadlineExceeded");
    Ok(())
}

async fn short_pods(space: &Space) -> Result<Value> {
    let container = json!({"terminationMessagePolicy": "FallbackToLogsOnError"});
    let failing = json!({"spec": {"restartPolicy": "Never"}, "container": container});
    space.create(POD, "failing", pod("echo out of luck; exit 3", failing)).await?;

    let script = "test -e /mnt/tried || { touch /mnt/tried; exit 1; }; \
        echo -n $(hostname) $JOB_COMPLETION_INDEX > /dev/termination-log";
    let spec = json!({"restartPolicy": "OnFailure", "volumes": [{"name": "state", "emptyDir": {}}]});
    let container = json!({"volumeMounts": [{"name": "state", "mountPath": "/mnt"}]});
    let template = pod(script, json!({"spec": spec, "container": container}));
    let job = json!({"spec": {"completionMode": "Indexed", "completions": 1, "template": template}});
    space.create(JOB, "retried", job).await?;

    let job = space.until(JOB, "retried", |job| job.is_condition_true("Complete")).await?;
    let workers = space.list(POD, "job-name=retried").await?;
    Ok(json!({
        "failing": outline(&space.until(POD, "failing", has_ended).await?),
        "job": job["status"].pick(&["succeeded", "failed", "completedIndexes"]),
        "workers": workers.iter().map(outline).collect::<Value>(),
    }))
}

#[tokio::test]
async fn short_pods_end_with_their_exit_codes_messages_and_restart_counts() -> Result<()> {
    let seen = compare("short", short_pods).await?;
    let (failing, worker) = (&seen["failing"]["containerStatuses"][0], &seen["workers"][0]["containerStatuses"][0]);
    assert_eq!(failing["state"]["terminated"], json!({"exitCode": 3, "reason": "Error", "message": "out of luck\n"}));
    assert_eq!((worker.int("restartCount"), worker.text("state.terminated.message")), (Some(1), "retried-0 0"));
    assert_eq!(seen["job"], json!({"succeeded": 1, "completedIndexes": "0"}));
    Ok(())
}

async fn graceful_deletion(space: &Space) -> Result<Value> {
    // It stays through SIGTERM until it is told to go, so only a grace period that was honoured lets it exit with 7.
    let script = "trap 'echo signal >> /tmp/steps' TERM; touch /tmp/steps; \
        until test -e /tmp/go; do sleep 0.2; done; cat /tmp/steps > /dev/termination-log; exit 7";
    let container = json!({"lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", "echo hook >> /tmp/steps"]}}}});
    let changes = json!({"metadata": {"finalizers": ["example.com/hold"]}, "container": container});
    let slow = space.create(POD, "slow", pod(script, changes)).await?;
    let seen = stop_slowly(space, &slow).await;
    // Also after a failure, or the namespace could never be deleted.
    space.merge(POD, "slow", json!({"metadata": {"finalizers": null}})).await?;
    let seen = seen?;
    space.cluster.until_gone(&POD.of(&slow)).await?;
    Ok(seen)
}

async fn stop_slowly(space: &Space, slow: &Value) -> Result<Value> {
    space.until(POD, "slow", |pod| pod.is_condition_true("Ready")).await?;
    eventually("the trap is set", async || space.exec("slow", "test -e /tmp/steps").await).await?;

    space.cluster.api.delete(&POD.of(slow), slow.uid(), Some(100)).await?;
    eventually("the signal arrives", async || space.exec("slow", "grep signal /tmp/steps").await).await?;
    throughout(Duration::from_secs(3), "the pod outlives the grace period of its spec", async || {
        space.exec("slow", "true").await.map(drop)
    })
    .await?;
    let terminating = space.get(POD, "slow").await?;
    // The exec ends with the container, so it may report a failure.
    let _ = space.exec("slow", "touch /tmp/go").await;
    let ended = space.until(POD, "slow", has_ended).await?;
    Ok(json!({"grace": terminating.at("metadata.deletionGracePeriodSeconds"), "ended": outline(&ended)}))
}

#[tokio::test]
async fn a_deleted_pod_gets_its_hook_its_grace_period_and_its_final_status() -> Result<()> {
    let seen = compare("grace", graceful_deletion).await?;
    let end = seen["ended"]["containerStatuses"][0].at("state.terminated");
    assert_eq!(seen["grace"], 100);
    assert_eq!((end.int("exitCode"), end.text("message")), (Some(7), "hook\nsignal\n"));
    Ok(())
}

async fn forced_deletion(space: &Space) -> Result<Value> {
    let first = space.run("reused", pod(WEB, json!({"spec": {"hostname": "first"}}))).await?;
    space.cluster.api.delete(&POD.of(&first), first.uid(), Some(0)).await?;
    let second = space.run("reused", pod(WEB, json!({"spec": {"hostname": "second"}}))).await?;
    space.until_serves(&format!("{}:8080", second.text("status.podIP")), "second").await?;
    Ok(json!({"status": outline(&second), "hostname": space.exec("reused", "hostname").await?}))
}

#[tokio::test]
async fn the_name_of_a_force_deleted_pod_can_be_used_again_at_once() -> Result<()> {
    assert_eq!(compare("force", forced_deletion).await?["hostname"], "second");
    Ok(())
}

/// As after a sleep, while the pods of a webhook that fails closed are themselves gone.
#[tokio::test]
async fn a_pod_that_lost_its_copy_goes_once_the_tenants_admission_lets_it() -> Result<()> {
    const CAUSE: &str = "no pod is deleted here";
    let tenant = Tenant::shared().await?;
    let space = tenant.space("guarded").await?;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"], "resources": ["pods"]});
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": crate::support::only_in(&space)},
        "validations": [{"expression": "false", "message": CAUSE}],
    });
    let binding = ADMISSION_POLICY_BINDING.at("", &space.name);
    for (address, spec) in [
        (ADMISSION_POLICY.at("", &space.name), policy),
        (binding.clone(), json!({"policyName": space.name, "validationActions": ["Deny"]})),
    ] {
        crate::support::create_for(&tenant, &space.name, &address, json!({"spec": spec})).await?;
    }
    let copy = tenant.copy(POD, &space.run("web", pod(WEB, json!({}))).await?).await?;
    eventually("the policy is in force", async || {
        let reply = space.kubectl(&["delete", "pod", "web", "--dry-run=server"]).await;
        ensure!(reply.as_ref().is_err_and(|error| error.to_string().contains(CAUSE)), "it answers {reply:?}");
        Ok(())
    })
    .await?;

    tenant.host.api.delete(&POD.of(&copy), copy.uid(), Some(0)).await?;
    let failed = space.until(POD, "web", |web| web.text("status.phase") == "Failed").await?;
    assert!(failed.each("status.containerStatuses[].state.running").is_empty(), "{failed}");
    assert!(space.until_event("web", "TenantRefused").await?.text("message").contains(CAUSE));
    tenant.api.delete(&binding, tenant.get(&binding).await?.uid(), None).await?;
    tenant.until_gone(&space.at(POD, "web")).await
}
