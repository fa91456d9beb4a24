//! A tenant's own cluster domain, zones and rewrites, as the real CoreDNS serves them. One tenant serves all checks.

use sublet_e2e::prelude::*;

use crate::support::{ephemeral, web_service};

const ZONE: &str = "zone.test:53 {\n    hosts {\n        192.0.2.1 db.zone.test\n    }\n}\n";

async fn until_resolves(space: &Space, name: &str, answer: &str) -> Result<()> {
    eventually(&format!("{name} gives {answer}"), async || {
        let text = space.exec("client", &format!("nslookup -type=a {name} 2>&1; true")).await?;
        ensure!(text.split_whitespace().any(|word| word == answer), "it got {text}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_tenant_has_its_own_cluster_domain_zones_and_rewrites_and_is_told_of_a_mistake() -> Result<()> {
    let mut spec = ephemeral();
    spec.set("clusterDomain", "corp.test");
    let tenant = Tenant::own("domain", spec).await?;
    let space = tenant.space("named").await?;
    let service = space.create(SERVICE, "web", web_service("web")).await?;
    let client = json!({"spec": {"subdomain": "group"}, "container": {"image": FIXTURE}});
    space.run("client", pod("sleep 3600", client)).await?;
    Box::pin(cluster_domain(&tenant, &space, service.text("spec.clusterIP"))).await?;
    Box::pin(configuration(&tenant, &space, service.text("spec.clusterIP"))).await
}

async fn cluster_domain(tenant: &Tenant, space: &Space, web: &str) -> Result<()> {
    let namespace = &space.name;
    until_resolves(space, &format!("web.{namespace}.svc.corp.test"), web).await?;
    let search = space.exec("client", "grep search /etc/resolv.conf").await?;
    assert_eq!(search, format!("search {namespace}.svc.corp.test svc.corp.test corp.test"));
    assert_eq!(space.exec("client", "hostname -f").await?, format!("client.group.{namespace}.svc.corp.test"));

    // The pod checks the certificate against this name.
    let api = "kubernetes.default.svc.corp.test";
    let call = format!("KUBERNETES_SERVICE_HOST={api} /fixture call /.well-known/openid-configuration");
    let answer = space.exec("client", &call).await?;
    let discovery: Value = answer.strip_prefix("200 ").with_context(|| answer.clone())?.parse()?;
    assert_eq!(discovery.text("issuer"), format!("https://{api}"));

    for (domain, why) in [(Value::Null, "cannot change"), (json!("a.test {\n}"), "should match")] {
        let refusal = tenant.edit(json!({"clusterDomain": domain})).await.err().context("it was changed")?;
        assert!(refusal.to_string().contains(why), "{refusal}");
    }
    Ok(())
}

async fn configuration(tenant: &Tenant, space: &Space, web: &str) -> Result<()> {
    let [corefile, custom] = ["coredns", "coredns-custom"].map(|name| CONFIG_MAP.at("kube-system", name));
    let rewrite = |name: &str| format!("rewrite name {name} web.{}.svc.corp.test", space.name);
    tenant.create(&custom, json!({"data": {"zone.server": ZONE, "shop.override": rewrite("shop.test")}})).await?;
    until_resolves(space, "db.zone.test", "192.0.2.1").await?;
    until_resolves(space, "shop.test", web).await?;

    let good = tenant.get(&corefile).await?.text("data.Corefile").to_owned();
    let edit = |line: &str| json!({"data": {"Corefile": good.replace("    errors\n", &format!("    {line}\n"))}});
    tenant.api.merge(&corefile, &edit("misspelt")).await?;
    let told = |message: &str| message.contains("the old one still runs") && message.contains("directive 'misspelt'");
    let is_told = |cluster: &Value| cluster.condition("DNSReady").is_some_and(|dns| told(dns.text("message")));
    tenant.host.until(&tenant.address, "names the mistake", is_told).await?;
    eventually("the Corefile has an Event that names the mistake", async || {
        let about = Filter::fields("involvedObject.name=coredns,reason=FailedRollout");
        let events = tenant.api.list(EVENT, "kube-system", about).await?;
        ensure!(events.iter().any(|event| told(event.text("message"))), "it has {events:?}");
        Ok(())
    })
    .await?;
    until_resolves(space, "shop.test", web).await?;

    let mended = tenant.api.merge(&corefile, &edit(&rewrite("store.test"))).await?;
    until_resolves(space, "store.test", web).await?;
    tenant.until_ready().await?;
    assert_eq!(tenant.get(&corefile).await?["data"], mended["data"]);
    Ok(())
}
