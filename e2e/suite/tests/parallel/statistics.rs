//! The kubelets' statistics. The local host's nodes have no cgroups, so `/metrics/cadvisor` has no series of a pod.

use http::header::{AUTHORIZATION, HOST};
use sublet_core::settings::{SCRAPE_PORT, SYNCER_PORT};
use sublet_e2e::prelude::*;

/// Each route, and whether it names a pod that has a probe and no PVC.
const ROUTES: [(&str, bool); 6] = [
    ("/metrics/resource", true),
    ("/metrics/probes", true),
    ("/stats/summary", true),
    ("/pods", true),
    ("/metrics/cadvisor", false),
    ("/metrics", false),
];

async fn until_shows_only(api: &Api, prefix: &str, own: &Value, hidden: &[&str]) -> Result<()> {
    for (route, names_pod) in ROUTES {
        eventually(&format!("{prefix}{route} has the tenant's own"), async || {
            let reply = api.get_path(&format!("{prefix}{route}")).await?;
            let text = reply.as_str().map_or_else(|| reply.to_string(), str::to_owned);
            for word in hidden {
                assert!(!text.contains(word), "{route} has {word}: {text}");
            }
            let wanted = if names_pod { vec![own.namespace(), own.name()] } else { vec![] };
            ensure!(wanted.iter().all(|word| text.contains(&format!("\"{word}\""))), "it has {text}");
            ensure!(text.contains("# TYPE ") || reply.is_object(), "it has {text}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// A client that dials `address` with this token, through a port-forward.
fn scraper(forward: &Forward, address: &str, token: &str) -> Result<Api> {
    let mut config = kube::Config::new(format!("https://{}", forward.address).parse()?);
    (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
    config.headers.push((HOST, address.parse()?));
    config.headers.push((AUTHORIZATION, format!("Bearer {}", token.trim()).parse()?));
    Ok(Api::new(config)?)
}

#[tokio::test]
async fn a_node_reports_to_each_tenant_its_own_pods_and_nothing_else() -> Result<()> {
    let asking = Tenant::own("scraped", json!({"nodes": {"kubeletAddresses": true}}));
    let (tenant, neighbour) = tokio::try_join!(Box::pin(asking), Box::pin(Tenant::shared()))?;
    let (space, beside) = (tenant.space("scraped").await?, neighbour.space("beside").await?);
    let outside = tenant.host.space("outside").await?;
    let mut probed =
        pod(WEB, json!({"container": {"readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1}}}));
    let own = space.run("own-pod", probed.clone()).await?;
    let node = own.text("spec.nodeName");
    probed.set("spec.nodeSelector", json!({"kubernetes.io/hostname": node}));
    let (other, _) = tokio::try_join!(beside.run("other-pod", probed.clone()), outside.run("host-pod", probed))?;

    let (proxy, copy) = (NODE.at("", node).part("proxy").path(), tenant.copy(POD, &own).await?);
    let hidden = ["other-pod", "host-pod", tenant.id.as_str(), neighbour.id.as_str(), copy.name(), copy.uid()];
    until_shows_only(&tenant.api, &proxy, &own, &hidden).await?;
    let others_copy = neighbour.copy(POD, &other).await?;
    let foreign = [space.name.as_str(), outside.name.as_str(), tenant.id.as_str(), others_copy.name()];
    until_shows_only(&neighbour.api, &proxy, &other, &foreign).await?;

    let real = tenant.host.get(&NODE.at("", node)).await?;
    let is_ahead = |mirror: &Value| mirror.items("status.addresses").get(1) == real.items("status.addresses").first();
    let mirror = tenant.until(&NODE.at("", node), "has an address before its real ones", is_ahead).await?;
    let address = format!("{}:{SYNCER_PORT}", mirror.items("status.addresses")[0].text("address"));
    space.until_reaches("own-pod", &[(address.as_str(), true)]).await?;

    let forward = tenant.host.forward(&tenant.syncer_pod().await?, SCRAPE_PORT).await?;
    let token = space.kubectl(&["create", "token", "default"]).await?;
    for (token, code) in [("none", 401), (token.as_str(), 403)] {
        let error = scraper(&forward, &address, token)?.get_path("/metrics/resource").await.unwrap_err();
        assert_eq!(error.code(), Some(code), "{error}");
    }
    let resources = ["nodes/metrics", "nodes/stats", "nodes/proxy"];
    let rules = json!({"rules": [{"apiGroups": [""], "resources": resources, "verbs": ["get"]}]});
    tenant.create(&CLUSTER_ROLE.at("", "scraper"), rules).await?;
    let account = format!("--serviceaccount={}:default", space.name);
    tenant.kubectl(&["create", "clusterrolebinding", "scraper", "--clusterrole=scraper", &account]).await?;
    until_shows_only(&scraper(&forward, &address, &token)?, "", &own, &hidden).await
}
