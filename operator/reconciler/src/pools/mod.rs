//! Pools of spare tenants, and the claims that take them.

mod claim;
mod controller;
pub mod metrics;
mod observe;
mod pool;
mod restore;
mod spare;
mod step;
pub mod template;
#[cfg(test)]
mod tests;

pub use controller::run;
