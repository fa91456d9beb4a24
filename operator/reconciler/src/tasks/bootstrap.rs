//! Applies the bootstrap manifests of a tenant and of its class, and surveys their charts.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use serde_json::Value;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::Address;
use sublet_runtime::api::{self, Api, Error, ignore_not_found};

use super::charts::Charts;
use super::manifests::{Bundle, Manifest};
use super::sources::{failed, offered};
use crate::apply::Applier;
use crate::charts::Survey;
use crate::names::BOOTSTRAP_USER;
use crate::pki::{Keys, Leaf};
use crate::rotation::trusted;
use crate::tenant_client::Connect;

const DEADLINE: Duration = Duration::from_mins(2);
const REQUEST_DEADLINE: Duration = Duration::from_secs(15);
const REPLY_LIMIT: usize = 4 << 20;

pub struct Bootstrap {
    /// The class's sources.
    pub imposed: Vec<Address>,
    pub sources: Vec<Address>,
    pub charts: Charts,
    pub cas: Keys,
    /// The URL of the tenant's API.
    pub url: String,
}

/// One pass over the manifests.
struct Pass<'a> {
    host: &'a Applier,
    tenant: Api,
    /// A plural and a scope, by version and kind.
    served: HashMap<(String, String), (String, bool)>,
    /// The objects of the class's sources.
    imposed: BTreeSet<[String; 4]>,
    count: usize,
    refusals: Vec<String>,
}

impl Bootstrap {
    pub(super) async fn run(
        self,
        host: &Applier,
        connect: &Connect,
        survey: &mut Option<Arc<Survey>>,
    ) -> Result<(), Problem> {
        let late = |_| failed(&format!("the manifests were not all applied within {DEADLINE:?}"));
        tokio::time::timeout(DEADLINE, self.in_order(host, connect, survey)).await.map_err(late)?
    }

    fn connect(&self, connect: &Connect) -> Result<Api, Problem> {
        let leaf = Leaf::client("tls", "ca", BOOTSTRAP_USER, Some("system:masters"));
        let mut keys = Keys::default();
        let issued = keys.issue(&leaf, &self.cas, &Keys::default(), Timestamp::now(), Duration::from_hours(1));
        issued.map_err(|error| failed(&error))?;
        keys.set("ca.crt", trusted(&self.cas, "ca.crt"));
        let api =
            connect(&self.url, "kubernetes", &keys.credentials("ca.crt", "tls")).map_err(|error| failed(&error))?;
        Ok(api.with_limits(REQUEST_DEADLINE, REPLY_LIMIT))
    }

    /// An object that the tenant refuses holds up no chart, since a chart may bring its CRD or its namespace.
    async fn in_order(
        &self,
        host: &Applier,
        connect: &Connect,
        result: &mut Option<Arc<Survey>>,
    ) -> Result<(), Problem> {
        let (served, imposed, refusals) = Default::default();
        let mut pass = Pass { host, tenant: self.connect(connect)?, served, imposed, count: 0, refusals };
        pass.apply_all(&self.imposed, true).await?;
        let (mut survey, mut obstacle) = self.charts.survey(host, &pass.tenant).await?;
        if !survey.waits_for_class()
            && let Err(problem) = pass.apply_all(&self.sources, false).await
        {
            (survey.next, obstacle) = (None, Some(problem));
        }
        *result = Some(Arc::new(survey));
        obstacle.or_else(|| pass.problem()).map_or(Ok(()), Err)
    }
}

impl Pass<'_> {
    async fn read(&self, sources: &[Address]) -> Result<Vec<Manifest>, Problem> {
        let mut bundle = Bundle::default();
        for address in sources {
            let source = offered(self.host, address).await?;
            // A megabyte of YAML would hold up every reconcile.
            let parsed = tokio::task::spawn_blocking(move || bundle.with(&source)).await;
            bundle = parsed.map_err(|error| failed(&error))?.map_err(|why| Reason::InvalidManifest.because(why))?;
        }
        Ok(bundle.in_order())
    }

    async fn apply_all(&mut self, sources: &[Address], from_class: bool) -> Result<(), Problem> {
        for manifest in &self.read(sources).await? {
            self.count += 1;
            let why = match self.apply(manifest, from_class).await {
                Ok(None) => continue,
                Ok(Some(why)) => why,
                // More people can read a status than a Secret.
                Err(Error::Refused { code, .. }) if manifest.is_secret => {
                    format!("refused with the code {code}; the words are left out, as they may quote the Secret")
                }
                Err(error @ Error::Refused { .. }) => format!("{:.500}", error.to_string()),
                Err(error) => return Err(failed(&format!("{manifest}: {error}"))),
            };
            self.refusals.push(format!("{manifest}: {why}"));
        }
        Ok(())
    }

    /// Returns why it was not sent.
    async fn apply(&mut self, manifest: &Manifest, from_class: bool) -> api::Result<Option<String>> {
        let kind = (manifest.api_version.clone(), manifest.kind.clone());
        if !self.served.contains_key(&kind) {
            let discovery = ignore_not_found(self.tenant.get_path(&manifest.root()).await)?.unwrap_or_default();
            self.served.extend(manifest.resource_in(&discovery).map(|resource| (kind.clone(), resource)));
        }
        let Some((plural, namespaced)) = self.served.get(&kind) else {
            return Ok(Some(format!("the tenant does not serve this kind in {}", manifest.api_version)));
        };
        let identity = manifest.identity(*namespaced);
        if from_class {
            self.imposed.insert(identity);
        } else if self.imposed.contains(&identity) {
            return Ok(Some("the class imposes this object, and a tenant cannot replace it".into()));
        }
        let path = format!("{}?fieldManager=sublet-bootstrap&force=true", manifest.path(plural, *namespaced));
        let body: Value = manifest.json.parse().unwrap_or_default();
        self.tenant.call(Method::PATCH, &path, "application/apply-patch+yaml", &body).await.map(|_| None)
    }

    fn problem(&self) -> Option<Problem> {
        let (refused, all) = (self.refusals.len(), self.count);
        let first = self.refusals[..refused.min(3)].join("; ");
        (refused > 0).then(|| failed(&format!("{refused} of {all} objects failed: {first}")))
    }
}
