use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An API server does not start with an issuer that has a user name, a query or a fragment.
const ISSUER_PATTERN: &str = r"^https://([-A-Za-z0-9.]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?(/[-A-Za-z0-9._~:/@+=,]*)?$";
const GROUP_PATTERN: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)?$";
const PATH_PATTERN: &str = r"^(\*|/[^*]*\*?)$";
const ANNOTATION_PATTERN: &str = r"^[a-z0-9][-a-z0-9.]*/([-A-Za-z0-9_.]+|[-A-Za-z0-9_.]*\*)$";

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Access {
    /// The OIDC providers whose ID tokens the tenant's API server accepts. Default: the class's, or none.
    #[schemars(length(max = 16))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["issuer"]))]
    pub oidc: Vec<OidcProvider>,
    /// The roles of those who log in with their identity on the host. Default: none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub host_roles: Vec<crate::HostRole>,
    /// Writes an audit log to the API server's standard output. `{}` logs who did what. Default: the class's, or no
    /// log.
    pub audit: Option<Audit>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OidcProvider {
    /// The provider's HTTPS URL, exactly as in its tokens' `iss` claim.
    #[schemars(length(max = 512), pattern(ISSUER_PATTERN))]
    pub issuer: String,
    /// A token must be meant for one of these, usually a client ID.
    #[schemars(length(min = 1, max = 16), inner(length(min = 1, max = 512)))]
    #[schemars(extend("x-kubernetes-list-type" = "set"))]
    pub audiences: Vec<String>,
    /// The CA certificates that verify the provider, as PEM. Default: the public CAs in the API server's image.
    #[schemars(length(max = 32768))]
    pub certificate_authority: Option<String>,
    /// Where the user's name comes from. Default: the claim `sub`.
    #[serde(default)]
    pub username: OidcMapping,
    /// Where the user's groups come from. Default: the claim `groups`.
    #[serde(default)]
    pub groups: OidcMapping,
    /// Claims that a token must have, with exactly these values. Default: none.
    #[serde(default)]
    #[schemars(extend("maxProperties" = 16))]
    pub required_claims: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OidcMapping {
    /// The token's claim. Default: `sub` for the name, and `groups` for the groups.
    #[schemars(length(min = 1, max = 256))]
    pub claim: Option<String>,
    /// Put before each value, and may be empty. Default: `oidc:`, which only one provider may leave implied.
    #[schemars(length(max = 256))]
    pub prefix: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Audit {
    /// For requests that no rule matches. Secrets and tokens never get more than `Metadata`. Default: `Metadata`.
    pub level: AuditLevel,
    /// As in a Kubernetes audit policy: the first rule that matches a request gives its level. Default: none.
    #[schemars(length(max = 64))]
    pub rules: Vec<AuditRule>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum AuditLevel {
    None,
    #[default]
    Metadata,
    Request,
    RequestResponse,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.nonResourceURLs) || !has(self.resources) && !has(self.namespaces)",
    "message": "a rule with nonResourceURLs takes neither resources nor namespaces",
}]))]
pub struct AuditRule {
    /// How much of a matching request is logged. Default: `Metadata`.
    pub level: AuditLevel,
    /// The users that it matches. Default: all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<String>,
    /// The groups whose members it matches. Default: all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub user_groups: Vec<String>,
    /// The verbs that it matches. Default: all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub verbs: Vec<String>,
    /// The resources that it matches. Default: all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<AuditedResources>,
    /// The namespaces that it matches; the empty name stands for cluster-scoped objects. Default: all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// The non-resource URLs that it matches. A final `*` matches any ending. Default: all.
    #[serde(rename = "nonResourceURLs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern(PATH_PATTERN)))]
    pub non_resource_urls: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AuditedResources {
    /// The API group. Default: the core group.
    #[schemars(length(max = 253), pattern(GROUP_PATTERN))]
    pub group: String,
    /// Such as `pods` or `pods/exec`. Default: all of the group.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudIdentity {
    /// The annotations that reach the host's ServiceAccount, such as `eks.amazonaws.com/role-arn`. A final `*`
    /// after the domain matches any ending. Default: none.
    #[schemars(length(max = 32), inner(length(max = 317), pattern(ANNOTATION_PATTERN)))]
    pub allowed_annotations: Vec<String>,
    /// Lets pods reach port 80 of 169.254.169.254, as Workload Identity needs on GKE Dataplane V2. Every node pool
    /// must run GKE's metadata server, or pods get their node's identity. Refused on other clouds. Default: false.
    pub gke_metadata_server: bool,
}
