//! The objects of one namespace in a backup, in the order of their creation. They stay in a file, and only their places
//! are in memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use sublet_core::json::Json;

use super::bolt;
use super::kinds::{self, Fate};
use super::object::Object;
use crate::prefix;
use crate::task::Payload;

/// Owner references may form a circle.
const DEEPEST: usize = 16;

/// An offset and a length.
pub type Place = (u64, usize);

pub struct Contents {
    file: File,
    /// The key that encrypts Secrets.
    key: String,
    pub namespace: Option<Object>,
    pub order: Vec<Place>,
    /// Each with the reason.
    pub left_out: Vec<(String, &'static str)>,
    /// Their keys in etcd.
    pub unreadable: Vec<String>,
}

impl Contents {
    /// `path` has the payload. The objects are put in a file beside it.
    pub fn of(path: &Path, payload: Payload, name: &str, key: String) -> Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(true).open(path.with_extension("own"))?;
        let (mut places, mut end) = (BTreeMap::<String, Place>::new(), 0);
        let keep = |key: &[u8], value: Option<&[u8]>| {
            let key = String::from_utf8_lossy(key);
            let mut steps = key.rsplit('/');
            let (last, parent) = (steps.next(), steps.next());
            if parent != Some(name) && (parent, last) != (Some("namespaces"), Some(name)) {
                return Ok(());
            }
            let Some(value) = value else {
                places.remove(&*key);
                return Ok(());
            };
            file.write_all_at(value, end)?;
            places.insert(key.to_string(), (end, value.len()));
            end += value.len() as u64;
            anyhow::Ok(())
        };
        match payload {
            Payload::Snapshot => bolt::scan(&File::open(path)?, keep)?,
            Payload::Keys => prefix::scan(path, keep)?,
        }
        let (order, left_out, unreadable) = Default::default();
        let mut contents = Self { file, key, namespace: None, order, left_out, unreadable };
        contents.sort(places, name);
        Ok(contents)
    }

    pub fn get(&self, (offset, length): Place) -> Result<Object> {
        let mut stored = vec![0; length];
        self.file.read_exact_at(&mut stored, offset)?;
        Object::decode(&stored, &self.key).context("an object cannot be read")
    }

    /// An object comes before its owner, whose controller would otherwise make a new one in its place.
    fn sort(&mut self, places: BTreeMap<String, Place>, name: &str) {
        let (mut found, mut owners) = (Vec::new(), HashMap::new());
        for (key, place) in places {
            let Ok(object) = self.get(place) else {
                self.unreadable.push(key);
                continue;
            };
            let head = &object.head;
            if object.built_in().is_some_and(|(kind, _)| kind == "Namespace") && head.name() == name {
                self.namespace = Some(object);
                continue;
            }
            match kinds::fate(&object) {
                // The key of a cluster-scoped object can have the namespace's name as its resource.
                _ if head.namespace() != name => {}
                Fate::Regenerated => {}
                Fate::LeftOut(why) => self.left_out.push((format!("{} {}", object.kind(), head.name()), why)),
                Fate::Create => {
                    let owner = head.controller().or(head.items("metadata.ownerReferences").first());
                    let owner = owner.map(|owner| owner.text("uid").to_owned());
                    owners.extend(owner.clone().map(|owner| (head.uid().to_owned(), owner)));
                    found.push((kinds::tier(&object), object.message.is_none(), owner, place));
                }
            }
        }
        found.sort_by_cached_key(|(tier, is_custom, owner, _)| {
            let depth = std::iter::successors(owner.as_ref(), |uid| owners.get(*uid)).take(DEEPEST).count();
            (*tier, Reverse(depth), *is_custom)
        });
        self.order = found.into_iter().map(|(.., place)| place).collect();
    }
}
