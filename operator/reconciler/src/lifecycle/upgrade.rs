//! Brings the control plane's pods up to date, one at a time, and to a new version only after a snapshot.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;

use crate::condition::{Condition, UPGRADED};
use crate::control_plane::ControlPlane;
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::pods::{ETCD, PodExt, container};
use crate::resolve::Config;
use crate::resources::configuration::DATA;
use crate::resources::containers;
use crate::versions::VERSION;
use crate::versions::snapshot::Snapshot;
use crate::versions::stage::{Stage, Wait, version_of};
use crate::write::{Verb, Write};

/// Pods that have all been unready for this long count as an outage.
const OUTAGE: Duration = Duration::from_mins(1);

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, plane, Stage { wait, next_etcd, .. }) =
        (Decision::default(), &observed.control_plane, &config.stage);
    let failure = config.rolled_back().and_then(|previous| previous.failure.as_ref());
    let problem = match (wait, next_etcd) {
        _ if failure.is_some() => failure
            .filter(|_| config.in_use.0 != config.versions.kubernetes || next_etcd.is_some())
            .map(|failure| Reason::UpgradeFailed.because(format!("the upgrade was rolled back: {}", failure.cause))),
        (Some(Wait::Snapshot(snapshot)), _) => {
            Some(take_snapshot(&mut decision, observed, snapshot, next_etcd.is_some()))
        }
        (_, Some(next)) => Some(rolling(plane.pods().filter(|pod| !plane.is_outdated(pod)), next)),
        (_, None) => progress(plane, &config.versions.kubernetes),
    };
    decision.is_busy = next_etcd.is_some() && plane.is_settled() && failure.is_none();
    // Other changes wait for the snapshot too, unless they may be what it takes to get one.
    let awaits_snapshot =
        problem.as_ref().is_some_and(|problem| problem.reason == Reason::Snapshotting) && plane.serving() > 0;
    if !awaits_snapshot {
        decision.write(observed, to_replace(plane, observed.now).into_iter().map(|pod| Write::delete(pod, None)));
    }
    decision.conditions.extend(problem.map(|cause| Condition::new(UPGRADED, false, cause)));
    Ok(decision)
}

fn take_snapshot(decision: &mut Decision, observed: &Observed<'_>, snapshot: &Snapshot, for_etcd: bool) -> Problem {
    // Each upgrade overwrites the last of its kind.
    let file = format!("{DATA}/before-{}upgrade.db", if for_etcd { "etcd-" } else { "" });
    let failure = match snapshot {
        Snapshot::Impossible => return Reason::Snapshotting.because("the snapshot waits for etcd to run"),
        Snapshot::Failed(why) => Some(why.clone()),
        Snapshot::Running => None,
        Snapshot::Due { pod, name } => {
            let add = observed.control_plane.pods().find(|one| one.name() == pod).map(|pod| {
                let image = container(pod.spec.as_ref(), ETCD).and_then(|etcd| etcd.image.clone());
                let patch = json!({"spec": {"ephemeralContainers": [containers::snapshot(name, image, &file)]}});
                Write::new(pod.address().part("ephemeralcontainers"), Verb::StrategicMergePatch, patch)
            });
            decision.try_write(observed, add).map(|failure| failure.to_string())
        }
    };
    failure.map_or_else(
        || Reason::Snapshotting.because(format!("a snapshot is being written to {file}")),
        |why| Reason::SnapshotFailed.because(format!("the upgrade does not go on without its snapshot: {why}")),
    )
}

