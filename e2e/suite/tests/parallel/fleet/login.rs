//! People and CI jobs, with no right on the host but to log in.

use std::path::PathBuf;

use sublet_e2e::prelude::*;

use super::refused_edit;

/// Someone's home directory, with the host's kubeconfig in it.
struct Workstation(PathBuf);

impl Drop for Workstation {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

impl Workstation {
    async fn new(host: &Cluster) -> Result<Self> {
        let home = Self(std::env::temp_dir().join(unique("workstation")));
        std::fs::create_dir_all(home.0.join(".kube"))?;
        std::fs::write(home.0.join(".kube/config"), host.kubectl(&["config", "view", "--flatten", "--minify"]).await?)?;
        Ok(home)
    }

    async fn run(&self, line: &str) -> Result<String> {
        let words: Vec<_> = line.split(' ').collect();
        let mut command = tokio::process::Command::new(words[0]);
        let output = command.args(&words[1..]).env("HOME", &self.0).env_remove("KUBECONFIG").output().await?;
        ensure!(output.status.success(), "{}: {}", words[0], String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    async fn refused(&self, line: &str, words: &str) -> Result<()> {
        let error = self.run(line).await.err().with_context(|| format!("{line} succeeded"))?.to_string();
        ensure!(error.contains(words), "{error}");
        Ok(())
    }

    /// Adds the tenant's context, and makes it the current one.
    async fn log_in(&self, home: &Space, flags: &str) -> Result<()> {
        let server = home.get(SERVICE, "dev").await?.text("spec.clusterIP").to_owned();
        let line = format!("sublet kubeconfig dev -n {} --login --merge --server https://{server} {flags}", home.name);
        let context = eventually("the right is in force", async || self.run(&line).await).await?;
        self.run(&format!("kubectl config use-context {context}")).await.map(drop)
    }

    /// Has the plugin take its certificate for one that is about to expire.
    fn age_certificate(&self) -> Result<()> {
        for file in std::fs::read_dir(self.0.join(".kube/cache/sublet"))? {
            let path = file?.path();
            let mut credential: Value = std::fs::read_to_string(&path)?.parse()?;
            let left = jiff::Timestamp::now()
                .duration_until(credential.time("status.expirationTimestamp").context("no expiry")?);
            ensure!(left.as_secs() <= 300, "the certificate lasts for {left:?}");
            credential.set("status.expirationTimestamp", "2020-01-01T00:00:00Z");
            std::fs::write(path, credential.to_string())?;
        }
        Ok(())
    }
}

pub async fn check(home: &Space, tenant: &Tenant) -> Result<()> {
    home.kubectl(&["create", "rolebinding", "people", "--clusterrole=sublet-user", "--group=developers"]).await?;
    let ada = Workstation::new(&home.cluster).await?;
    let flags = "--as ada --as-group developers";
    eventually("she is pointed to --login", async || {
        ada.refused(&format!("sublet kubeconfig dev -n {} {flags}", home.name), "--login").await
    })
    .await?;
    ada.log_in(home, flags).await?;
    let user = ada.run("kubectl auth whoami -o jsonpath={.status.userInfo}").await?.parse::<Value>()?;
    ensure!(user["username"] == "host:ada" && user.texts("groups").any(|group| group == "host:developers"), "{user}");
    eventually("her role is bound", async || ada.run("kubectl create configmap hers").await).await?;
    ada.run("kubectl get pods -n kube-system").await?;
    ada.refused("kubectl create configmap hers -n kube-system", "forbidden").await?;

    let refusal = refused_edit(home, &json!({"access": {"audit": {"level": "None"}}})).await?;
    ensure!(refusal.contains("requires its audit policy"), "{refusal}");
    eventually("the audit log names her", async || {
        let log = home.kubectl(&["logs", "dev-0", "--container=kube-apiserver", "--since=3m"]).await?;
        ensure!(log.lines().any(|line| line.contains(r#""username":"host:ada""#) && line.contains(r#""name":"hers""#)));
        Ok(())
    })
    .await?;

    Box::pin(connecting_takes_the_right_to_forward_a_port(home)).await?;
    nobody_logs_in_as_another_or_without_the_verb(home).await?;
    Box::pin(a_ci_job_is_revoked_alone(home, &ada)).await?;
    tenant.edit(json!({"access": {"hostRoles": [{"clusterRole": "view", "groups": ["developers"]}]}})).await?;
    tenant.until_gone(&ROLE_BINDING.at("default", "sublet:host:edit")).await
}

async fn connecting_takes_the_right_to_forward_a_port(home: &Space) -> Result<()> {
    let (eve, flags) = (Workstation::new(&home.cluster).await?, "--login --as eve --as-group developers");
    let line = format!("sublet connect dev -n {} {flags} -- kubectl get namespaces", home.name);
    home.kubectl(&["create", "role", "lister", "--verb=list", "--resource=pods"]).await?;
    home.kubectl(&["create", "rolebinding", "lister", "--role=lister", "--user=eve"]).await?;
    eventually("it names the right", async || eve.refused(&line, "it takes the right to get and create").await).await?;
    home.kubectl(&["create", "role", "forwarder", "--verb=get,create", "--resource=pods/portforward"]).await?;
    home.kubectl(&["create", "rolebinding", "forwarder", "--role=forwarder", "--user=eve"]).await?;
    eventually("she is connected", async || eve.run(&line).await).await.map(drop)
}

async fn nobody_logs_in_as_another_or_without_the_verb(home: &Space) -> Result<()> {
    let rules = json!([
        {"apiGroups": ["sublet.dev"], "resources": ["virtualclusterlogins"], "verbs": ["create"]},
        {"apiGroups": ["sublet.dev"], "resources": ["virtualclusters"], "resourceNames": ["other"], "verbs": ["login"]},
    ]);
    home.create(ROLE, "other", json!({"rules": rules})).await?;
    home.kubectl(&["create", "rolebinding", "other", "--role=other", "--user=bob"]).await?;
    for (cluster, user, groups, words) in [
        ("other", "ada", json!([]), "its author's own name"),
        ("other", "bob", json!(["developers"]), "its author's own name"),
        ("dev", "bob", json!([]), "needs the verb login"),
    ] {
        let spec = json!({"clusterName": cluster, "username": user, "groups": groups, "publicKey": ""});
        let login = home.at(VIRTUAL_CLUSTER_LOGIN, "bob").object(json!({"spec": spec})).to_string();
        eventually(&format!("{spec} is refused"), async || {
            let result = home
                .cluster
                .kubectl_with_input(&["--as=bob", "create", "--dry-run=server", "--filename=-"], &login)
                .await;
            ensure!(result.as_ref().is_err_and(|error| error.to_string().contains(words)), "{result:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn a_ci_job_is_revoked_alone(home: &Space, ada: &Workstation) -> Result<()> {
    home.kubectl(&["create", "serviceaccount", "ci"]).await?;
    let account = format!("--serviceaccount={}:ci", home.name);
    home.kubectl(&["create", "rolebinding", "ci", "--clusterrole=sublet-user", &account]).await?;
    let job = Workstation::new(&home.cluster).await?;
    job.log_in(home, &format!("--token {}", home.kubectl(&["create", "token", "ci"]).await?.trim())).await?;
    job.age_certificate()?;
    job.run("kubectl delete configmap hers").await?;

    home.delete(ROLE_BINDING, "ci").await?;
    eventually("the job cannot renew its certificate", async || {
        job.age_certificate()?;
        job.refused("kubectl get configmaps", "cannot log in").await
    })
    .await?;
    ada.age_certificate()?;
    ada.run("kubectl get configmaps").await.map(drop)
}
