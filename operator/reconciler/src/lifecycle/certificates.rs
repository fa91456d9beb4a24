//! Reports the progress of a key rotation.

use sublet_core::json::timestamp;
use sublet_core::reason::Reason;

use crate::condition::Condition;
use crate::decision::Decision;
use crate::history::ReadError;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::rotation::{Rotation, Stage, Subject};

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let cas = observed.keys(&config.names.cas());
    let condition = |(subject, type_)| {
        let rotation = Rotation::read(&cas, subject)?;
        let (generation, end) = (rotation.generation, rotation.end(config.key_overlap()));
        let when = end.map_or_else(
            || "some time after every pod has been replaced".to_owned(),
            |end| format!("at {}", timestamp(end)),
        );
        let cause = match rotation.stage {
            Stage::Trusting => {
                Reason::Trusting.because(format!("generation {generation} is trusted, and will come into use {when}"))
            }
            Stage::Retiring => Reason::Retiring
                .because(format!("generation {generation} is in use, and the one before will be revoked {when}")),
            Stage::Rotated => Reason::Rotated.because(format!("generation {generation} alone is trusted")),
        };
        Some(Condition::new(type_, rotation.stage == Stage::Rotated, cause))
    };
    let subjects = Subject::ALL.into_iter().zip(["AuthorityRotated", "ServiceAccountKeyRotated"]);
    Ok(Decision { conditions: subjects.filter_map(condition).collect(), ..Decision::default() })
}
