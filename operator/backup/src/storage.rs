//! A destination of any kind, as an object store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use object_store::aws::{AmazonS3Builder, Checksum};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{Certificate, ClientOptions, ObjectStore};
use ring::hmac;
use sublet_crds::BackupDestination;
use tokio_rustls::rustls::crypto;

use crate::archive::passphrase;
use crate::task::{ACCESS_KEY, AZURE_KEY, BACKUP_KEY, GCS_KEY, S3_AUTHORITY, SECRET_KEY, TIMEOUT, Task, VOLUME};

/// The variables that the Job's pod gets from the user's Secrets: each with its Secret and the entry there.
pub fn secret_variables(destination: &BackupDestination) -> Vec<(&'static str, String, &'static str)> {
    let BackupDestination { s3, gcs, azure, key_secret_name, .. } = destination;
    let s3 = s3.as_ref().map(|s3| s3.credentials_secret_name.clone()).filter(|name| !name.is_empty());
    let gcs = gcs.as_ref().and_then(|gcs| gcs.credentials_secret_name.clone());
    let azure = azure.as_ref().and_then(|azure| azure.credentials_secret_name.clone());
    let all = [
        (BACKUP_KEY, Some(key_secret_name.clone()), "key"),
        (ACCESS_KEY, s3.clone(), ACCESS_KEY),
        (SECRET_KEY, s3.clone(), SECRET_KEY),
        (S3_AUTHORITY, s3, "ca.crt"),
        (GCS_KEY, gcs, GCS_KEY),
        (AZURE_KEY, azure, AZURE_KEY),
    ];
    all.into_iter().filter_map(|(variable, secret, entry)| Some((variable, secret?, entry))).collect()
}

/// The task's destination, or its folder there.
pub fn of(task: &Task) -> Result<Arc<dyn ObjectStore>> {
    Ok(Arc::new(PrefixStore::new(root(task)?, task.folder.as_deref().unwrap_or_default())))
}

/// The task's destination, with every tenant's folder.
pub fn root(task: &Task) -> Result<Arc<dyn ObjectStore>> {
    open(&task.destination, &std::env::vars().collect())
}

/// The key to the files in [`of`].
pub fn key(task: &Task) -> Result<String> {
    let given = std::env::var(BACKUP_KEY).ok().with_context(|| format!("{BACKUP_KEY} is not set, or is not text"))?;
    derive(&given, task.folder.as_deref())
}

/// This is a stored format, which the manual repeats with `openssl`.
fn derive(given: &str, folder: Option<&str>) -> Result<String> {
    let given = passphrase(given)?;
    let derived =
        |folder: &str| hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, given.as_bytes()), folder.as_bytes()));
    Ok(folder.map_or_else(|| given.to_owned(), derived))
}

/// `environment` has the credentials, from a Secret or from the cloud's webhook for workload identity.
pub fn open(destination: &BackupDestination, environment: &BTreeMap<String, String>) -> Result<Arc<dyn ObjectStore>> {
    // Each provider's builder reads the variables that it knows.
    macro_rules! configured {
        ($builder:expr, $prefix:literal) => {{
            let known = environment.iter().filter(|(name, _)| name.starts_with($prefix));
            let known = known.filter_map(|(name, value)| Some((name.to_lowercase().parse().ok()?, value.trim())));
            known.fold($builder.with_client_options(client_options(environment)?), |builder, (key, value)| {
                builder.with_config(key, value)
            })
        }};
    }
    let (store, prefix): (Arc<dyn ObjectStore>, _) = if let Some(s3) = &destination.s3 {
        let builder =
            configured!(AmazonS3Builder::new(), "AWS_").with_endpoint(&s3.endpoint).with_bucket_name(&s3.bucket);
        let builder = builder.with_region(s3.region.as_deref().unwrap_or("us-east-1")).with_disable_bulk_delete(true);
        // A bucket with Object Lock takes no upload without a checksum.
        (Arc::new(builder.with_checksum_algorithm(Checksum::SHA256).build()?), &s3.prefix)
    } else if let Some(gcs) = &destination.gcs {
        (
            Arc::new(configured!(GoogleCloudStorageBuilder::new(), "GOOGLE_").with_bucket_name(&gcs.bucket).build()?),
            &gcs.prefix,
        )
    } else if let Some(azure) = &destination.azure {
        let builder = configured!(MicrosoftAzureBuilder::new(), "AZURE_").with_account(&azure.account);
        (Arc::new(builder.with_container_name(&azure.container).build()?), &azure.prefix)
    } else {
        (Arc::new(LocalFileSystem::new_with_prefix(VOLUME)?.with_fsync(true)), &None)
    };
    Ok(Arc::new(PrefixStore::new(store, prefix.as_deref().unwrap_or_default())))
}

fn client_options(environment: &BTreeMap<String, String>) -> Result<ClientOptions> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is the provider that kube uses here")]
    let _ = crypto::ring::default_provider().install_default();
    let private = environment.get(S3_AUTHORITY).map(|pem| Certificate::from_pem_bundle(pem.as_bytes())).transpose();
    // The image has no CAs of its own.
    let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().filter_map(|der| Certificate::from_der(der).ok());
    let roots = private.context("ca.crt cannot be read")?.into_iter().flatten().chain(public);
    let options = ClientOptions::new().with_no_system_certificates(true).with_allow_http(true);
    let options =
        options.with_connect_timeout(Duration::from_secs(3)).with_timeout_disabled().with_read_timeout(TIMEOUT);
    Ok(roots.fold(options, ClientOptions::with_root_certificate))
}

#[cfg(test)]
mod tests;
