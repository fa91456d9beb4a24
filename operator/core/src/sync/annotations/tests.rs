use super::*;
use crate::resource::INGRESS;
use crate::sync::copy;
use crate::testing::World;

const LOGIN: &str = "traefik.ingress.kubernetes.io/router.middlewares";

fn ingress(annotations: &Value) -> Value {
    INGRESS.at("shop", "web").object(json!({"metadata": {"uid": "1", "annotations": annotations}}))
}

/// The copy, and how many warnings there were.
fn vetted(world: &World, original: &Value, served: Option<&Value>) -> Result<(Value, usize), String> {
    let mut cx = world.context();
    let mut wanted = copy::blank(&cx, INGRESS, original);
    vet(&mut cx, INGRESS, original, &[Key::new("shop", "backend")].into(), served, &mut wanted)?;
    assert_eq!(cx.plan.events.len(), cx.plan.facts.len());
    Ok((wanted, cx.plan.events.len()))
}

#[test]
fn restrictions_pass_and_bookkeeping_is_dropped() {
    let kept = json!({
        "nginx.ingress.kubernetes.io/allowlist-source-range": "192.0.2.0/24",
        "nginx.ingress.kubernetes.io/rewrite-target": "/$2",
        "service.beta.kubernetes.io/azure-load-balancer-internal": "true",
        "service.beta.kubernetes.io/aws-load-balancer-scheme": "internal",
        "networking.gke.io/load-balancer-type": "Internal",
    });
    let mut written = kept.clone();
    for key in ["meta.helm.sh/release-name", "kubectl.kubernetes.io/last-applied-configuration", "argocd.argoproj.io/a"]
    {
        written[key] = "x".into();
    }
    assert_eq!(Value::from(passed(&Settings::default(), &ingress(&written))), kept);
    assert_eq!(vetted(&World::new(), &ingress(&written), None).unwrap().1, 0);
}

#[test]
fn an_unknown_key_or_an_unsafe_value_is_refused_until_the_class_lists_it() {
    for (key, value) in [(LOGIN, "auth"), ("nginx.ingress.kubernetes.io/rewrite-target", "/a\nb;")] {
        let (mut world, original) = (World::new(), ingress(&json!({key: value})));
        let refusal = vetted(&world, &original, None).unwrap_err();
        assert!(refusal.contains(key) && refusal.contains("sync.allowedAnnotations"), "{refusal}");
        world.settings.ignored_annotations.push(key.into());
        assert_eq!(vetted(&world, &original, None).unwrap().0.annotation(key), None);
        world.settings.allowed_annotations.push(key.into());
        assert_eq!(vetted(&world, &original, None).unwrap().0.annotation(key), Some(value));
    }
}

#[test]
fn a_login_on_the_backend_counts_and_its_other_annotations_do_not() {
    let mut world = World::new();
    let annotated = |key: &str| json!({"metadata": {"annotations": {key: "x"}}});
    world.put(Side::Tenant, &SERVICE.at("shop", "backend"), annotated("example.com/owner"));
    assert!(vetted(&world, &ingress(&json!({})), None).is_ok());
    world.put(Side::Tenant, &SERVICE.at("shop", "backend"), annotated("cloud.google.com/backend-config"));
    assert!(vetted(&world, &ingress(&json!({})), None).unwrap_err().contains("of the Service shop/backend"));
}

#[test]
fn only_what_an_earlier_release_served_stays_and_only_with_what_it_lacked_then() {
    let (world, original) = (World::new(), ingress(&json!({LOGIN: "auth"})));
    let earlier = copy::blank(&world.context(), INGRESS, &original);
    let (recorded, warnings) = vetted(&world, &original, Some(&earlier)).unwrap();
    assert_eq!(warnings, 1);
    assert_eq!(vetted(&world, &original, Some(&recorded)).unwrap(), (recorded.clone(), 1));
    assert!(vetted(&world, &ingress(&json!({LOGIN: "auth", "example.com/new": ""})), Some(&recorded)).is_err());

    let (clean, _) = vetted(&world, &ingress(&json!({})), Some(&recorded)).unwrap();
    assert!(vetted(&world, &original, Some(&clean)).is_err());
}

#[test]
fn no_wildcard_lets_a_gitops_marker_through() {
    let settings = Settings { allowed_annotations: vec!["*".into()], ..Settings::default() };
    let written = json!({"argocd.argoproj.io/tracking-id": "a", "sublet.dev/uid": "b", "example.com/x": "c"});
    assert_eq!(Value::from(passed(&settings, &ingress(&written))), json!({"example.com/x": "c"}));
}

#[test]
fn every_pattern_for_a_value_is_valid_and_anchored() {
    for pattern in RULES.iter().filter_map(|(_, pattern)| *pattern) {
        assert!(Regex::new(pattern).is_ok() && pattern.starts_with('^') && pattern.ends_with('$'), "{pattern}");
    }
}

#[test]
fn an_annotation_that_only_a_node_could_obey_is_reported_until_the_class_lists_it() {
    const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";
    let told = |world: &World| -> String {
        let annotated = ingress(&json!({NETWORKS: "fast", "example.com/note": "x"}));
        let mut cx = world.context();
        warn_of_dropped(&mut cx, INGRESS, &annotated);
        cx.plan.events.iter().map(|event| event.text("message")).collect()
    };
    let mut world = World::new();
    assert!(told(&world).starts_with(&format!("the annotation {NETWORKS} does not")), "{}", told(&world));
    world.settings.allowed_annotations.push(NETWORKS.into());
    assert_eq!(told(&world), "");
}

#[test]
fn every_annotation_that_storage_loses_is_reported_unless_it_is_for_the_tenants_own_tools() {
    let is_reported = |world: &World, key: &str| {
        let mut cx = world.context();
        warn_of_dropped_from_storage(&mut cx, INGRESS, &ingress(&json!({key: "x"})), &Value::Null);
        cx.plan.events.iter().any(|event| event.text("message").contains(key))
    };
    let mut world = World::new();
    for pattern in lists::READ_BY_PROVISIONERS.split_whitespace().chain(["unknown.example.com/tier"]) {
        assert!(is_reported(&world, &pattern.replace('*', "a")), "{pattern}");
    }
    for key in ["pv.kubernetes.io/bind-completed", "cnpg.io/nodeSerial", "meta.helm.sh/release-name", "helm.sh/hook"] {
        assert!(!is_reported(&world, key), "{key}");
    }
    world.settings.ignored_annotations.push("unknown.example.com/*".into());
    assert!(!is_reported(&world, "unknown.example.com/tier"));
}
