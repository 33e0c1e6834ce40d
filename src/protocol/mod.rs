//! Commands, events and settings, and their spellings on the wire. Nothing here has state.

mod command;
mod dialect;
mod error;
mod event;
mod read;
mod settings;
mod video_chat;
mod write;

pub use command::*;
pub use dialect::*;
pub use error::*;
pub use event::*;
pub use read::{Change, Completion, Message, Reading, Speech, SpeechFormat};
pub use settings::*;
pub use video_chat::*;
