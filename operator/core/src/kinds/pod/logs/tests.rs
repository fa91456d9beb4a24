use super::*;
use crate::testing::World;

fn granted() -> World {
    let mut world = World::new();
    world.settings.logs.is_granted = true;
    for view in VIEWS {
        let address = PVC.at(world.settings.id.as_str(), view.pvc);
        world.put(Side::Host, &address, json!({"status": {"phase": "Bound"}}));
    }
    world
}

/// It mounts each path read-only where the node has it, from the volumes `v0`, `v1` and so on.
fn shipper(paths: &[&str]) -> Value {
    let (mut pod, mut container) = (json!({}), json!({"name": "main", "ports": [{"containerPort": 1, "hostPort": 2}]}));
    for (index, path) in paths.iter().enumerate() {
        pod.push("spec.volumes", json!({"name": format!("v{index}"), "hostPath": {"path": path, "type": ""}}));
        container.push("volumeMounts", json!({"name": format!("v{index}"), "mountPath": path, "readOnly": true}));
    }
    pod.push("spec.containers", container);
    pod.set("metadata.uid", "12-34");
    POD.at("logging", "shipper").object(pod)
}

fn translated(world: &World, pod: &Value) -> Result<Value, String> {
    let mut spec = pod["spec"].clone();
    redirect(&world.context(), pod, &mut spec)?;
    spec.visit("containers[]", &mut |container| redirect_mounts(&world.settings, pod, container));
    Ok(spec)
}

fn mounts(spec: &Value) -> Vec<String> {
    let describe = |mount: &Value| {
        let mode = if mount.is("readOnly") { "ro" } else { "rw" };
        format!("{} {} {mode}", mount.text("name"), mount.text("mountPath"))
    };
    spec.each("containers[].volumeMounts[]").into_iter().map(describe).collect()
}

#[test]
fn a_shipper_gets_the_logs_read_only_and_nothing_of_the_node_and_is_told_so() {
    let world = granted();
    let pod = shipper(&["/var/log/", "/var/log/pods", "/var/lib", "/var/lib/vector", "/proc", "/etc/machine-id"]);
    let spec = translated(&world, &pod).unwrap();
    let expected = [
        "v0 /var/log/ rw",
        "sublet-container-logs /var/log/containers ro",
        "sublet-pod-logs /var/log/pods ro",
        "v2 /var/lib rw",
        "v3 /var/lib/vector ro",
        "v4 /proc ro",
        "v5 /etc/machine-id ro",
    ];
    assert_eq!(mounts(&spec), expected);
    assert!(!spec.to_string().contains("hostP"), "{spec}");
    assert_eq!(spec.each("volumes[].persistentVolumeClaim.readOnly"), [true, true]);

    let mut cx = world.context();
    warn(&mut cx, &pod);
    for words in ["/var/log/ is", "/var/lib is", "/var/lib/vector is", "/proc is", "machine-id is", "hostPort (2)"] {
        assert!(cx.plan.events[0].text("message").contains(words), "{words}: {:?}", cx.plan.events);
    }
}

#[test]
fn a_shipper_that_cannot_run_is_told_why() {
    let refusal = |world: &World, pod: &Value| translated(world, pod).err().unwrap_or_default();
    let (mut world, pod) = (granted(), shipper(&["/var/log"]));
    assert_eq!(refusal(&world, &pod), "");
    for path in ["/", "/var", "/var/library", "/run/containerd", "/var/log/pods/other"] {
        assert!(refusal(&world, &shipper(&["/var/log", path])).contains(&format!("v1 has the hostPath {path},")));
    }
    for (path, value, words) in [
        ("spec.hostUsers", json!(false), "user namespace"),
        ("spec.containers", json!([{"volumeMounts": [{"name": "v0", "subPath": "pods"}]}]), "subPath"),
        ("spec.volumes", json!([{"name": "v0", "hostPath": {"path": "/var/log", "type": "Socket"}}]), "v0 has"),
    ] {
        let mut changed = pod.clone();
        changed.set(path, value);
        assert!(refusal(&world, &changed).contains(words), "{path}");
    }
    world.objects.clear();
    assert!(refusal(&world, &pod).contains("no volume"));
    assert!(refusal(&World::new(), &pod).contains("workloads.containerLogs"));
}

#[test]
fn other_pods_and_a_privileged_class_keep_their_host_paths() {
    let (mut world, other) = (granted(), shipper(&["/var/lib", "/var/logs"]));
    assert_eq!(translated(&world, &other).unwrap(), other["spec"]);

    let pod = shipper(&["/var/log", "/proc"]);
    world.settings.logs.is_privileged = true;
    let spec = translated(&world, &pod).unwrap();
    assert_eq!(spec.each("volumes[].hostPath.path"), ["/proc"]);
    assert_eq!(spec.each("containers[].ports[].hostPort"), [2]);
    world.settings.logs.is_granted = false;
    assert_eq!(translated(&world, &pod).unwrap(), pod["spec"]);
}

#[test]
fn only_with_the_grant_does_a_copy_name_the_containers_that_are_its_pods() {
    let mut pod = shipper(&[]);
    pod.set("spec.ephemeralContainers", json!([{"name": "debug"}, {"name": "mesh"}]));
    let copy = json!({"spec": {"ephemeralContainers": [{"name": "debug"}, {"name": "admins"}]}});
    let annotated = |world: World| {
        let mut wanted = json!({});
        annotate(&world.settings, &pod, Some(&copy), &mut wanted);
        wanted
    };
    assert_eq!(annotated(granted()), json!({"metadata": {"annotations": {logs::CONTAINERS: "main,debug"}}}));
    assert_eq!(annotated(World::new()), json!({}));
}
