//! A class upgrades a tenant whose spec names no version.

use sublet_e2e::prelude::*;

pub async fn check(tenant: &Tenant, class: &str) -> Result<()> {
    let (host, class) = (&tenant.host, CLASS.at("", class));
    let release = host.versions("1.34").await?.kubernetes;
    let edit = async |spec: Value| host.api.merge(&class, &json!({"spec": spec})).await;
    let refused = edit(json!({"upgrade": {"version": "1.99"}})).await.err().context("1.99 was accepted")?;
    ensure!(refused.to_string().contains("the versions on offer are"), "{refused}");

    let leap_day = json!({"schedule": "0 0 29 feb *", "durationSeconds": 60});
    edit(json!({"upgrade": {"version": "1.34", "window": leap_day}})).await?;
    host.until_reason(&class, "Upgraded", "OutsideWindow").await?;
    ensure!(host.get(&tenant.address).await?.annotation("sublet.dev/class-version").is_none());

    // The etcd of 1.33 saves the test a restart.
    let etcd = host.versions("1.33").await?.etcd;
    let open = json!({"schedule": "* * * * *", "durationSeconds": 120});
    edit(json!({"images": {"etcd": etcd}, "upgrade": {"window": open}})).await?;
    let control_plane = tenant.control_plane_address();
    let has_snapshot =
        |pod: &Value| pod.has("spec.ephemeralContainers") && pod["spec"].to_string().contains("kube-apiserver:v1.33");
    host.until(&control_plane, "takes a snapshot at the old version", has_snapshot).await?;
    host.until(&tenant.address, "has the new version", |cluster| cluster.text("status.version") == release).await?;
    host.until_reason(&class, "Upgraded", "Completed").await?;
    let (cluster, served) = (tenant.until_ready().await?, tenant.api.get_path("/version").await?);
    ensure!(!cluster.has("spec.version") && served["gitVersion"] == format!("v{release}"), "{cluster}\n{served}");
    Ok(())
}
