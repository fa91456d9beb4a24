//! A tenant's `status.usage`, as the cells of a table.

use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::quantity::{canonical, thousandths};
use sublet_core::usage::STORAGE;

pub const RESOURCES: [&str; 4] = ["pods", "cpu", "memory", STORAGE];
pub const COLUMNS: [&str; 4] = ["PODS", "CPU", "MEMORY", "STORAGE"];

/// In thousandths. `part` is `workloads` or `controlPlane`.
pub fn requested(cluster: &Value, part: &str, resource: &str) -> u128 {
    thousandths(&cluster.at("status.usage")[part][resource]).unwrap_or_default()
}

/// Bytes are rounded up to a unit that shows them in a few digits.
pub fn amount(resource: &str, thousandths: u128) -> String {
    if !["memory", STORAGE].contains(&resource) || thousandths == 0 {
        return if thousandths.is_multiple_of(1000) {
            (thousandths / 1000).to_string()
        } else {
            canonical(thousandths)
        };
    }
    let unit: u128 = if thousandths >= 10_000 << 30 { 1000 << 30 } else { 1000 << 20 };
    canonical(thousandths.div_ceil(unit) * unit)
}

/// What the workloads request of each of [`RESOURCES`], as `used/quota` where there is a quota.
pub fn cells(cluster: &Value) -> [String; 4] {
    RESOURCES.map(|resource| {
        let (quota, used) = (cluster.at("status.quota"), amount(resource, requested(cluster, "workloads", resource)));
        let names = [resource.to_owned(), format!("requests.{resource}"), format!("count/{resource}")];
        let most = names.iter().filter_map(|name| thousandths(&quota[name])).min();
        most.map_or_else(|| used.clone(), |most| format!("{used}/{}", amount(resource, most)))
    })
}

/// The amount of the quota of which most is in use, as a percentage and a name.
pub fn fullest(cluster: &Value) -> Option<(u128, &str)> {
    let share = |(name, most): (_, &Value)| {
        let used = thousandths(&cluster.at("status.usage.quota")[name])?;
        Some((used.saturating_mul(100).checked_div(thousandths(most)?)?, name))
    };
    cluster.entries("status.quota").filter_map(share).max()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn use_is_shown_against_the_tightest_quota_of_that_resource() {
        let quota = json!({"pods": "2k", "cpu": "8", "requests.cpu": "4", "requests.storage": "1Ti", "services.loadbalancers": "0"});
        let workloads = json!({"pods": "3", "cpu": "1500m", "memory": "100M", "storage": "10241Mi"});
        let used = json!({"pods": "3", "requests.cpu": "1500m", "services.loadbalancers": "0"});
        let cluster = json!({"status": {"quota": quota, "usage": {"workloads": workloads, "quota": used}}});
        assert_eq!(cells(&cluster), ["3/2000", "1500m/4", "96Mi", "11Gi/1Ti"]);
        assert_eq!(fullest(&cluster), Some((37, "requests.cpu")));
        assert_eq!((cells(&json!({})), fullest(&json!({}))), (["0"; 4].map(String::from), None));
    }
}
