//! The host's ConfigMaps and Secrets that bootstrap may read.

use std::fmt::Display;

use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::BOOTSTRAP;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, CONFIG_MAP, Resource, SECRET};
use sublet_crds::BootstrapKind;

use crate::apply::Applier;

pub fn failed(why: &dyn Display) -> Problem {
    Reason::ApplyFailed.because(why.to_string())
}

pub fn resource_of(kind: BootstrapKind) -> Resource {
    if kind == BootstrapKind::Secret { SECRET } else { CONFIG_MAP }
}

/// A missing object and an unlabelled one get the same answer, so that it does not tell which Secrets exist.
pub async fn offered(host: &Applier, address: &Address) -> Result<Value, Problem> {
    let source = host.get(address).await.map_err(|error| failed(&error))?;
    source
        .filter(|source| source.label(BOOTSTRAP) == Some("true"))
        .ok_or_else(|| Reason::SourceMissing.because(format!("there is no {address} with the label {BOOTSTRAP}=true")))
}
