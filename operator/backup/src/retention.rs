//! Which files expire in a tenant's folder at a class's destination.
//!
//! The folder's listing decides. The tenant's admin can create or delete any VirtualClusterBackup, and a new host has
//! none.

use anyhow::Result;
use object_store::ObjectStore;

use crate::task::Retention;

/// The expired files' names must fit in a termination message.
const AT_ONCE: usize = 10;

/// `newest` is the file that has just been written.
pub async fn expired(storage: &dyn ObjectStore, newest: &str, retention: &Retention) -> Result<Vec<String>> {
    let listing = storage.list_with_delimiter(None).await?;
    let files = listing.objects.iter().filter_map(|object| object.location.filename());
    Ok(surplus(files.collect(), newest, retention))
}

/// The time and the etcd in `NAMESPACE_NAME_TIME_HASH_ETCD.sublet`.
fn parse(file: &str) -> Option<(&str, &str)> {
    let [_, _, time, _, etcd] = file.strip_suffix(".sublet")?.split('_').collect::<Vec<_>>()[..] else { return None };
    Some((time, etcd))
}

/// Those of another etcd are not among them: a tenant that came back empty must not push out those of the lost one.
fn surplus(mut files: Vec<&str>, newest: &str, Retention { keep, since }: &Retention) -> Vec<String> {
    let Some((_, own)) = parse(newest) else { return Vec::new() };
    files.retain(|file| *file != newest && parse(file).is_some_and(|(_, etcd)| etcd == own));
    files.sort_unstable();
    files.truncate(files.len().saturating_sub(keep.saturating_sub(1)));
    files.retain(|file| since.as_deref().is_none_or(|since| parse(file).is_some_and(|(time, _)| time < since)));
    files.into_iter().take(AT_ONCE).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_expires_when_it_is_beyond_the_number_and_the_time_and_of_the_same_etcd() {
        let [first, second, third, newest] = [1, 2, 3, 4].map(|day| format!("team_dev_2026010{day}_h_this.sublet"));
        let others = ["team_dev_20250101_h_lost.sublet", "team_dev_20250101_before-restore.sublet", "notes"];
        let expired = |keep, since: Option<&str>| {
            let files = [&third, &newest, &first, &second].map(String::as_str).into_iter().chain(others).collect();
            surplus(files, &newest, &Retention { keep, since: since.map(str::to_owned) })
        };
        assert_eq!(expired(2, None), [first.as_str(), second.as_str()]);
        assert_eq!(expired(1, Some("20260102")), [first.as_str()]);
        assert!(expired(4, None).is_empty() && expired(1, Some("20260101")).is_empty());
    }
}
