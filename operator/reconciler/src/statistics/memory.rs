//! The memory for what the kubelets have answered. No tenant's lines can take more than its own part of it.

use std::collections::HashMap;
use std::future::ready;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, stream};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;

/// How long a syncer may take over its reply.
const REPLY_DEADLINE: Duration = Duration::from_secs(30);
/// The bytes of one part of a reply.
const PART: usize = 1024;

pub struct Memory {
    for_each: usize,
    for_all: usize,
    used: Mutex<HashMap<String, usize>>,
}

/// One tenant's share of one read.
pub struct Held {
    text: String,
    tenant: String,
    memory: Arc<Memory>,
}

impl Memory {
    pub fn new(for_each: usize, for_all: usize) -> Arc<Self> {
        Arc::new(Self { for_each, for_all, used: Mutex::default() })
    }

    /// A share is `None` if it does not fit. The smallest come first, so that the largest tenants are those to fail.
    pub fn hold_all(self: &Arc<Self>, shares: HashMap<String, String>) -> HashMap<String, Option<Arc<Held>>> {
        let mut shares = Vec::from_iter(shares);
        shares.sort_by_key(|(_, text)| text.len());
        shares.into_iter().map(|(tenant, text)| (tenant.clone(), self.hold(tenant, text))).collect()
    }

    fn hold(self: &Arc<Self>, tenant: String, mut text: String) -> Option<Arc<Held>> {
        let mut used = self.used.lock();
        let own = used.get(&tenant).copied().unwrap_or_default() + text.len();
        if own > self.for_each || used.values().sum::<usize>() + text.len() > self.for_all {
            return None;
        }
        used.insert(tenant.clone(), own);
        text.shrink_to_fit();
        Some(Arc::new(Held { text, tenant, memory: self.clone() }))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut used = self.memory.used.lock();
        let left = used.remove(&self.tenant).unwrap_or_default().saturating_sub(self.text.len());
        used.extend((left > 0).then(|| (self.tenant.clone(), left)));
    }
}

impl Held {
    /// The stream does not own the text, or a scraper that stops reading would keep the memory for ever.
    pub fn parts(self: Arc<Self>) -> impl Stream<Item = io::Result<String>> + Send + 'static {
        let lent = Arc::downgrade(&self);
        let (in_use, dropped) = oneshot::channel::<()>();
        tokio::spawn(async move {
            let _ = timeout(REPLY_DEADLINE, dropped).await;
            drop(self);
        });
        stream::try_unfold((0, in_use), move |(start, in_use)| {
            let Some(held) = lent.upgrade() else { return ready(Err(io::Error::from(io::ErrorKind::TimedOut))) };
            let end = held.text.floor_char_boundary(start + PART);
            ready(Ok((start < end).then(|| (held.text[start..end].to_owned(), (end, in_use)))))
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, TryStreamExt};

    use super::*;

    #[test]
    fn a_tenant_beyond_its_part_fails_alone_until_its_earlier_shares_are_freed() {
        let memory = Memory::new(10, 25);
        let read = |sizes: &[(&str, usize)]| {
            memory.hold_all(sizes.iter().map(|(tenant, size)| ((*tenant).to_owned(), "x".repeat(*size))).collect())
        };
        let first = read(&[("large", 8), ("small", 1)]);
        let second = read(&[("large", 8), ("small", 1)]);
        assert!(first["large"].is_some() && second["large"].is_none() && second["small"].is_some());
        // Each is within its own part, and together they exceed the whole.
        let third = read(&[("one", 9), ("other", 7)]);
        assert!(third["one"].is_none() && third["other"].is_some());
        drop(first);
        assert!(read(&[("large", 8)])["large"].is_some());
        drop((second, third));
        assert!(memory.used.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_frees_its_memory_when_it_ends_or_is_not_read() {
        let text = format!("x{}", "é".repeat(PART));
        let memory = Memory::new(text.len(), text.len());
        let reply = || memory.hold("sublet-a".to_owned(), text.clone()).map(|held| held.parts().boxed());
        assert_eq!(reply().unwrap().try_collect::<String>().await.unwrap(), text);
        sublet_testing::settle().await;

        let mut stalled = reply().unwrap();
        assert!(reply().is_none());
        tokio::time::sleep(REPLY_DEADLINE * 2).await;
        assert!(reply().is_some());
        assert!(stalled.next().await.unwrap().is_err());
    }
}
