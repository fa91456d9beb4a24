//! What pods and PVCs request, added up.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::json::Json;
use crate::kinds::pod::room::{Amounts, add, amounts, requests};
use crate::quantity::canonical;

pub const STORAGE: &str = "storage";
/// A tenant chooses the names of extended resources, and each is a series of a metric.
const MOST_RESOURCES: usize = 16;

#[derive(Default)]
pub struct Total(Amounts);

impl Total {
    pub fn add_pod(&mut self, pod: &Value) {
        for (name, amount) in requests(pod) {
            let is_known = ["cpu", "memory", "pods"].contains(&name.as_str()) || self.0.contains_key(&name);
            if is_known || self.0.len() < MOST_RESOURCES {
                add(&mut self.0, [(name, amount)].into());
            }
        }
    }

    pub fn add_pvc(&mut self, pvc: &Value) {
        add(&mut self.0, amounts(pvc.at("spec.resources.requests")));
    }

    pub fn quantities(self) -> BTreeMap<String, String> {
        self.0.into_iter().map(|(name, amount)| (name, canonical(amount))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(requests: &Value) -> Value {
        json!({"spec": {"containers": [{"resources": {"requests": requests}}]}})
    }

    #[test]
    fn pods_and_pvcs_add_up_across_units() {
        let mut total = Total::default();
        total.add_pod(&pod(&json!({"cpu": "250m", "memory": "1Gi", "example.com/gpu": 1})));
        total.add_pod(&pod(&json!({"cpu": 1, "memory": "512Mi"})));
        total.add_pvc(&json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}}));
        let expected =
            json!({"cpu": "1250m", "memory": "1536Mi", "example.com/gpu": "1", "pods": "2", "storage": "2Gi"});
        assert_eq!(json!(total.quantities()), expected);
    }

    #[test]
    fn a_flood_of_resource_names_is_cut_and_hides_no_cpu() {
        let (mut total, mut requests) = (Total::default(), json!({"cpu": 1}));
        for index in 0..100 {
            requests[format!("a.test/{index}")] = 1.into();
        }
        total.add_pod(&pod(&requests));
        let quantities = total.quantities();
        assert!(quantities.len() <= MOST_RESOURCES + 3 && quantities["cpu"] == "1", "{quantities:?}");
    }
}
