//! What a tenant shares with the host: custom resources, imports and exports. A failure shows in `SharingReady` alone.
//!
//! A syncer can read nothing outside its workload namespace. So the operator reads what a tenant is to see, and leaves
//! it there in Secrets.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Secret, Service, ServiceSpec};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPort, NetworkPolicySpec};
use k8s_openapi::api::rbac::v1::Role;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::{self, HostName};
use sublet_core::network::EGRESS;
use sublet_core::pod_spec::{default, strings};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, Key, NETWORK_POLICY, ROLE, SECRET, SERVICE};
use sublet_core::selector::{Invalid, Operator, Requirement, Selector};
use sublet_core::settings::CLUSTER_DOMAIN;
use sublet_core::sharing::{IMPORT, Shared, content, import_parcel, mirror_parcel, resource_of, shown_in};
use sublet_core::sync::mirror::marked;
use sublet_crds::{Import, Mirror};

use crate::condition::Condition;
use crate::decision::{Decision, component};
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::SHARING;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::resolve::sharing::{ROLE_NAME, resolve, rules};
use crate::resources::desired::{Desired, MetadataExt, role_binding};
use crate::resources::network_policies::peer;
use crate::write::{Failure, Query};

struct Sharing<'a> {
    config: &'a Config<'a>,
    observed: &'a Observed<'a>,
    decision: Decision,
    problems: Vec<Problem>,
    /// What is desired, or is left as it is while its source cannot be read.
    kept: Vec<Address>,
}

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (resources, problems) = resolve(config, observed);
    let mut sharing = Sharing { config, observed, decision: Decision::default(), problems, kept: Vec::new() };
    sharing.delegate_rights(&resources);
    for shared in &resources {
        sharing.mirror(shared);
    }
    for import in &config.spec.sync.imports {
        sharing.import(import);
    }
    sharing.exports();
    let Sharing { mut decision, mut problems, kept, .. } = sharing;
    decision.prune(observed, |address, object| component(object) == SHARING && !kept.contains(address));
    if config.spec.sync != default() {
        problems.extend(observed.report.sharing.clone());
        let message = problems.iter().map(|problem| problem.message.as_str()).collect::<Vec<_>>().join("; ");
        let problem = problems.into_iter().next().map(|first| Problem { message, ..first });
        decision.conditions.push(Condition::true_unless("SharingReady", problem));
    }
    Ok(decision)
}

impl<'a> Sharing<'a> {
    fn metadata(&self, name: &str) -> ObjectMeta {
        self.config.metadata(SHARING, self.config.names.in_workloads(name))
    }

    fn apply(&mut self, group: &[Desired]) {
        let is_taken = |Desired { address, .. }: &&Desired| {
            self.kept.contains(address) || self.observed.json(address).is_some_and(|other| component(other) != SHARING)
        };
        let taken = group.iter().find(is_taken).map(|desired| Failure::NameConflict(desired.address.clone()));
        self.kept.extend(group.iter().map(|desired| desired.address.clone()));
        self.problems.extend(taken.or_else(|| self.decision.apply(self.observed, group)).map(
            |failure| match failure {
                Failure::NameConflict(address) => {
                    Reason::Conflict.because(format!("the name of {address} is taken on the host"))
                }
                failure => failure.problem(),
            },
        ));
    }

    fn read(&mut self, what: &str, query: Query) -> Option<&'a [Value]> {
        match self.observed.history.answer(query) {
            Ok(objects) => return Some(objects),
            Err(ReadError::NotRead(query)) => self.decision.reads.push(query),
            Err(ReadError::Failed(failure)) => {
                self.problems.push(Problem { message: format!("{what}: {failure}"), ..failure.problem() });
                self.decision.is_busy = true;
            }
        }
        None
    }

    /// A syncer needs no rights for what is mirrored, since the operator reads that.
    fn delegate_rights(&mut self, resources: &[Shared]) {
        let copied = resources.iter().filter(|shared| shared.grant.mirror.is_none());
        let rules: Vec<_> = copied.flat_map(|shared| rules(&shared.grant)).collect();
        if !rules.is_empty() {
            let binding = role_binding(self.metadata(ROLE_NAME), ROLE, ROLE_NAME, self.config.names.syncer());
            self.apply(&[
                Desired::of(&Role { metadata: self.metadata(ROLE_NAME), rules: Some(rules) }),
                Desired::of(&binding),
            ]);
        }
    }

    fn mirror(&mut self, shared: &Shared) {
        let (Some(mirror), name) = (&shared.grant.mirror, &shared.grant.name) else { return };
        let unsupported = |why| self.problems.push(Reason::Unsupported.because(format!("{name}: {why}")));
        let (labels, namespace) =
            (label_selector(mirror).map_err(unsupported).ok(), mirror.namespace.as_deref().unwrap_or_default());
        let secret = mirror_parcel(shared);
        match labels.and_then(|labels| self.read(name, Query::list(shared.served.resource(), namespace, &labels))) {
            Some(objects) => {
                self.apply(&[parcel(self.metadata(secret.as_str()), &objects.iter().map(mirrored).collect())]);
            }
            None => self.kept.push(SECRET.keyed(&self.config.names.in_workloads(secret.as_str()))),
        }
    }

    fn import(&mut self, Import { name, to }: &Import) {
        let (config, what) = (self.config, format!("the import {name}"));
        let Some(grant) = config.class.sync.imports.iter().find(|grant| grant.name == *name) else {
            return self.problems.push(config.not_allowed(&format!("{what}, which is not in its sync.imports")));
        };
        let (resource, target) = (resource_of(grant.kind), Key::new(&to.namespace, &to.name));
        let source = resource.at(&grant.from.namespace, &grant.from.name);
        let key = config.names.in_workloads(import_parcel(resource, &target).as_str());
        let Some(found) = self.read(&what, Query::Get(source.clone())) else {
            return self.kept.extend([SECRET.keyed(&key), NETWORK_POLICY.keyed(&key)]);
        };
        let Some(mirror) = found.first().and_then(|host| shown_in(config.cluster_domain(), resource, host)) else {
            let message = format!("{what}: {source} is not on the host, or is a Service with no ClusterIP");
            return self.problems.push(Reason::SourceMissing.because(message));
        };
        self.apply(&[parcel(self.metadata(&key.name).with_annotations([(IMPORT, target)]), &mirror)]);
        // With no isolation, a policy would be what isolates the pods.
        let service = found.first().filter(|_| resource == SERVICE && !config.class.network.unisolated);
        if let Some(spec) = service.and_then(Service::parse).and_then(egress_to) {
            self.apply(&[Desired::of(&NetworkPolicy { metadata: self.metadata(&key.name), spec: Some(spec) })]);
        }
    }

    fn exports(&mut self) {
        let config = self.config;
        for export in &config.spec.sync.exports {
            if !config.class.sync.allow_exports {
                return self.problems.push(config.not_allowed("spec.sync.exports, which needs its sync.allowExports"));
            }
            let copy = HostName::of(&Key::new(&export.from.namespace, &export.from.name));
            let external_name = Some(format!("{copy}.{}.svc.{CLUSTER_DOMAIN}", config.names.id));
            let spec = Some(ServiceSpec { type_: Some("ExternalName".into()), external_name, ..default() });
            let metadata = config.metadata(SHARING, Key::new(&config.names.key.namespace, &export.name));
            self.apply(&[Desired::of(&Service { metadata, spec, status: None })]);
        }
    }
}

