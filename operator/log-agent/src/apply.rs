//! Makes the node's directory agree with a plan.
//!
//! What the plan no longer has stays until the kubelet has deleted its files. So a shipper gets the last lines of a
//! deleted pod, and the next pod of a rolling update does not see old files come back as new ones.

use std::collections::BTreeSet;
use std::io;

use sublet_core::logs::{CONTAINER_LOGS, POD_LOGS, VIEWS};

use crate::directory::Directory;
use crate::plan::{Plan, Pod, Tenant};

/// Where the links lead, as in a plain cluster. In a shipper's container, that is the tenant's own directory.
const LINKED: &str = "/var/log/pods/";
/// Keeps the node's other users out. A shipper's mounts begin below it.
const PRIVATE: u32 = 0o700;
const PUBLIC: u32 = 0o755;

#[derive(Default)]
struct Failures(BTreeSet<String>);

impl Failures {
    fn note<T>(&mut self, tenant: &str, entry: &str, result: io::Result<T>) -> Option<T> {
        result.map_err(|error| self.0.insert(format!("cannot keep the logs of {tenant}/{entry}: {error}"))).ok()
    }
}

/// Returns what has failed. No failure keeps another pod's logs from its tenant.
pub fn apply(logs: &Directory, views: &Directory, plan: &Plan) -> BTreeSet<String> {
    let mut failures = Failures::default();
    let mut ids: BTreeSet<_> = failures.note("", "", views.names()).into_iter().flatten().collect();
    ids.extend(plan.keys().cloned());
    for id in ids {
        let kept = keep_tenant(logs, views, &id, plan.get(&id), &mut failures);
        failures.note(&id, "", kept);
    }
    failures.0
}

fn keep_tenant(
    logs: &Directory,
    views: &Directory,
    id: &str,
    wanted: Option<&Tenant>,
    failures: &mut Failures,
) -> io::Result<()> {
    let (home, nothing) = (views.child_or_create(id, PRIVATE)?, Tenant::default());
    let tenant = wanted.unwrap_or(&nothing);
    let pods = home.child_or_create(POD_LOGS.directory, PUBLIC)?;
    let links = home.child_or_create(CONTAINER_LOGS.directory, PUBLIC)?;
    for (name, pod) in &tenant.pods {
        failures.note(id, name, mount(logs, &pods, name, pod));
    }
    for (name, file) in &tenant.links {
        failures.note(id, name, link(&pods, &links, name, file));
    }
    for name in pods.names()?.iter().filter(|name| !tenant.pods.contains_key(*name)) {
        failures.note(id, name, unmount_if_empty(&pods, name));
    }
    for name in &links.names()? {
        failures.note(id, name, unlink_if_dangling(&pods, &links, name));
    }
    if wanted.is_none() && pods.names()?.is_empty() && links.names()?.is_empty() {
        for view in VIEWS {
            home.remove_directory(view.directory)?;
        }
        views.remove_directory(id)?;
    }
    Ok(())
}

fn mount(logs: &Directory, pods: &Directory, name: &str, pod: &Pod) -> io::Result<()> {
    let Some(sources) = logs.child(&pod.source)? else { return Ok(()) };
    let targets = pods.child_or_create(name, PUBLIC)?;
    for container in &pod.containers {
        let Some(source) = sources.child(container)? else { continue };
        match targets.child(container)? {
            Some(target) if target.is_same(&source)? => continue,
            // After a restore, a pod has a new copy.
            Some(_) => targets.remove_directory(container)?,
            None => {}
        }
        targets.child_or_create(container, PUBLIC)?.mount(&source)?;
    }
    Ok(())
}

fn link(pods: &Directory, links: &Directory, name: &str, file: &str) -> io::Result<()> {
    let (target, present) = (format!("{LINKED}{file}"), links.link_target(name));
    if present.as_ref() == Some(&target) || !pods.has_log(file)? {
        return Ok(());
    }
    if present.is_some() {
        links.unlink(name)?;
    }
    links.link(name, &target)
}

