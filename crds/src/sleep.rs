use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sleep {
    /// Sleeps after this long with no request by a user. Setting or removing it restarts the API server.
    /// At least 30, or 0 for never. Default: the class's, or never.
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self == 0 || self >= 30",
        "message": "must be at least 30, or 0 for never",
    }]))]
    pub after_idle_seconds: Option<u32>,
    /// Sleeps and wakes at fixed times. `{sleep: ""}` is never. Default: the class's, or never.
    pub schedule: SleepSchedule,
    /// Whether a request to one of the tenant's Ingresses or routes wakes it. Default: true.
    pub wake_on_traffic: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SleepSchedule {
    /// When to sleep, written as a `CronJob`'s schedule: `0 20 * * *`. Default: never.
    #[schemars(length(max = 200))]
    pub sleep: Option<String>,
    /// When to wake, in the same form: `0 7 * * mon-fri`. Default: at the next request.
    #[schemars(length(max = 200))]
    pub wake: Option<String>,
    /// An IANA time zone, such as `Europe/Berlin`. Default: `UTC`.
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.defaultSeconds) || !has(self.maxSeconds) || self.defaultSeconds <= self.maxSeconds",
    "message": "cannot be above maxSeconds",
    "fieldPath": ".defaultSeconds",
}]))]
pub struct TimeToLive {
    /// For tenants that set no `ttlSeconds`. Default: `maxSeconds`.
    #[schemars(range(min = 1))]
    pub default_seconds: Option<u32>,
    /// The most that a tenant may ask for. Default: no limit.
    #[schemars(range(min = 1))]
    pub max_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SleepStatus {
    /// Whether the tenant is awake, asleep or in transition.
    pub phase: SleepPhase,
    /// Why it last went to sleep: `Requested`, `Scheduled` or `Idle`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// When that was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slept_at: Option<Time>,
    /// When it was last woken, or first seen awake. Earlier sleep requests are ignored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub woke_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum SleepPhase {
    #[default]
    Awake,
    FallingAsleep,
    Asleep,
    Waking,
}
