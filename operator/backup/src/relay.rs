//! A snapshot's way between a pod that has a member's PV and a Job that has a class's destination. They are in two
//! namespaces. The pod listens as etcd would, with its certificate, so the Job trusts it no more than it does etcd.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use sublet_runtime::api::Credentials;
use sublet_runtime::{backoff, server};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tokio_rustls::{TlsConnector, TlsStream};

use crate::task::RELAY_PORT;

const HANDSHAKE: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 20;

/// A stream that is cut ends with an error, since it lacks TLS's `close_notify`.
pub type Stream = TlsStream<TcpStream>;

/// Waits for the first caller with a certificate of etcd's CA.
pub async fn accept(credentials: &Credentials) -> Result<Stream> {
    let tls = server::tls(&credentials.certificate, &credentials.key, Some(&credentials.authority))?;
    let listener = server::listen(RELAY_PORT).await?;
    loop {
        if let Ok(Ok(stream)) = timeout(HANDSHAKE, tls.accept(listener.accept().await?.0)).await {
            return Ok(stream.into());
        }
    }
}

/// The other pod may not listen yet, and a NetworkPolicy takes some seconds to admit a new one.
pub async fn connect(address: IpAddr, credentials: &Credentials) -> Result<Stream> {
    let (tls, name, mut attempts) = (connector(credentials)?, ServerName::try_from("etcd")?, 0);
    loop {
        attempts += 1;
        let attempt = async { tls.connect(name.clone(), TcpStream::connect((address, RELAY_PORT)).await?).await };
        match timeout(HANDSHAKE, attempt).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Err(_) if attempts < ATTEMPTS => {}
            result => return Ok(result.context("cannot reach the pod that has etcd's PV")?.into()),
        }
        sleep(backoff::exponential(Duration::from_millis(250), attempts, Duration::from_secs(10))).await;
    }
}

fn connector(credentials: &Credentials) -> Result<TlsConnector> {
    let certificates = |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect::<Vec<_>>();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(&credentials.authority));
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is the provider that kube uses here")]
    let builder = ClientConfig::builder_with_provider(Arc::new(ring::default_provider()));
    let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    let key = PrivateKeyDer::from_pem_slice(credentials.key.as_bytes())?;
    Ok(Arc::new(builder.with_client_auth_cert(certificates(&credentials.certificate), key)?).into())
}

/// Ends the stream, and waits until the other side has hung up: what is unsent when a pod ends is lost.
pub async fn finish(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    stream.shutdown().await?;
    let _ = stream.read_u8().await;
    Ok(())
}
