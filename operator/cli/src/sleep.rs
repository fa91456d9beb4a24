//! `sublet sleep` and `sublet wake`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{Key, VIRTUAL_CLUSTER};
use sublet_core::sleep::{ASLEEP, SLEEP_REQUESTED, WAKE_REQUESTED};
use sublet_runtime::api::Api;

use crate::host::Host;
use crate::output;
use crate::wait::{self, Step, Timeout};

#[derive(clap::Args)]
pub struct Arguments {
    /// The tenant, or its claim
    #[arg(add = crate::completions::tenants())]
    name: String,
    #[command(flatten)]
    timeout: Timeout,
}

/// The later request wins, so a clock that lags the last requester's must not undo this one.
fn request_time(cluster: &Value, now: Timestamp) -> Timestamp {
    let earlier = [SLEEP_REQUESTED, WAKE_REQUESTED].map(|key| cluster.annotation(key)?.parse::<Timestamp>().ok());
    // A time far in the future is a scheduled request, and not clock skew.
    let recent = earlier.into_iter().flatten().filter(|time| *time < now + Duration::from_mins(1));
    recent.map(|time| time + Duration::from_millis(1)).fold(now, Ord::max)
}

pub fn asleep(cluster: &Value) -> Result<Step> {
    if cluster.is_condition_true(ASLEEP) {
        return Ok(Step::Done);
    }
    wait::ready(cluster)?;
    Ok(Step::Waiting(wait::cause(cluster, ASLEEP)))
}

pub fn awake(cluster: &Value) -> Result<Step> {
    let step = wait::ready(cluster)?;
    // On its way to sleep, a tenant is already Ready for the reason that it sleeps.
    let is_resting = cluster.condition("Ready").is_some_and(|ready| ready["reason"] == ASLEEP);
    let is_awake = !is_resting && cluster.condition(ASLEEP).is_some_and(|condition| condition["status"] == "False");
    Ok(if is_awake { step } else { Step::Waiting(wait::cause(cluster, ASLEEP)) })
}

/// The patch that sets one of the two annotations.
pub fn requesting(cluster: &Value, key: &str) -> Value {
    let mut patch = json!({"metadata": {"uid": cluster.uid()}});
    patch.set_annotation(key, format!("{:.3}", request_time(cluster, Timestamp::now())));
    patch
}

/// A port-forward needs a pod, so it cannot wake a tenant as a request to its Service does. Returns whether the tenant
/// is waking now.
pub async fn wake_for_use(host: &Api, key: &Key) -> Result<bool> {
    let address = VIRTUAL_CLUSTER.keyed(key);
    // The caller reports a host that does not answer.
    let Ok(Some(cluster)) = host.get(&address).await else { return Ok(false) };
    let phase = cluster.text("status.sleep.phase");
    if !matches!(phase, "FallingAsleep" | "Asleep") {
        return Ok(phase == "Waking");
    }
    let stuck = || format!("{key} is asleep, and cannot be woken");
    wait::ready(&cluster).with_context(stuck)?;
    host.merge(&address, &requesting(&cluster, WAKE_REQUESTED)).await.with_context(stuck)?;
    output::note(&format!("Waking {key}, which is asleep."));
    Ok(true)
}

async fn request(host: &Host, arguments: &Arguments, key: &str, judge: fn(&Value) -> Result<Step>) -> Result<()> {
    let cluster = host.cluster(&arguments.name).await?;
    let (name, address) = (cluster.name(), host.address(cluster.name()));
    let loses_data = key == SLEEP_REQUESTED && cluster.is("spec.controlPlane.storage.ephemeral");
    ensure!(!loses_data, "{name} has an ephemeral etcd, so it cannot sleep: its objects would be lost");
    host.api.merge(&address, &requesting(&cluster, key)).await?;
    let cluster = arguments.timeout.until(&host.api, &address, judge).await?;
    let state = match (arguments.timeout.wait, cluster.is_condition_true(ASLEEP)) {
        (false, _) => "annotated",
        (true, true) => "is asleep",
        (true, false) => "is awake",
    };
    output::print(&format!("virtualcluster.sublet.dev/{name} {state}"))
}

pub async fn sleep(host: &Host, arguments: Arguments) -> Result<()> {
    request(host, &arguments, SLEEP_REQUESTED, asleep).await
}

pub async fn wake(host: &Host, arguments: Arguments) -> Result<()> {
    request(host, &arguments, WAKE_REQUESTED, awake).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_comes_after_one_from_a_faster_clock_but_not_after_an_appointment() {
        let now: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let after = |time: &str| request_time(&json!({"metadata": {"annotations": {SLEEP_REQUESTED: time}}}), now);
        assert_eq!(after("2030-01-01T00:00:05Z").to_string(), "2030-01-01T00:00:05.001Z");
        assert_eq!(["2029-01-01T00:00:00Z", "2031-01-01T00:00:00Z", "soon"].map(after), [now; 3]);
    }

    #[test]
    fn a_tenant_is_awake_only_when_it_is_ready_too() {
        let cluster = |asleep: &str, ready: &str| {
            let conditions = json!([{"type": ASLEEP, "status": asleep}, {"type": "Ready", "status": ready}]);
            json!({"status": {"conditions": conditions}})
        };
        assert_eq!(awake(&cluster("False", "True")).unwrap(), Step::Done);
        assert_ne!(awake(&cluster("False", "False")).unwrap(), Step::Done);
        assert_ne!(asleep(&cluster("False", "True")).unwrap(), Step::Done);
        assert_eq!(asleep(&cluster("True", "False")).unwrap(), Step::Done);
        let mut falling_asleep = cluster("False", "True");
        falling_asleep["status"]["conditions"][1]["reason"] = ASLEEP.into();
        assert_ne!(awake(&falling_asleep).unwrap(), Step::Done);
    }
}
