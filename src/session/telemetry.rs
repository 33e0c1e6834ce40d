//! What the log and the metrics are told of a session's turns: times and counts, and never its words.

use tracing::Span;

use crate::metrics::METRICS;
use crate::protocol::{Event, Latency, Response, ResponseStatus, Stamp};

/// A turn's span runs from the caller's first sound, or else from the request, to the end of the answer.
#[derive(Default)]
pub struct Telemetry {
    turns: u64,
    unanswered: Option<Span>,
    /// By the id of the open response.
    answering: Vec<(String, Span)>,
}

impl Telemetry {
    /// The latest turn that is under way.
    pub fn span(&self) -> Span {
        self.unanswered.as_ref().or(self.answering.last().map(|(_, span)| span)).cloned().unwrap_or_else(Span::none)
    }

    pub fn note(&mut self, event: &Event, stamp: &Stamp) {
        match event {
            Event::SpeechStarted { .. } => self.unanswered = Some(self.begin(stamp)),
            Event::Committed(_) => self.unanswered = Some(self.take_turn(stamp)),
            Event::ResponseOpened(response) => {
                let span = self.take_turn(stamp);
                span.record("response", response.id.as_str());
                self.answering.push((response.id.clone(), span));
            }
            Event::ResponseDone(response) => {
                let ended = self.answering.extract_if(.., |(id, _)| *id == response.id);
                ended.for_each(|(_, span)| span.in_scope(|| report(response)));
            }
            _ => {}
        }
    }

    fn take_turn(&mut self, stamp: &Stamp) -> Span {
        self.unanswered.take().unwrap_or_else(|| self.begin(stamp))
    }

    fn begin(&mut self, stamp: &Stamp) -> Span {
        self.turns += 1;
        let (session, response) = (&*stamp.session_id, tracing::field::Empty);
        tracing::info_span!(parent: None, "turn", session, number = self.turns, response)
    }
}

fn report(Response { status, latency, usage, .. }: &Response) {
    let (status, cause) = match status {
        ResponseStatus::InProgress | ResponseStatus::Completed => ("completed", None),
        ResponseStatus::OutOfTokens | ResponseStatus::Filtered => ("incomplete", None),
        ResponseStatus::Cancelled(_) => ("cancelled", None),
        // Not its message, which may quote the conversation.
        ResponseStatus::Failed(error) => ("failed", Some(tracing::field::debug(error.code))),
    };
    METRICS.responses.of(status).inc();
    let Latency { heard, first_token, first_audio, .. } = *latency;
    let waits = [("heard", heard), ("first_token", first_token), ("first_audio", first_audio)];
    let [heard_ms, first_token_ms, first_audio_ms] = waits.map(|(until, wait)| {
        METRICS.latency_seconds.of(until).observe(wait?.as_secs_f64());
        Some(wait?.as_millis() as u64)
    });
    tracing::info!(
        status,
        cause,
        heard_ms,
        first_token_ms,
        first_audio_ms,
        input_tokens = usage.input_tokens,
        cached_tokens = usage.cached_tokens,
        output_tokens = usage.output_tokens,
        "response ended"
    );
}
