//! A tenant's pods on one node and their PVCs, by the names of their copies.

use std::collections::HashMap;

use serde_json::Value;

use crate::json::Json;
use crate::names::{HostName, TenantId};
use crate::resource::Key;

pub struct Subject {
    pub key: Key,
    pub uid: String,
    /// By container. One that only the copy has is not among them.
    pub images: HashMap<String, String>,
    pub volumes: Vec<String>,
}

pub struct Subjects {
    id: TenantId,
    pods: HashMap<String, Subject>,
    pvcs: HashMap<String, Key>,
}

impl Subjects {
    pub fn new(id: &TenantId, pods: &[Value]) -> Self {
        let mut subjects = Self { id: id.clone(), pods: HashMap::new(), pvcs: HashMap::new() };
        for pod in pods {
            let volumes = pod.items("spec.volumes");
            for volume in volumes {
                let pvc = match volume.text("persistentVolumeClaim.claimName") {
                    "" if volume.has("ephemeral") => format!("{}-{}", pod.name(), volume.text("name")),
                    "" => continue,
                    name => name.to_owned(),
                };
                let key = Key::new(pod.namespace(), &pvc);
                subjects.pvcs.insert(HostName::of(&key).to_string(), key);
            }
            let lists = ["spec.containers", "spec.initContainers", "spec.ephemeralContainers"];
            let containers = lists.into_iter().flat_map(|list| pod.items(list));
            let subject = Subject {
                key: Key::of(pod),
                uid: pod.uid().to_owned(),
                images: containers.map(|one| (one.text("name").to_owned(), one.text("image").to_owned())).collect(),
                volumes: volumes.iter().map(|volume| volume.text("name").to_owned()).collect(),
            };
            subjects.pods.insert(HostName::of(&subject.key).to_string(), subject);
        }
        subjects
    }

    pub fn pod(&self, namespace: &str, name: &str) -> Option<&Subject> {
        self.pods.get(name).filter(|_| namespace == self.id.as_str())
    }

    pub fn pvc(&self, namespace: &str, name: &str) -> Option<&Key> {
        self.pvcs.get(name).filter(|_| namespace == self.id.as_str())
    }
}
