//! Kubernetes' label selectors, in their string and structured forms.

mod parse;

use k8s_openapi::api::core::v1::NodeSelectorTerm;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::Json;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

/// Requirements that must all hold. It serialises as a list of `matchExpressions`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct Invalid {
    place: String,
    problem: String,
}

impl Requirement {
    pub fn new(key: &str, operator: Operator, values: &[&str]) -> Self {
        Self { key: key.to_owned(), operator, values: values.iter().map(|value| (*value).to_owned()).collect() }
    }

    fn matches(&self, labels: &Value) -> bool {
        let label = labels[&self.key].as_str();
        let listed = label.is_some_and(|label| self.values.iter().any(|value| value == label));
        let order = || Some(label?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => label.is_some(),
            Operator::DoesNotExist => label.is_none(),
            Operator::Gt => order().is_some_and(std::cmp::Ordering::is_gt),
            Operator::Lt => order().is_some_and(std::cmp::Ordering::is_lt),
        }
    }

    fn checked(self) -> Result<Self, String> {
        let Self { key, operator, values } = &self;
        let (prefix, name) = key.split_once('/').unwrap_or(("a", key));
        let is_dns = |part: &str| is_word(part, "-") && part == part.to_ascii_lowercase();
        if prefix.len() > 253 || !prefix.split('.').all(is_dns) || !is_word(name, "-_.") {
            return Err(format!("{key:?} is not a label key"));
        }
        if let Some(value) = values.iter().find(|value| !value.is_empty() && !is_word(value, "-_.")) {
            return Err(format!("{value:?} is not a label value"));
        }
        match (operator, values.as_slice()) {
            (Operator::In | Operator::NotIn, []) => Err(format!("{operator:?} needs at least one value")),
            (Operator::Exists | Operator::DoesNotExist, [_, ..]) => Err(format!("{operator:?} takes no values")),
            (Operator::Gt | Operator::Lt, [number]) if number.parse::<i64>().is_ok() => Ok(self),
            (Operator::Gt | Operator::Lt, _) => Err(format!("{operator:?} needs one whole number")),
            _ => Ok(self),
        }
    }
}

fn is_word(text: &str, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || inner.contains(c))
}

impl Selector {
    /// Reads a `LabelSelector` or a node selector term that an API server has accepted.
    pub fn of(selector: &Value) -> Self {
        Self::equal_to(&selector["matchLabels"]).and(Self::all_of(&selector["matchExpressions"]))
    }

    /// Reads a list of requirements. One that cannot be read matches nothing.
    pub fn all_of(expressions: &Value) -> Self {
        let read = |item| Requirement::deserialize(item).unwrap_or_else(|_| Requirement::new("x", Operator::In, &[]));
        Self(expressions.items("").iter().map(read).collect())
    }

    /// Selects what has all these labels.
    pub fn equal_to(labels: &Value) -> Self {
        Self(labels.entries("").map(|(key, value)| Requirement::new(key, Operator::In, &[value.text("")])).collect())
    }

    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    #[must_use]
    pub fn with(mut self, key: &str, operator: Operator, values: &[&str]) -> Self {
        self.0.push(Requirement::new(key, operator, values));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Value) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }

    /// As a `LabelSelector` or a node selector term.
    pub fn structured(&self) -> Value {
        if self.is_empty() { json!({}) } else { json!({"matchExpressions": self}) }
    }

    pub fn to_label_selector(&self) -> LabelSelector {
        LabelSelector::deserialize(self.structured()).unwrap_or_default()
    }

    pub fn to_node_selector_term(&self) -> NodeSelectorTerm {
        NodeSelectorTerm::deserialize(self.structured()).unwrap_or_default()
    }
}

/// As `kubectl --selector` takes it.
impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let written = |Requirement { key, operator, values }: &Requirement| match (operator, values.join(",")) {
            (Operator::In, values) => format!("{key} in ({values})"),
            (Operator::NotIn, values) => format!("{key} notin ({values})"),
            (Operator::Exists, _) => key.clone(),
            (Operator::DoesNotExist, _) => format!("!{key}"),
            (Operator::Gt, value) => format!("{key}>{value}"),
            (Operator::Lt, value) => format!("{key}<{value}"),
        };
        f.write_str(&self.0.iter().map(written).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn every_operator_of_the_string_form_selects() {
        let labels = json!({"zone": "a", "cores": "8", "example.com/empty": ""});
        let matches = |text: &str| Selector::parse("", &json!(text)).unwrap().matches(&labels);
        let (yes, no) = (
            ["", "zone", "!gpu, zone in (a, b)", "zone==a", "gpu!=x", "cores>4,cores<9", "example.com/empty="],
            ["gpu", "!zone", "zone notin (a)", "zone=b", "cores>8", "zone<1", "zone=a,gpu"],
        );
        assert_eq!((yes.map(matches), no.map(matches)), ([true; 7], [false; 7]));
    }

    #[test]
    fn a_bad_selector_is_refused_with_its_place() {
        let written = [
            json!("zone in (a,b"),
            json!("zone=a,"),
            json!("zone within (a)"),
            json!("a=b,-x=1"),
            json!("a=b c"),
            json!("cores>many"),
            json!({"zone": "a"}),
            json!({"matchLabels": {"ssd": true}}),
            json!({"matchExpressions": [{"key": "a", "operator": "In"}]}),
            json!({"matchExpressions": [{"key": "a", "operator": "Near"}]}),
            json!(3),
        ];
        let problems = written.map(|text| Selector::parse("selector", &text).unwrap_err().to_string());
        insta::assert_snapshot!(problems.join("\n"));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn any_text_is_refused_or_has_an_equal_structured_form(text in "([a1é /.]|!|=|,|\\(|\\)|>| in | notin ){0,10}") {
            if let Ok(selector) = Selector::parse("", &json!(text)) {
                prop_assert_eq!(Selector::parse("", &selector.structured()), Ok(selector));
            }
        }
    }
}
