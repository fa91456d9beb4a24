//! The memory and processor time of containers. The local host has no cgroups, so these come from `/proc`.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sublet_core::json::Json;
use tokio::process::Command;

use crate::Tenant;
use crate::nodes::local_host;

/// The unit of the times in `/proc`, which Linux fixes whatever its timer's rate.
const TICKS_A_SECOND: f64 = 100.0;

/// The first process of a container.
pub struct Process {
    pid: u32,
}

/// The runtime's identifiers of a pod's containers.
pub fn containers(pod: &Value) -> impl Iterator<Item = &str> {
    let statuses = pod.items("status.containerStatuses").iter();
    statuses.filter_map(|status| status.text("containerID").split_once("://")).map(|(_, id)| id)
}

impl Process {
    pub async fn all_of(pod: &Value) -> Result<Vec<Self>> {
        let mut processes = Vec::new();
        for container in containers(pod) {
            let pid = local_host(&["pid", pod.text("spec.nodeName"), container]).await?;
            processes.push(Self { pid: pid.trim().parse().with_context(|| format!("{pid:?} is no process id"))? });
        }
        Ok(processes)
    }

    pub async fn all_in(pods: impl IntoIterator<Item = &Value>) -> Result<Vec<Self>> {
        let mut processes = Vec::new();
        for pod in pods {
            processes.extend(Self::all_of(pod).await?);
        }
        Ok(processes)
    }

    /// Of every process of the machine.
    pub fn ids() -> Result<Vec<u32>> {
        Ok(std::fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
    }

    /// The process, if it is one of a backup's or a restore's Job. Those end before a pod's status names them.
    pub fn of_backup_job(pid: u32) -> Option<Self> {
        let command = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        (command.ends_with("\0backup-step\0") || command.starts_with("/usr/local/bin/etcdutl\0"))
            .then_some(Self { pid })
    }

    /// As [`crate::nodes::signal`] does, but at once.
    pub async fn kill(&self) -> Result<()> {
        let status = Command::new("sh").args(["-c", r#"kill -s KILL "$0""#, &self.pid.to_string()]).status().await?;
        ensure!(status.success(), "cannot kill the process {}", self.pid);
        Ok(())
    }

    /// Anonymous resident memory in MiB: what no other process shares.
    pub fn memory(&self) -> Result<f64> {
        self.read("status", anonymous_mebibytes)
    }

    /// User and system time so far, in seconds.
    pub fn processor_time(&self) -> Result<f64> {
        self.read("stat", processor_seconds)
    }

    fn read(&self, file: &str, parse: fn(&str) -> Option<f64>) -> Result<f64> {
        let path = format!("/proc/{}/{file}", self.pid);
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        parse(&text).with_context(|| format!("{path} lacks the figure"))
    }
}

/// In MiB.
pub async fn syncer_memory(tenant: &Tenant) -> Result<f64> {
    Process::all_of(&tenant.syncer_pod().await?).await?.first().context("the syncer has no container")?.memory()
}

/// The time so far that the machine's cores have worked, in seconds.
pub fn machine_time() -> Result<f64> {
    busy_seconds(&std::fs::read_to_string("/proc/stat")?).context("/proc/stat lacks the figure")
}

fn busy_seconds(stat: &str) -> Option<f64> {
    let ticks: Vec<f64> = stat.lines().next()?.split_whitespace().filter_map(|ticks| ticks.parse().ok()).collect();
    let [user, nice, system, _idle, _waiting, interrupts, soft_interrupts, ..] = ticks[..] else { return None };
    Some((user + nice + system + interrupts + soft_interrupts) / TICKS_A_SECOND)
}

fn anonymous_mebibytes(status: &str) -> Option<f64> {
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

fn processor_seconds(stat: &str) -> Option<f64> {
    // The program's name, in brackets, may itself hold spaces and brackets.
    let mut ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).map(str::parse::<f64>);
    let (user, system) = (ticks.next()?.ok()?, ticks.next()?.ok()?);
    Some((user + system) / TICKS_A_SECOND)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_the_anonymous_part_alone() {
        assert_eq!(anonymous_mebibytes("VmRSS:\t 9000 kB\nRssAnon:\t    1536 kB\nRssFile:\t 7464 kB\n"), Some(1.5));
        assert_eq!(anonymous_mebibytes("State:\tZ (zombie)\n"), None);
    }

    #[test]
    fn a_machine_is_busy_except_while_it_idles_waits_or_is_stolen_from() {
        assert_eq!(busy_seconds("cpu  100 0 30 9000 500 5 15 70 0 0\ncpu0 1 2 3"), Some(1.5));
    }

    #[test]
    fn processor_time_is_found_behind_any_name() {
        assert_eq!(processor_seconds("7 (a) b) S 1 7 7 0 -1 4194560 900 0 3 0 120 30 5 5 20 0"), Some(1.5));
    }
}
