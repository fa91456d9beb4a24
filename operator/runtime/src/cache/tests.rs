use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use sublet_core::resource::POD;
use sublet_testing::{FakeApi, settle};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::*;

fn cache() -> (Cache, Arc<Mutex<Vec<String>>>) {
    let notices = Arc::new(Mutex::new(Vec::new()));
    let seen = notices.clone();
    let listener = move |notice: Notice<'_>| match notice {
        Notice::Changed(object) => seen.lock().push(format!("changed {}", object.name())),
        Notice::Removed(object) => seen.lock().push(format!("removed {}", object.name())),
        Notice::Listed => {}
    };
    (Cache::new(POD, "", "", Keep::Whole, Box::new(listener)), notices)
}

fn pod(name: &str, version: u64, phase: &str) -> Value {
    POD.at("ns", name).object(json!({"metadata": {"resourceVersion": version.to_string()}, "status": phase}))
}

#[test]
fn what_vanished_between_lists_is_announced_as_removed() {
    let (cache, notices) = cache();
    cache.store(pod("a", 1, ""), Source::List);
    cache.store(pod("b", 2, ""), Source::List);
    cache.finish_list(&HashSet::from([Key::new("ns", "b")]));
    assert_eq!(*notices.lock(), ["changed a", "changed b", "removed a"]);
}

#[test]
fn an_object_is_found_by_the_newest_text_of_its_indexed_field() {
    let cache = cache().0.indexed_by("status");
    for object in [pod("a", 1, "Pending"), pod("b", 2, "Pending"), pod("a", 3, "Running")] {
        cache.store(object, Source::Watch);
    }
    let names = |phase| cache.find(phase).iter().map(Json::name).collect::<String>();
    assert_eq!(["Pending", "Running", "Failed"].map(names), ["b", "a", ""]);
    assert_eq!(cache.version(&Key::new("ns", "a")), Some(3));
}

#[test]
fn a_compressed_cache_is_smaller_and_reads_the_same() {
    let (plain, (small, notices)) = (cache().0, cache());
    let small = small.compressed();
    for version in [1, 2] {
        for cache in [&plain, &small] {
            cache.store(pod("a", version, &"Running".repeat(100)), Source::Watch);
        }
    }
    assert_eq!(small.list(""), plain.list(""));
    let held = |cache: &Cache| cache.state.read().entries[&Key::new("ns", "a")].json.len();
    assert!(held(&small) < held(&plain) / 2);
    assert_eq!(*notices.lock(), ["changed a"]);
}

#[test]
fn what_is_trimmed_away_still_counts_until_its_object_has_gone() {
    let cache = Cache { keep: Keep::Trimmed(|pod| drop(pod.unset("status"))), ..cache().0 };
    for (name, version, length) in [("a", 1, 900), ("a", 2, 100), ("b", 3, 200), ("c", 4, 300)] {
        cache.store(pod(name, version, &"x".repeat(length)), Source::Watch);
    }
    let frame = r#"{"metadata":{"name":"a","namespace":"ns"},"status":""}"#.len();
    assert_eq!((cache.bytes(), cache.size(&Key::new("ns", "a"))), (3 * frame + 600, frame + 100));
    cache.remove(&pod("a", 5, ""));
    cache.finish_list(&HashSet::from([Key::new("ns", "b")]));
    assert_eq!(cache.bytes(), frame + 200);
}

#[test]
fn a_late_reply_does_not_bring_back_a_removed_object() {
    let (cache, _) = cache();
    cache.store(pod("a", 5, ""), Source::Watch);
    cache.remove(&pod("a", 6, ""));
    cache.remember(pod("a", 5, ""));
    assert!(cache.list("").is_empty());
}

#[test]
fn a_lagging_watch_does_not_undo_a_reply() {
    let (cache, notices) = cache();
    cache.remember(pod("a", 9, "new"));
    cache.store(pod("a", 7, "old"), Source::Watch);
    cache.remove(&pod("a", 8, "old"));
    cache.store(pod("a", 9, "new"), Source::Watch);
    assert_eq!(cache.list("ns")[0]["status"], "new");
    assert_eq!(*notices.lock(), ["changed a"]);
}

