//! A tenant's user in the class's shared etcd.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;
use sublet_core::names::hash;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::sleep::State;
use sublet_crds::Conditions;

use super::saved_records;
use crate::condition::{CONTROL_PLANE_READY, Condition};
use crate::decision::Decision;
use crate::observe::Observed;
use crate::records::{EXTERNAL_ETCD, EtcdAccount};
use crate::resolve::Config;
use crate::resolve::external_etcd::admin_keys;
use crate::tasks::{BackgroundTask, EtcdUser, TaskKind, Work};

const RETRY: Duration = Duration::from_secs(5);
/// How often a control plane that is not Ready has its user checked.
const RECHECK: Duration = Duration::from_mins(1);

/// Creates the user. An error holds a new tenant back until etcd has shown that authentication is on, since the
/// tenant's certificate would otherwise give access to every prefix.
pub fn enrol(config: &Config<'_>, observed: &Observed<'_>, decision: &mut Decision) -> Result<(), Problem> {
    let Some((etcd, workloads)) = config.external_etcd().zip(observed.workloads.as_ref()) else { return Ok(()) };
    let (recorded, account) = (EtcdAccount::on(workloads), EtcdAccount::wanted(etcd, workloads));
    let record = (recorded.as_ref() != Some(&account)).then(|| EtcdAccount::write(Some(&account), workloads));
    let admin = admin_keys(observed, etcd).unwrap_or_default();
    let input = hash(&[&json!(account).to_string(), &json!(admin.data()).to_string()]);
    let last = observed.tasks.last(TaskKind::ExternalEtcd, &input);
    let is_unwell =
        !config.cluster.is_condition_true(CONTROL_PLANE_READY) && !State::current(config.cluster).is_resting();
    let wait = if record.is_some() || last.problem.is_some() { Some(RETRY) } else { is_unwell.then_some(RECHECK) };
    if !observed.tasks.is_running(TaskKind::ExternalEtcd) && last.is_due(wait.unwrap_or(Duration::MAX), observed.now) {
        let user = EtcdUser { account, admin, prefix: EtcdAccount::prefix(&config.names.id), record };
        decision.start.push(BackgroundTask { input, work: Work::CreateEtcdUser(Box::new(user)) });
    }
    if recorded.is_none() && observed.control_plane.set.is_none() {
        return Err(last.problem.unwrap_or_else(|| Reason::Starting.because("the tenant's etcd user is being made")));
    }
    decision.conditions.extend(last.problem.map(|cause| Condition::new("StoreEnrolled", false, cause)));
    Ok(())
}

fn recorded_account(observed: &Observed<'_>) -> Option<EtcdAccount> {
    match &observed.workloads {
        Some(workloads) => EtcdAccount::on(workloads),
        None => EtcdAccount::on(&observed.get::<Secret>(&observed.names.cas())?),
    }
}

/// Whether the shared etcd may hold something of this tenant's, or be about to.
pub fn is_enrolled(observed: &Observed<'_>) -> bool {
    recorded_account(observed).is_some() || observed.tasks.is_running(TaskKind::ExternalEtcd)
}

/// Removes the tenant's keys, user and role, and then the record of them.
pub fn erase(observed: &Observed<'_>) -> Decision {
    const INPUT: &str = "erase";
    let (mut decision, last) = (Decision::default(), observed.tasks.last(TaskKind::ExternalEtcd, INPUT));
    let Some(EtcdAccount { etcd, user }) = recorded_account(observed) else { return decision };
    // The members may have moved since the record was written.
    let named = observed.admitting_class.external_etcd.clone();
    let etcd = named.filter(|named| named.secret_name == etcd.secret_name).unwrap_or(etcd);
    match admin_keys(observed, &etcd) {
        Err(why) => decision.problems.push(EtcdUser::cannot_delete(&why)),
        Ok(admin) if !observed.tasks.is_running(TaskKind::ExternalEtcd) && last.is_due(RETRY, observed.now) => {
            let prefix = EtcdAccount::prefix(&observed.names.id);
            let record = saved_records::write(observed, &json!({"annotations": {EXTERNAL_ETCD: null}}));
            let user = EtcdUser { account: EtcdAccount { etcd, user }, admin, prefix, record };
            decision.start.push(BackgroundTask { input: INPUT.into(), work: Work::DeleteEtcdUser(Box::new(user)) });
        }
        Ok(_) => {}
    }
    decision.problems.extend(last.problem);
    decision
}
