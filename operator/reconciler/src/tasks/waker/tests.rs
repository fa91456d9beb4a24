//! Connections over loopback, where the caller is 127.0.0.1 and the tenant's pod 127.0.0.2.

use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::resource::{NAMESPACE, NETWORK_POLICY, POD};
use sublet_runtime::api::Api;
use sublet_testing::FakeApi;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::*;
use crate::options::Install;
use crate::store::Store;

const BROWSER: &str = "GET /<script> HTTP/1.1\r\nUser-Agent: Mozilla/5.0\r\nAccept: text/html\r\n\r\n";
const POST: &str = "POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}";

struct Site {
    api: FakeApi,
    wakers: Wakers,
    key: Key,
    namespace: String,
    application: TcpListener,
}

fn at(ip: &str) -> Value {
    json!({"status": {"podIP": ip, "podIPs": [{"ip": ip}]}})
}

impl Site {
    /// A tenant that admits the namespace `edge`, with a caller in `caller`.
    async fn new(name: &str, caller: &str) -> Self {
        let (api, key, store) = (FakeApi::default(), Key::new("team", name), Arc::new(Store::new(Install::default())));
        let namespace = store.names(&key).id.to_string();
        let wakers = Wakers::new(Applier::new(Api::from_client(api.client()), store));
        let site = Self { api, wakers, key, namespace, application: TcpListener::bind("127.0.0.2:0").await.unwrap() };
        site.api.put(&NAMESPACE.at("", caller), json!({"metadata": {"labels": {"name": caller}}}));
        site.api.put(&POD.at(caller, "caller"), at("127.0.0.1"));
        site.put_policy("sublet-deny", &json!({}), &json!([]));
        let edge = json!([{"from": [{"namespaceSelector": {"matchLabels": {"name": "edge"}}}]}]);
        site.put_policy("open", &json!({"matchLabels": {"open": "true"}}), &edge);
        let backends = [Backend { service: "web".into(), port: "http".into(), is_v6: false }].into();
        let spec = WakerSpec { phase: Phase::Waking, backends, ..WakerSpec::default() };
        assert!(site.wakers.set(&site.key, spec, Ok(Vec::new())).await);
        site
    }

    fn put_policy(&self, name: &str, pods: &Value, rules: &Value) {
        let spec = json!({"podSelector": pods, "policyTypes": ["Ingress"], "ingress": rules});
        self.api.put(&NETWORK_POLICY.at(&self.namespace, name), json!({"spec": spec}));
    }

    fn start_pod(&self, mut pod: Value, is_open: bool) {
        pod.set_label("open", is_open.to_string());
        self.api.put(&POD.at(&self.namespace, "web"), pod);
        let (key, value) = COMPUTED_BY_HOST.split_once('=').unwrap();
        let slice = json!({
            "metadata": {"labels": {key: value, SERVICE_NAME: "web"}},
            "ports": [{"name": "http", "port": self.application.local_addr().unwrap().port()}],
            "endpoints": [{"addresses": ["127.0.0.2"], "conditions": {"ready": true}, "targetRef": {"name": "web"}}],
        });
        self.api.put(&ENDPOINT_SLICE.at(&self.namespace, "web-1"), slice);
    }

    fn status(&self) -> WakerStatus {
        self.wakers.status(&self.key).unwrap()
    }

    async fn send(&self, request: &[u8]) -> TcpStream {
        let port = self.status().ports.into_values().next().unwrap();
        let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        stream.write_all(request).await.unwrap();
        stream
    }

    async fn until(&self, is_done: impl Fn(&Self) -> bool) {
        let wait = async {
            while !is_done(self) {
                sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(Duration::from_mins(1), wait).await.unwrap();
    }

    fn was_woken(&self) -> bool {
        self.status().last_request.is_some()
    }

    fn connections(&self) -> usize {
        CONNECTIONS - self.wakers.limit.available_permits()
    }
}

async fn reply(mut stream: TcpStream) -> String {
    let mut reply = Vec::new();
    let _ = timeout(Duration::from_mins(1), stream.read_to_end(&mut reply)).await.unwrap();
    String::from_utf8(reply).unwrap()
}

#[tokio::test]
async fn a_probe_wakes_nothing_and_a_browser_gets_a_page_that_is_no_success() {
    let site = Site::new("page", "edge").await;
    let refusal = reply(site.send(b"GET / HTTP/1.1\r\nUser-Agent: Prometheus/3\r\n\r\n").await).await;
    assert!(refusal.starts_with("HTTP/1.1 503 ") && !site.was_woken(), "{refusal}");
    let page = reply(site.send(BROWSER.as_bytes()).await).await;
    for part in ["HTTP/1.1 503 ", "Retry-After: ", "Cache-Control: no-store", "http-equiv=\"refresh\""] {
        assert!(page.contains(part), "{page}");
    }
    assert!(site.was_woken() && !page.contains("script"), "{page}");
}

#[tokio::test]
async fn a_held_connection_is_spliced_byte_for_byte_in_both_directions() {
    let upgrade = b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".to_vec();
    let upload = [&b"PUT / HTTP/1.1\r\nContent-Length: 40000\r\n\r\n"[..], &vec![7; 40_000]].concat();
    for request in [upgrade, upload, b"\x16\x03\x01 as TLS begins".to_vec()] {
        let site = Site::new("splice", "edge").await;
        let mut client = site.send(&request).await;
        site.until(Site::was_woken).await;
        site.start_pod(at("127.0.0.2"), true);
        let (mut server, mut received) = (site.application.accept().await.unwrap().0, vec![0; request.len()]);
        server.read_exact(&mut received).await.unwrap();
        assert_eq!(received, request);
        server.write_u8(1).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), 1);
        client.write_u8(2).await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), 2);
    }
}

#[tokio::test]
async fn a_caller_that_the_tenant_is_isolated_from_wakes_and_reaches_nothing() {
    let site = Site::new("isolated", "other").await;
    site.put_policy(crate::names::WAKE_POLICY, &json!({}), &json!([{}]));
    site.start_pod(at("127.0.0.2"), true);
    assert_eq!(reply(site.send(POST.as_bytes()).await).await, "");
    assert!(!site.was_woken());
}

#[tokio::test]
async fn nothing_is_passed_to_a_closed_pod_or_to_an_address_that_is_not_the_pods_own() {
    let mut on_node = at("127.0.0.2");
    on_node.set("spec.hostNetwork", true);
    for (pod, is_open) in [(at("127.0.0.2"), false), (at("127.0.0.3"), true), (on_node, true)] {
        let site = Site::new("closed", "edge").await;
        site.start_pod(pod, is_open);
        let refusal = reply(site.send(POST.as_bytes()).await).await;
        assert!(refusal.contains("may not be passed on"), "{refusal}");
    }
}

#[tokio::test]
async fn connections_are_limited_and_one_whose_client_hangs_up_is_let_go() {
    let site = Site::new("limit", "edge").await;
    let mut held = Vec::new();
    for count in 1..=connection::CONNECTIONS {
        held.push(site.send(POST.as_bytes()).await);
        site.until(|site| site.connections() == count).await;
    }
    assert!(reply(site.send(b"").await).await.contains("Too many requests"));
    drop(held);
    site.until(|site| site.connections() == 0).await;
}

#[test]
fn a_backend_gets_its_port_back_and_never_anothers() {
    let inherited = HashMap::from([(12_000, "a".to_owned()), (12_001, "b".to_owned())]);
    let ports = candidates("a", &inherited);
    assert_eq!((ports[0], ports.contains(&12_001), ports.len()), (12_000, false, PORTS.len() - 1));
}
