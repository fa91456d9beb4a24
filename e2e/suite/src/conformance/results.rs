//! What Ginkgo's reports say, the newest about each test.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;
use sublet_core::json::Json;

use super::left_out;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    NotRun,
    Passed,
    /// With the cause. A test that skips itself has not passed.
    Failed(String),
    /// With the reason.
    CannotRun(&'static str),
}

/// By the test's full name.
#[derive(Clone)]
pub struct Results(BTreeMap<String, Outcome>);

fn tests(report: &Value) -> impl Iterator<Item = (String, &Value)> {
    let specs = report.items("").iter().flat_map(|suite| suite.items("SpecReports"));
    specs.filter(|spec| spec["LeafNodeType"] == "It").map(|spec| {
        let texts = spec.items("ContainerHierarchyTexts").iter().chain([&spec["LeafNodeText"]]);
        (texts.map(|text| text.text("")).filter(|text| !text.is_empty()).collect::<Vec<_>>().join(" "), spec)
    })
}

impl Results {
    /// Every test that a dry run has selected, as not run or as one that cannot run here.
    pub fn listed_in(dry_run: &Value) -> Self {
        let selected = tests(dry_run).filter(|(_, spec)| spec["State"] == "passed");
        let outcome = |name: &str| left_out::reason(name).map_or(Outcome::NotRun, Outcome::CannotRun);
        Self(selected.map(|(name, _)| (name.clone(), outcome(&name))).collect())
    }

    pub fn add(&mut self, report: &Value) {
        for (name, spec) in tests(report) {
            let (state, cause) = (spec.text("State"), spec.text("Failure.Message"));
            let outcome = match state {
                "passed" => Outcome::Passed,
                "interrupted" => continue,
                "skipped" if cause.is_empty() => continue,
                _ => Outcome::Failed(format!("{state}: {cause}")),
            };
            if let Some(known) = self.0.get_mut(&name).filter(|known| !matches!(known, Outcome::CannotRun(_))) {
                *known = outcome;
            }
        }
    }

    /// The tests that have not run, or else those that have failed.
    pub fn wanted(&self, failed: bool) -> Vec<&str> {
        let is_wanted = |outcome: &Outcome| match outcome {
            Outcome::NotRun => !failed,
            Outcome::Passed | Outcome::CannotRun(_) => false,
            Outcome::Failed(_) => failed,
        };
        self.0.iter().filter(|(_, outcome)| is_wanted(outcome)).map(|(name, _)| name.as_str()).collect()
    }

    pub fn all_runnable_passed(&self) -> bool {
        self.passed() > 0 && self.wanted(true).is_empty() && self.wanted(false).is_empty()
    }

    fn passed(&self) -> usize {
        self.0.values().filter(|outcome| **outcome == Outcome::Passed).count()
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, passed) = (self.0.len(), self.passed());
        let (failed, not_run) = (self.wanted(true).len(), self.wanted(false).len());
        write!(f, "{passed} of {all} passed, {failed} failed, {not_run} not run")?;
        match all - passed - failed - not_run {
            0 => writeln!(f)?,
            left_out => writeln!(f, ", {left_out} cannot run here")?,
        }
        for (name, outcome) in &self.0 {
            match outcome {
                Outcome::Failed(cause) => {
                    let cause: String =
                        cause.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(400).collect();
                    writeln!(f, "- {name}\n  {cause}")?;
                }
                Outcome::CannotRun(reason) => writeln!(f, "- {name}\n  cannot run here: {reason}")?,
                Outcome::NotRun | Outcome::Passed => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn report(specs: &[(&str, &str, &str)]) -> Value {
        let spec = |(name, state, cause): &(&str, &str, &str)| {
            json!({
                "ContainerHierarchyTexts": ["Pods"],
                "LeafNodeType": "It",
                "LeafNodeText": name,
                "State": state,
                "Failure": {"Message": cause},
            })
        };
        json!([{"SpecReports": specs.iter().map(spec).collect::<Vec<_>>()}])
    }

    #[test]
    fn a_run_resumes_at_what_was_interrupted_and_a_test_that_skips_itself_has_failed() {
        let listed = ["a", "b", "c", "d"].map(|name| (name, "passed", ""));
        let mut results = Results::listed_in(&report(&[&listed[..], &[("other", "skipped", "")]].concat()));
        results.add(&report(&[
            ("a", "passed", ""),
            ("b", "interrupted", "Interrupted by User"),
            ("c", "failed", "no answer"),
            ("d", "skipped", "needs two nodes"),
        ]));
        assert_eq!((results.wanted(false), results.wanted(true)), (vec!["Pods b"], vec!["Pods c", "Pods d"]));

        results.add(&report(&[("a", "skipped", ""), ("b", "passed", ""), ("c", "passed", ""), ("d", "skipped", "")]));
        assert!(!results.all_runnable_passed());
        assert_eq!(results.to_string(), "3 of 4 passed, 1 failed, 0 not run\n- Pods d\n  skipped: needs two nodes\n");
    }

    #[test]
    fn a_test_that_cannot_run_here_is_never_started_and_never_counts_as_passed() {
        let resize = "[sig-node] Pod InPlace Resize Container resize pod via the replace endpoint [Conformance]";
        let mut both = report(&[("a", "passed", ""), (resize, "passed", "")]);
        both[0]["SpecReports"][1]["ContainerHierarchyTexts"] = json!([]);
        let mut results = Results::listed_in(&both);
        assert_eq!(results.wanted(false), ["Pods a"]);

        results.add(&both);
        assert!(results.all_runnable_passed() && results.wanted(true).is_empty());
        let counts = "1 of 2 passed, 0 failed, 0 not run, 1 cannot run here";
        let reason = left_out::reason(resize).unwrap();
        assert_eq!(results.to_string(), format!("{counts}\n- {resize}\n  cannot run here: {reason}\n"));
    }
}
