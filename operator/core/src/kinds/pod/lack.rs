//! Why an object that a pod names keeps the pod off the host.

pub enum Lack {
    /// The tenant cannot use it.
    Refused(String),
    /// It, or its copy, is not there yet.
    Awaited(String),
}