#[test]
fn failures_back_off_with_jitter_and_at_least_as_long_as_the_server_asks() {
    let status = json!({"code": 429, "details": {"retryAfterSeconds": 8}});
    let busy = watcher::Error::WatchStartFailed(kube::Error::Api(serde_json::from_value(status).unwrap()));
    assert!((8..16).contains(&cache().0.note(&busy, 1).as_secs()));
    let waits: HashSet<_> = (0..20).map(|_| cache().0.note(&watcher::Error::NoResourceVersion, 99)).collect();
    assert!(waits.len() > 1 && waits.iter().all(|wait| (15..30).contains(&wait.as_secs())), "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn a_refused_watch_is_a_failure_although_its_lists_succeed_and_ends_when_it_is_allowed() {
    let (fake, cache) = (FakeApi::default(), cache().0);
    let api = Api::from_client(fake.client());
    fake.refuse("WATCH", "pods", 403, "forbidden");
    let check = async {
        tokio::time::sleep(Duration::from_mins(1)).await;
        assert!(cache.failure().is_some_and(|failure| failure.contains("forbidden")));
        assert!(fake.requests().len() < 40, "it does not back off");
        fake.allow_all();
        tokio::time::sleep(Duration::from_mins(1)).await;
        assert!(cache.is_current());
    };
    tokio::select! { () = cache.run(&api) => panic!("it ended"), () = check => {} }
}

/// An API server that begins to answer the first list and the first watch, and then falls silent.
async fn stall_once(listener: TcpListener) {
    let list = json!({"apiVersion": "v1", "kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": []});
    // In the order in which an API server writes the two.
    let (list, added) = (list.to_string(), format!(r#"{{"type":"ADDED","object":{}}}"#, pod("a", 2, "")));
    let (mut stalled, mut open) = (HashSet::new(), Vec::new());
    while let Ok((connection, _)) = listener.accept().await {
        let (mut connection, mut request) = (BufReader::new(connection), String::new());
        while connection.read_line(&mut request).await.unwrap() > "\r\n".len() {}
        let watching = request.contains("watch=true");
        let body = format!("{}\n", if watching { &added } else { &list });
        let head = format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
        let reply = if stalled.insert(watching) { head } else { format!("{head}{body}") };
        connection.write_all(reply.as_bytes()).await.unwrap();
        open.push(connection);
    }
}

#[tokio::test]
async fn a_stalled_list_and_a_stalled_watch_are_renewed() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let api = Api::new(kube::Config::new(url.parse().unwrap())).unwrap();
    let changed = Arc::new(tokio::sync::Notify::new());
    let told = changed.clone();
    let tell = move |notice: Notice<'_>| {
        if matches!(notice, Notice::Changed(_)) {
            told.notify_one();
        }
    };
    let cache = Cache { timeout_seconds: 1, ..Cache::new(POD, "", "", Keep::Whole, Box::new(tell)) };
    tokio::select! {
        () = stall_once(listener) => {}
        () = cache.run(&api) => {}
        () = changed.notified() => {}
        () = tokio::time::sleep(Duration::from_mins(1)) => {}
    }
    assert_eq!(cache.keys(), [Key::new("ns", "a")]);
}

/// Runs a cache of pods against a fake API server, for as long as `test` takes.
async fn watching(server: &FakeApi, test: impl AsyncFnOnce(&Cache)) {
    let (cache, api) = (cache().0, Api::from_client(server.client()));
    tokio::select! {
        () = cache.run(&api) => panic!("the watch has ended"),
        () = async { cache.synced().await; settle().await; test(&cache).await } => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumes_after_an_outage_without_a_list() {
    let server = FakeApi::default();
    watching(&server, async |cache| {
        server.refuse("GET", "/pods", 503, "overloaded");
        server.end_watches();
        server.put(&POD.at("ns", "a"), json!({}));
        tokio::time::sleep(Duration::from_secs(20)).await;
        assert!(cache.failure().unwrap().contains("overloaded"));
        server.allow_all();
        tokio::time::sleep(Duration::from_mins(1)).await;
        assert_eq!((cache.keys(), cache.failure()), (vec![Key::new("ns", "a")], None));
    })
    .await;
    assert_eq!(server.requests().iter().filter(|request| request.starts_with("LIST")).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_object_that_cannot_be_parsed_is_marked_and_keeps_no_other_from_a_list_or_a_watch() {
    let server = FakeApi::default();
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    server.put(&POD.at("ns", "listed"), json!({"spec": {"deep": deep}}));
    watching(&server, async |cache| {
        server.put(&POD.at("ns", "watched"), json!({"spec": {"deep": deep}}));
        server.put(&POD.at("ns", "whole"), json!({}));
        settle().await;
        let marks: Vec<_> = cache.list("").iter().map(|pod| pod.text(UNREADABLE).to_owned()).collect();
        assert_eq!(marks, ["spec.deep", "spec.deep", ""]);
    })
    .await;
}
