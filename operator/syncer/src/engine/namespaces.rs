//! Recognises the refusals that come of a namespace's deletion, which is ordinary and no failure.

use sublet_core::json::Json;
use sublet_runtime::api::Error;

/// Whether a request failed because its namespace is terminating, or does not exist.
pub fn is_deleted(error: &Error) -> bool {
    match error {
        Error::Refused { code: 403, status } => {
            status.items("details.causes").iter().any(|cause| cause["reason"] == "NamespaceTerminating")
        }
        Error::Refused { code: 404, status } => status.text("details.kind") == "namespaces",
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_terminating_or_missing_namespace_counts_as_deleted() {
        for (code, details, expected) in [
            (403, json!({"kind": "events", "causes": [{"reason": "NamespaceTerminating"}]}), true),
            (404, json!({"kind": "namespaces", "name": "shop"}), true),
            (403, json!({"kind": "events"}), false),
            (404, json!({"kind": "serviceaccounts"}), false),
        ] {
            assert_eq!(
                is_deleted(&Error::Refused { code, status: json!({"details": details}) }),
                expected,
                "{details}"
            );
        }
        assert!(!is_deleted(&Error::Unreachable("no answer".into())));
    }
}
