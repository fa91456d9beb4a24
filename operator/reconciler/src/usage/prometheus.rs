//! One instant query to the server that a class names.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use serde::Deserialize;
use serde::de::IgnoredAny;
use sublet_core::resource::escape;
use sublet_crds::TrafficMetrics;
use sublet_runtime::api::Api;
use sublet_runtime::server::certificates;

use crate::pki::Keys;

const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_MIB: usize = 4;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reply {
    error_type: String,
    error: String,
    warnings: Vec<String>,
    is_partial: bool,
    data: Option<Vector>,
}

#[derive(Deserialize)]
struct Vector {
    result: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    metric: BTreeMap<String, String>,
    value: (IgnoredAny, String),
}

/// The values of the labels of each series that is above zero. Every tenant of the class can read an error.
pub async fn busy_labels(source: &TrafficMetrics, secret: &Keys) -> Result<Vec<String>, String> {
    let api = connect(source, secret)?;
    let exchange = async {
        let request = Request::get(format!("/api/v1/query?query={}", escape(&source.query))).body(Vec::new());
        let response = api.send(request).await.map_err(|error| format!("the server cannot be reached: {error}"))?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, REPLY_MIB << 20).collect().await;
        let body = body.map_err(|error| format!("the reply broke off, or is over {REPLY_MIB} MiB: {error}"))?;
        parse(head.status, &body.to_bytes())
    };
    tokio::time::timeout(TIMEOUT, exchange).await.map_err(|_| format!("no answer came within {TIMEOUT:?}"))?
}

fn connect(source: &TrafficMetrics, secret: &Keys) -> Result<Api, String> {
    let url: Uri = source.url.trim_end_matches('/').parse().map_err(|error| format!("the url is invalid: {error}"))?;
    let is_plain = url.scheme_str() == Some("http");
    let (mut config, entry) = (kube::Config::new(url), |name: &str| secret.get(name).trim());
    let cas: Vec<_> = certificates(entry("ca.crt")).iter().map(|certificate| certificate.to_vec()).collect();
    if cas.is_empty() && !entry("ca.crt").is_empty() {
        return Err("the Secret's ca.crt holds no PEM certificate".into());
    }
    // With `None` the image's CAs are loaded, and an image may have none.
    config.root_cert = (is_plain || !cas.is_empty()).then_some(cas);
    if !entry("tls.crt").is_empty() {
        config.auth_info.client_certificate_data = Some(secret.base64("tls.crt"));
        config.auth_info.client_key_data = Some(secret.base64("tls.key").into());
    }
    let login = match (entry("token"), entry("username")) {
        ("", "") => None,
        ("", user) => Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{}", entry("password"))))),
        (token, _) => Some(format!("Bearer {token}")),
    };
    let headers = source.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let authorization = AUTHORIZATION;
    for (name, value) in headers.chain(login.as_deref().map(|login| (authorization.as_str(), login))) {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        let (name, mut value) = header.ok_or_else(|| format!("the header {name} has an invalid name or value"))?;
        value.set_sensitive(true);
        config.headers.push((name, value));
    }
    Api::new(config).map_err(|_| "TLS cannot be set up: check the Secret's ca.crt, tls.crt and tls.key".to_owned())
}

