use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::BackupDestination;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.schedule) || has(self.destination)", "message": "a schedule needs a destination"},
    {"rule": "!has(self.keepDeletedDays) || has(self.destination)", "message": "keepDeletedDays needs a destination"},
    {"rule": "!self.?required.orValue(false) || has(self.schedule)", "message": "required backups need a schedule"},
]))]
pub struct BackupPolicy {
    /// For tenants that have no destination of their own. Its Secrets, ServiceAccount and PVC are in the operator's
    /// namespace. Each tenant gets a folder there, and a key that is derived from this one. Default: none.
    pub destination: Option<BackupDestination>,
    /// For tenants that have no schedule of their own: five cron fields, or a word such as `@daily`. Default: never.
    #[schemars(length(max = 100))]
    pub schedule: Option<String>,
    /// The time zone of this schedule, such as `Europe/Berlin`. Default: `UTC`.
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// How many backups to keep, for tenants that do not say. Default: 7.
    #[schemars(range(min = 1, max = 1000))]
    pub keep: Option<u32>,
    /// For how many days the backups of a deleted tenant stay at this destination. Then its whole folder is deleted,
    /// unless a VirtualCluster of its name exists again, or `clones` names it as `from`. Default: for ever.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 36500))]
    pub keep_deleted_days: Option<u32>,
    /// For tenants that do not say which volumes to save. If backups are required, a tenant keeps only its hooks and
    /// resources. Default: none are saved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volumes: Option<crate::BackupVolumes>,
    /// Refuses a tenant's own settings in place of these. Default: false.
    pub required: bool,
    /// Lets tenants restore the backups of others from this destination. Default: none may.
    #[schemars(length(max = 256))]
    pub clones: Vec<BackupCloneGrant>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct BackupCloneGrant {
    /// The VirtualCluster that the backups are of, as `namespace/name`. It need not exist any more.
    #[schemars(pattern(r"^[a-z0-9][-a-z0-9]{0,62}/[a-z0-9][-a-z0-9]{0,62}$"))]
    pub from: String,
    /// The VirtualCluster that may restore them, as `namespace/name`, or `namespace/*` for any in a namespace.
    #[schemars(pattern(r"^[a-z0-9][-a-z0-9]{0,62}/([a-z0-9][-a-z0-9]{0,62}|\*)$"))]
    pub to: String,
}
