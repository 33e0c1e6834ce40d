//! `POST /v1/audio/speech`

use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::{StreamExt, stream};

use super::exchange::Exchange;
use super::{convert, read_json};
use crate::media::{Encoding, FfmpegError, compress, wav_bytes};
use crate::protocol::{Code, Command, Error, Event, Message, Speech, SpeechFormat};
use crate::server::State;
use crate::server::access::KeyHolder;
use crate::server::refusal::Refusal;

/// The rate of a session's output unless it is changed, and of OpenAI's speech.
const RATE: u32 = 24_000;
/// A file is whole before it is sent. Numbers at the slowest speed could make one of hours.
const MAX_FILE_SECONDS: usize = 1200;

pub async fn speak(
    KeyHolder(tenant): KeyHolder,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    let line = state.take_line(tenant)?;
    let Speech { text, settings, format } = read_json(&request, payload, &state, Message::speech).await?;
    if state.warm()?.sessions.engine.capabilities().voices.is_empty() {
        return Err(Error::new(Code::Unsupported, "this server has no voice").into());
    }
    let mut exchange = Exchange::open(&state, tenant, line, settings).await?;
    exchange.ask(Command::Say(text)).await;
    // Until the first sound, a failure can still have its own status.
    let mut pcm = next_sound(&mut exchange).await?.unwrap_or_default();
    if format == Some(SpeechFormat::Pcm) && !pcm.is_empty() {
        exchange.watch(&request, &state);
        let rest = stream::try_unfold(exchange, async |mut exchange| {
            Ok::<_, Refusal>(next_sound(&mut exchange).await?.map(|sound| (Bytes::from(sound), exchange)))
        });
        return Ok(HttpResponse::Ok().content_type("audio/pcm").streaming(stream::iter([Ok(pcm.into())]).chain(rest)));
    }
    while !pcm.is_empty()
        && let Some(sound) = next_sound(&mut exchange).await?
    {
        pcm.extend(sound);
        if pcm.len() / 2 > MAX_FILE_SECONDS * RATE as usize {
            let message = format!("a file may hold {MAX_FILE_SECONDS} s of speech; ask for less, or for pcm");
            return Err(Error::new(Code::InputBackpressure, message).at("input").into());
        }
    }
    let _line = exchange.end();
    let (content_type, file) = convert(move || encode(pcm, format)).await??;
    Ok(HttpResponse::Ok().content_type(content_type).body(file))
}

async fn next_sound(exchange: &mut Exchange) -> Result<Option<Vec<u8>>, Error> {
    loop {
        match exchange.next().await? {
            Event::Audio(delta) => return Ok(Some(delta.audio)),
            Event::ResponseDone(_) => return Ok(None),
            _ => {}
        }
    }
}

fn encode(mut pcm: Vec<u8>, format: Option<SpeechFormat>) -> Result<(&'static str, Vec<u8>), Error> {
    // With nothing to say, the file is a moment of silence, since few players open an empty one.
    pcm.resize(pcm.len().max(RATE as usize / 5), 0);
    let wav = || ("audio/wav", wav_bytes(&Encoding::Pcm16.decode(&pcm).unwrap_or_default(), RATE));
    let (content_type, codec, container) = match format.unwrap_or(SpeechFormat::Mp3) {
        SpeechFormat::Pcm => return Ok(("audio/pcm", pcm)),
        SpeechFormat::Wav => return Ok(wav()),
        SpeechFormat::Mp3 => ("audio/mpeg", "libmp3lame", "mp3"),
        SpeechFormat::Opus => ("audio/ogg", "libopus", "ogg"),
        SpeechFormat::Aac => ("audio/aac", "aac", "adts"),
        SpeechFormat::Flac => ("audio/flac", "flac", "flac"),
    };
    match compress(&pcm, RATE, codec, container) {
        Ok(file) => Ok((content_type, file)),
        Err(FfmpegError::Missing) if format.is_none() => Ok(wav()),
        Err(cause) => {
            let message = format!("this server cannot write {content_type}, because {cause}; ask for wav or pcm");
            Err(Error::new(Code::UnsupportedAudioFormat, message).at("response_format"))
        }
    }
}
