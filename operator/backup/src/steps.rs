//! What one container of a Job does. Files are streamed, so memory does not grow with etcd's data.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sublet_runtime::api::{Api, Credentials};
use sublet_runtime::backoff;
use sublet_runtime::etcd::{self, Snapshot};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::{InspectReader, InspectWriter, StreamReader, SyncIoBridge};

use crate::invalid::Invalid;
use crate::prefix::{self, Session};
use crate::task::{
    API_AUTHORITY, API_CERTIFICATE, API_KEY, ETCD_AUTHORITY, ETCD_CERTIFICATE, ETCD_KEY, ETCD_PASSWORD, HOPELESS,
    MEMBER, NamespaceRestore, Origin, Outcome, Payload, Prefix, PrefixStep, RESTORED, SCRATCH, SNAPSHOT, STAGING,
    STORE_KEY, Step, TIMEOUT, Task,
};
use crate::volumes::{self, Access, Serve};
use crate::{archive, deleted, member, namespace, relay, repository, retention, storage};

/// The part size of a multipart upload.
const PART_SIZE: usize = 8 << 20;
/// etcd is tried at least this often, and for at least this long.
const ETCD_ATTEMPTS: u32 = 8;
const ETCD_PATIENCE: Duration = Duration::from_secs(30);
const EMPTY: Invalid = Invalid("that member of etcd has none of the tenant's objects");
const CHANGED: Invalid = Invalid("the file has changed since it was verified");

/// What a file has before its payload.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    origin: Origin,
    encryption_key: String,
    #[serde(default)]
    payload: Payload,
}

/// Carries out a task that is given as JSON.
pub async fn run(task: &str) -> Result<()> {
    let mut result = Box::pin(carry_out(&serde_json::from_str(task)?)).await;
    if let Ok(outcome) = &mut result {
        // Their list would not fit in a termination message.
        outcome.volumes = outcome.origin.volumes.take().unwrap_or_default().len();
        outcome.origin.left_out.clear();
    }
    let message = match &result {
        Ok(outcome) => serde_json::to_string(outcome)?,
        Err(error) => format!("{error:#}"),
    };
    std::fs::write("/dev/termination-log", &message)?;
    if result.as_ref().is_err_and(anyhow::Error::is::<Invalid>) {
        eprintln!("{message}");
        std::process::exit(HOPELESS);
    }
    result.map(drop)
}

fn variable(name: &str) -> Result<String> {
    std::env::var(name).ok().with_context(|| format!("{name} is not set, or is not text"))
}

async fn carry_out(task: &Task) -> Result<Outcome> {
    match &task.step {
        Step::Save { etcd, origin, expire } => {
            let snapshot = open_snapshot(etcd).await?;
            let write = |file: &mut dyn Write| receive(snapshot, file);
            let outcome = save(task, origin.clone(), Payload::Snapshot, write).await?;
            delete_expired(task, expire, outcome).await
        }
        Step::External { etcd, step } => Box::pin(carry_out_external(task, etcd, step)).await,
        Step::Serve(Serve { cluster, access, .. }) => {
            let own = Origin { cluster: cluster.clone(), ..Origin::default() };
            let origin = if *access == Access::Read { read(task, io::sink()).await?.0.origin } else { own };
            repository::serve(storage::of(task)?, &storage::key(task)?, &task.file, *access, origin).await?;
            Ok(Outcome::default())
        }
        Step::Verify => Ok(read(task, io::sink()).await?.0),
        Step::Fetch { volume, checksum } => fetch(task, Path::new(volume), checksum).await,
        Step::Swap { volume } => swap(Path::new(volume)).map(|()| Outcome::default()),
        Step::SaveMember { origin, .. } => {
            let Some(database) = member::database(Path::new(MEMBER))? else { return Ok(Outcome::default()) };
            save(task, origin.clone(), Payload::Snapshot, |file| Ok(member::write_snapshot(database, file)?)).await
        }
        Step::CheckMember { .. } => {
            member::database(Path::new(MEMBER))?.ok_or(EMPTY)?;
            Ok(Outcome::default())
        }
        Step::CopyMember { volume, .. } => {
            let database = member::database(Path::new(MEMBER))?.ok_or(EMPTY)?;
            let mut snapshot = File::create(empty_staging(Path::new(volume))?.join(SNAPSHOT))?;
            member::write_snapshot(database, &mut snapshot)?;
            Ok(Outcome::default())
        }
        Step::Namespace(restore) => Box::pin(restore_namespace(task, restore)).await,
        Step::Nothing => Ok(Outcome::default()),
        Step::Receive { volume } => Box::pin(stage(Path::new(volume))).await.map(|()| Outcome::default()),
        Step::Send { to, checksum } => Box::pin(send(task, *to, checksum)).await,
        Step::Offer { .. } => Box::pin(offer()).await.map(|()| Outcome::default()),
        Step::SaveOffered { from, origin } => Box::pin(save_offered(task, *from, origin)).await,
    }
}