fn parse(code: StatusCode, body: &[u8]) -> Result<Vec<String>, String> {
    let reply: Reply = serde_json::from_slice(body).unwrap_or_default();
    if reply.error_type == "bad_data" {
        return Err(format!("the query is invalid: {:.300}", reply.error));
    } else if !code.is_success() {
        // The server's own words may quote another tenant's series.
        return Err(format!("the server answers {code} {:.40}", reply.error_type).trim_end().to_owned());
    }
    let series = reply.data.ok_or("the reply is not an instant vector of the Prometheus API")?.result;
    // Prometheus 2 has its hints among the warnings.
    if reply.is_partial || reply.warnings.iter().any(|warning| !warning.starts_with("PromQL info")) {
        return Err("the reply has a warning, so it may be partial".into());
    } else if series.is_empty() {
        return Err("the query returns no series, so the ingress controller may not be scraped".into());
    }
    let is_busy = |series: &Series| series.value.1.parse::<f64>().is_ok_and(|value| value > 0.0);
    Ok(series.into_iter().filter(is_busy).flat_map(|series| series.metric.into_values()).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    fn vector(values: &[(&str, &str)]) -> Value {
        let series = |(name, value): &(&str, &str)| json!({"metric": {"service": name}, "value": [1.5, value]});
        let result: Vec<_> = values.iter().map(series).collect();
        json!({"status": "success", "data": {"resultType": "vector", "result": result}})
    }

    fn parsed(code: u16, reply: &Value) -> Result<Vec<String>, String> {
        parse(StatusCode::from_u16(code).unwrap(), reply.to_string().as_bytes())
    }

    /// The result of a query to a server on loopback that has this reply, and the request that it got.
    async fn ask(mut source: TrafficMetrics, secret: &Keys, reply: String) -> (Result<Vec<String>, String>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        source.url = format!("http://{}/prefix/", listener.local_addr().unwrap());
        let serve = async {
            let (mut stream, mut request) = (listener.accept().await.unwrap().0, Vec::new());
            while !request.ends_with(b"\r\n\r\n") {
                request.push(stream.read_u8().await.unwrap());
            }
            let head = format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", reply.len());
            let _ = stream.write_all((head + &reply).as_bytes()).await;
            String::from_utf8(request).unwrap()
        };
        tokio::join!(busy_labels(&source, secret), serve)
    }

    #[test]
    fn only_a_series_above_zero_is_traffic() {
        let reply = vector(&[("a", "0.02"), ("b", "0"), ("c", "NaN"), ("d", "+Inf")]);
        assert_eq!(parsed(200, &reply).unwrap(), ["a", "d"]);
    }

    #[test]
    fn a_reply_that_cannot_show_that_there_was_no_traffic_is_an_error() {
        let mut partial = vector(&[("a", "0")]);
        partial["warnings"] = json!(["a store is down"]);
        let matrix = json!({"data": {"result": [{"metric": {}, "values": [[1, "1"]]}]}});
        for (code, reply, words) in [
            (200, vector(&[]), "no series"),
            (200, partial, "partial"),
            (200, matrix, "not an instant vector"),
            (200, json!({"data": {"resultType": "scalar", "result": [1, "1"]}}), "not an instant vector"),
            (200, json!("<html>"), "not an instant vector"),
            (401, json!("who?"), "401 Unauthorized"),
            (400, json!({"errorType": "bad_data", "error": "1:4: parse error"}), "1:4: parse error"),
        ] {
            assert!(parsed(code, &reply).is_err_and(|error| error.contains(words)), "{reply}");
        }
        let error = parsed(422, &json!({"errorType": "execution", "error": "duplicate {service=theirs}"})).unwrap_err();
        assert!(error.contains("execution") && !error.contains("theirs"), "{error}");
    }

    #[tokio::test]
    async fn the_request_has_the_query_as_text_the_headers_and_the_login() {
        let headers = [("X-Scope-OrgID".to_owned(), "edge".to_owned())].into();
        let source = TrafficMetrics { query: "a + b&c".into(), headers, ..TrafficMetrics::default() };
        let mut secret = Keys::default();
        secret.set("username", "ada");
        secret.set("password", "x");
        let (result, request) = ask(source.clone(), &secret, vector(&[("a", "1")]).to_string()).await;
        assert_eq!(result.unwrap(), ["a"]);
        assert!(request.starts_with("GET /prefix/api/v1/query?query=a%20%2B%20b%26c HTTP"), "{request}");
        assert!(request.contains("x-scope-orgid: edge\r\n") && request.contains(": Basic YWRhOng=\r\n"), "{request}");

        secret.set("token", "abc\n");
        let (result, request) = ask(source.clone(), &secret, " ".repeat((REPLY_MIB << 20) + 1)).await;
        assert!(request.contains("authorization: Bearer abc\r\n"), "{request}");
        assert!(result.unwrap_err().contains("over 4 MiB"));
    }

    #[tokio::test]
    async fn a_secret_that_cannot_be_used_is_named_and_not_quoted() {
        let source = TrafficMetrics { url: "http://127.0.0.1:1".into(), ..TrafficMetrics::default() };
        for (entry, words) in [("token", "authorization"), ("ca.crt", "ca.crt"), ("tls.crt", "tls.crt")] {
            let mut secret = Keys::default();
            secret.set(entry, "private\nwords");
            let error = connect(&source, &secret).err().unwrap();
            assert!(error.contains(words) && !error.contains("private"), "{error}");
        }
    }
}
