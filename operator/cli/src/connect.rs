//! `sublet connect`. The user's own kubeconfig is never changed.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use sublet_core::resource::Key;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use crate::access::{Identity, Tunnel};
use crate::host::{Flags, Host};
use crate::output;

/// A shell's code for a program that SIGTERM ended.
pub const TERMINATED: u8 = 143;

#[derive(clap::Args)]
pub struct Arguments {
    /// The tenant, or its claim
    #[arg(add = crate::completions::tenants())]
    name: String,
    #[command(flatten)]
    identity: Identity,
    /// The port on 127.0.0.1. Default: any free one
    #[arg(long)]
    port: Option<u16>,
    /// Prints the kubeconfig's path, and forwards until it is interrupted
    #[arg(long, conflicts_with = "command")]
    no_shell: bool,
    /// The command to run. Default: $SHELL
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// A file that only this user can read, removed when this is dropped.
struct Private(PathBuf);

impl Private {
    fn write(content: &str) -> Result<Self> {
        let path = std::env::temp_dir().join(format!("sublet-{:016x}.kubeconfig", rand::random::<u64>()));
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        let mut file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let private = Self(path);
        file.write_all(content.as_bytes())?;
        Ok(private)
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

pub async fn run_as_admin(host: &Host, name: &str, command: Vec<OsString>) -> Result<ExitCode> {
    let arguments = Arguments { name: name.into(), identity: Identity::ADMIN, port: None, no_shell: false, command };
    run(host, &Flags::default(), arguments).await
}

pub async fn run(host: &Host, flags: &Flags, arguments: Arguments) -> Result<ExitCode> {
    let cluster = host.cluster(&arguments.name).await?;
    let (key, access) = (Key::of(&cluster), arguments.identity.access(&host.api, &cluster, flags).await?);
    let tunnel = Tunnel::open(&host.api, &key, arguments.port.unwrap_or_default()).await?;
    // From here no signal may leave the key on disk. Ctrl-C reaches a command too, and is for it to act on.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (mut terminate, mut hangup) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let file = Private::write(&output::yaml(&access.kubeconfig(&key.name, &tunnel.url(), None))?)?;
    if arguments.no_shell {
        output::print(&file.0.to_string_lossy())?;
        output::note(&format!("Forwarding {} to {key}. Press Ctrl-C to stop.", tunnel.url()));
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, _ = hangup.recv() => {} }
        return Ok(ExitCode::SUCCESS);
    }
    let program = arguments.command.first().cloned().unwrap_or_else(|| {
        output::note(&format!("This shell's KUBECONFIG is the tenant {key}. Leave it with `exit`."));
        std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or_else(|| "/bin/sh".into())
    });
    let mut command = Command::new(&program);
    command.args(arguments.command.iter().skip(1)).env("KUBECONFIG", &file.0).env("SUBLET_TENANT", key.to_string());
    let mut child = command.kill_on_drop(true).spawn().with_context(|| format!("cannot run {}", program.display()))?;
    let ended = tokio::select! {
        status = child.wait() => Some(status?),
        _ = terminate.recv() => None,
        _ = hangup.recv() => None,
    };
    let code = ended.and_then(|status| status.code().or(status.signal().map(|number| 128 + number)));
    Ok(ExitCode::from(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(TERMINATED)))
}
