//! Real programs that users run with Sublet. Each `run` is given what `local-host load-NAME` has printed.

pub mod cloudnative_pg;
pub mod dra_example_driver;
pub mod flux;
pub mod karpenter;
pub mod kube_state_metrics;
pub mod kueue;
pub mod metrics_server;
pub mod migrate;
pub mod restic;
pub mod vcluster;
pub mod virtual_kubelet;

pub mod opentelemetry;
