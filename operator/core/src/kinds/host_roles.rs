//! The bindings of `spec.access.hostRoles`: one for each role in each namespace, or in the whole tenant.

use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, Subject};
use serde_json::json;
use sublet_crds::HostRole;

use crate::access::{from_host, role_ref};
use crate::json::Json;
use crate::pod_spec::default;
use crate::resource::{CLUSTER_ROLE, CLUSTER_ROLE_BINDING, Key, NAMESPACE, ROLE_BINDING};
use crate::sync::{Context, Kind, Side, Watch, mirror};

/// The role's name follows, since a binding's role cannot change.
const PREFIX: &str = "sublet:host:";

/// A key is a namespace, or none, and a role.
pub fn kind(roles: &[HostRole]) -> Kind {
    let watches = [CLUSTER_ROLE_BINDING, ROLE_BINDING].map(|resource| Watch {
        key: |binding| binding.name().strip_prefix(PREFIX).map(|role| Key::new(binding.namespace(), role)),
        ..mirror::fixtures(resource)
    });
    Kind::new("HostRoles", watches, plan).standing(roles.iter().flat_map(keys))
}

fn keys(role: &HostRole) -> Vec<Key> {
    let namespaces = role.namespaces.iter().map(String::as_str).chain(role.namespaces.is_empty().then_some(""));
    namespaces.map(|namespace| Key::new(namespace, &role.cluster_role)).collect()
}

fn subjects(role: &HostRole) -> impl Iterator<Item = Subject> {
    let accounts =
        role.service_accounts.iter().map(|one| format!("system:serviceaccount:{}:{}", one.namespace, one.name));
    let users = role.users.iter().cloned().chain(accounts).map(|name| ("User", name));
    users.chain(role.groups.iter().map(|name| ("Group", name.clone()))).map(|(kind, name)| Subject {
        api_group: Some(CLUSTER_ROLE.group().into()),
        kind: kind.into(),
        name: from_host(&name),
        namespace: None,
    })
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    let resource = if key.namespace.is_empty() { CLUSTER_ROLE_BINDING } else { ROLE_BINDING };
    let address = resource.at(&key.namespace, &format!("{PREFIX}{}", key.name));
    let roles = cx.settings.host_roles.iter().flatten().filter(|role| keys(role).contains(key));
    let subjects: Vec<_> = roles.flat_map(subjects).collect();
    if subjects.is_empty() {
        if let Some(left) = cx.get(Side::Tenant, &address).filter(|left| !left.is_terminating()) {
            cx.delete(Side::Tenant, resource, &left, None);
        }
    } else if key.namespace.is_empty()
        || cx.get(Side::Tenant, &NAMESPACE.at("", &key.namespace)).is_some_and(|found| !found.is_terminating())
    {
        let binding =
            ClusterRoleBinding { role_ref: role_ref(CLUSTER_ROLE, &key.name), subjects: Some(subjects), ..default() };
        mirror::fix(cx, address, json!(binding).pick(&["roleRef", "subjects"]));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::testing::World;

    fn world_with(roles: Value) -> (World, Kind) {
        let (mut world, roles) = (World::new(), serde_json::from_value::<Vec<HostRole>>(roles).unwrap());
        let kind = kind(&roles);
        world.settings.host_roles = Some(roles);
        (world, kind)
    }

    #[test]
    fn entries_of_one_role_share_a_binding_whose_subjects_are_never_the_tenants_own() {
        let (mut world, kind) = world_with(json!([
            {"clusterRole": "edit", "users": ["ada"], "groups": ["system:masters"]},
            {"clusterRole": "edit", "serviceAccounts": [{"namespace": "ci", "name": "deploy"}]},
            {"clusterRole": "view", "users": ["bob"]},
        ]));
        world.create_planned(&kind, &kind.standing[0]);
        let binding = &world.objects[&(Side::Tenant, CLUSTER_ROLE_BINDING.at("", "sublet:host:edit"))];
        let names = ["host:ada", "host:system:masters", "host:system:serviceaccount:ci:deploy"];
        assert_eq!(binding.each("subjects[].name"), names);
    }

    #[test]
    fn a_binding_waits_for_its_namespace_and_goes_with_its_entry() {
        let (mut world, kind) = world_with(json!([{"clusterRole": "edit", "namespaces": ["shop"], "users": ["ada"]}]));
        let key = &kind.standing[0];
        assert!(world.writes(&kind, key).is_empty());
        world.put(Side::Tenant, &NAMESPACE.at("", "shop"), json!({}));
        assert_eq!(world.writes(&kind, key), ["tenant create RoleBinding"]);
        world.create_planned(&kind, key);
        world.settings.host_roles = Some(Vec::new());
        assert_eq!(world.writes(&kind, key), ["tenant delete RoleBinding"]);
    }
}