fn unmount_if_empty(pods: &Directory, name: &str) -> io::Result<()> {
    let Some(pod) = pods.child(name)? else { return Ok(()) };
    for container in pod.names()? {
        if let Some(files) = pod.child(&container)?
            && files.names()?.is_empty()
        {
            pod.remove_directory(&container)?;
        }
    }
    if pod.names()?.is_empty() { pods.remove_directory(name) } else { Ok(()) }
}

fn unlink_if_dangling(pods: &Directory, links: &Directory, name: &str) -> io::Result<()> {
    let target = links.link_target(name).unwrap_or_default();
    match target.strip_prefix(LINKED) {
        Some(file) if !file.contains("../") && pods.has_log(file)? => Ok(()),
        _ => links.unlink(name),
    }
}

/// Mounts need privileges, so the end-to-end tests cover those.
#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::path::Path;

    use super::*;

    fn run(root: &Path, plan: &Plan) -> BTreeSet<String> {
        let [logs, views] = ["logs", "views"].map(|name| {
            fs::create_dir_all(root.join(name)).unwrap();
            Directory::open(&root.join(name)).unwrap()
        });
        apply(&logs, &views, plan)
    }

    #[test]
    fn what_is_no_longer_planned_stays_as_long_as_its_files() {
        let root = tempfile::tempdir().unwrap();
        let home = root.path().join("views/a");
        fs::create_dir_all(home.join("pods/web/main")).unwrap();
        fs::write(home.join("pods/web/main/0.log"), "").unwrap();
        let links = [("0", "web/main/0.log"), ("1", "web/main/1.log")].map(|(name, file)| (name.into(), file.into()));
        let tenant = Tenant { links: links.into(), ..Tenant::default() };
        for plan in [Plan::from([("a".into(), tenant)]), Plan::new()] {
            assert_eq!(run(root.path(), &plan), BTreeSet::new());
            assert_eq!(fs::read_link(home.join("containers/0")).unwrap(), Path::new("/var/log/pods/web/main/0.log"));
            assert!(!home.join("containers/1").is_symlink());
        }
        let rotated = home.join("pods/web/main/0.log.20260101-000000");
        fs::rename(home.join("pods/web/main/0.log"), &rotated).unwrap();
        assert!(run(root.path(), &Plan::new()).is_empty() && home.join("containers/0").is_symlink());
        fs::remove_file(rotated).unwrap();
        assert_eq!(run(root.path(), &Plan::new()), BTreeSet::new());
        assert!(!home.exists());
    }

    #[test]
    fn no_link_is_followed_and_one_failure_stops_no_other_pod() {
        let root = tempfile::tempdir().unwrap();
        let path = |relative: &str| root.path().join(relative);
        for directory in ["elsewhere/main", "logs/plain", "logs/with-link", "views/a/pods"] {
            fs::create_dir_all(path(directory)).unwrap();
        }
        for link in ["logs/link", "logs/with-link/main", "views/a/pods/target", "views/a/pods/old", "views/b"] {
            symlink(path("elsewhere"), path(link)).unwrap();
        }
        let pods = [("container", "with-link"), ("source", "link"), ("target", "plain"), ("usual", "plain")];
        let pods = pods.map(|(name, from)| (name.into(), Pod { source: from.into(), containers: vec!["main".into()] }));
        let failures = run(root.path(), &Plan::from([("a".into(), Tenant { pods: pods.into(), ..Tenant::default() })]));
        let failed: Vec<_> =
            failures.iter().filter_map(|failure| failure.split(':').next()?.rsplit(' ').next()).collect();
        assert_eq!(failed, ["a/container", "a/old", "a/source", "a/target", "b/"]);
        assert!(path("views/a/pods/usual").is_dir());
        assert_eq!(Directory::open(&path("elsewhere")).unwrap().names().unwrap(), ["main"]);
    }
}