async fn restore_namespace(task: &Task, restore: &NamespaceRestore) -> Result<Outcome> {
    let path = Path::new(SCRATCH).join(SNAPSHOT);
    let (mut outcome, key) = read(task, File::create(&path)?).await?;
    ensure!(restore.checksum.as_ref().is_none_or(|checksum| *checksum == outcome.checksum), CHANGED);
    let (authority, certificate) = (variable(API_AUTHORITY)?, variable(API_CERTIFICATE)?);
    let credentials = Credentials { authority, certificate, key: variable(API_KEY)? };
    let volumes = outcome.origin.volumes.get_or_insert_default();
    volumes.retain(|volume| volume.namespace == restore.from);
    let filled = volumes.iter().map(|volume| volume.name.clone()).collect();
    namespace::restore(restore, &credentials, namespace::Opened { path: &path, outcome, key, filled }).await
}

async fn stage(volume: &Path) -> Result<()> {
    let staging = empty_staging(volume)?;
    let mut snapshot = File::create(staging.join(SNAPSHOT))?;
    let mut stream = SyncIoBridge::new(relay::accept(&credentials()?).await?);
    let received = spawn_blocking(move || io::copy(&mut stream, &mut snapshot)).await?.inspect_err(|_| {
        // etcd may be started again, and needs the disk space.
        let _ = fs::remove_dir_all(&staging);
    });
    received.map(drop).context("cannot put the snapshot on etcd's PV")
}

async fn send(task: &Task, to: IpAddr, checksum: &str) -> Result<Outcome> {
    let (mut stream, (mut snapshot, pipe)) = (relay::connect(to, &credentials()?).await?, tokio::io::duplex(1 << 16));
    let forward = async { anyhow::Ok(tokio::io::copy(&mut snapshot, &mut stream).await?) };
    let ((outcome, key), _) = tokio::try_join!(read(task, SyncIoBridge::new(pipe)), forward)?;
    ensure!(outcome.checksum == checksum, CHANGED);
    relay::finish(stream).await?;
    outcome.with_store_key(&key, &variable(STORE_KEY)?)
}

/// A member without data offers an empty stream.
async fn offer() -> Result<()> {
    let database = member::database(Path::new(MEMBER))?;
    let mut stream = SyncIoBridge::new(relay::accept(&credentials()?).await?);
    let write = move || database.map_or(Ok(()), |file| member::write_snapshot(file, &mut stream)).map(|()| stream);
    relay::finish(spawn_blocking(write).await??.into_inner()).await
}

async fn save_offered(task: &Task, from: IpAddr, origin: &Origin) -> Result<Outcome> {
    let mut stream = BufReader::new(relay::connect(from, &credentials()?).await?);
    if stream.fill_buf().await?.is_empty() {
        return Ok(Outcome::default());
    }
    let mut stream = SyncIoBridge::new(stream);
    let write = move |file: &mut dyn Write| anyhow::Ok(io::copy(&mut stream, file).map(drop)?);
    save(task, origin.clone(), Payload::Snapshot, write).await
}

async fn carry_out_external(task: &Task, etcd: &Prefix, step: &PrefixStep) -> Result<Outcome> {
    let path = Path::new(SCRATCH).join("keys");
    match step {
        PrefixStep::SaveKeys { origin, expire } => {
            if log_in(etcd).await?.export(&path).await? == 0 {
                return Ok(Outcome::default());
            }
            let mut keys = File::open(&path)?;
            let write = move |file: &mut dyn Write| anyhow::Ok(io::copy(&mut keys, file).map(drop)?);
            let outcome = save(task, origin.clone(), Payload::Keys, write).await?;
            delete_expired(task, expire, outcome).await
        }
        PrefixStep::VerifyKeys => {
            let (outcome, _) = read(task, File::create(&path)?).await?;
            // The operator refuses another payload.
            if outcome.payload == Payload::Keys {
                prefix::check(&path)?;
                log_in(etcd).await?;
            }
            Ok(outcome)
        }
        PrefixStep::FetchKeys { checksum } => {
            let (outcome, key) = read(task, io::sink()).await?;
            ensure!(outcome.checksum == *checksum, CHANGED);
            outcome.with_store_key(&key, &variable(STORE_KEY)?)
        }
        PrefixStep::WriteKeys { checksum } => {
            let (outcome, _) = read(task, File::create(&path)?).await?;
            ensure!(outcome.checksum == *checksum, CHANGED);
            log_in(etcd).await?.import(&path).await?;
            Ok(outcome)
        }
    }
}

