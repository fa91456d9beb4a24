//! Why a pod of restic has failed.

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;
use sublet_core::json::Json;

use crate::pods::{PodExt, last_line, terminated};
use crate::resources::restic::CONTAINER;

const MISSING: &str = "a piece of the repository is missing at the destination";
const CORRUPT: &str = "a piece of the repository is corrupt or truncated";
/// restic's words, and what they mean.
const CAUSES: [(&str, &str); 6] = [
    ("> does not exist", MISSING),
    ("not found in repository", MISSING),
    ("ciphertext verification failed", CORRUPT),
    ("invalid data returned", CORRUPT),
    ("partial out of bounds read", CORRUPT),
    ("wrong password or no key found", "the repository's key file is missing or corrupt"),
];

pub fn failure(pod: &Pod) -> Option<String> {
    let Some(end) = pod.container_status(CONTAINER).and_then(terminated) else {
        return pod.status.as_ref()?.message.clone();
    };
    let plain = || last_line(end).filter(|line| !line.starts_with('{')).or(end.reason.as_deref()).map(str::to_owned);
    explain(end.message.as_deref().unwrap_or_default()).or_else(plain)
}

/// restic's last word says only that there were errors, and the later ones follow from the first.
fn explain(output: &str) -> Option<String> {
    let lines: Vec<Value> = output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let first = |kind: &str| lines.iter().find(|line| line.text("message_type") == kind);
    let error = first("error").map(|error| format!("{}: {}", error.text("item"), error.text("error.message")));
    let said: Vec<_> =
        error.into_iter().chain(first("exit_error").map(|exit| exit.text("message").trim().into())).collect();
    let said = Some(said.join("; ")).filter(|said| !said.is_empty())?;
    Some(match CAUSES.iter().find(|(words, _)| said.contains(words)) {
        Some((_, cause)) => format!("{cause}: {said}"),
        None => said,
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::json;

    use super::super::fill::RESTORE_EACH;
    use super::*;

    fn error(message: &str) -> String {
        json!({"message_type": "error", "error": {"message": message}, "item": "/data/f"}).to_string()
    }

    fn exit(message: &str) -> String {
        json!({"message_type": "exit_error", "code": 1, "message": message}).to_string()
    }

    /// The messages are those of restic 0.18.1, for a repository with one file damaged or removed.
    #[test]
    fn damage_to_the_repository_is_named() {
        let cases = [
            (error("ReadFull(<data/026de62681>): <data/026de62681> does not exist"), MISSING),
            (error("id 98d3c52c not found in repository"), MISSING),
            (exit("Fatal: failed to find snapshot: <snapshot/4cd188ca52> does not exist"), MISSING),
            (error("decrypting blob <data/ef18e41e> from 026de626 failed: ciphertext verification failed"), CORRUPT),
            (error("ReadFull(<data/026de62681>): unexpected HTTP response (416): partial out of bounds read"), CORRUPT),
            (exit("LoadRaw(<index/aaf3d35223>): invalid data returned"), CORRUPT),
            (error("no space left on device"), "/data/f: no space left on device"),
        ];
        for (line, cause) in cases {
            // restic goes on after an error in a file, and says nothing after a fatal one.
            let next = if line.contains("exit_error") { String::new() } else { error("lchown /data/f: no such file") };
            let told = explain(&[line, next].join("\n")).unwrap();
            assert!(told.starts_with(cause) && !told.contains("lchown"), "{told}");
        }
        assert_eq!(explain("Killed"), None);
    }

    #[test]
    fn a_restore_reports_its_first_error_however_many_follow() {
        let folder = std::env::temp_dir().join(format!("sublet-restic-{}", std::process::id()));
        std::fs::create_dir_all(&folder).unwrap();
        let mut lines = vec!["Load(<data/02>, 1, 0) failed".to_owned(), error("<data/02> does not exist")];
        lines.extend(vec![error("lchown /data/f: no such file or directory"); 2000]);
        lines.push(exit("Fatal: There were 2001 errors\n"));
        std::fs::write(folder.join("said"), lines.join("\n")).unwrap();
        let script = RESTORE_EACH.replace("/tmp/", "").replace("/dev/", "");
        let script = format!("restic() {{ cat said >&2; return 7; }}\n{script}");
        let ended = Command::new("sh").args(["-c", &script, "restic", "id", "to"]).current_dir(&folder).output();
        let told = explain(&std::fs::read_to_string(folder.join("termination-log")).unwrap());
        std::fs::remove_dir_all(&folder).unwrap();
        assert_eq!(ended.unwrap().status.code(), Some(7));
        assert_eq!(
            told.unwrap(),
            format!("{MISSING}: /data/f: <data/02> does not exist; Fatal: There were 2001 errors")
        );
    }
}
