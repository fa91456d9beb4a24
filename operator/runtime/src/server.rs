//! HTTP/1.1 servers, with or without TLS.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::StatusCode;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
pub use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Two of the largest objects that an API server accepts, as an AdmissionReview of an update holds.
const BODY_LIMIT: usize = 8 << 20;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

pub type Request = http::Request<Incoming>;
pub type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

/// An extension of a request: the certificate that TLS has verified for its caller, as DER. Empty if there is none.
#[derive(Clone)]
pub struct Caller(pub Bytes);

pub fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}

/// TLS from PEM. With `client_cas`, a caller without a certificate from one of those CAs is rejected.
pub fn tls(certificate: &str, key: &str, client_cas: Option<&str>) -> io::Result<TlsAcceptor> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is the provider that kube uses here")]
    let provider = Arc::new(ring::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone());
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    let builder = match client_cas {
        None => builder.with_no_client_auth(),
        Some(cas) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(cas));
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider)
                .build()
                .map_err(io::Error::other)?;
            builder.with_client_cert_verifier(verifier)
        }
    };
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(io::Error::other)?;
    Ok(Arc::new(builder.with_single_cert(certificates(certificate), key).map_err(io::Error::other)?).into())
}

/// Listens on every address of both families, or of IPv4 alone where the pod has no IPv6.
pub async fn listen(port: u16) -> io::Result<TcpListener> {
    match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).await {
        Ok(listener) => Ok(listener),
        Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await,
    }
}

/// Answers requests until `stop`, then finishes those under way.
pub async fn serve<H, F>(listener: TcpListener, tls: Option<TlsAcceptor>, stop: CancellationToken, handler: H)
where
    H: Fn(Request) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    serve_at_most(Semaphore::MAX_PERMITS, listener, tls, stop, handler).await;
}

/// [`serve`] with at most this many connections. Others wait in the kernel's backlog.
pub async fn serve_at_most<H, F>(
    most: usize,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    stop: CancellationToken,
    handler: H,
) where
    H: Fn(Request) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    let (connections, room) = (TaskTracker::new(), Arc::new(Semaphore::new(most)));
    while let Some((permit, accepted)) =
        stop.run_until_cancelled(async { (room.clone().acquire_owned().await, listener.accept().await) }).await
    {
        let Ok((stream, _)) = accepted else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (tls, stop, handler) = (tls.clone(), stop.clone(), handler.clone());
        let conversation = async move {
            let Some(tls) = tls else { return converse(stream, stop, handler).await };
            match tokio::time::timeout(HANDSHAKE_DEADLINE, tls.accept(stream)).await {
                Ok(Ok(stream)) => {
                    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
                    let caller = Caller(certificate.map(|der| Bytes::copy_from_slice(der)).unwrap_or_default());
                    let handler = move |mut request: Request| {
                        request.extensions_mut().insert(caller.clone());
                        handler(request)
                    };
                    converse(stream, stop, handler).await;
                }
                Ok(Err(error)) => tracing::debug!(%error, "refused a TLS connection"),
                Err(_) => tracing::debug!("a TLS handshake timed out"),
            }
        };
        connections.spawn(conversation.map(|()| drop(permit)));
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

fn converse<H, F>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    stop: CancellationToken,
    handler: H,
) -> BoxFuture<'static, ()>
where
    H: Fn(Request) -> F + Send + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    let service = hyper::service::service_fn(move |request| {
        // A caller that hangs up must not cancel a handler between two writes that belong together.
        let response = tokio::spawn(handler(request));
        async { Ok::<_, Infallible>(response.await.unwrap_or_else(|error| failure(500, &error.to_string()))) }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    // Longer than Go's 90 s, so that an API server is the one to close an idle connection.
    builder.timer(TokioTimer::new()).header_read_timeout(Duration::from_mins(2));
    let mut connection = Box::pin(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    Box::pin(async move {
        if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    })
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

pub(crate) async fn read_body(request: Request) -> Option<Bytes> {
    Some(Limited::new(request.into_body(), BODY_LIMIT).collect().await.ok()?.to_bytes())
}

pub async fn read_json(request: Request) -> Option<Value> {
    serde_json::from_slice(&read_body(request).await?).ok()
}

pub fn text(code: u16, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

pub fn json(code: u16, body: &Value) -> Response {
    let mut response = text(code, body.to_string());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// A Kubernetes `Status` that says why a request failed.
pub fn status(code: u16, message: &str) -> Value {
    let reason = StatusCode::from_u16(code).ok().and_then(|code| code.canonical_reason()).unwrap_or_default();
    let reason = if code == 422 { "Invalid".to_owned() } else { reason.replace(' ', "") };
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message})
}

pub fn failure(code: u16, message: &str) -> Response {
    json(code, &status(code, message))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_connection_beyond_the_limit_is_answered_once_another_closes() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve_at_most(1, listener, None, CancellationToken::new(), |_| async { text(200, "") }));
        let ask = async || {
            let mut stream = TcpStream::connect(address).await.unwrap();
            stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
            stream
        };
        let (mut first, mut second) = (ask().await, ask().await);
        assert_eq!(first.read_u8().await.unwrap(), b'H');
        assert!(timeout(Duration::from_millis(200), second.read_u8()).await.is_err());
        drop(first);
        assert_eq!(second.read_u8().await.unwrap(), b'H');
    }

    #[test]
    fn only_a_bearer_has_a_token() {
        for (header, token) in [("Bearer a ", Some("a")), ("bearer a", Some("a")), ("Basic a", None), ("a", None)] {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, HeaderValue::from_static(header))]);
            assert_eq!(bearer_token(&headers), token);
        }
    }
}
