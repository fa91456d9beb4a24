//! What the tests of several topics share.

mod checks;
mod command;
mod hook;
mod objects;
mod setup;
mod tenants;

pub use checks::*;
pub use command::*;
pub use hook::*;
pub use objects::*;
pub use setup::*;
pub use tenants::*;
