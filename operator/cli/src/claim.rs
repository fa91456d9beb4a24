//! `sublet claim`.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::Method;
use serde_json::{Value, json};
use sublet_core::json::{Json, without_nulls};
use sublet_core::resource::{Key, VIRTUAL_CLUSTER_CLAIM};
use tokio::signal::unix::{SignalKind, signal};

use crate::host::{CLAIM_PREFIX, Host, explained};
use crate::wait::{self, Step, Timeout};
use crate::{advice, connect, kubeconfig, output};

/// A shell's code for a program that SIGINT ended.
const INTERRUPTED: u8 = 130;
const RELEASE_ATTEMPTS: u32 = 5;
const RELEASE_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    /// The pool
    #[arg(add = crate::completions::pools())]
    pool: String,
    /// The claim's name. Default: the pool's, with a suffix
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Deletes the claim, and so the tenant, this long after its creation, such as 1h
    #[arg(long, value_name = "DURATION", value_parser = wait::duration)]
    ttl: Option<Duration>,
    /// A label for the claim. Repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = entry)]
    label: Vec<(String, String)>,
    /// An annotation for the claim. Repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = entry)]
    annotation: Vec<(String, String)>,
    /// Keeps the claim when the command ends, or the wait fails or is interrupted
    #[arg(long)]
    keep: bool,
    /// Prints the claim, its name, or the admin's kubeconfig
    #[arg(short, long, value_parser = ["json", "yaml", "name", "kubeconfig"], conflicts_with = "command")]
    output: Option<String>,
    #[command(flatten)]
    timeout: Timeout,
    /// A command to run with KUBECONFIG set to the tenant, which is released afterwards
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn entry(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("use the form KEY=VALUE")
}

/// The name is chosen here and not by the host, so that a claim can be found even if the reply to its creation is lost.
fn manifest(namespace: &str, arguments: &Arguments) -> Value {
    let generated = || format!("{}-{:08x}", arguments.pool, rand::random::<u32>());
    let spec = json!({"poolName": arguments.pool, "ttlSeconds": arguments.ttl.as_ref().map(Duration::as_secs)});
    let address = VIRTUAL_CLUSTER_CLAIM.at(namespace, &arguments.name.clone().unwrap_or_else(generated));
    let mut claim = address.object(json!({"spec": without_nulls(spec)}));
    for (key, value) in &arguments.label {
        claim.set_label(key, value.as_str());
    }
    for (key, value) in &arguments.annotation {
        claim.set_annotation(key, value.as_str());
    }
    claim
}

/// Gives up on a claim that waiting cannot help. A later claim of the same name is someone else's.
fn ready(claim: &Value, uid: &str) -> Result<Step> {
    if claim.uid() != uid || claim.is_terminating() {
        bail!("the claim was deleted, or its time ran out");
    } else if !claim.is_observed() {
        return Ok(Step::Waiting("waiting for the operator".into()));
    } else if let Some(stall) = claim.condition("Stalled").filter(|stall| stall["status"] == "True") {
        // The reason is usually that of its tenant, if it has one.
        let name = claim.at("status.virtualClusterName").as_str().unwrap_or(claim.name());
        let subject = json!({"metadata": {"namespace": claim.namespace(), "name": name}});
        let advice = advice::on(&subject, stall.text("reason")).unwrap_or_default();
        bail!("{}\n{advice}", wait::cause(claim, "Stalled"));
    }
    Ok(if claim.is_condition_true("Ready") { Step::Done } else { Step::Waiting(wait::cause(claim, "Ready")) })
}

fn tenant(claim: &Value) -> Key {
    Key::new(claim.namespace(), claim.text("status.virtualClusterName"))
}

async fn report(host: &Host, claim: Value, format: Option<&str>) -> Result<()> {
    let (claim, namespace) = (output::tidy(claim), &host.namespace);
    let name = claim.name();
    match format {
        Some("kubeconfig") => kubeconfig::print_for_admin(host, &tenant(&claim).name).await?,
        Some("name") => output::print(&format!("{CLAIM_PREFIX}{name}"))?,
        _ => output::show(format, &claim, || vec![format!("{CLAIM_PREFIX}{name} created")])?,
    }
    if claim.is_condition_true("Ready") {
        output::note(&format!(
            "It is Ready. Use it with: sublet connect {name} -n {namespace}\n\
             Let it go with: sublet release {name} -n {namespace}"
        ));
    }
    Ok(())
}

