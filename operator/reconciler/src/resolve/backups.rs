//! A tenant's settings for backups under its class's policy, and where each file is.

use sublet_backup::{Step, Task};
use sublet_core::resource::Key;
use sublet_core::selector::Selector;
use sublet_crds::{BackupDestination, BackupPolicy, BackupVolumes, Backups};

/// What is in force. Its destination is only ever the tenant's own, so none stands for the class's.
pub fn in_force(own: &Backups, policy: &BackupPolicy) -> Backups {
    let mut settings = own.clone();
    if policy.required {
        (settings.destination, settings.schedule, settings.time_zone, settings.keep) = (None, None, None, None);
    }
    if settings.schedule.is_none() {
        settings.schedule.clone_from(&policy.schedule);
        settings.time_zone = settings.time_zone.or_else(|| policy.time_zone.clone());
    }
    settings.keep = settings.keep.or(policy.keep);
    settings.volumes = match (settings.volumes.take(), policy.volumes.clone()) {
        (Some(own), Some(required)) if policy.required => Some(BackupVolumes {
            hooks: [required.hooks, own.hooks].concat(),
            resources: own.resources.or(required.resources),
            ..required
        }),
        (own, of_class) => own.or(of_class),
    };
    settings
}

/// The schema cannot check a selector.
pub fn check_volumes(volumes: Option<&BackupVolumes>) -> Result<(), String> {
    let Some(BackupVolumes { selector, hooks, .. }) = volumes else { return Ok(()) };
    let of_hooks = hooks.iter().enumerate().map(|(index, hook)| (format!("hooks[{index}].selector"), &hook.selector));
    for (field, selector) in selector.iter().map(|own| ("selector".to_owned(), own)).chain(of_hooks) {
        Selector::parse(&format!("spec.backups.volumes.{field}"), &selector.0).map_err(|error| error.to_string())?;
    }
    Ok(())
}

/// The excesses of a tenant's own settings.
pub fn overridden(own: &Backups, policy: &BackupPolicy) -> Option<String> {
    let volumes = own.volumes.as_ref().filter(|_| policy.volumes.is_some());
    let given = [
        ("destination", own.destination.is_some()),
        ("schedule", own.schedule.is_some()),
        ("timeZone", own.time_zone.is_some()),
        ("keep", own.keep.is_some()),
        ("volumes.selector", volumes.is_some_and(|volumes| volumes.selector.is_some())),
        ("volumes.useSnapshots", volumes.is_some_and(|volumes| volumes.use_snapshots.is_some())),
    ];
    let given: Vec<_> = given.into_iter().filter_map(|(field, is_given)| is_given.then_some(field)).collect();
    (policy.required && !given.is_empty()).then(|| {
        format!(
            "spec.backups with its own {}: it requires its backups, at {}. A VirtualClusterBackup may still have its \
             own destination",
            given.join(", "),
            policy.schedule.as_deref().unwrap_or_default()
        )
    })
}

/// What needs a destination that neither the tenant nor its class has. It stalls no tenant.
pub fn without_destination(own: &Backups, policy: &BackupPolicy) -> Vec<String> {
    let restores = own.restore.as_ref().is_some_and(|one| !one.file.is_empty() && one.destination.is_none());
    let extracts = own.restore_namespace.as_ref().is_some_and(|one| one.destination.is_none());
    let needs = [
        (extracts, "spec.backups.restoreNamespace alone: a restore needs the destination that holds its file"),
        (own.schedule.is_some(), "spec.backups.schedule alone: a schedule needs a destination"),
        (restores, "spec.backups.restore alone: a restore needs the destination that holds its file"),
    ];
    let has_none = own.destination.is_none() && policy.destination.is_none();
    let unmet = needs.into_iter().filter(|(is_asked, _)| *is_asked && has_none);
    unmet.map(|(_, what)| format!("{what}, and the class has none")).collect()
}

/// Where a file is. The Job that opens it runs in the operator's namespace if there is a folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub destination: BackupDestination,
    /// At the class's destination: the tenant, as `namespace/name`, whose folder and key are used.
    pub folder: Option<String>,
}

impl Place {
    /// `given` and `file` are a stranger's input, also when they come from a record. So a destination that is given is
    /// never more than one in the tenant's own namespace, and the class's is looked up for each Job. An empty one is
    /// not given.
    pub fn of(
        tenant: &Key,
        policy: &BackupPolicy,
        given: Option<&BackupDestination>,
        file: &str,
    ) -> Result<Self, String> {
        if let Some(destination) = given.filter(|given| **given != BackupDestination::default()) {
            return Ok(Self { destination: destination.clone(), folder: None });
        }
        let none = "there is no destination, neither in the VirtualCluster's spec.backups nor in its class";
        let destination = policy.destination.clone().ok_or(none)?;
        let is_plain = file.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let owner = match file.splitn(3, '_').collect::<Vec<_>>()[..] {
            [namespace, name, _] if is_plain => format!("{namespace}/{name}"),
            _ => return Err(format!("{file:.200} is not the name of a file at the class's destination")),
        };
        let names = [tenant.to_string(), format!("{}/*", tenant.namespace)];
        if owner != names[0] && !policy.clones.iter().any(|grant| grant.from == owner && names.contains(&grant.to)) {
            return Err(format!(
                "the file is a backup of {owner}, and the class's backups.clones does not let {tenant} restore those"
            ));
        }
        Ok(Self { destination, folder: Some(owner) })
    }

    pub fn task(&self, step: Step, file: &str) -> Task {
        let Self { destination, folder } = self.clone();
        Task { step, destination, file: file.into(), folder, retention: None, deleted: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_time_zone_applies_to_its_classs_schedule_unless_that_is_required() {
        let zone = |schedule: Option<&str>, time_zone: Option<&str>, required| {
            let (schedule, time_zone) = (schedule.map(str::to_owned), time_zone.map(str::to_owned));
            let own = Backups { schedule, time_zone, ..Backups::default() };
            let (schedule, time_zone) = (Some("@daily".into()), Some("Europe/Berlin".into()));
            in_force(&own, &BackupPolicy { schedule, time_zone, required, ..BackupPolicy::default() }).time_zone
        };
        assert_eq!(zone(None, Some("Asia/Tokyo"), false).as_deref(), Some("Asia/Tokyo"));
        assert_eq!(zone(None, None, false).as_deref(), Some("Europe/Berlin"));
        assert_eq!(zone(None, Some("Asia/Tokyo"), true).as_deref(), Some("Europe/Berlin"));
        assert_eq!(zone(Some("@weekly"), None, false), None);
    }
}