async fn delete_expired(task: &Task, files: &[String], mut outcome: Outcome) -> Result<Outcome> {
    let (storage, mut files) = (storage::of(task)?, files.to_vec());
    if let Some(retention) = &task.retention {
        match retention::expired(&*storage, &storage::key(task)?, (&task.file, &outcome.origin), retention).await {
            Ok(expired) => files = expired,
            Err(error) => outcome.warning = format!("{:.500}", format!("cannot list the older files: {error}")),
        }
    }
    for file in &files {
        match storage.delete(&file.as_str().into()).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => outcome.expired.push(file.clone()),
            // The next backup tries again.
            Err(error) => outcome.warning = format!("{:.500}", format!("cannot delete {file}: {error}")),
        }
    }
    if outcome.origin.volumes.is_some() {
        match repository::forget(storage, &storage::key(task)?, &outcome).await {
            Ok(forgot) => outcome.needs_prune = forgot,
            Err(error) => outcome.warning = format!("{:.500}", format!("cannot forget expired volumes: {error}")),
        }
    }
    if let Err(error) = deleted::tidy(task).await {
        // The error names other tenants, and this tenant's admin reads the outcome.
        eprintln!("{error:#}");
        outcome
            .warning
            .push_str(" The class's keepDeletedDays was not applied in full, and the next backup tries again.");
    }
    Ok(outcome)
}

fn credentials() -> Result<Credentials> {
    Ok(Credentials {
        authority: variable(ETCD_AUTHORITY)?,
        certificate: variable(ETCD_CERTIFICATE)?,
        key: variable(ETCD_KEY)?,
    })
}

async fn log_in(external: &Prefix) -> Result<Session<'_>> {
    let (credentials, mut clients) = (credentials()?, Vec::new());
    for endpoint in &external.endpoints {
        let url = reqwest::Url::parse(endpoint)?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        clients.push(etcd::Client::new(Api::connect(endpoint, host, &credentials)?));
    }
    Session::open(external, variable(ETCD_PASSWORD)?, clients).await
}

/// Retrying the whole Job would not do: a NetworkPolicy takes some seconds to admit each new pod.
async fn open_snapshot(url: &str) -> Result<Snapshot> {
    let (client, mut attempts) = (etcd::Client::new(Api::connect(url, "etcd", &credentials()?)?), 0);
    let began = Instant::now();
    loop {
        attempts += 1;
        let may_retry = attempts < ETCD_ATTEMPTS || began.elapsed() < ETCD_PATIENCE;
        match timeout(TIMEOUT, client.snapshot()).await.context("etcd does not answer")? {
            Err(etcd::Error::Api(error)) if (error.is_transient() || error.code() == Some(500)) && may_retry => {}
            result => return result.context("cannot reach etcd"),
        }
        sleep(backoff::delay(Duration::from_millis(100), began.elapsed(), Duration::ZERO)).await;
    }
}

/// It blocks.
fn receive(mut snapshot: Snapshot, file: &mut dyn Write) -> Result<()> {
    let runtime = Handle::current();
    while let Some(chunk) = runtime
        .block_on(async { timeout(TIMEOUT, snapshot.next_chunk()).await })?
        .context("etcd's snapshot broke off")?
    {
        file.write_all(chunk)?;
    }
    Ok(())
}

/// The file appears whole or not at all.
async fn save(
    task: &Task,
    mut origin: Origin,
    payload: Payload,
    write_payload: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
) -> Result<Outcome> {
    let (key, storage, file) = (storage::key(task)?, storage::of(task)?, task.file.as_str());
    repository::check(storage.clone(), &key, &origin).await?;
    origin.repository = origin.volumes.is_some().then(|| volumes::folder(&key, &origin.cluster));
    let manifest =
        serde_json::to_string(&Manifest { origin: origin.clone(), encryption_key: variable(STORE_KEY)?, payload })?;
    let mut upload = BufWriter::with_capacity(storage, file.into(), PART_SIZE).with_max_concurrency(1);
    spawn_blocking(move || {
        let (runtime, mut checksum, mut outcome) = (Handle::current(), Sha256::new(), Outcome::default());
        let tally = |bytes: &[u8]| {
            checksum.update(bytes);
            outcome.size += bytes.len();
        };
        let write = || {
            let mut writer =
                archive::encrypt(&key, &manifest, SyncIoBridge::new(InspectWriter::new(&mut upload, tally)))?;
            write_payload(&mut writer)?;
            anyhow::Ok(writer.finish().map(drop)?)
        };
        if let Err(error) = write() {
            let _ = runtime.block_on(upload.abort());
            return Err(error);
        }
        runtime.block_on(upload.shutdown())?;
        (outcome.origin, outcome.payload, outcome.checksum) = (origin, payload, hex::encode(checksum.finalize()));
        Ok(outcome)
    })
    .await?
}

