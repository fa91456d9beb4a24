//! CoreDNS's configuration: the ConfigMap `coredns` as with kubeadm, and `coredns-custom` as on k3s and AKS.
//!
//! `reload` only logs a mistake, which then stops DNS at the next drain. So an edit also rolls out new pods: CoreDNS
//! itself judges it at once, while the old pods serve.

use k8s_openapi::api::core::v1::{ConfigMapVolumeSource, PodSpec, Volume, VolumeMount};
use serde_json::{Value, json};

use crate::json::Json;
use crate::names::{CLUSTER_DOMAIN, hash};
use crate::patch::with_resource_version;
use crate::pod_spec::default;
use crate::reason::Reason;
use crate::report::Problem;
use crate::resource::{Address, CONFIG_MAP, DEPLOYMENT};
use crate::sync::fields::NOT_HONORED;
use crate::sync::{Context, Side, Verb};

/// Annotation on CoreDNS's pods: a hash of a configuration that the tenant has changed.
pub const REVISION: &str = "sublet.dev/configuration";
/// Annotation on the Corefile: the cluster domain that it is for, unless that has always been the default.
const DOMAIN: &str = "sublet.dev/cluster-domain";
const KEY: &str = "Corefile";
const CUSTOM: &str = "coredns-custom";
const DIRECTORY: &str = "/etc/coredns/custom";

fn addresses() -> [Address; 2] {
    ["coredns", CUSTOM].map(|name| CONFIG_MAP.at("kube-system", name))
}

fn standard(domain: &str) -> String {
    include_str!("../Corefile").replace("DOMAIN", domain)
}

/// CoreDNS logs a warning for an import that matches nothing, so only a tenant with `coredns-custom` gets these.
fn with_imports(domain: &str) -> String {
    standard(domain)
        .replace("\n}\n", &format!("\n    import {DIRECTORY}/*.override\n}}\nimport {DIRECTORY}/*.server\n"))
}

/// The revision in the Deployment.
pub fn rolled_out(cx: &Context<'_>) -> Option<String> {
    let deployment = cx.get(Side::Tenant, &DEPLOYMENT.at("kube-system", "coredns"))?;
    deployment.at("spec.template").annotation(REVISION).map(str::to_owned)
}

/// Keeps the Corefile, and returns the revision that CoreDNS is to run: none for the standard configuration.
pub fn keep(cx: &mut Context<'_>) -> Option<String> {
    let ([address, _], domain) = (addresses(), cx.settings.cluster_domain());
    let [corefile, custom] = addresses().map(|address| cx.get(Side::Tenant, &address));
    // `kubectl replace` drops the annotation, and to put that back reverts no edit.
    cx.maintains(&address, &json!([custom.is_some(), corefile.as_ref().and_then(|found| found.annotation(DOMAIN))]));
    let Some(current) = &corefile else {
        let mut new = address.object(json!({"data": {KEY: standard(domain)}}));
        if domain != CLUSTER_DOMAIN {
            new.set_annotation(DOMAIN, domain);
        }
        cx.write(Side::Tenant, address, Verb::Create(new));
        return rolled_out(cx);
    };
    let text = current["data"][KEY].text("");
    if let Some(patch) = update(current, domain, custom.is_some()) {
        cx.write(Side::Tenant, address, Verb::Merge(with_resource_version(current, patch)));
        return rolled_out(cx);
    }
    if domain != CLUSTER_DOMAIN && !names(text, domain) {
        let message = format!("the Corefile does not name {domain}, the cluster domain, so no Service may resolve");
        cx.warn(CONFIG_MAP, current, NOT_HONORED, &message);
    }
    if let Some(custom) = &custom {
        warn_of_unimported(cx, text, custom);
        warn_of_unnamed(cx, text, custom);
    }
    let content = |found: Option<&Value>| found.map(|found| found.pick(&["data", "binaryData"]));
    let contents = [content(corefile.as_ref()), content(custom.as_ref())];
    // A new pod that read the earlier files would vouch for the wrong ones.
    for (address, wanted) in addresses().iter().zip(&contents) {
        let copy = cx.get(Side::Host, &cx.copy_address(CONFIG_MAP, &address.key));
        if copy.is_some() && content(copy.as_ref()) != *wanted {
            return rolled_out(cx);
        }
    }
    (custom.is_some() || text != standard(domain)).then(|| hash(&[&json!(contents).to_string()]))
}

