//! What the command does with no host.

use std::io::{self, Write};
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

const SUBLET: &str = env!("CARGO_BIN_EXE_sublet");

/// With no variables, neither a kubeconfig nor a pod's own cluster can be found.
fn command(program: &str, line: &str) -> Command {
    let mut command = Command::new(program);
    command.args(line.split(' ')).env_clear().env("KUBECONFIG", "/nonexistent");
    command
}

fn convert(input: &str) -> io::Result<Output> {
    let mut command = command(SUBLET, "convert - --name dev -n team");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes())).transpose()?;
    child.wait_with_output()
}

#[test]
fn kubectl_sublet_prints_a_manifest_with_only_what_was_asked() {
    let line = "-n team create dev --ephemeral --set nodes.show=InUse --dry-run";
    let output = command(env!("CARGO_BIN_EXE_kubectl-sublet"), line).output().unwrap();
    let cluster: Value = serde_saphyr::from_str(&String::from_utf8(output.stdout).unwrap()).unwrap();
    assert_eq!(cluster["metadata"], json!({"name": "dev", "namespace": "team"}));
    assert_eq!(cluster["spec"], json!({"controlPlane": {"storage": {"ephemeral": true}}, "nodes": {"show": "InUse"}}));
}

#[test]
fn create_turns_flags_into_fields() {
    let line = "create dev --replicas 3 --expose Ingress --sleep-after 30m --ttl 8h --dry-run -o json";
    let cluster: Value = serde_json::from_slice(&command(SUBLET, line).output().unwrap().stdout).unwrap();
    let wanted = json!({
        "controlPlane": {"replicas": 3},
        "expose": {"type": "Ingress"},
        "sleep": {"afterIdleSeconds": 1800},
        "ttlSeconds": 28_800,
    });
    assert_eq!(cluster["spec"], wanted);
}

#[test]
fn mistakes_and_failures_have_their_own_codes_and_no_colour() {
    for (line, code) in [("list -o xml", 2), ("kubeconfig dev --group a", 2), ("list", 1), ("convert /nonexistent", 1)]
    {
        let output = command(SUBLET, line).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{line}");
        assert!(output.stdout.is_empty() && output.stderr.starts_with(b"error: "), "{line}: {output:?}");
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = command(SUBLET, "completions bash").stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn completions_offer_only_what_is_for_users() {
    for shell in ["bash", "zsh", "fish"] {
        let output = command(SUBLET, &format!("completions {shell}")).output().unwrap();
        assert!(String::from_utf8(output.stdout).unwrap().contains("SUBLET_COMPLETE"));
        let mut asking = command(SUBLET, "-- sublet ");
        let output = asking.env("SUBLET_COMPLETE", shell).env("_CLAP_COMPLETE_INDEX", "1").output().unwrap();
        let words = String::from_utf8(output.stdout).unwrap();
        assert!(words.contains("support-bundle") && words.contains("context") && !words.contains("await-hosts"));
    }
}

#[test]
fn without_a_host_no_name_is_completed_and_no_error_printed() {
    let output = command(SUBLET, "-- sublet status d").env("SUBLET_COMPLETE", "fish").output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn convert_prints_both_objects_and_names_the_rest_without_values() {
    let output = convert("unknown: {mine: {password: hunter2}}\n").unwrap();
    let (objects, notes) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    let objects: Vec<Value> = serde_saphyr::from_multiple(&objects).unwrap();
    assert_eq!(objects[1]["spec"]["className"], objects[0]["metadata"]["name"]);
    assert!(notes.contains("unknown.mine.password") && !notes.contains("hunter2"), "{notes}");
}
