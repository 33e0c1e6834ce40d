//! Commands, events and settings, and their spellings on the wire. Nothing here has state.

mod command;
mod event;
mod settings;

pub use command::*;
pub use event::*;
pub use settings::*;
