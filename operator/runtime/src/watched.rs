//! The form in which kube's watcher reads objects for a cache.

use std::borrow::Cow;
use std::fmt;

use kube::core::{DynamicResourceScope, ObjectMeta};
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use sublet_core::json::Json;
use sublet_core::resource::Resource;

/// Any object, with just the typed metadata that kube's watcher reads. No object can fail to parse as this.
#[derive(Clone, Debug)]
pub struct Watched<const METADATA: bool> {
    meta: ObjectMeta,
    pub object: Value,
}

impl<'de, const METADATA: bool> Deserialize<'de> for Watched<METADATA> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = Fields::OfObject.deserialize(deserializer)?;
        let resource_version = Some(object.text("metadata.resourceVersion").to_owned());
        Ok(Self { meta: ObjectMeta { resource_version, ..ObjectMeta::default() }, object })
    }
}

/// Reads an object, and passes over its `managedFields`, which are a large part of it.
#[derive(Clone, Copy)]
enum Fields {
    OfObject,
    OfMetadata,
}

impl<'de> DeserializeSeed<'de> for Fields {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(name) = fields.next_key::<String>()? {
            let value = match (self, name.as_str()) {
                (Self::OfObject, "metadata") => fields.next_value_seed(Self::OfMetadata)?,
                (Self::OfMetadata, "managedFields") => {
                    fields.next_value::<IgnoredAny>()?;
                    continue;
                }
                _ => fields.next_value()?,
            };
            object.insert(name, value);
        }
        Ok(object.into())
    }
}

impl<const METADATA: bool> kube::Resource for Watched<METADATA> {
    type DynamicType = Resource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &Resource) -> Cow<'_, str> {
        resource.kind.into()
    }

    fn group(resource: &Resource) -> Cow<'_, str> {
        resource.group().into()
    }

    fn version(resource: &Resource) -> Cow<'_, str> {
        resource.api_version.rsplit('/').next().unwrap_or_default().into()
    }

    fn plural(resource: &Resource) -> Cow<'_, str> {
        resource.plural.into()
    }

    fn metadata_api() -> bool {
        METADATA
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_objects_own_managed_fields_are_passed_over() {
        let managed = json!({"resourceVersion": "7", "managedFields": [{"manager": "kubectl"}]});
        let mut sent = json!({"metadata": managed, "managedFields": 1, "spec": {"metadata": managed}});
        let read: Watched<false> = serde_json::from_str(&sent.to_string()).unwrap();
        sent.unset("metadata.managedFields");
        assert_eq!((read.object, read.meta.resource_version.as_deref()), (sent, Some("7")));
    }
}
