//! exec, attach, logs, cp and port-forward, for which the syncer is the kubelet.

use std::process::{Output, Stdio};

use sublet_e2e::prelude::*;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStdout};
use tokio::time::timeout;

use crate::support::ensure_turned_away;

const PATIENCE: Duration = Duration::from_mins(1);
const ECHO: &str = "hostname > /tmp/index.html; httpd -f -p 8080 -h /tmp & \
                    echo started; while read line; do echo \"heard $line\"; done";

/// kubectl in a namespace, held to one protocol.
struct Kubectl {
    space: Space,
    websockets: bool,
}

/// A kubectl that is still running. It is killed when this is dropped.
struct Session {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Kubectl {
    fn spawn(&self, arguments: &[&str]) -> Result<Child> {
        let mut command = self.space.cluster.command("kubectl");
        for variable in ["KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS"] {
            command.env(variable, self.websockets.to_string());
        }
        // At this level kubectl says when it gives up on WebSocket and falls back to SPDY.
        command.args(["--namespace", &self.space.name, "--v=4"]).args(arguments);
        Ok(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
    }

    async fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Output> {
        let mut child = self.spawn(arguments)?;
        let mut stdin = child.stdin.take().context("kubectl has no input")?;
        let write = async move { stdin.write_all(input).await };
        let both = async { tokio::try_join!(write, child.wait_with_output()) };
        let ((), output) = timeout(PATIENCE, both).await.context("kubectl hangs")??;
        keeps_to_its_protocol(&output)?;
        Ok(output)
    }

    fn start(&self, arguments: &[&str]) -> Result<Session> {
        let mut child = self.spawn(arguments)?;
        let lines = BufReader::new(child.stdout.take().context("kubectl has no output")?).lines();
        Ok(Session { child, lines })
    }
}

impl Session {
    /// Reads up to a line with this beginning, and returns the rest of that line.
    async fn until_line(&mut self, beginning: &str) -> Result<String> {
        loop {
            let line = timeout(PATIENCE, self.lines.next_line()).await;
            let Some(line) = line.with_context(|| format!("kubectl does not print {beginning}"))?? else {
                let mut log = String::new();
                self.child.stderr.take().context("kubectl has no log")?.read_to_string(&mut log).await?;
                bail!("kubectl ended before it printed {beginning}: {log}");
            };
            if let Some(rest) = line.strip_prefix(beginning) {
                return Ok(rest.to_owned());
            }
        }
    }

