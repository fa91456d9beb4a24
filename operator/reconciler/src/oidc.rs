//! Lets the users of OIDC providers into a tenant, through the API server's structured authentication.

use serde_json::{Value, json};
use sublet_core::json::without_nulls;
use sublet_crds::{OidcMapping, OidcProvider};
use x509_parser::pem::Pem;

const PREFIX: &str = "oidc:";

pub fn check(providers: &[OidcProvider], own_issuer: &str) -> Result<(), String> {
    let mut mistakes = providers
        .iter()
        .enumerate()
        .filter_map(|(index, provider)| Some((index, mistake(provider, &providers[..index], own_issuer)?)));
    mistakes.next().map_or(Ok(()), |(index, why)| Err(format!("spec.access.oidc[{index}].{why}")))
}

/// Errors that the schema cannot catch. Most of them would keep the API server from starting.
fn mistake(provider: &OidcProvider, earlier: &[OidcProvider], own_issuer: &str) -> Option<&'static str> {
    let implies_prefix =
        |provider: &OidcProvider| provider.username.prefix.is_none() || provider.groups.prefix.is_none();
    if provider.issuer == own_issuer {
        Some("issuer: it is the issuer of the tenant's own service-account tokens")
    } else if provider.certificate_authority.as_deref().is_some_and(|pem| !is_certificates(pem)) {
        Some("certificateAuthority: it must be certificates as PEM, and nothing else")
    } else if provider.required_claims.contains_key("") {
        Some("requiredClaims: a claim needs a name")
    } else if implies_prefix(provider) && earlier.iter().any(implies_prefix) {
        Some("username.prefix and groups.prefix: set both, or this provider could name the users of another")
    } else {
        None
    }
}

fn is_certificates(pem: &str) -> bool {
    let mut blocks = Pem::iter_from_buffer(pem.as_bytes()).peekable();
    blocks.peek().is_some()
        && blocks.all(|block| block.is_ok_and(|block| block.label == "CERTIFICATE" && block.parse_x509().is_ok()))
}

pub fn configuration(providers: &[OidcProvider], minor: u32) -> Value {
    // v1 came with 1.34, but during an upgrade the minor version before must be able to read the file too.
    let version = if minor > 34 { "v1" } else { "v1beta1" };
    json!({
        "apiVersion": format!("apiserver.config.k8s.io/{version}"),
        "kind": "AuthenticationConfiguration",
        "jwt": providers.iter().map(authenticator).collect::<Value>(),
    })
}

fn authenticator(provider: &OidcProvider) -> Value {
    let mapping = |mapping: &OidcMapping, claim: &str| {
        let prefix = mapping.prefix.as_deref().unwrap_or(PREFIX);
        json!({"claim": mapping.claim.as_deref().unwrap_or(claim), "prefix": prefix})
    };
    let required =
        provider.required_claims.iter().map(|(claim, value)| json!({"claim": claim, "requiredValue": value}));
    let rule = |expression: &str| json!({"expression": expression, "message": "the prefix system: is reserved"});
    without_nulls(json!({
        "issuer": {
            "url": provider.issuer,
            "audiences": provider.audiences,
            "audienceMatchPolicy": "MatchAny",
            "certificateAuthority": provider.certificate_authority,
        },
        "claimMappings": {"username": mapping(&provider.username, "sub"), "groups": mapping(&provider.groups, "groups")},
        "claimValidationRules": required.collect::<Value>(),
        // With an empty prefix, whoever names a group at the provider could otherwise be the syncer or in
        // `system:masters`.
        "userValidationRules": [
            rule("!user.username.startsWith('system:')"),
            rule("user.groups.all(group, !group.startsWith('system:'))"),
        ],
    }))
}

#[cfg(test)]
mod tests {
    use sublet_core::json::{Json, merge};

    use super::*;

    const OWN: &str = "https://kubernetes.default.svc.cluster.local";

    fn provider(changes: &Value) -> OidcProvider {
        let mut fields = json!({"issuer": "https://login.test", "audiences": ["kubectl"]});
        merge(&mut fields, changes);
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn names_are_prefixed_unless_the_prefix_is_set_empty() {
        let file = configuration(&[provider(&json!({"username": {"claim": "email", "prefix": ""}}))], 32);
        let expected =
            json!({"username": {"claim": "email", "prefix": ""}, "groups": {"claim": "groups", "prefix": "oidc:"}});
        assert_eq!(file["jwt"][0]["claimMappings"], expected);
        assert_eq!(file.text("apiVersion"), "apiserver.config.k8s.io/v1beta1");
    }

    #[test]
    fn a_ca_is_certificates_and_nothing_else() {
        let issued = rcgen::generate_simple_self_signed(vec!["login.test".to_owned()]).unwrap();
        let (certificate, key) = (issued.cert.pem(), issued.signing_key.serialize_pem());
        assert!(is_certificates(&certificate) && is_certificates(&certificate.repeat(2)));
        let hollow = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        for bad in ["", "text", hollow, &certificate[..100], &format!("{certificate}{key}")] {
            assert!(!is_certificates(bad), "{bad}");
        }
    }

    #[test]
    fn a_second_provider_cannot_share_a_prefix_by_accident() {
        let first = [provider(&json!({}))];
        assert_eq!(mistake(&first[0], &[], OWN), None);
        assert!(mistake(&provider(&json!({"username": {"prefix": "b:"}})), &first, OWN).is_some());
        let apart = provider(&json!({"username": {"prefix": "b:"}, "groups": {"prefix": "b:"}}));
        assert_eq!(mistake(&apart, &first, OWN), None);
    }

    #[test]
    fn what_would_stop_the_api_server_is_a_mistake() {
        for bad in [json!({"issuer": OWN}), json!({"requiredClaims": {"": "a"}})] {
            assert!(mistake(&provider(&bad), &[], OWN).is_some(), "{bad}");
        }
    }
}
