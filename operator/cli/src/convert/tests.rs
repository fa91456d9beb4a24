use super::*;

fn convert(text: &str) -> Converted {
    Converted::of(Key::new("team", "dev"), parse(text.as_bytes()).unwrap())
}

fn unmatched(converted: &Converted) -> Vec<&str> {
    converted.unmatched.iter().map(|(path, _)| path.as_str()).collect()
}

#[test]
fn yaml_is_taken_as_people_save_it() {
    let wanted = json!({"a": {"b": true, "c": 2}});
    let text = "\u{feff}# mine\r\n---\r\na: {b: yes, c: 1}\r\n---\r\n# nothing\r\n---\r\na:\r\n  c: 2\r\n";
    assert_eq!(parse(text.as_bytes()).unwrap(), wanted);
    assert_eq!(parse(&text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap(), wanted);
    assert_eq!(parse(b"x: &x {b: 1}\nz: {<<: *x}").unwrap()["z"], json!({"b": 1}));
    for empty in ["", "# only a comment\n", "---\n"] {
        assert_eq!(parse(empty.as_bytes()).unwrap(), json!({}));
    }
    for bad in ["- a", "a: [", "apiVersion: v1"] {
        assert!(parse(bad.as_bytes()).is_err(), "{bad}");
    }
}

#[test]
fn layout_and_spelling_do_not_change_the_settings() {
    for text in [
        "deletion:\r  prevent: true\r",
        "deletion:   \r\n  \n    prevent:   On  # née 観\t",
        "%YAML 1.1\n---\ndeletion: {prevent: True}\n...\n",
        "{\n\t\"deletion\": {\n\t\t\"prevent\": true\n\t}\n}",
        // As `helm get values` prints them.
        "USER-SUPPLIED VALUES:\ndeletion:\n  prevent: true\n",
    ] {
        let converted = convert(text);
        assert!(converted.cluster.is("deletionProtection") && converted.unmatched.is_empty(), "{text}");
    }
}

#[test]
fn a_slip_of_the_editor_is_placed() {
    for (text, place) in [("a:\n\tb: 1\n", "line 2"), ("a: 1\na: 2\n", "line 2"), ("```yaml\na: 1\n```\n", "line 1")] {
        let why = parse(text.as_bytes()).unwrap_err().to_string();
        assert!(why.contains(place), "{why}");
    }
    let pasted = convert("controlPlane:\n  distro:\n    k8s:\n      image:\n        tag:\u{a0}v1.33.4\n");
    assert_eq!(unmatched(&pasted), ["controlPlane.distro.k8s.image"]);
}

#[test]
fn a_section_is_switched_off_by_a_quoted_false_too() {
    let sleep = |enabled: &str| {
        let text = format!("sleepMode:\n  enabled: {enabled}\n  autoSleep:\n    afterInactivity: 1h\n");
        convert(&text).cluster.has("sleep")
    };
    assert_eq!(["true", "'true'", "false", "'false'"].map(sleep), [true, true, false, false]);
}

#[test]
fn settings_are_carried_over_or_listed() {
    let converted = convert(
        "
controlPlane:
  distro: {k8s: {enabled: true, image: {tag: v1.33.4}, apiServer: {extraArgs: ['--feature-gates=A=true,B=false']}}}
  ingress: {enabled: false, host: unused.example}
  statefulSet:
    persistence: {volumeClaim: {size: 10Gi, storageClass: ''}}
    scheduling: {nodeSelector: {pool: system}, tolerations: 3}
sync:
  toHost: {ingresses: {enabled: true}, secrets: {enabled: false}}
  fromHost: {nodes: {enabled: true, syncBackChanges: true, selector: {labels: {pool: a}}}}
policies: {podSecurityStandard: restricted}
misspelt: {setting: 1}
",
    );
    let pool = json!({"matchLabels": {"pool": "a"}});
    let control_plane = json!({
        "featureGates": {"A": true, "B": false},
        "storage": {"size": "10Gi"},
        "nodeSelector": {"matchLabels": {"pool": "system"}},
    });
    let nodes = json!({"show": "All", "selector": pool, "writeBack": true});
    assert_eq!(converted.cluster, json!({"version": "1.33.4", "controlPlane": control_plane, "nodes": nodes}));
    assert_eq!(
        converted.class,
        json!({"podSecurity": "restricted", "nodes": {"selector": pool, "allowWriteBack": true}})
    );
    assert_eq!(
        unmatched(&converted),
        ["controlPlane.statefulSet.scheduling.tolerations", "misspelt.setting", "sync.toHost.secrets.enabled"]
    );
}

#[test]
fn a_tenant_is_ephemeral_only_if_nothing_kept_its_data() {
    let no_volume = "statefulSet: {persistence: {volumeClaim: {enabled: false, size: 1Gi}}}";
    let storage = |more: &str| {
        convert(&format!("controlPlane: {{{no_volume}{more}}}")).cluster.at("controlPlane.storage").clone()
    };
    assert_eq!(storage(""), json!({"ephemeral": true}));
    assert_eq!(storage(", backingStore: {database: {external: {enabled: true}}}"), Value::Null);
}

#[test]
fn what_sublet_would_refuse_is_listed() {
    let converted = convert(
        "controlPlane: {distro: {k3s: {image: {tag: v1.29.0-k3s1}}}}\n\
         sync: {fromHost: {nodes: {syncBackChanges: true}}}",
    );
    assert_eq!(converted.cluster, json!({"version": "1.32", "nodes": {"show": "InUse"}}));
    assert_eq!(unmatched(&converted), ["controlPlane.distro.k3s.image.tag", "sync.fromHost.nodes.syncBackChanges"]);
}

#[test]
fn a_tenant_is_exposed_in_one_way() {
    let ingress = "ingress: {enabled: true, host: dev.team.example.com, spec: {ingressClassName: edge}}";
    let service = "service: {spec: {type: LoadBalancer}}, proxy: {extraSANs: [api.example.com]}";
    let balanced = convert(&format!("controlPlane: {{{service}}}"));
    assert_eq!(balanced.cluster["expose"], json!({"type": "LoadBalancer", "address": "api.example.com"}));
    assert!(balanced.unmatched.is_empty());
    let both = convert(&format!("controlPlane: {{{ingress}, {service}}}"));
    let granted =
        json!({"types": ["Ingress"], "hostnames": {"team/dev": "dev.team.example.com"}, "ingressClassName": "edge"});
    assert_eq!(both.class["expose"], granted);
    assert_eq!(both.cluster.at("controlPlane.certSANs"), &json!(["api.example.com"]));
    assert_eq!(unmatched(&both), ["controlPlane.service"]);
}

#[test]
fn oidc_users_keep_their_names() {
    let with =
        |flags: &str| convert(&format!("controlPlane: {{distro: {{k8s: {{apiServer: {{extraArgs: [{flags}]}}}}}}}}"));
    let issuer = "'--oidc-issuer-url=https://id.example'";
    let whole = with(&format!("{issuer}, '--oidc-client-id=kube', '--oidc-groups-claim=teams'"));
    let provider = json!({
        "issuer": "https://id.example",
        "audiences": ["kube"],
        "username": {"prefix": "https://id.example#"},
        "groups": {"claim": "teams", "prefix": ""},
    });
    assert_eq!(whole.cluster["access"], json!({"oidc": [provider]}));
    assert_eq!(unmatched(&with(issuer)), ["extraArgs --oidc-issuer-url"]);
}

#[test]
fn replicas_sleep_and_backups_are_carried_over() {
    let converted = convert(
        "
controlPlane: {statefulSet: {highAvailability: {replicas: 3}}}
sleep: {auto: {afterInactivity: 1h30m}}
snapshots:
  auto:
    schedule: '@daily'
    storage: {type: s3, s3: {url: 's3://vault/dev?region=eu-west-1', credential: {secretName: aws}}}
",
    );
    assert_eq!(converted.cluster["controlPlane"], json!({"replicas": 3}));
    assert_eq!(converted.cluster["sleep"], json!({"afterIdleSeconds": 5400}));
    assert_eq!(converted.cluster.text("backups.schedule"), "@daily");
    assert_eq!(converted.cluster.text("backups.destination.s3.endpoint"), "https://s3.eu-west-1.amazonaws.com");
    assert_eq!(unmatched(&converted), ["snapshots.auto"]);
}

#[test]
fn what_is_shared_is_both_granted_and_asked_for() {
    let converted = convert(
        "
sync:
  fromHost: {secrets: {enabled: true, mappings: {byName: {'/pull': shop/pull, 'all/*': 'all/*'}}}}
  toHost: {customResources: {cars.example.com/v1: {enabled: true}, vans.example.com: {enabled: false}}}
",
    );
    let cars = json!([{"name": "cars.example.com"}]);
    let grant = json!({"name": "secret-1", "kind": "Secret", "from": {"namespace": "team", "name": "pull"}});
    let import = json!({"name": "secret-1", "to": {"namespace": "shop", "name": "pull"}});
    assert_eq!(converted.class["sync"], json!({"customResources": cars, "imports": [grant]}));
    assert_eq!(converted.cluster["sync"], json!({"customResources": cars, "imports": [import]}));
    assert_eq!(
        unmatched(&converted),
        ["the mapping of the Secret all/*", "sync.toHost.customResources.cars.example.com/v1"]
    );
}

#[test]
fn a_quota_counts_only_if_it_or_the_limit_range_is_on() {
    let class = |more: &str| convert(&format!("policies: {{resourceQuota: {{quota: {{pods: 5}}}}{more}}}")).class;
    assert_eq!(class(""), json!({}));
    assert_eq!(class(", limitRange: {enabled: true}")["workloads"]["quota"], json!({"pods": 5}));
}

#[test]
fn a_quota_comes_with_the_amounts_that_vcluster_gives_a_pod_without_any() {
    let with =
        |more: &str| convert(&format!("policies: {{resourceQuota: {{enabled: true, quota: {{cpu: 4}}}}{more}}}"));
    let defaults = |more: &str| with(more).class.at("workloads.limitRange.defaults").clone();
    assert_eq!(defaults("")["requests"], json!({"cpu": "100m", "memory": "128Mi", "ephemeral-storage": "3Gi"}));
    let own = defaults(", limitRange: {default: {memory: 1Gi}}");
    assert_eq!([own.text("limits.cpu"), own.text("limits.memory")], ["1", "1Gi"]);
    let without = with(", limitRange: {enabled: false}");
    assert!(!without.class.has("workloads.limitRange") && unmatched(&without).contains(&"policies.limitRange"));
}

#[test]
fn a_tenant_gets_the_nearest_version_that_sublet_runs() {
    for (written, version) in [("v1.31.1", "1.32"), ("1.33", "1.33"), ("v1.34.2", "1.34.2")] {
        let converted = convert(&format!("controlPlane: {{distro: {{k8s: {{version: {written}}}}}}}"));
        assert_eq!(converted.cluster["version"], version);
        assert_eq!(converted.unmatched.is_empty(), written.ends_with(version));
    }
}

#[test]
fn every_setting_that_is_left_out_is_explained() {
    for (text, words) in [
        ("sync: {nodes: {enabled: true}}", "before vcluster 0.20"),
        ("sync: {ingresses: {enabled: true}}", "before vcluster 0.20"),
        ("mapServices: {fromHost: [{from: a/b, to: c/d}]}", "before vcluster 0.20"),
        ("syncer: {replicas: 3}", "before vcluster 0.20"),
        ("controlPlane: {hostPathMapper: {enabled: true}}", "collect logs"),
        ("sync: {toHost: {persistentVolumes: {enabled: true}}}", "workloads.volumeSources"),
        ("sync: {toHost: {storageClasses: {enabled: true}}}", "the host's StorageClasses"),
        ("sync: {toHost: {priorityClasses: {enabled: true}}}", "among its own pods"),
        ("misspelt: 1", "no such setting"),
    ] {
        let listed = convert(text).unmatched;
        assert!(listed.len() == 1 && listed[0].1.contains(words), "{text}: {listed:?}");
    }
}

#[test]
fn the_cluster_domain_is_carried_over() {
    let objects = convert("networking: {advanced: {clusterDomain: corp.local}}").objects();
    assert!(objects.iter().any(|object| object["spec"]["clusterDomain"] == "corp.local"), "{objects:?}");
}

#[test]
fn manifests_come_in_a_secret_that_the_spec_names() {
    let objects = convert("experimental: {deploy: {vcluster: {manifests: 'kind: Namespace'}}}").objects();
    assert_eq!(objects[1]["spec"]["bootstrap"]["sources"], json!([{"kind": "Secret", "name": objects[2].name()}]));
    assert_eq!(objects[2]["stringData"]["manifests.yaml"], "kind: Namespace");
}

#[test]
fn helm_releases_become_charts_unless_one_has_a_setting_that_would_be_lost() {
    let with = |more: &str| {
        let chart = format!("{{name: db, repo: 'oci://a.test', version: 1.2.3, {more}}}");
        let release = format!("{{chart: {chart}, release: {{namespace: data}}, timeout: 2m, values: 'a: 1'}}");
        convert(&format!("experimental: {{deploy: {{vcluster: {{helm: [{release}]}}}}}}"))
    };
    let objects = with("insecure: false").objects();
    let chart = json!({
        "name": "db", "namespace": "data", "repository": "oci://a.test", "chart": "db", "version": "1.2.3",
        "timeoutSeconds": 120, "valuesFrom": [{"kind": "Secret", "name": objects[2].name(), "key": "db.yaml"}],
    });
    assert_eq!(objects[1]["spec"]["bootstrap"]["charts"], json!([chart]));
    assert_eq!(objects[2]["stringData"]["db.yaml"], "a: 1");
    let refused = with("password: sesame");
    assert!(!refused.cluster.has("bootstrap") && refused.objects().len() == 2);
    assert!(refused.unmatched.iter().any(|(path, _)| path == "experimental.deploy.vcluster.helm"));
}

#[test]
fn every_rule_names_a_field_that_exists() {
    let [cluster, class] = ["VirtualCluster", "VirtualClusterClass"].map(|kind| {
        let definition = sublet_crds::definitions().into_iter().find(|found| found.text("spec.names.kind") == kind);
        definition.unwrap()["spec"]["versions"][0].at("schema.openAPIV3Schema.properties.spec").clone()
    });
    for (setting, rule) in RULES {
        let (schema, field) = match rule {
            Rule::Cluster(field) => (&cluster, field),
            Rule::Class(field) => (&class, field),
            _ => continue,
        };
        assert!(schema.has(&format!("properties.{}", field.replace('.', ".properties."))), "{setting}");
    }
}
