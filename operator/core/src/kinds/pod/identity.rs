//! A pod's hostname and DNS configuration.

use serde_json::{Value, json};

use crate::json::{Json, merge};
use crate::kinds::dns;
use crate::sync::Context;

/// The init container, and its volume, that Sublet adds to a pod with a subdomain.
pub const HELPER: &str = "sublet";
/// Where that container waits for a file `hosts` that has the pod's IP.
pub const HOSTS_DIRECTORY: &str = "/etc/sublet";
const HOSTS: &str = "sublet.dev/hosts";
const LOOPBACK: &str = "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
                        fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

fn hostname(pod: &Value) -> &str {
    let name = pod.at("spec.hostname").as_str().unwrap_or(pod.name());
    name.get(..63).unwrap_or(name).trim_end_matches(['-', '.'])
}

/// The kubelet would write the host's namespace into the FQDN, so such a pod gets its own hosts file.
fn has_full_name(pod: &Value) -> bool {
    pod.has("spec.subdomain") && !pod.is("spec.hostNetwork") && !pod.has("spec.hostnameOverride")
}

/// False while the tenant's DNS, which the pod is to use, has no ClusterIP.
pub fn translate(cx: &Context<'_>, pod: &Value, spec: &mut Value) -> bool {
    spec.unset("subdomain");
    spec.unset("setHostnameAsFQDN");
    if !pod.is("spec.hostNetwork") {
        // Unlike a pod's name, `hostname` takes no dots.
        spec.set("hostname", hostname(pod).replace('.', "-"));
    }
    if has_full_name(pod) {
        mount_hosts(cx, pod, spec);
    }
    match (pod.text("spec.dnsPolicy"), pod.is("spec.hostNetwork")) {
        ("ClusterFirst", true) => spec.set("dnsPolicy", "Default"),
        ("Default" | "None", _) => {}
        _ => {
            let Some(server) = dns::address(cx) else { return false };
            merge(
                spec,
                &json!({"dnsPolicy": "None", "dnsConfig": resolver(pod, &server, cx.settings.cluster_domain())}),
            );
        }
    }
    true
}

fn resolver(pod: &Value, server: &str, domain: &str) -> Value {
    let own = pod.at("spec.dnsConfig");
    let joined = |first: &[&str], field: &str, limit: usize| {
        let rest = own.texts(field).filter(|item| !first.contains(item));
        first.iter().copied().chain(rest).take(limit).map(str::to_owned).collect::<Vec<_>>()
    };
    let services = format!("svc.{domain}");
    let searches = [&format!("{}.{services}", pod.namespace()), &services, domain];
    let mut options = own.items("options").to_vec();
    if !options.iter().any(|option| option["name"] == "ndots") {
        options.insert(0, json!({"name": "ndots", "value": "5"}));
    }
    json!({"nameservers": joined(&[server], "nameservers", 3), "searches": joined(&searches, "searches", 32), "options": options})
}

/// A downward-API volume, because an emptyDir would make drains ask for a flag.
fn mount_hosts(cx: &Context<'_>, pod: &Value, spec: &mut Value) {
    let taken = |name: &String| {
        ["volumes[].name", "containers[].name", "initContainers[].name"]
            .iter()
            .any(|path| spec.each(path).iter().any(|taken| *taken == name))
    };
    let candidates = std::iter::once(HELPER.to_owned()).chain((2..100).map(|number| format!("{HELPER}-{number}")));
    let name = candidates.into_iter().find(|name| !taken(name)).unwrap_or_default();
    for list in ["initContainers[]", "containers[]"] {
        spec.visit(list, &mut |container| {
            if !container.each("volumeMounts[].mountPath").iter().any(|path| *path == "/etc/hosts") {
                container.push("volumeMounts", json!({"name": name, "mountPath": "/etc/hosts", "subPath": "hosts"}));
            }
        });
    }
    let file = json!({"path": "hosts", "fieldRef": {"fieldPath": format!("metadata.annotations['{HOSTS}']")}});
    spec.push("volumes", json!({"name": name, "downwardAPI": {"items": [file]}}));

    // With the first container's resources it changes neither the pod's QoS class nor its quota usage.
    let amounts = ["requests.cpu", "requests.memory", "requests.ephemeral-storage"];
    let limits = ["limits.cpu", "limits.memory", "limits.ephemeral-storage"];
    // Combined with pod-level resources, they would prevent resizing the pod down.
    let first = if pod.has("spec.resources") { &Value::Null } else { &pod["spec"]["containers"][0]["resources"] };
    let helper = json!({
        "name": name,
        "image": cx.settings.image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["await-hosts"],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "resources": first.pick(&[amounts, limits].concat()),
        "volumeMounts": [{"name": name, "mountPath": HOSTS_DIRECTORY}],
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": true,
            "runAsUser": (pod.int("spec.securityContext.runAsUser") == Some(0)).then_some(65532),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let containers: Vec<_> = [helper].into_iter().chain(spec.items("initContainers").iter().cloned()).collect();
    spec.set("initContainers", containers);
}

/// Fills the hosts file once the copy has an IP.
pub fn annotate(domain: &str, pod: &Value, copy: Option<&Value>, wanted: &mut Value) {
    let Some(copy) = copy.filter(|_| has_full_name(pod)) else { return };
    let (host, subdomain, namespace) = (hostname(pod), pod.text("spec.subdomain"), pod.namespace());
    let full = |address: &Value| format!("{}\t{host}.{subdomain}.{namespace}.svc.{domain}\t{host}\n", address.text(""));
    let alias =
        |alias: &Value| format!("{}\t{}\n", alias.text("ip"), alias.texts("hostnames").collect::<Vec<_>>().join("\t"));
    let own: String = copy.each("status.podIPs[].ip").into_iter().map(full).collect();
    let aliases: String = pod.items("spec.hostAliases").iter().map(alias).collect();
    let heading = if aliases.is_empty() { "" } else { "\n# Entries added by HostAliases.\n" };
    let file = (!own.is_empty()).then(|| format!("{LOOPBACK}{own}{heading}{aliases}"));
    wanted.set_annotation(HOSTS, file.as_deref().or(copy.annotation(HOSTS)));
}
