//! Rewrites a tenant's Secrets, so that all are encrypted with the key that its API servers now write with.

use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, SECRET, escape};
use sublet_runtime::api::{self, Api, Credentials, Error};
use tokio::time::Instant;

use crate::tenant_client::Connect;

const PAGE_SIZE: usize = 20;
/// A task ends after this many pages or this long, so that other tenants' tasks can run. The next one goes on.
const PAGES: usize = 50;
const DURATION: Duration = Duration::from_secs(30);
const REQUEST_DEADLINE: Duration = Duration::from_secs(15);
/// The largest Secret fits.
const REPLY_LIMIT: usize = 4 << 20;

pub struct Rewrite {
    /// The URL of the tenant's API.
    pub url: String,
    pub credentials: Credentials,
}

impl Rewrite {
    /// `next_page` is the `continue` token to start from. It never moves past a Secret that was not rewritten, and is
    /// `None` again after the last.
    pub(super) async fn run(self, connect: &Connect, next_page: &mut Option<String>) -> Result<(), Problem> {
        let unlisted = |error: Error| {
            Reason::RewriteFailed.because(format!("the tenant's Secrets cannot be listed: {:.500}", error.to_string()))
        };
        let api = connect(&self.url, "kubernetes", &self.credentials).map_err(unlisted)?;
        let (api, began) = (api.with_limits(REQUEST_DEADLINE, REPLY_LIMIT), Instant::now());
        for _ in 0..PAGES {
            let (secrets, token): (Vec<Address>, _) = match list(&api, next_page.as_deref().unwrap_or_default()).await {
                Ok(page) => (page.items("items").iter().map(|secret| SECRET.of(secret)).collect(), token_in(&page)),
                // The token has expired, and this one goes on from the same Secret in a newer revision. That misses
                // nothing, since whatever was written meanwhile has the new key. Without one, the list starts over.
                Err(Error::Refused { code: 410, status }) => (Vec::new(), token_in(&status).or(Some(String::new()))),
                Err(error) => return Err(unlisted(error)),
            };
            for secret in &secrets {
                rewrite(&api, secret).await?;
            }
            *next_page = token;
            if next_page.is_none() || began.elapsed() > DURATION {
                break;
            }
        }
        Ok(())
    }
}

fn token_in(reply: &Value) -> Option<String> {
    Some(reply.text("metadata.continue").to_owned()).filter(|token| !token.is_empty())
}

async fn list(api: &Api, token: &str) -> api::Result<Value> {
    let path = |size: usize| format!("{}?limit={size}&continue={}", SECRET.path(""), escape(token));
    match api.get_path(&path(PAGE_SIZE)).await {
        // A page of large Secrets is over the limit on replies.
        Err(Error::Unreachable(_)) => api.get_path(&path(1)).await,
        page => page,
    }
}

/// An API server stores even an unchanged object again, if it read it with any provider but the first.
async fn rewrite(api: &Api, secret: &Address) -> Result<(), Problem> {
    let Err(error) = api.merge(secret, &json!({})).await else { return Ok(()) };
    // A webhook chooses the code of its refusal, so a 404 alone does not show that the Secret is gone.
    if error.code() == Some(404) && matches!(api.get(secret).await, Ok(None)) {
        return Ok(());
    }
    // More people can read a status than a Secret, and a refusal may quote it.
    let why = error.code().map_or_else(|| error.to_string(), |code| format!("it was refused with the code {code}"));
    Err(Reason::RewriteFailed.because(format!("the old key stays until {secret} can be updated: {why}")))
}
