//! Prometheus metrics in the process's default registry.
#![expect(clippy::expect_used, reason = "names and labels are constants, each registered once")]

use prometheus::core::Collector;
pub use prometheus::{GaugeVec, HistogramVec, IntCounterVec, IntGaugeVec};
use prometheus::{HistogramOpts, Opts, TextEncoder};

const SECONDS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0];

fn register<C: Collector + Clone + 'static>(collector: prometheus::Result<C>) -> C {
    let collector = collector.expect("a valid metric");
    prometheus::register(Box::new(collector.clone())).expect("a new metric");
    collector
}

pub fn counter(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(IntCounterVec::new(Opts::new(name, help), labels))
}

pub fn gauge(name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
    register(IntGaugeVec::new(Opts::new(name, help), labels))
}

/// A gauge for fractions.
pub fn amount(name: &str, help: &str, labels: &[&str]) -> GaugeVec {
    register(GaugeVec::new(Opts::new(name, help), labels))
}

pub fn seconds(name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    register(HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.to_vec()), labels))
}

/// Sets a gauge to a count.
pub fn set(gauge: &IntGaugeVec, labels: &[&str], count: usize) {
    gauge.with_label_values(labels).set(i64::try_from(count).unwrap_or(i64::MAX));
}

pub(crate) fn render() -> String {
    TextEncoder::new().encode_to_string(&prometheus::gather()).unwrap_or_default()
}