/// The Secret that `sublet_core::sharing::unpack` reads.
fn parcel(metadata: ObjectMeta, content: &Value) -> Desired {
    let data = Some([("content".into(), ByteString(content.to_string().into_bytes()))].into());
    Desired::of(&Secret { metadata, data, ..default() })
}

/// Lets the pods that no egress policy of the tenant's selects reach those behind a host Service.
fn egress_to(service: Service) -> Option<NetworkPolicySpec> {
    let (namespace, spec) = (service.key().namespace, service.spec?);
    let ports = spec.ports.into_iter().flatten();
    let ports = ports.map(|port| NetworkPolicyPort { port: port.target_port, protocol: port.protocol, end_port: None });
    let to = vec![peer(&[&namespace], Selector::equal_to(&json!(spec.selector?)).to_label_selector())];
    Some(NetworkPolicySpec {
        pod_selector: Some(Selector::default().with(EGRESS.label, Operator::DoesNotExist, &[]).to_label_selector()),
        policy_types: Some(strings(&["Egress"])),
        egress: Some(vec![NetworkPolicyEgressRule { to: Some(to), ports: Some(ports.collect()) }]),
        ingress: None,
    })
}

fn mirrored(host: &Value) -> Value {
    let mut fields = host.pick(&["metadata.name", "metadata.namespace", "metadata.labels", "status"]);
    fields.map_mut("").extend(content(host));
    marked(fields, host)
}

/// The selector as a list request's `labelSelector`. It never selects a tenant's copies.
fn label_selector(mirror: &Mirror) -> Result<String, Invalid> {
    let written = mirror.selector.as_ref().map_or_else(|| json!({}), |selector| selector.0.clone());
    let selector = Selector::parse("mirror.selector", &written)?.with(names::NAMESPACE, Operator::DoesNotExist, &[]);
    let term = |Requirement { key, operator, values }: &Requirement| match operator {
        Operator::In => format!("{key} in ({})", values.join(",")),
        Operator::NotIn => format!("{key} notin ({})", values.join(",")),
        Operator::Exists => key.clone(),
        Operator::DoesNotExist => format!("!{key}"),
        Operator::Gt => format!("{key}>{}", values.concat()),
        Operator::Lt => format!("{key}<{}", values.concat()),
    };
    Ok(selector.0.iter().map(term).collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_imported_service_opens_only_its_own_pods_and_ports() {
        let spec = json!({"selector": {"app": "db"}, "ports": [{"port": 80, "targetPort": "sql", "protocol": "TCP"}]});
        let policy = json!({"spec": egress_to(Service::parse(&json!({"metadata": {"namespace": "data"}, "spec": spec})).unwrap())});
        assert_eq!(policy.each("spec.egress[].ports[].port"), ["sql"]);
        assert_eq!(policy.each("spec.egress[].to[].namespaceSelector.matchExpressions[].values[]"), ["data"]);
        assert_eq!(policy.each("spec.egress[].to[].podSelector.matchExpressions[].values[]"), ["db"]);
    }

    #[test]
    fn a_mirror_never_selects_copies() {
        let selecting =
            |selector: Value| label_selector(&serde_json::from_value(json!({"selector": selector})).unwrap());
        assert_eq!(selecting(Value::Null).unwrap(), "!sublet.dev/namespace");
        assert_eq!(selecting(json!({"matchLabels": {"a": "b"}})).unwrap(), "a in (b),!sublet.dev/namespace");
        assert!(selecting(json!("a in")).is_err());
    }
}
