//! Answers each VirtualClusterLogin with a certificate, and then deletes it.
//!
//! The host's API server has checked who wrote it, and that they may: see the chart's policy `sublet-logins`.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use sublet_core::access::from_host;
use sublet_core::resource::Key;
use sublet_crds::{VirtualCluster, VirtualClusterLogin, VirtualClusterLoginStatus};
use sublet_runtime::queue::Next;

use crate::apply::Applier;
use crate::kinds::Kind;
use crate::pki::Keys;
use crate::rotation::trusted;
use crate::store::Store;
use crate::write::Write;

const WORKERS: usize = 4;
/// From the login's creation, which is when the right was checked. So it is also how long a lost right lasts.
const LIFETIME: Duration = Duration::from_mins(5);
/// For its author to read the answer.
const KEPT_FOR: Duration = Duration::from_mins(1);

/// One term as the leader.
pub async fn run(applier: Applier) {
    let work = async || {
        let queue = &applier.store.indexes.logins;
        loop {
            let (key, _) = queue.next().await;
            let mut taken = queue.guard(key.clone());
            let (write, next) = plan(&applier.store, &key, Timestamp::now());
            let written = applier.write_all(write).await;
            taken.next = written
                .inspect_err(|error| tracing::warn!(login = %key, %error, "will try again"))
                .map_or(Next::Retry, |()| next);
            tokio::task::yield_now().await;
        }
    };
    join_all((0..WORKERS).map(|_| work())).await;
}

pub fn plan(store: &Store, key: &Key, now: Timestamp) -> (Option<Write>, Next) {
    let Some(login) = store.get::<VirtualClusterLogin>(key) else { return (None, Next::Rest) };
    let created = login.created().unwrap_or(Timestamp::UNIX_EPOCH);
    let Ok(left) = Duration::try_from(now.duration_until(created + KEPT_FOR)) else {
        return (Some(Write::delete(&login, None)), Next::Rest);
    };
    let answer = login.status.is_none().then(|| {
        let status = issue(store, &login, created);
        tracing::info!(login = %key, cluster = login.spec.cluster_name, user = login.spec.username, refusal = status.as_ref().err(), "a login");
        let status = status.unwrap_or_else(|why| VirtualClusterLoginStatus { refusal: Some(why), ..<_>::default() });
        Write::patch_status(&login, &json!(status))
    });
    (answer, Next::After(left))
}

fn issue(store: &Store, login: &VirtualClusterLogin, created: Timestamp) -> Result<VirtualClusterLoginStatus, String> {
    let (spec, cluster) = (&login.spec, Key::new(&login.key().namespace, &login.spec.cluster_name));
    store.get::<VirtualCluster>(&cluster).ok_or_else(|| format!("there is no VirtualCluster {cluster}"))?;
    let cas = Keys::of(Some(
        store.get(&store.names(&cluster).cas()).ok_or_else(|| format!("{cluster} has not started yet"))?,
    ));
    let groups: Vec<_> = spec.groups.iter().map(|group| from_host(group)).collect();
    let certificate = cas.certify("ca", &spec.public_key, &from_host(&spec.username), &groups, created, LIFETIME);
    Ok(VirtualClusterLoginStatus {
        certificate: Some(certificate.map_err(|error| format!("spec.publicKey cannot be certified: {error}"))?),
        expires_at: Some(Time(created + LIFETIME)),
        certificate_authority: Some(trusted(&cas, "ca.crt")),
        refusal: None,
    })
}
