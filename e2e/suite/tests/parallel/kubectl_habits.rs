//! kubectl's flags and its completion, in the `sublet` command.

use std::process::Stdio;

use sublet_e2e::prelude::*;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{sublet, try_sublet};

/// It is listed like any other, and nothing runs for it.
async fn stalled_tenant(home: &Space, name: &str) -> Result<()> {
    home.create(VIRTUAL_CLUSTER, name, json!({"spec": {"className": "absent"}})).await?;
    home.cluster.until_reason(&home.at(VIRTUAL_CLUSTER, name), "Ready", "ClassMissing").await.map(drop)
}

#[tokio::test]
async fn as_and_token_have_that_users_rights_and_not_the_kubeconfigs() -> Result<()> {
    let home = Cluster::host().await?.space("habits").await?;
    stalled_tenant(&home, "dev").await?;
    home.kubectl(&["create", "serviceaccount", "robot"]).await?;
    let token = format!("--token {}", home.kubectl(&["create", "token", "robot"]).await?.trim());
    let users = [("--as ada --as-group leads", "ada"), (token.as_str(), "robot")];
    for (flags, user) in users {
        let (code, _, errors) = try_sublet(&home.cluster, &home.name, &format!("list {flags}")).await?;
        ensure!(code == Some(1) && errors.contains(user) && errors.contains("forbidden"), "{code:?}: {errors}");
    }

    home.kubectl(&["create", "role", "lister", "--verb=list", "--resource=virtualclusters.sublet.dev"]).await?;
    let robot = format!("--serviceaccount={}:robot", home.name);
    home.kubectl(&["create", "rolebinding", "lister", "--role=lister", "--group=leads", &robot]).await?;
    for (flags, _) in users {
        let line = format!("{flags} list -o name");
        let listed = eventually("the role applies", async || sublet(&home.cluster, &home.name, &line).await).await?;
        ensure!(listed == "virtualcluster.sublet.dev/dev\n", "it prints {listed}");
    }
    let line = format!("list --watch {token}");
    let watch = tokio::time::timeout(Duration::from_mins(2), try_sublet(&home.cluster, &home.name, &line));
    let (code, _, errors) = watch.await.context("a watch that is refused does not end")??;
    ensure!(code == Some(1) && errors.contains("cannot watch"), "without that verb it gives {code:?}: {errors}");
    Ok(())
}

#[tokio::test]
async fn a_watch_shows_tenants_come_and_go() -> Result<()> {
    let home = Cluster::host().await?.space("habits").await?;
    stalled_tenant(&home, "old").await?;
    let mut command = home.cluster.command("sublet");
    let mut child = command.args(["list", "-w", "-n", &home.name]).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
    let mut until_line = async |name: &str, reason: &str| {
        while let Some(line) = tokio::time::timeout(Duration::from_mins(2), lines.next_line()).await?? {
            if line.starts_with(name) && line.contains(reason) {
                return Ok(());
            }
        }
        bail!("it ended before {name} was {reason}")
    };
    until_line("old", "ClassMissing").await?;
    stalled_tenant(&home, "new").await?;
    until_line("new", "ClassMissing").await?;
    home.delete(VIRTUAL_CLUSTER, "old").await?;
    until_line("old", "Deleted").await
}

#[tokio::test]
async fn bash_completes_the_names_of_the_typed_namespaces_tenants() -> Result<()> {
    let home = Cluster::host().await?.space("habits").await?;
    tokio::try_join!(stalled_tenant(&home, "dev"), stalled_tenant(&home, "demo"), stalled_tenant(&home, "prod"))?;
    let script = r#"source <(sublet completions bash)
        function=$(complete -p sublet | awk '{print $(NF - 1)}')
        COMP_WORDS=(sublet connect -n "$1" de) COMP_CWORD=4 COMP_TYPE=9
        "$function" sublet de "$1"
        echo "${COMPREPLY[@]}""#;
    let output = home.cluster.command("bash").args(["-c", script, "bash", &home.name]).output().await?;
    ensure!(output.stdout == b"demo dev\n", "{output:?}");
    Ok(())
}
