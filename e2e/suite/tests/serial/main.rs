//! Tests that disturb the host, and so run one at a time.

mod autoscaling;
mod chaos;
mod class_changes;
mod drain_limit;
mod drains;
mod first_release;
mod installs;
mod managed_hosts;
mod node_failure;
mod node_mirror;
mod operator;
mod outages;
mod scrape_jobs;
mod scrapes;
mod service_range;
mod spread;
mod tolerated_taints;
mod upgrade;
mod write_back;