    async fn end(mut self) -> Result<()> {
        self.child.start_kill()?;
        keeps_to_its_protocol(&self.child.wait_with_output().await?)
    }
}

fn keeps_to_its_protocol(output: &Output) -> Result<()> {
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(!log.contains("fallback"), "{log}");
    Ok(())
}

/// Every byte value, in more than one frame's worth.
fn payload() -> Vec<u8> {
    (0..=u8::MAX).cycle().take(300_000).collect()
}

async fn exec_carries_all_streams_and_the_exit_code(kubectl: &Kubectl) -> Result<()> {
    let script = "cat; echo complaint >&2; exit 7";
    let output = kubectl.run(&["exec", "--stdin", "echo", "--", "sh", "-c", script], &payload()).await?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.code() == Some(7) && log.contains("complaint\n"), "{}: {log}", output.status);
    ensure!(output.stdout == payload(), "{} other bytes came back", output.stdout.len());
    Ok(())
}

async fn cp_carries_a_file_both_ways(kubectl: &Kubectl) -> Result<()> {
    let path = |end: &str| std::env::temp_dir().join(format!("{}-{end}", kubectl.space.name)).display().to_string();
    let (sent, received) = (path("sent"), path("received"));
    std::fs::write(&sent, payload())?;
    for (from, to) in [(sent.as_str(), "echo:/tmp/file"), ("echo:/tmp/file", received.as_str())] {
        let output = kubectl.run(&["cp", from, to], &[]).await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    ensure!(std::fs::read(&received)? == payload(), "the file changed on its way");
    Ok([sent, received].iter().try_for_each(std::fs::remove_file)?)
}

async fn attach_talks_to_the_process_while_logs_follow(kubectl: &Kubectl) -> Result<()> {
    let mut logs = kubectl.start(&["logs", "--follow", "echo"])?;
    logs.until_line("started").await?;

    let mut attached = kubectl.start(&["attach", "--stdin", "echo"])?;
    let mut stdin = attached.child.stdin.take().context("kubectl has no input")?;
    // The runtime may connect the input before the output, and so lose the first answer.
    let talk = async {
        while stdin.write_all(b"hello\n").await.is_ok() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        std::future::pending::<Result<String>>().await
    };
    tokio::select! { heard = attached.until_line("heard hello") => heard?, never = talk => never? };
    logs.until_line("heard hello").await?;
    attached.end().await?;
    logs.end().await?;

    let last = kubectl.space.kubectl(&["logs", "--tail=1", "--timestamps", "echo"]).await?;
    let (time, line) = last.trim().split_once(' ').context("the line has no time")?;
    ensure!(time.parse::<jiff::Timestamp>().is_ok() && line == "heard hello", "{last}");
    Ok(())
}

async fn port_forward_carries_several_connections(kubectl: &Kubectl) -> Result<()> {
    let mut forward = kubectl.start(&["port-forward", "--address=127.0.0.1", "echo", ":8080"])?;
    let announced = forward.until_line("Forwarding from ").await?;
    let local = announced.split(' ').next().context("kubectl names no address")?;
    for _ in 0..2 {
        let mut connection = TcpStream::connect(local).await?;
        connection.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        let mut reply = String::new();
        timeout(PATIENCE, connection.read_to_string(&mut reply)).await.context("the reply never ends")??;
        ensure!(reply.ends_with("\r\n\r\necho\n"), "{reply}");
    }
    forward.end().await
}

async fn every_stream_works(websockets: bool) -> Result<()> {
    let tenant = Tenant::shared().await?;
    let kubectl = Kubectl { space: tenant.space("streams").await?, websockets };
    kubectl.space.run("echo", pod(ECHO, json!({"container": {"stdin": true}}))).await?;
    exec_carries_all_streams_and_the_exit_code(&kubectl).await.context("exec")?;
    cp_carries_a_file_both_ways(&kubectl).await.context("cp")?;
    attach_talks_to_the_process_while_logs_follow(&kubectl).await.context("attach and logs")?;
    port_forward_carries_several_connections(&kubectl).await.context("port-forward")
}

#[tokio::test]
async fn every_stream_works_over_websocket() -> Result<()> {
    every_stream_works(true).await
}

#[tokio::test]
async fn every_stream_works_over_spdy() -> Result<()> {
    every_stream_works(false).await
}

#[tokio::test]
async fn the_syncer_serves_only_the_api_server_and_only_the_tenants_pods() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, beside) = (tenant.space("kubelet").await?, tenant.host.space("kubelet").await?);
    let talker = pod("echo started; sleep 3600", json!({}));
    let (own, _) = tokio::try_join!(space.run("talker", talker.clone()), beside.run("talker", talker))?;
    let logs = |namespace: &str| format!("/containerLogs/{namespace}/talker/main");

    let node = NODE.at("", own.text("spec.nodeName")).part("proxy").path();
    eventually("the API server reads the pod's log", async || {
        ensure!(tenant.api.get_path(&format!("{node}{}", logs(&space.name))).await? == "started\n");
        Ok(())
    })
    .await?;
    for path in [logs(&beside.name), "/configz".to_owned()] {
        let error = tenant.api.get_path(&format!("{node}{path}")).await.unwrap_err();
        assert!(matches!(error.code(), Some(403 | 404)), "{path}: {error}");
    }

    let syncer = tenant.syncer_pod().await?;
    Box::pin(ensure_turned_away(&tenant, &syncer, 10250, &logs(&space.name))).await
}
