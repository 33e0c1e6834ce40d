//! Model architectures, and the checkpoints that they load from.

pub mod hub;
