//! The condition `PluginsReady`, from the plugins' pods and from the syncer's report.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use sublet_core::plugin::{PROTOCOLS, RELEASE, Standing};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;

use crate::condition::Condition;
use crate::health::replica_failure;
use crate::kinds::Kind;
use crate::names::{PLUGIN, SYNCER};
use crate::observe::Observed;
use crate::pods::PodExt;
use crate::resolve::Config;
use crate::resources::plugins::{PLUGIN_NAME, REVISION, revision};

/// How long a plugin has to register, once both it and the syncer run.
const GRACE: Duration = Duration::from_secs(12);
/// A little less than a condition's message holds.
const ROOM: usize = 1950;

/// What is known of one plugin.
#[derive(Clone, Default)]
struct Signs<'a> {
    name: &'a str,
    refusal: Option<Problem>,
    pod: Option<&'a Pod>,
    /// The pod of the syncer that reports, unless it is down or being replaced.
    syncer: Option<&'a Pod>,
    standing: Option<&'a Standing>,
}

/// `refusals` are the writes that the host refused, by plugin.
pub fn condition(config: &Config<'_>, observed: &Observed<'_>, refusals: &[(String, Problem)]) -> Condition {
    let is_alive = |pod: &Pod| !pod.is_terminating() && pod.phase() != Some("Failed");
    let [pods, syncers] =
        [PLUGIN, SYNCER].map(|component| observed.pods(component).into_iter().filter(is_alive).collect::<Vec<_>>());
    let syncer = syncers.iter().find(|pod| pod.name() == observed.report.pod && pod.is_ready());
    let syncer = syncer.filter(|_| syncers.len() <= 1 + usize::from(config.replicas > 1));
    let mut all = Vec::new();
    for plugin in config.plugins() {
        let (name, revision) = (plugin.name.as_str(), revision(plugin));
        let refusal = refusals.iter().find(|(refused, _)| refused == name).map(|(_, problem)| problem.clone());
        let refusal = refusal.or_else(|| replica_failure(&observed.get(&config.names.plugin(name))?));
        let pod =
            pods.iter().find(|pod| pod.label(PLUGIN_NAME) == Some(name) && pod.annotation(REVISION) == Some(&revision));
        let standing = observed.report.plugins.get(name).filter(|standing| standing.revision == revision);
        all.push(Signs { name, refusal, pod, syncer, standing });
    }
    Condition::true_unless("PluginsReady", summary(&all, observed.now))
}

/// Names every unhealthy plugin, each in its share of the message.
fn summary(all: &[Signs<'_>], now: Timestamp) -> Option<Problem> {
    let mut ailing: Vec<_> = all.iter().filter_map(|signs| Some((signs, signs.problem(now)?))).collect();
    ailing.sort_by_key(|(_, problem)| problem.reason == Reason::Starting);
    let (reason, share) = (&ailing.first()?.1.reason, ROOM / ailing.len());
    let line = |(signs, problem): &(&Signs<'_>, Problem)| -> String {
        let line = format!("{} is {} ({}): {}", signs.name, problem.reason, signs.versions(), problem.message);
        line.chars().take(share).collect()
    };
    Some(Problem { reason: reason.clone(), message: ailing.iter().map(line).collect::<Vec<_>>().join("\n") })
}

impl Signs<'_> {
    fn problem(&self, now: Timestamp) -> Option<Problem> {
        let reported = self.standing.and_then(|standing| standing.problem.clone());
        // A plugin may exit when it is told that its version is wrong.
        let wrong_version = reported.clone().filter(|problem| problem.reason == Reason::WrongVersion);
        if let Some(problem) = self.refusal.clone().or(wrong_version) {
            return Some(problem);
        }
        match (self.pod, self.syncer) {
            (None, _) => Some(Reason::Starting.because("it has no pod yet")),
            (Some(pod), _) if !pod.is_ready() => Some(pod.problem()),
            (_, None) => Some(Reason::Starting.because("it awaits the syncer")),
            _ if self.standing.is_some() => reported,
            (Some(pod), Some(syncer)) => {
                let overdue =
                    pod.ready_changed_at().max(syncer.ready_changed_at()).is_some_and(|since| since + GRACE < now);
                let reason = if overdue { Reason::NotRegistered } else { Reason::Starting };
                Some(reason.because(format!("pod {} runs, and has not registered", pod.name())))
            }
        }
    }

    fn versions(&self) -> String {
        let own = match self.standing.filter(|standing| !standing.protocols.is_empty()) {
            Some(standing) => format!("plugin {:?} speaks {:?}", standing.version, standing.protocols),
            None => "plugin has stated no version".to_owned(),
        };
        format!("{own}, syncer {RELEASE:?} speaks {PROTOCOLS:?}")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::control_plane::tests::typed;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn ready_at(second: i64) -> Pod {
        typed(
            json!({"status": {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": at(second)}]}}),
        )
    }

    fn crashed(last_words: &str) -> Pod {
        let ended = json!({"reason": "Error", "exitCode": 1, "message": last_words});
        typed(json!({"status": {"containerStatuses": [{"name": "plugin", "state": {"terminated": ended}}]}}))
    }

    #[test]
    fn the_time_to_register_begins_when_both_plugin_and_syncer_run() {
        let (pod, syncer) = (ready_at(0), ready_at(100));
        let signs = Signs { pod: Some(&pod), syncer: Some(&syncer), ..Signs::default() };
        assert_eq!(signs.problem(at(105)).unwrap().reason, Reason::Starting);
        assert_eq!(signs.problem(at(115)).unwrap().reason, "NotRegistered");
        let standing = Standing::of(&json!({"protocols": [1]}));
        let signs = Signs { standing: Some(&standing), ..signs };
        assert_eq!(signs.problem(at(115)), None);
        assert_eq!(Signs { syncer: None, ..signs }.problem(at(115)).unwrap().reason, Reason::Starting);
    }

    #[test]
    fn a_wrong_version_is_the_cause_even_if_the_plugin_then_exits() {
        let (pod, standing) = (crashed(""), Standing::of(&json!({"protocols": [7], "version": "3.1"})));
        let wrong = Signs { name: "cars", pod: Some(&pod), standing: Some(&standing), ..Signs::default() };
        let Problem { reason, message } = summary(&[Signs::default(), wrong], at(0)).unwrap();
        assert_eq!(reason, Reason::WrongVersion);
        let expected = format!(r#"cars is WrongVersion (plugin "3.1" speaks [7], syncer "{RELEASE}" speaks [1])"#);
        assert!(message.starts_with(&expected), "{message}");
    }

    #[test]
    fn an_image_that_cannot_be_pulled_is_named() {
        let waiting = json!({"reason": "ImagePullBackOff", "message": "not found"});
        let container = json!({"name": "plugin", "image": "cars:2", "state": {"waiting": waiting}});
        let pod: Pod = typed(json!({"status": {"containerStatuses": [container]}}));
        let signs = Signs { name: "cars", pod: Some(&pod), ..Signs::default() };
        let Problem { reason, message } = summary(&[signs], at(0)).unwrap();
        assert_eq!(reason, Reason::ImagePullFailed);
        assert!(message.contains("cannot pull cars:2 for plugin: not found"), "{message}");
    }

    #[test]
    fn a_long_cause_crowds_out_no_other_plugin() {
        let pod = crashed(&"x".repeat(1000));
        let all = vec![Signs { name: "cars", pod: Some(&pod), ..Signs::default() }; 8];
        let message = summary(&all, at(0)).unwrap().message;
        assert!(message.len() <= 2000);
        assert_eq!(message.matches("cars is Crashing").count(), 8);
    }
}
