//! The further sockets of a call, with which an application's server follows and steers it. They get no audio.

use std::sync::Arc;

use super::link::{Outlet, Output, Render};
use crate::protocol::{Code, Error, Event, Stamp};

const MAX_SIDEBANDS: usize = 8;

#[derive(Default)]
pub struct Sidebands(Vec<(Outlet, Render)>);

fn spell(render: &Render, event: &Event, stamp: &Stamp) -> impl Iterator<Item = Output> + use<> {
    render(event, stamp, None).into_iter().map(|text| Output::Message(Arc::from(text)))
}

impl Sidebands {
    pub fn add(&mut self, outlet: Outlet, render: Render, greeting: &Event, stamp: &Stamp) -> Result<(), Error> {
        self.0.retain(|(outlet, _)| !outlet.is_closed());
        if self.0.len() >= MAX_SIDEBANDS {
            return Err(Error::new(Code::InvalidValue, format!("a call may have {MAX_SIDEBANDS} sideband sockets")));
        }
        spell(&render, greeting, stamp).for_each(|output| _ = outlet.send(output));
        self.0.push((outlet, render));
        Ok(())
    }

    /// One that does not read its events is closed, and the call goes on.
    pub fn publish(&mut self, event: &Event, stamp: &Stamp) {
        let is_lost = |(outlet, render): &mut (Outlet, Render)| {
            outlet.is_closed() || !spell(render, event, stamp).all(|output| outlet.send(output))
        };
        if !matches!(event, Event::Audio(_)) {
            self.0.extract_if(.., is_lost).for_each(|(outlet, _)| outlet.close(Vec::new(), "output_backpressure"));
        }
    }

    pub fn close(&mut self, last_events: &[Event], stamp: &Stamp, reason: &str) {
        last_events.iter().for_each(|event| self.publish(event, stamp));
        self.0.drain(..).for_each(|(outlet, _)| outlet.close(Vec::new(), reason));
    }
}
