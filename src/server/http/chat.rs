//! `POST /v1/chat/completions`

use std::convert::Infallible;

use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::exchange::Exchange;
use super::{data, event_stream, read_json, recording};
use crate::media::MediaError;
use crate::protocol::*;
use crate::server::access::KeyHolder;
use crate::server::refusal::Refusal;
use crate::server::{State, secrets};
use crate::text::merged;

/// A reply's text, less any end of it that may yet become a stop sequence.
struct Answer {
    exchange: Exchange,
    stops: Vec<String>,
    held: String,
}

/// More text, and after the last of it the end.
struct Piece(String, Option<End>);

struct End {
    reason: &'static str,
    /// A reply that is cut off tells none.
    usage: Option<Usage>,
    calls: Vec<Value>,
}

pub async fn complete(
    KeyHolder(tenant): KeyHolder,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    let (line, facts) = (state.take_line(tenant)?, state.warm()?.facts);
    let Completion { mut options, stops, streams, streams_usage } =
        read_json(&request, payload, &state, Message::completion).await?;
    let exchange = Exchange::open(&state, tenant, line, SettingsPatch::default()).await?;
    decode_recordings(&mut options, &state).await?;
    exchange.ask(Command::CreateResponse(options.into())).await;
    let mut answer = Answer { exchange, stops, held: String::new() };
    // Until the first words, a failure can still have its own status.
    let Piece(mut text, mut end) = answer.next().await?;
    let (id, created) = (format!("chatcmpl-{:032x}", fastrand::u128(..)), secrets::now());
    let envelope = move |object: &str, choices: Value, usage: Option<Usage>| {
        let (model, usage) = (&facts.model, usage.map(counts));
        json!({"id": id, "object": object, "created": created, "model": model, "choices": choices, "usage": usage})
    };

    while !streams && end.is_none() {
        let Piece(more, ending) = answer.next().await?;
        (text, end) = (text + &more, ending);
    }
    if let Some(End { reason, usage, calls }) = end.take_if(|_| !streams) {
        let content = (calls.is_empty() || !text.is_empty()).then_some(text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let choice = json!({"index": 0, "message": message, "logprobs": null, "finish_reason": reason});
        return Ok(HttpResponse::Ok().json(envelope("chat.completion", json!([choice]), usage)));
    }

    let chunk = move |choices, usage| data(&envelope("chat.completion.chunk", choices, usage));
    let events = move |Piece(text, end): Piece, role: Option<&str>| {
        let choice =
            |delta: Value, reason: Option<&str>| json!([{"index": 0, "delta": delta, "finish_reason": reason}]);
        let mut delta = role.map_or_else(|| json!({"content": text}), |role| json!({"role": role, "content": text}));
        let Some(End { reason, usage, calls }) = end else { return chunk(choice(delta, None), None) };
        if !calls.is_empty() {
            let numbered = calls.into_iter().enumerate().map(|(index, call)| merged(json!({"index": index}), call));
            delta["tool_calls"] = numbered.collect();
        }
        let usage = usage.filter(|_| streams_usage).map_or(String::new(), |usage| chunk(json!([]), Some(usage)));
        chunk(choice(delta, None), None) + &chunk(choice(json!({}), Some(reason)), None) + &usage + "data: [DONE]\n\n"
    };
    answer.exchange.watch(&request, &state);
    let open = end.is_none().then_some(answer);
    let first = events(Piece(text, end), Some("assistant"));
    let rest = stream::unfold(open, async |answer| {
        let mut answer = answer?;
        let piece = answer.next().await;
        let goes_on = matches!(piece, Ok(Piece(_, None)));
        Some((piece, goes_on.then_some(answer)))
    });
    let rest = rest
        .map(move |piece| piece.map_or_else(|error| data(&Refusal::from(error).body()), |piece| events(piece, None)));
    Ok(event_stream().streaming(stream::iter([first]).chain(rest).map(|text| Ok::<_, Infallible>(Bytes::from(text)))))
}

/// Together they may be as long as one turn.
async fn decode_recordings(options: &mut ResponseOptions, state: &State) -> Result<(), Error> {
    let items = options.input.iter_mut().flatten();
    let parts = items.filter_map(|item| if let InputItem::New(item) = item { Some(&mut item.content) } else { None });
    let mut left = f64::from(state.max_turn_s);
    for part in parts.flatten() {
        if let NewPart::Audio { audio, .. } = part {
            let seconds;
            (*part, seconds) = recording(std::mem::take(audio).into(), state.max_turn_s).await?;
            left -= seconds.max(1.0);
            if left < 0.0 {
                return Err(Error::new(Code::InputBackpressure, MediaError::TooLong(state.max_turn_s).to_string()));
            }
        }
    }
    Ok(())
}

impl Answer {
    async fn next(&mut self) -> Result<Piece, Error> {
        loop {
            match self.exchange.next().await? {
                Event::Text { delta, .. } => {
                    self.held += &delta;
                    let (ready, has_stopped) = releasable(&self.held, &self.stops);
                    let text: String = self.held.drain(..ready).collect();
                    if has_stopped || !text.is_empty() {
                        return Ok(Piece(
                            text,
                            has_stopped.then(|| End { reason: "stop", usage: None, calls: Vec::new() }),
                        ));
                    }
                }
                Event::ResponseDone(response) => {
                    let made = response.calls.iter().filter(|_| response.makes_calls());
                    let calls = Vec::from_iter(made.map(|item| item.call.as_tool_call()));
                    let reason = match response.status {
                        ResponseStatus::OutOfTokens => "length",
                        ResponseStatus::Filtered => "content_filter",
                        _ if calls.is_empty() => "stop",
                        _ => "tool_calls",
                    };
                    let end = End { reason, usage: Some(response.usage), calls };
                    return Ok(Piece(std::mem::take(&mut self.held), Some(end)));
                }
                _ => {}
            }
        }
    }
}

/// How many bytes of the text can be sent, and whether a stop sequence follows them.
fn releasable(text: &str, stops: &[String]) -> (usize, bool) {
    if let Some(stop) = stops.iter().filter_map(|stop| text.find(stop)).min() {
        return (stop, true);
    }
    let may_stop = |start: &usize| stops.iter().any(|stop| stop.starts_with(&text[*start..]));
    (text.char_indices().map(|(start, _)| start).find(may_stop).unwrap_or(text.len()), false)
}

fn counts(Usage { input_tokens, cached_tokens, output_tokens }: Usage) -> Value {
    json!({
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_held_only_while_it_could_become_a_stop() {
        let stops = ["é!".to_owned(), "END".to_owned()];
        let released = ["café", "café.", "the EN", "a END é!"].map(|text| releasable(text, &stops));
        assert_eq!(released, [(3, false), (6, false), (4, false), (2, true)]);
    }
}
