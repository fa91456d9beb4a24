//! Waits for an object on the host, and says what it is waiting for.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::SignedDuration;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::Address;
use sublet_runtime::api::Api;
use sublet_runtime::cache::{Cache, Keep, Notice};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::{advice, output};

const PERIOD: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Timeout {
    /// Whether to wait for the result
    #[arg(long, default_value = "true", default_missing_value = "true", num_args = 0..=1, require_equals = true)]
    #[arg(action = clap::ArgAction::Set)]
    pub wait: bool,
    /// How long to wait, such as 90s or 1h. 0 is for ever
    #[arg(long, default_value = "10m", value_parser = duration)]
    timeout: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Done,
    Waiting(String),
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let signed = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse::<SignedDuration>().ok() };
    signed
        .and_then(|signed| Duration::try_from(signed).ok())
        .ok_or_else(|| "use a form such as 90s, 10m or 1h30m".into())
}

impl Timeout {
    pub const fn of(timeout: Duration) -> Self {
        Self { wait: true, timeout }
    }

    /// For a step that the next one depends on, even with `--wait=false`.
    pub fn insisting(&self) -> Self {
        Self::of(self.timeout)
    }

    /// Returns the object as it last was. `judge` is given null for one that does not exist, and may give up.
    pub async fn until(&self, api: &Api, address: &Address, judge: impl Fn(&Value) -> Result<Step>) -> Result<Value> {
        self.poll(api, address, judge, &Notify::new()).await
    }

    /// [`Self::until`], but it hears of each change at once. For a user who may not list and watch, it only polls.
    pub async fn watch(&self, api: &Api, address: &Address, judge: impl Fn(&Value) -> Result<Step>) -> Result<Value> {
        let changed = Arc::new(Notify::new());
        let sender = changed.clone();
        let listener = move |_: Notice<'_>| sender.notify_one();
        let cache = Cache::new(address.resource, &address.key.namespace, "", Keep::Nothing, Box::new(listener))
            .with_fields(&format!("metadata.name={}", address.key.name));
        tokio::select! {
            result = Box::pin(self.poll(api, address, judge, &changed)) => result,
            () = Box::pin(cache.run(api)) => bail!("the watch of {address} ended"),
        }
    }

    async fn poll(
        &self,
        api: &Api,
        address: &Address,
        judge: impl Fn(&Value) -> Result<Step>,
        changed: &Notify,
    ) -> Result<Value> {
        let (began, mut said) = (Instant::now(), String::new());
        loop {
            let state = match api.get(address).await.map(Option::unwrap_or_default) {
                Ok(object) if !self.wait => return Ok(object),
                Ok(object) => match judge(&object)? {
                    Step::Done => return Ok(object),
                    Step::Waiting(state) => state,
                },
                Err(error) if error.code().is_some_and(|code| code < 429) => return Err(error.into()),
                Err(error) => format!("the host does not answer: {error}"),
            };
            if !self.timeout.is_zero() && began.elapsed() > self.timeout {
                bail!("gave up waiting for {address} after {:?}: {state}", self.timeout);
            }
            if state != said {
                output::note(&format!("{:>4}s  {state}", began.elapsed().as_secs()));
                said = state;
            }
            let _ = timeout(PERIOD, changed.notified()).await;
        }
    }
}

/// A condition's reason and message.
pub fn cause(object: &Value, kind: &str) -> String {
    match object.condition(kind).map(|condition| (condition.text("reason"), condition.text("message"))) {
        None => "waiting for the operator".into(),
        Some((reason, "")) => reason.into(),
        Some((reason, message)) => format!("{reason}: {message}"),
    }
}

/// Gives up on a tenant that waiting cannot help.
pub fn ready(cluster: &Value) -> Result<Step> {
    if cluster.is_null() || cluster.is_terminating() {
        bail!("the VirtualCluster was deleted");
    } else if !cluster.is_observed() {
        return Ok(Step::Waiting("waiting for the operator".into()));
    } else if cluster.is_condition_true("Stalled") || cluster.is("spec.paused") {
        let reason = cluster.condition("Ready").map_or("", |ready| ready.text("reason"));
        bail!("{}\n{}", cause(cluster, "Ready"), advice::on(cluster, reason).unwrap_or_default());
    }
    Ok(if cluster.is_condition_true("Ready") { Step::Done } else { Step::Waiting(cause(cluster, "Ready")) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn durations_are_written_as_for_kubectl() {
        assert_eq!(duration("1h30m"), Ok(Duration::from_mins(90)));
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        assert!(duration("-5s").is_err() && duration("5").is_err());
    }

    #[test]
    fn only_a_current_status_ends_a_wait() {
        let cluster = |observed: i64, kind: &str| {
            let conditions = json!([{"type": kind, "status": "True"}]);
            json!({"metadata": {"generation": 2}, "status": {"observedGeneration": observed, "conditions": conditions}})
        };
        assert_eq!(ready(&cluster(2, "Ready")).unwrap(), Step::Done);
        assert_ne!(ready(&cluster(1, "Ready")).unwrap(), Step::Done);
        assert!(ready(&cluster(1, "Stalled")).is_ok() && ready(&cluster(2, "Stalled")).is_err());
        assert!(ready(&Value::Null).is_err());
    }
}
