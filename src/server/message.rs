//! From a message's bytes to what the socket is to do. It needs nothing of the socket, so any thread can do it.

use crate::protocol::{Code, Dialect, Error, Message, Reading, Request, SettingsPatch};

/// What the meaning of a socket's next message depends on.
#[derive(Clone, Copy)]
pub struct Parser {
    pub dialect: Dialect,
    /// Until it is, the first message that is not audio decides it.
    pub is_dialect_known: bool,
    pub has_session: bool,
    pub max_depth: usize,
}

pub enum Parsed {
    ChatConfig(Box<SettingsPatch>),
    /// `None` if it is to be ignored.
    Chat(Option<Request>),
    Realtime {
        reading: Reading,
        /// The dialect, if this message has decided it.
        recognised: Option<Dialect>,
        /// Whether or not it is a valid one.
        is_update: bool,
        opening_words: Option<Box<Request>>,
    },
}

impl Parser {
    pub fn parse(self, bytes: &[u8]) -> Result<Parsed, Error> {
        let text = std::str::from_utf8(bytes)
            .map_err(|_| Error::new(Code::Wire("invalid_json"), "the message is not UTF-8"))?;
        let message = Message::parse(text, self.dialect, self.max_depth)?;
        Ok(match self.dialect {
            Dialect::VideoChat if self.has_session => Parsed::Chat(message.chat_request()),
            Dialect::VideoChat => Parsed::ChatConfig(message.chat_config()?.into()),
            dialect => {
                let decides = !self.is_dialect_known && !message.is_audio();
                let recognised = decides.then(|| message.dialect().unwrap_or(Dialect::Ga));
                Parsed::Realtime {
                    reading: message.read(recognised.unwrap_or(dialect)),
                    recognised,
                    is_update: message.dialect().is_some(),
                    opening_words: if self.has_session { None } else { message.opening_words().map(Box::new) },
                }
            }
        })
    }
}
