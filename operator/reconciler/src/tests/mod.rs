//! Whole reconciles, against an API server in memory and on a paused clock.

mod backup_policy;
mod backups;
mod certificates;
mod classes;
mod creation;
mod deletion;
mod encryption;
mod etcd;
mod etcd_volumes;
mod expose;
mod external_etcd;
mod failures;
mod fake_etcd;
mod host;
mod issuer;
mod logs;
mod messages;
mod restores;
mod retention;
mod rollback;
mod simulation;
mod sleep;
mod spread;
mod upgrade;
mod volumes;
mod wake_on_traffic;
