//! Why a sequence failed.

use super::llama::PromptError;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ModelError {
    /// No retry would help.
    #[error("{0}")]
    TooLong(String),
    /// This model cannot do what was asked.
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("the conversation is empty")]
    EmptyConversation,
    #[error("{0}")]
    Prompt(String),
    #[error("the call could not be written: {0}")]
    Call(String),
    #[error("{0}")]
    Phonemes(String),
    #[error("the {0}'s cache is full; try again later")]
    CacheFull(&'static str),
}

impl From<PromptError> for ModelError {
    fn from(error: PromptError) -> Self {
        match error {
            PromptError::TooLong(_) => Self::TooLong(error.to_string()),
            _ => Self::Prompt(error.to_string()),
        }
    }
}
