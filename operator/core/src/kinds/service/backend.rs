//! The Service that stands behind a backend of an Ingress or a route.
//!
//! An ExternalName Service has no copy. The host's controller would resolve its name in the host's DNS, and could so be
//! sent to any Service of the host's. So one that names a Service of the tenant is followed here, and no other is.

use serde_json::Value;

use crate::json::Json;
use crate::kinds::api_service;
use crate::resource::{Key, SERVICE};
use crate::sync::{Context, Side, annotations};

/// A longer chain is taken for a loop.
const MAX_ALIASES: usize = 8;

/// The Service whose copy is to get the traffic for `named`, or why there is none.
pub fn resolve(cx: &Context<'_>, named: &Key) -> Result<Key, String> {
    let (mut key, mut aliases) = (named.clone(), Vec::<Value>::new());
    while aliases.len() <= MAX_ALIASES {
        if key == api_service::key() {
            return Err("the API server has no Service among the copies; use the VirtualCluster's spec.expose".into());
        }
        let service = cx.get(Side::Tenant, &SERVICE.keyed(&key)).unwrap_or_default();
        if service.text("spec.type") != "ExternalName" {
            // It may ask for a login, and the host's controller reads only the copy of the last Service.
            let lost = aliases.iter().find_map(|alias| {
                let differs = |name: &String| alias.annotation(name) != service.annotation(name);
                annotations::read_from_backend(cx.settings, alias).into_iter().find(differs)
            });
            return match lost {
                Some(name) => Err(format!("it leads to the Service {key}, which must have the same annotation {name}")),
                None => Ok(key),
            };
        }
        let (hostname, domain) = (service.text("spec.externalName"), cx.settings.cluster_domain());
        key = service_key(hostname, domain)
            .ok_or_else(|| format!("it is an ExternalName for {hostname}, which is not NAME.NAMESPACE.svc.{domain}"))?;
        aliases.push(service);
    }
    Err("its ExternalName Services form a loop".into())
}

/// The message for a backend that keeps its own name, and so has no Service on the host.
pub fn unserved(named: &Key, why: &str) -> String {
    format!("the backend {named} gets no traffic from the host: {why}")
}

/// The number that a Service gives the port of this name.
pub fn port_number(cx: &Context<'_>, key: &Key, name: &str) -> Option<i64> {
    let service = cx.get(Side::Tenant, &SERVICE.keyed(key))?;
    service.items("spec.ports").iter().find(|port| port["name"] == name)?.int("port")
}

fn service_key(hostname: &str, domain: &str) -> Option<Key> {
    let hostname = hostname.trim_end_matches('.');
    let short = hostname.strip_suffix(&format!(".{domain}")).unwrap_or(hostname);
    let (name, namespace) = short.strip_suffix(".svc")?.split_once('.')?;
    (!namespace.contains('.')).then(|| Key::new(namespace, name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::World;

    fn put_alias<'a>(world: &'a mut World, name: &str, hostname: &str) -> &'a mut Value {
        let fields = json!({"spec": {"type": "ExternalName", "externalName": hostname}});
        world.put(Side::Tenant, &SERVICE.at("shop", name), fields)
    }

    fn resolved(world: &World) -> Result<Key, String> {
        resolve(&world.context(), &Key::new("shop", "alias"))
    }

    #[test]
    fn an_external_name_is_followed_to_a_service_of_the_tenant_and_nowhere_else() {
        let mut world = World::new();
        put_alias(&mut world, "next", "web.other.svc.cluster.local");
        for hostname in ["web.other.svc.cluster.local.", "web.other.svc", "next.shop.svc.cluster.local"] {
            put_alias(&mut world, "alias", hostname);
            assert_eq!(resolved(&world), Ok(Key::new("other", "web")), "{hostname}");
        }
        for (hostname, why) in [
            ("example.test", "example.test"),
            ("web-0.web.other.svc.cluster.local", "web-0"),
            ("kubernetes.default.svc", "API server"),
            ("alias.shop.svc", "loop"),
        ] {
            put_alias(&mut world, "alias", hostname);
            assert!(resolved(&world).unwrap_err().contains(why), "{hostname}");
        }
    }

    #[test]
    fn an_external_name_is_followed_only_in_the_tenants_cluster_domain() {
        let mut world = World::new();
        world.settings.cluster_domain = Some("corp.test".into());
        put_alias(&mut world, "alias", "web.other.svc.corp.test");
        assert_eq!(resolved(&world), Ok(Key::new("other", "web")));
        put_alias(&mut world, "alias", "web.other.svc.cluster.local");
        assert!(resolved(&world).unwrap_err().contains("not NAME.NAMESPACE.svc.corp.test"));
    }

    #[test]
    fn an_external_name_is_not_followed_past_its_own_login() {
        const LOGIN: &str = "konghq.com/plugins";
        let mut world = World::new();
        world.settings.allowed_annotations.push(LOGIN.into());
        put_alias(&mut world, "alias", "web.other.svc").set_annotation(LOGIN, "login");
        assert!(resolved(&world).unwrap_err().contains(LOGIN));
        world.put(Side::Tenant, &SERVICE.at("other", "web"), json!({})).set_annotation(LOGIN, "login");
        assert_eq!(resolved(&world), Ok(Key::new("other", "web")));
    }
}