/// The only changes that Sublet makes to a Corefile.
fn update(current: &Value, domain: &str, has_custom: bool) -> Option<Value> {
    let text = current["data"][KEY].text("");
    let earlier = current.annotation(DOMAIN).unwrap_or(CLUSTER_DOMAIN);
    if earlier == domain {
        return (has_custom && text == standard(domain)).then(|| json!({"data": {KEY: with_imports(domain)}}));
    }
    // The data is from a backup, or was retained, of a tenant with another domain.
    let moved = text.replace(&format!("kubernetes {earlier} "), &format!("kubernetes {domain} "));
    let text = if names(text, domain) { text } else { &moved };
    Some(json!({"metadata": {"annotations": {DOMAIN: domain}}, "data": {KEY: text}}))
}

/// Whether the domain is a zone of a plugin or of a server block.
fn names(corefile: &str, domain: &str) -> bool {
    corefile.split([' ', '\t', '\n', ':', '/']).any(|word| word.trim_end_matches('.') == domain)
}

fn warn_of_unimported(cx: &mut Context<'_>, corefile: &str, custom: &Value) {
    for (ending, place) in [(".override", "to its server block"), (".server", "at its end")] {
        let is_imported = |name: &str| {
            let mut imports = corefile.lines().filter_map(|line| line.trim().strip_prefix("import "));
            imports
                .any(|path| [&format!("*{ending}"), name].iter().any(|file| path.contains(&format!("custom/{file}"))))
        };
        if let Some((name, _)) = custom.entries("data").find(|(name, _)| name.ends_with(ending) && !is_imported(name)) {
            let remedy = format!("add `import {DIRECTORY}/*{ending}` {place}");
            let message = format!("{name} has no effect, since the edited Corefile does not import it: {remedy}");
            cx.warn(CONFIG_MAP, custom, NOT_HONORED, &message);
        }
    }
}

/// Any other key is a file for a plugin, or else a typing mistake.
fn warn_of_unnamed(cx: &mut Context<'_>, corefile: &str, custom: &Value) {
    let texts: Vec<_> = custom.entries("data").map(|(_, text)| text.text("")).chain([corefile]).collect();
    // The plugin `auto` reads a whole directory, and an import may have a pattern of its own.
    let reads_any = |word: &str| {
        word == "auto" || word.split_once("custom/*").is_some_and(|(_, end)| ![".override", ".server"].contains(&end))
    };
    if texts.iter().flat_map(|text| text.split_whitespace()).any(reads_any) {
        return;
    }
    for (name, _) in custom.entries("data") {
        let is_imported = [".override", ".server"].iter().any(|ending| name.ends_with(ending));
        if !is_imported && !texts.iter().any(|text| text.contains(name)) {
            let message =
                format!("{name} has no effect: it ends in neither .override nor .server, and no line names it");
            cx.warn(CONFIG_MAP, custom, NOT_HONORED, &message);
        }
    }
}

/// Also has a pod's status say why CoreDNS ended.
pub fn mount_custom(pod: &mut PodSpec) {
    let source = ConfigMapVolumeSource { name: CUSTOM.into(), optional: Some(true), ..default() };
    pod.volumes.get_or_insert_default().push(Volume { name: "custom".into(), config_map: Some(source), ..default() });
    for container in &mut pod.containers {
        let mount = VolumeMount { name: "custom".into(), mount_path: DIRECTORY.into(), ..default() };
        container.volume_mounts.get_or_insert_default().push(mount);
        container.termination_message_policy = Some("FallbackToLogsOnError".into());
    }
}