/// It does not wait for the tenant to go: the operator sees to that.
async fn release(host: &Host, claim: &Value) -> Result<()> {
    let (address, mut attempts) = (VIRTUAL_CLUSTER_CLAIM.of(claim), 1);
    while let Err(error) = host.api.delete(&address, claim.uid(), None).await {
        if !error.is_transient() || attempts == RELEASE_ATTEMPTS {
            let Key { namespace, name } = &address.key;
            return Err(error).context(format!("the claim stays: run `sublet release {name} -n {namespace}`"));
        }
        attempts += 1;
        tokio::time::sleep(RELEASE_PAUSE).await;
    }
    output::note(&format!("{CLAIM_PREFIX}{} deleted", claim.name()));
    Ok(())
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<ExitCode> {
    // From here no signal may leave the claim behind.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (mut terminate, mut hangup) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let (wanted, path) = (manifest(&host.namespace, &arguments), VIRTUAL_CLUSTER_CLAIM.path(&host.namespace));
    let created = match host.api.call(Method::POST, &path, "application/json", &wanted).await {
        Err(error) if error.is_transient() => {
            return Err(error).context(format!("the claim {} may or may not have been created", wanted.name()));
        }
        result => result.map_err(explained)?,
    };
    let (format, has_command) = (arguments.output.as_deref(), !arguments.command.is_empty());
    let insisting = arguments.timeout.insisting();
    let timeout = if has_command || format == Some("kubeconfig") { &insisting } else { &arguments.timeout };
    let address = VIRTUAL_CLUSTER_CLAIM.of(&created);
    // It has no code if the claim was handed to the user.
    let using = Box::pin(async {
        let claim = tokio::select! {
            claim = timeout.watch(&host.api, &address, |claim: &Value| ready(claim, created.uid())) => claim?,
            // Later, Ctrl-C is for the command to act on.
            _ = interrupt.recv() => return anyhow::Ok(Some(ExitCode::from(INTERRUPTED))),
        };
        if !has_command {
            return report(host, claim, format).await.map(|()| None);
        }
        output::note(&format!("The claim {} has the tenant {}.", claim.name(), tenant(&claim)));
        connect::run_as_admin(host, &tenant(&claim).name, arguments.command.clone()).await.map(Some)
    });
    let ended = tokio::select! {
        ended = using => ended,
        _ = terminate.recv() => Ok(Some(ExitCode::from(connect::TERMINATED))),
        _ = hangup.recv() => Ok(Some(ExitCode::from(connect::TERMINATED))),
    };
    let Some(ended) = ended.transpose() else { return Ok(ExitCode::SUCCESS) };
    if arguments.keep {
        output::note(&format!("{CLAIM_PREFIX}{} is kept", created.name()));
    } else if let Err(error) = release(host, &created).await {
        if ended.as_ref().is_ok_and(|code| *code == ExitCode::SUCCESS) {
            return Err(error);
        }
        output::note(&format!("error: {error:#}"));
    }
    ended
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use sublet_runtime::api::Api;
    use sublet_testing::{FakeApi, settle};

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        arguments: Arguments,
    }

    fn arguments(words: &[&str]) -> Arguments {
        Line::parse_from(["claim", "ci"].iter().chain(words)).arguments
    }

    fn status(kind: &str, reason: &str) -> Value {
        let conditions = json!([{"type": kind, "status": "True", "reason": reason, "message": "so it is"}]);
        json!({"status": {"observedGeneration": 1, "virtualClusterName": "ci-a", "conditions": conditions}})
    }

    /// Runs `sublet claim ci --name mine` while an operator gives the claim this status. Returns whether it is left.
    async fn claim_with(server: &FakeApi, words: &[&str], status: Value) -> (Result<ExitCode>, bool) {
        let host = Host { api: Api::from_client(server.client()), namespace: "team".into() };
        let address = VIRTUAL_CLUSTER_CLAIM.at("team", "mine");
        let operator = async {
            while server.get(&address).is_none() {
                settle().await;
            }
            server.put(&address, status);
        };
        let line = [&["--name", "mine"], words].concat();
        let (ended, ()) = tokio::join!(Box::pin(run(&host, arguments(&line))), operator);
        (ended, server.get(&address).is_some())
    }

    #[test]
    fn flags_become_fields_and_their_text_stays_text() {
        let title = "title=a=b, \"$(id)\"\nspec: {}";
        let line = arguments(&["--ttl", "1h", "--label", "example.com/pr=12", "--annotation", title]);
        let claim = manifest("team", &line);
        assert_eq!(claim["spec"], json!({"poolName": "ci", "ttlSeconds": 3600}));
        assert_eq!(claim.label("example.com/pr"), Some("12"));
        assert_eq!(claim.annotation("title"), title.strip_prefix("title="));
        assert!(claim.name().starts_with("ci-") && claim.name() != manifest("team", &line).name());
    }

    #[test]
    fn only_the_current_status_of_the_same_claim_ends_the_wait() {
        let mut claim = status("Ready", "Ready");
        claim["metadata"] = json!({"uid": "mine", "generation": 1});
        assert_eq!(ready(&claim, "mine").unwrap(), Step::Done);
        assert!(ready(&claim, "earlier").is_err() && ready(&Value::Null, "mine").is_err());
        claim.set("metadata.generation", 2);
        assert_ne!(ready(&claim, "mine").unwrap(), Step::Done);
    }

    #[tokio::test]
    async fn a_claim_that_is_handed_over_stays() {
        let (ended, is_left) = claim_with(&FakeApi::default(), &[], status("Ready", "Ready")).await;
        assert!(ended.is_ok() && is_left, "{ended:?}");
    }

    #[tokio::test]
    async fn a_claim_that_stalls_shows_why_and_is_released_unless_it_is_to_be_kept() {
        for (words, stays) in [(vec![], false), (vec!["--keep"], true)] {
            let (ended, is_left) = claim_with(&FakeApi::default(), &words, status("Stalled", "Broken")).await;
            assert!(ended.unwrap_err().to_string().starts_with("Broken: so it is"));
            assert_eq!(is_left, stays);
        }
    }

    #[tokio::test]
    async fn a_claim_whose_command_cannot_start_is_released() {
        let (ended, is_left) = claim_with(&FakeApi::default(), &["--", "true"], status("Ready", "Ready")).await;
        assert!(ended.is_err() && !is_left);
    }

    #[tokio::test]
    async fn a_name_that_is_taken_leaves_the_other_claim_alone() {
        let server = FakeApi::default();
        server.put(&VIRTUAL_CLUSTER_CLAIM.at("team", "mine"), json!({"spec": {"poolName": "ci"}}));
        let (ended, is_left) = claim_with(&server, &[], status("Ready", "Ready")).await;
        assert!(ended.is_err() && is_left);
    }
}
