//! A tenant's own log shipper. `interop programs opentelemetry` runs a real one, through rotation.

use std::collections::BTreeSet;

use sublet_e2e::logs::{LOGGING_NODE, granted, on_logging_node, shipper};
use sublet_e2e::placement::idle;
use sublet_e2e::prelude::*;

const AGENTS: &str = "sublet-log-agent";

fn writer(line: &str, changes: Value) -> Value {
    on_logging_node(pod(&format!("echo {line}; trap exit TERM; sleep 3600 & wait"), changes))
}

/// Waits until the reader has what a kubelet would have for the tenant's pods on the node, and nothing else.
async fn until_exact(space: &Space, reader: &str) -> Result<()> {
    let on_node = format!("spec.nodeName={LOGGING_NODE}");
    eventually("/var/log has exactly the tenant's logs", async || {
        let mut expected = BTreeSet::from(["/var/log/containers".to_owned(), "/var/log/pods".to_owned()]);
        for pod in space.cluster.api.list(POD, "", Filter::fields(&on_node)).await? {
            let (namespace, name) = (pod.namespace(), pod.name());
            let directory = format!("/var/log/pods/{namespace}_{name}_{}", pod.uid());
            for status in pod.items("status.containerStatuses") {
                let (container, id) = (status.text("name"), status.text("containerID").rsplit('/').next());
                expected.insert(format!("/var/log/containers/{name}_{namespace}_{container}-{}.log", id.unwrap_or("")));
                expected.extend([format!("{directory}/{container}"), format!("{directory}/{container}/0.log")]);
            }
            expected.insert(directory);
        }
        let found = space.exec(reader, "find /var/log /var/lib/docker/containers -mindepth 1").await?;
        let found: BTreeSet<_> = found.lines().map(str::to_owned).collect();
        ensure!(found == expected, "they differ in {:?}", found.symmetric_difference(&expected).collect::<Vec<_>>());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_shipper_reads_its_tenants_logs_under_their_own_names_and_nothing_else() -> Result<()> {
    let other = Tenant::shared().await?;
    let (host, others) = (&other.host, other.space("logs").await?);
    let tenant = Tenant::own("logs", granted(host).await?).await?;
    let space = tenant.space_named(&others.name).await?;
    // With a subdomain, its copy has a container of Sublet's.
    let named = json!({"spec": {"hostname": "early", "subdomain": "web"}});
    tokio::try_join!(space.run("early", writer("mine", named)), others.run("early", writer("theirs", json!({}))))?;

    // As in the chart of Fluent Bit.
    let host_paths = [
        json!({"path": "/var/log"}),
        json!({"path": "/var/lib/docker/containers", "readOnly": true}),
        json!({"path": "/etc/machine-id", "type": "File", "readOnly": true}),
    ];
    space.create(DAEMON_SET, "reader", shipper(idle(&json!({})), &host_paths)).await?;
    let reader = space.ready_pods("app=shipper", 1).await?.remove(0);
    let (machine_id, reader) = (reader.uid().replace('-', ""), reader.name());
    until_exact(&space, reader).await?;
    assert_eq!(space.exec(reader, "cut -d ' ' -f 2- /var/log/containers/early_*").await?, "stdout F mine");
    assert_eq!(space.exec(reader, "cat /etc/machine-id").await?, machine_id);
    assert!(space.until_event(reader, "NotHonored").await?.text("message").contains("/var/lib/docker/containers"));
    space.exec(reader, "touch /var/log/positions && rm /var/log/positions").await?;
    for path in ["/var/log/containers", "/var/log/pods", "/var/log/pods/*_early_*/main/0.log"] {
        let refusal = space.exec(reader, &format!("touch {path}")).await.unwrap_err().to_string();
        assert!(refusal.contains("Read-only file system"), "{refusal}");
    }

    let on_node = format!("--field-selector=spec.nodeName={LOGGING_NODE}");
    host.kubectl(&["delete", "pods", "--namespace", AGENTS, &on_node, "--timeout=2m"]).await?;
    space.run("late", writer("later", json!({}))).await?;
    until_exact(&space, reader).await?;
    assert_eq!(space.exec(reader, "grep -c _early_ /proc/mounts").await?, "1");
    space.delete(POD, "early").await?;
    tenant.until_gone(&space.at(POD, "early")).await?;
    until_exact(&space, reader).await?;

    // Too big to schedule, so that it does not run even if this test fails.
    let unserved = [json!({"path": "/var/log"}), json!({"path": "/no-such-directory"})];
    let unserved = shipper(crate::support::oversized(json!({})), &unserved);
    space.create(POD, "unserved", unserved.at("spec.template").pick(&["spec"])).await?;
    let condition = tenant.until_reason(&space.at(POD, "unserved"), "PodScheduled", "Unsupported").await?;
    assert!(condition.text("message").contains("hostPath /no-such-directory"), "{condition}");
    Ok(())
}

#[tokio::test]
async fn whoever_installs_a_shipper_without_the_grant_is_warned() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let apply = async |path: &str| {
        let set = DAEMON_SET.at("default", "shipper").object(shipper(idle(&json!({})), &[json!({"path": path})]));
        let flags = ["create", "--dry-run=server", "--warnings-as-errors", "--filename=-"];
        tenant.kubectl_with_input(&flags, &set.to_string()).await
    };
    eventually("the warning names the grant", async || {
        let warning = apply("/var/log/").await.err().context("there is none")?.to_string();
        ensure!(warning.contains("workloads.containerLogs"), "{warning}");
        Ok(())
    })
    .await?;
    apply("/no-such-directory").await.map(drop)
}
