//! The files in which credentials are kept.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use tempfile::NamedTempFile;

use crate::output;

/// At once, and readable only by its owner.
pub fn replace(path: &Path, content: &str) -> Result<()> {
    let directory = path.parent().context("it is no file")?;
    fs::create_dir_all(directory)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(content.as_bytes())?;
    file.persist(path)?;
    Ok(())
}

/// Adds the clusters, users and contexts of `new` to a kubeconfig, in place of those of the same names.
pub fn merge(path: &Path, new: &Value) -> Result<()> {
    fs::create_dir_all(path.parent().context("it is no file")?)?;
    // This is how kubectl locks the file.
    let lock = path.with_added_extension("lock");
    File::create_new(&lock).with_context(|| format!("cannot create {}", lock.display()))?;
    let merged = merge_unlocked(path, new);
    fs::remove_file(lock)?;
    merged
}

fn merge_unlocked(path: &Path, new: &Value) -> Result<()> {
    // The file that a link leads to is the one to replace.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        result => result?,
    };
    let mut config: Value = serde_saphyr::from_reader(&bytes[..])
        .or_else(|error| if bytes.trim_ascii().is_empty() { Ok(Value::Null) } else { Err(error) })?;
    if config.is_null() {
        config = json!({"apiVersion": "v1", "kind": "Config"});
    }
    ensure!(config.is_object() && config["kind"].as_str().is_none_or(|kind| kind == "Config"), "it is no kubeconfig");
    for list in ["clusters", "users", "contexts"] {
        for entry in new.items(list) {
            config.retain(list, |old| old["name"] != entry["name"]);
            config.push(list, entry.clone());
        }
    }
    if bytes.contains(&b'#') {
        let copy = path.with_added_extension("before-sublet");
        fs::copy(&path, &copy)?;
        output::note(&format!("Comments are not kept. The file as it was is in {}.", copy.display()));
    }
    replace(&path, &output::yaml(&config)?)
}

#[cfg(test)]
mod tests {
    use sublet_core::access::kubeconfig;

    use super::*;

    const OWN: &str =
        "kind: Config\ncurrent-context: host\nextensions: [{name: x}]\ncontexts:\n- {name: host}\n- {name: dev}\n";

    fn merged(before: Option<&[u8]>) -> (Result<()>, Vec<u8>, usize) {
        let directory = tempfile::tempdir().unwrap();
        let (path, link) = (directory.path().join("real"), directory.path().join("config"));
        if let Some(before) = before {
            fs::write(&path, before).unwrap();
            std::os::unix::fs::symlink(&path, &link).unwrap();
        }
        let result = merge(&link, &kubeconfig("dev", &json!({"server": "https://dev"}), "dev", &json!({})));
        assert_eq!(link.is_symlink(), before.is_some());
        (result, fs::read(link).unwrap(), fs::read_dir(directory.path()).unwrap().count())
    }

    #[test]
    fn only_the_entries_of_the_same_name_change_however_the_file_was_saved() {
        let windows = format!("\u{feff}{}", OWN.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for (before, files) in
            [(OWN.as_bytes(), 2), (windows.as_bytes(), 2), (&utf16, 2), (format!("# mine\n{OWN}").as_bytes(), 3)]
        {
            let (result, after, count) = merged(Some(before));
            result.unwrap();
            let after: Value = serde_saphyr::from_slice(&after).unwrap();
            assert_eq!(after.each("contexts[].name"), ["host", "dev"]);
            assert!(
                after["current-context"] == "host" && after.has("extensions") && after["contexts"][1].has("context")
            );
            assert_eq!(count, files);
        }
    }

    #[test]
    fn a_missing_or_empty_file_is_made_and_one_that_is_no_kubeconfig_is_left_alone() {
        for before in [None, Some(&b"\n"[..])] {
            assert!(String::from_utf8(merged(before).1).unwrap().contains("https://dev"));
        }
        for before in ["a: [", "kind: Pod", "text"] {
            let (result, after, count) = merged(Some(before.as_bytes()));
            assert!(result.is_err() && after == before.as_bytes() && count == 2, "{before}");
        }
    }
}
