//! The beginning of a request to a sleeping tenant's backend, and the replies that the operator gives by itself.
//!
//! No reply is a success, because the backend may be the service that an ingress controller asks whether a user has
//! logged in. None has anything of the request in it.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

/// How much of a connection is kept in memory. The rest waits in the kernel and at the sender.
const BUFFER: usize = 32 << 10;
/// The beginnings of the user agents of health checks and scrapes, which go to every endpoint of a Service.
const PROBES: [&str; 8] =
    ["ELB-HealthChecker/", "Envoy/HC", "GoogleHC/", "kube-probe/", "Prometheus/", "vm_promscrape", "vmagent", "Alloy/"];
const WAITING_PAGE: &str = include_str!("waiting.html");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    /// It asks for a page to show.
    Browser,
    Probe,
    Http,
    /// Such as TLS or gRPC.
    Opaque,
}

/// `None` until enough has arrived to tell.
fn classify(bytes: &[u8]) -> Option<Client> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Complete(_)) => {}
        Ok(httparse::Status::Partial) if bytes.len() < BUFFER => return None,
        _ => return Some(Client::Opaque),
    }
    let header = |name: &str| {
        let found = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        found.map(|header| String::from_utf8_lossy(header.value))
    };
    if header("user-agent").is_some_and(|agent| PROBES.iter().any(|probe| agent.starts_with(probe))) {
        return Some(Client::Probe);
    }
    // A script's fetch would not reload, and a form's reload would lose its fields.
    let navigates = request.method == Some("GET")
        && header("accept").is_some_and(|accept| accept.starts_with("text/html"))
        && header("user-agent").is_some_and(|agent| agent.starts_with("Mozilla/"))
        && header("sec-fetch-mode").is_none_or(|mode| mode == "navigate")
        && header("upgrade").is_none();
    Some(if navigates { Client::Browser } else { Client::Http })
}

/// Adds to `bytes` what has arrived, within [`BUFFER`]. It fails if the client has hung up.
pub async fn read_more(stream: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>) -> io::Result<()> {
    if bytes.len() >= BUFFER {
        return std::future::pending().await;
    }
    bytes.reserve(1024);
    match stream.take((BUFFER - bytes.len()) as u64).read_buf(bytes).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

pub async fn read_head(stream: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>) -> io::Result<Client> {
    loop {
        read_more(stream, bytes).await?;
        if let Some(client) = classify(bytes) {
            return Ok(client);
        }
    }
}

fn reply(content_type: &str, body: &str) -> String {
    format!(
        "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 2\r\nCache-Control: no-store\r\nConnection: close\r\n\
         Content-Type: {content_type}; charset=utf-8\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub fn waiting_page() -> String {
    reply("text/html", WAITING_PAGE)
}

pub fn unavailable(why: &'static str) -> String {
    reply("text/plain", &format!("{why}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_browser_that_navigates_gets_the_page() {
        let browser = "User-Agent: Mozilla/5.0\r\nAccept: text/html,*/*\r\n";
        for (head, client) in [
            (format!("GET / HTTP/1.1\r\n{browser}\r\n"), Some(Client::Browser)),
            (format!("GET / HTTP/1.1\r\n{browser}Sec-Fetch-Mode: navigate\r\n\r\n"), Some(Client::Browser)),
            (format!("GET / HTTP/1.1\r\n{browser}Sec-Fetch-Mode: cors\r\n\r\n"), Some(Client::Http)),
            (format!("GET / HTTP/1.1\r\n{browser}Upgrade: websocket\r\n\r\n"), Some(Client::Http)),
            (format!("POST / HTTP/1.1\r\n{browser}\r\n"), Some(Client::Http)),
            (format!("GET / HTTP/1.1\r\n{browser}"), None),
            (format!("GET / HTTP/1.1\r\nCookie: {}", "a".repeat(BUFFER)), Some(Client::Opaque)),
            ("GET / HTTP/1.1\r\nUser-Agent: Java/21\r\nAccept: text/html, */*\r\n\r\n".into(), Some(Client::Http)),
            ("GET / HTTP/1.1\r\nuser-agent: ELB-HealthChecker/2.0\r\n\r\n".into(), Some(Client::Probe)),
            ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(), Some(Client::Opaque)),
            ("\x16\x03\x01".into(), Some(Client::Opaque)),
        ] {
            assert_eq!(classify(head.as_bytes()), client, "{head:.200}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_more_than_the_buffer_is_read() {
        let (mut endless, mut bytes) = (tokio::io::repeat(0), Vec::new());
        let read = async { while read_more(&mut endless, &mut bytes).await.is_ok() {} };
        assert!(tokio::time::timeout(std::time::Duration::from_secs(1), read).await.is_err());
        assert_eq!(bytes.len(), BUFFER);
    }
}
