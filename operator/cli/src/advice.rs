//! What to do about a reason.

use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::TenantId;
use sublet_core::reason::Reason;
use sublet_core::resource::Key;

/// For a reason of a newer operator.
pub const UNKNOWN: &str = "Look this reason up in docs/reference/troubleshooting.md of the Sublet that the host runs.";

/// The advice for a reason, with this VirtualCluster's names in it.
pub fn on(cluster: &Value, reason: &str) -> Option<String> {
    let (_, advice) = Reason::parse(reason)?.meaning_and_advice()?;
    let id = TenantId::of(&Key::of(cluster));
    Some(
        advice
            .replace("<name>", cluster.name())
            .replace("<namespace>", cluster.namespace())
            .replace("<id>", id.as_str()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chart's roles cover one namespace of the host. In the tenant, its owner may do anything.
    #[test]
    fn a_command_that_needs_more_than_the_role_edit_is_left_to_the_hosts_admin() {
        for reason in Reason::SECTIONS.iter().flat_map(|section| section.reasons) {
            let (_, advice) = reason.meaning_and_advice().unwrap();
            for sentence in advice.split(". ") {
                let mut commands = sentence.split("`kubectl ").skip(1);
                let needs_more =
                    sentence.contains("`sublet doctor") || commands.any(|command| !command.contains("-n <namespace>"));
                let says_whose = sentence.contains("host's admin") || sentence.contains("n the tenant");
                assert!(says_whose || !needs_more, "{reason}: {sentence}");
            }
        }
    }
}
