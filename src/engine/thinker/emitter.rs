//! Sends a reply on as it is made: to its talker if it is spoken, and otherwise to its session.

use crate::engine::job::{CallPiece, Delivery, Ending, Report};
use crate::engine::message::Item;
use crate::models::roles::{Prompt, Text};

/// What a thinker makes of a token.
#[derive(Debug)]
pub enum Piece {
    Words(String),
    Call(CallPiece),
}

pub struct Emitter {
    is_spoken: bool,
    /// Until the talker has been told to start.
    delivery: Option<Delivery>,
    is_talking: bool,
}

impl Emitter {
    pub fn new(delivery: Option<Delivery>) -> Self {
        Self { is_spoken: delivery.is_some(), delivery, is_talking: false }
    }

    /// Only the first call does anything. A reply that has had none starts with an empty prompt.
    pub fn start(&mut self, prompt: impl FnOnce() -> Prompt, out: &mut Vec<Item<Text>>) {
        if let Some(delivery) = self.delivery.take() {
            self.is_talking = true;
            out.push(Item::Unit(Text::Start(delivery, prompt().into())));
        }
    }

    pub fn send(&mut self, piece: Piece, out: &mut Vec<Item<Text>>) {
        self.start(Prompt::default, out);
        match piece {
            Piece::Words(words) if words.is_empty() => {}
            Piece::Words(words) if self.is_spoken => {
                out.extend(self.is_talking.then_some(Item::Unit(Text::Piece(words))))
            }
            Piece::Words(words) => out.push(Item::Report(Report::Text(words))),
            Piece::Call(piece) => self.report(Report::Call(piece), out),
        }
    }

    pub fn finish(&mut self, ending: Ending, out: &mut Vec<Item<Text>>) {
        self.start(Prompt::default, out);
        self.report(Report::Finished(ending), out);
    }

    /// No words follow a call, so the talker need not wait for its arguments.
    fn report(&mut self, report: Report, out: &mut Vec<Item<Text>>) {
        out.extend(std::mem::take(&mut self.is_talking).then_some(Item::Unit(Text::End)));
        out.push(Item::Report(report));
    }
}