/// Opens the whole file. Returns what it found, and the key to the Secrets in the snapshot.
async fn read(task: &Task, mut snapshot: impl Write + Send + 'static) -> Result<(Outcome, String)> {
    let (key, file) = (storage::key(task)?, task.file.as_str());
    let found = storage::of(task)?.get(&file.into()).await.with_context(|| format!("cannot open {file}"))?;
    spawn_blocking(move || {
        let (mut checksum, mut outcome) = (Sha256::new(), Outcome::default());
        let bytes = InspectReader::new(StreamReader::new(found.into_stream().map_err(io::Error::other)), |bytes| {
            checksum.update(bytes);
        });
        let manifest = archive::decrypt(&key, SyncIoBridge::new(bytes), &mut snapshot)?;
        let manifest: Manifest =
            serde_json::from_slice(&manifest).map_err(|_| Invalid("the file's manifest cannot be read"))?;
        (outcome.origin, outcome.checksum) = (manifest.origin, hex::encode(checksum.finalize()));
        outcome.payload = manifest.payload;
        Ok((outcome, manifest.encryption_key))
    })
    .await?
}

fn empty_staging(volume: &Path) -> Result<PathBuf> {
    let staging = volume.join(STAGING);
    match fs::remove_dir_all(&staging) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => fs::create_dir(&staging)?,
    }
    Ok(staging)
}

async fn fetch(task: &Task, volume: &Path, checksum: &str) -> Result<Outcome> {
    let staging = empty_staging(volume)?;
    let (outcome, key) = read(task, File::create(staging.join(SNAPSHOT))?).await.inspect_err(|_| {
        // etcd may be started again, and needs the disk space.
        let _ = fs::remove_dir_all(&staging);
    })?;
    ensure!(outcome.checksum == checksum, CHANGED);
    outcome.with_store_key(&key, &variable(STORE_KEY)?)
}

/// Replaces etcd's data directory with the restored one. The old one is intact until then.
fn swap(volume: &Path) -> Result<()> {
    let (staging, data) = (volume.join(STAGING), volume.join("data"));
    if staging.join(RESTORED).is_dir() {
        if data.exists() {
            fs::rename(&data, staging.join("replaced"))?;
        }
        fs::rename(staging.join(RESTORED), &data)?;
    } else {
        // This step starts only after etcdutl has succeeded, so an earlier pod has moved what that made.
        ensure!(data.join("member").is_dir(), "etcdutl left no data directory");
    }
    // The data is replaced, so nothing may report a failure any more.
    let _ = File::open(volume).and_then(|directory| directory.sync_all());
    let _ = fs::remove_dir_all(&staging);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_that_names_no_payload_is_that_of_a_snapshot() {
        let stored = r#"{"origin":{"cluster":"team/dev","store":"s","version":"1.34.0"},"encryptionKey":"k"}"#;
        assert_eq!(serde_json::from_str::<Manifest>(stored).unwrap().payload, Payload::Snapshot);
    }

    #[test]
    fn the_old_data_goes_only_once_there_is_new_data() {
        let volume = std::env::temp_dir().join(format!("sublet-swap-{}", std::process::id()));
        fs::create_dir_all(volume.join("data/old")).unwrap();
        assert!(swap(&volume).is_err() && volume.join("data/old").exists());
        fs::create_dir_all(volume.join(STAGING).join(RESTORED).join("new")).unwrap();
        swap(&volume).unwrap();
        assert!(volume.join("data/new").exists() && !volume.join("data/old").exists());
        assert!(!volume.join(STAGING).exists());
        fs::remove_dir_all(&volume).unwrap();
    }

    #[test]
    fn a_swap_that_was_interrupted_or_has_finished_can_be_repeated() {
        let volume = std::env::temp_dir().join(format!("sublet-swap-again-{}", std::process::id()));
        fs::create_dir_all(volume.join(STAGING).join("replaced/member/old")).unwrap();
        fs::create_dir_all(volume.join(STAGING).join(RESTORED).join("member/new")).unwrap();
        for _ in 0..2 {
            swap(&volume).unwrap();
            assert!(volume.join("data/member/new").exists() && !volume.join(STAGING).exists());
        }
        fs::remove_dir_all(&volume).unwrap();
    }
}