/// Tells the author of the configuration, who may be unable to read the VirtualCluster's status.
pub fn report(cx: &mut Context<'_>, problem: &Problem) {
    for address in addresses().iter().filter(|_| problem.reason == Reason::Crashing) {
        if let Some(found) = cx.get(Side::Tenant, address) {
            cx.warn(CONFIG_MAP, &found, "FailedRollout", &problem.message);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::merge;
    use crate::testing::World;

    /// The Corefile, the revision and the Events, once the plan has no write left.
    fn settled(world: &mut World) -> (String, Option<String>, Vec<Value>) {
        let place = (Side::Tenant, addresses()[0].clone());
        for _ in 0..4 {
            let mut cx = world.context();
            let (revision, plan) = (keep(&mut cx), cx.plan);
            let Some(action) = plan.chains.into_iter().flatten().next() else {
                return (world.objects[&place]["data"][KEY].text("").to_owned(), revision, plan.events);
            };
            let (Verb::Create(fields) | Verb::Merge(fields)) = action.verb else { panic!("it is deleted") };
            merge(world.objects.entry(place.clone()).or_insert(json!({})), &fields);
        }
        panic!("the plan keeps writing");
    }

    fn put(world: &mut World, which: usize, data: &Value) {
        world.put(Side::Tenant, &addresses()[which], json!({"data": data}));
    }

    #[test]
    fn the_standard_corefile_has_no_revision_and_gets_imports_once_there_is_something_to_import() {
        let mut world = World::new();
        assert_eq!(settled(&mut world), (standard(CLUSTER_DOMAIN), None, Vec::new()));
        put(&mut world, 1, &json!({"a.server": "", "a.override": ""}));
        let (text, revision, events) = settled(&mut world);
        assert!(text.ends_with("custom/*.override\n}\nimport /etc/coredns/custom/*.server\n"), "{text}");
        assert!(revision.is_some() && events.is_empty());
        put(&mut world, 1, &json!({"a.server": "other"}));
        assert_ne!(settled(&mut world).1, revision);
    }

    #[test]
    fn an_edited_corefile_stays_and_what_it_does_not_import_is_told() {
        let (mut world, edited) = (World::new(), ".:53 {\n  import custom/*.override\n}\n");
        put(&mut world, 0, &json!({KEY: edited}));
        put(&mut world, 1, &json!({"a.server": "file custom/zone.db", "a.override": "", "zone.db": ""}));
        let (text, _, events) = settled(&mut world);
        assert_eq!(text, edited);
        assert!(events.len() == 1 && events[0].text("message").starts_with("a.server has no effect"), "{events:?}");
    }

    #[test]
    fn a_key_that_nothing_reads_is_told() {
        let mut world = World::new();
        put(&mut world, 1, &json!({"a.overide": ""}));
        let events = settled(&mut world).2;
        assert!(events.len() == 1 && events[0].text("message").starts_with("a.overide has no effect"), "{events:?}");
        put(&mut world, 1, &json!({"a.server": "a.test {\n auto {\n directory custom\n }\n}", "db.a.test": ""}));
        assert_eq!(settled(&mut world).2, Vec::<Value>::new());
    }

    #[test]
    fn a_corefile_that_is_replaced_without_the_annotation_counts_as_no_revert() {
        let mut world = World::new();
        world.settings.cluster_domain = Some("corp.test".into());
        let maintained = |world: &World| {
            let mut cx = world.context();
            keep(&mut cx);
            cx.plan.maintained
        };
        let text = settled(&mut world).0 + "# mine";
        let before = maintained(&world);
        put(&mut world, 0, &json!({KEY: text}));
        assert_ne!(maintained(&world), before);
        assert_eq!(settled(&mut world).0, text);
    }

    #[test]
    fn no_pod_is_rolled_out_before_the_host_has_the_edit() {
        let (mut world, edited) = (World::new(), json!({KEY: "edited"}));
        let copy = world.context().copy_address(CONFIG_MAP, &addresses()[0].key);
        put(&mut world, 0, &edited);
        world.put(Side::Host, &copy, json!({"data": {KEY: standard(CLUSTER_DOMAIN)}}));
        assert_eq!(settled(&mut world).1, None);
        world.put(Side::Host, &copy, json!({"data": edited}));
        assert!(settled(&mut world).1.is_some());
    }

    #[test]
    fn a_corefile_from_a_tenant_with_another_domain_gets_this_one_and_keeps_its_edits() {
        let mut world = World::new();
        put(&mut world, 0, &json!({KEY: standard(CLUSTER_DOMAIN) + "# mine"}));
        for domain in [Some("corp.test"), None] {
            world.settings.cluster_domain = domain.map(str::to_owned);
            assert_eq!(settled(&mut world).0, standard(domain.unwrap_or(CLUSTER_DOMAIN)) + "# mine");
        }
        let both = standard("cluster.local corp.test");
        world.settings.cluster_domain = Some("corp.test".into());
        put(&mut world, 0, &json!({KEY: both}));
        let (text, _, events) = settled(&mut world);
        assert_eq!((text, events), (both, Vec::new()));
        world.objects.get_mut(&(Side::Tenant, addresses()[0].clone())).unwrap()["data"][KEY] = standard("a").into();
        assert!(settled(&mut world).2[0].text("message").contains("does not name corp.test"));
    }
}
