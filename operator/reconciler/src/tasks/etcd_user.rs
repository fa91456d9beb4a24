//! Creates and deletes a tenant's users, role and keys in a shared etcd. Every step can be repeated.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::Uri;
use jiff::Timestamp;
use sublet_backup::etcd_password;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_runtime::etcd::{self, Client};

use crate::apply::Applier;
use crate::pki::{Keys, Leaf};
use crate::records::EtcdAccount;
use crate::tenant_client::Connect;
use crate::write::Write;

const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(1);

pub struct EtcdUser {
    pub account: EtcdAccount,
    /// The entries of the admin's Secret.
    pub admin: Keys,
    pub prefix: String,
    /// Records the user before it is created, or removes the record once it is deleted.
    pub record: Option<Write>,
}

impl EtcdUser {
    pub(super) async fn create(self, applier: &Applier, connect: &Connect) -> Result<(), Problem> {
        let create = async {
            let client = self.log_in(connect).await?;
            applier.write_all(self.record.clone()).await?;
            client.ensure_user(&self.account.user, &self.prefix).await?;
            self.check_gateways(connect).await?;
            let user = self.account.backup_user();
            let password = etcd_password(self.admin.get("client-ca.key"), &user);
            anyhow::Ok(client.ensure_password_user(&user, &password, &self.account.user).await?)
        };
        create.await.map_err(|why| {
            Reason::ExternalStoreFailed.because(format!("cannot set up the tenant's etcd user: {why:#}"))
        })
    }

    pub(super) async fn delete(self, applier: &Applier, connect: &Connect) -> Result<(), Problem> {
        let delete = async {
            let mut client = self.log_in(connect).await?;
            // The users go first, so that they cannot write after the keys are deleted.
            client.delete_user(&self.account.backup_user()).await?;
            client.delete_user(&self.account.user).await?;
            // A JWT from before a change of rights is no longer accepted.
            self.authenticate(&mut client).await?;
            client.delete_prefix(&self.prefix).await?;
            anyhow::Ok(applier.write_all(self.record.clone()).await?)
        };
        delete.await.map_err(|why| Self::cannot_delete(&format!("{why:#}")))
    }

    pub fn cannot_delete(why: &impl Display) -> Problem {
        let message = format!("the deletion waits until the tenant is removed from the external etcd: {why:.800}");
        Reason::ExternalStoreFailed.because(message)
    }

    async fn authenticate(&self, client: &mut Client) -> etcd::Result<()> {
        let [name, password] = ["username", "password"].map(|entry| self.admin.get(entry).trim_end_matches('\n'));
        client.authenticate(name, password).await
    }

    /// A client of each member, with no token.
    fn clients(&self, connect: &Connect) -> Result<Vec<(&str, Client)>> {
        // With authentication on, the gateway refuses a certificate that has a common name. So the operator presents
        // one without, and authenticates with a password.
        let (mut keys, leaf) = (self.admin.clone(), Leaf::client("tls", "client-ca", "", Some("sublet")));
        let issued = keys.issue(&leaf, &self.admin, &Keys::default(), Timestamp::now(), CERTIFICATE_LIFETIME);
        issued.context("cannot sign with client-ca.key")?;
        let mut clients = Vec::new();
        for endpoint in &self.account.etcd.endpoints {
            let url: Uri = endpoint.parse()?;
            let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
            clients
                .push((endpoint.as_str(), Client::new(connect(endpoint, host, &keys.credentials("ca.crt", "tls"))?)));
        }
        Ok(clients)
    }

    /// Logs in to the first member that accepts. This fails if authentication is off, which would isolate no tenants.
    async fn log_in(&self, connect: &Connect) -> Result<Client> {
        let mut failures = Vec::new();
        for (endpoint, mut client) in self.clients(connect)? {
            match self.authenticate(&mut client).await {
                Ok(()) => return Ok(client),
                Err(error) => failures.push(format!("{endpoint}: {error}")),
            }
        }
        bail!("{}", failures.join("; "))
    }

    /// The gateway calls its member with the server certificate, so a request with no token can get the rights of that
    /// certificate's common name. The tenant's Jobs get a certificate for the gateway only once this has passed.
    async fn check_gateways(&self, connect: &Connect) -> Result<()> {
        for (endpoint, client) in self.clients(connect)? {
            if client.count(&self.prefix).await.is_ok() {
                bail!(
                    "the JSON gateway of {endpoint} reads keys without a login, so backups are off: the common name of \
                     its server certificate must not be an etcd user"
                );
            }
        }
        Ok(())
    }
}
