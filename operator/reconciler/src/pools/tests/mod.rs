//! Whole reconciles of pools and claims, against an API server in memory. The tenants are stand-ins.

mod claims;
mod histories;
mod pools;
mod restores;
mod world;