/// The next pod is replaced only when those before it serve, so a change that does not work costs one replica.
pub(super) fn to_replace(plane: &ControlPlane, now: Timestamp) -> Vec<&Pod> {
    let outdated: Vec<_> = plane.pods().filter(|pod| plane.is_outdated(pod) && !pod.is_terminating()).collect();
    let up_to_date = plane.pods().filter(|pod| pod.is_serving() && !plane.is_outdated(pod)).count();
    let is_long_down = |pod: &&Pod| pod.ready_changed_at().is_none_or(|since| since + OUTAGE < now);
    if !plane.is_observed() {
        Vec::new()
    } else if outdated.len() + up_to_date == plane.replicas.len() {
        outdated.into_iter().max_by_key(|pod| !pod.is_serving()).into_iter().collect()
    } else if plane.serving() == 0 && outdated.iter().all(is_long_down) {
        // There is no quorum to keep, and a new pod cannot serve without one.
        outdated
    } else {
        Vec::new()
    }
}

/// How an upgrade is going, if one is under way.
fn progress(plane: &ControlPlane, wanted: &str) -> Option<Problem> {
    let mut versions = plane.pods().filter_map(version_of).chain(plane.annotation(VERSION));
    versions
        .any(|version| version != wanted)
        .then(|| rolling(plane.pods().filter(|pod| version_of(pod) == Some(wanted)), wanted))
}

/// `new` are the pods that have been given what is `wanted`.
fn rolling<'a>(new: impl Iterator<Item = &'a Pod>, wanted: &str) -> Problem {
    let failure = |pod: &Pod| {
        let Problem { reason, message } = pod.problem();
        // The controller manager may end once or twice while it waits for the API server.
        let is_lasting = pod.container_statuses().iter().any(|status| status.restart_count >= 2);
        (reason != Reason::Starting && (reason != Reason::Crashing || is_lasting)).then_some(message)
    };
    new.filter(|pod| !pod.is_ready()).find_map(failure).map_or_else(
        || Reason::Rolling.because(format!("replicas go to {wanted} one at a time")),
        |why| Reason::UpgradeFailed.because(format!("the upgrade to {wanted} has stopped: {why}")),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control_plane::tests::{edit, sketch};
    use crate::pods::API_SERVER;

    #[test]
    fn an_upgrade_that_cannot_go_on_tells_its_cause() {
        let mut plane = sketch("OOn");
        edit(&mut plane.set, json!({"metadata": {"annotations": {VERSION: "1.33.4"}}}));
        for (pod, tag) in plane.replicas.iter_mut().zip(["1.33.4", "1.33.4@sha256:0", "1.34.3"]) {
            edit(
                pod,
                json!({"spec": {"containers": [{"name": API_SERVER, "image": format!("r:5000/kube-apiserver:v{tag}")}]}}),
            );
        }
        assert_eq!(progress(&plane, "1.34.3").unwrap().reason, "Rolling");
        let waiting = json!({"waiting": {"reason": "ErrImagePull", "message": "not found"}});
        edit(
            &mut plane.replicas[2],
            json!({"status": {"containerStatuses": [{"name": API_SERVER, "state": waiting}]}}),
        );
        let failed = progress(&plane, "1.34.3").unwrap();
        assert!(failed.reason == "UpgradeFailed" && failed.message.ends_with("not found"), "{failed:?}");
        plane.replicas.pop();
        assert_eq!(progress(&plane, "1.33.4"), None);
    }

    fn replaced(pods: &str, second: i64) -> String {
        to_replace(&sketch(pods), Timestamp::from_second(second).unwrap()).into_iter().map(Kind::name).collect()
    }

    #[test]
    fn one_pod_goes_at_a_time_and_a_failure_stops_the_rest() {
        for (pods, next) in [("O", "0"), ("o", "0"), ("OOO", "2"), ("OON", "1"), ("oOO", "0"), ("NNo", "2")] {
            assert_eq!(replaced(pods, 1000), next, "{pods}");
        }
        for halted in ["", "NNN", "OOn", "OO-", "Oon"] {
            assert_eq!(replaced(halted, 1000), "", "{halted}");
        }
    }

    #[test]
    fn all_go_at_once_only_after_a_lasting_outage() {
        assert_eq!(replaced("oon", 10), "");
        assert_eq!(replaced("oon", 1000), "01");
    }
}
