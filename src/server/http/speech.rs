//! `POST /v1/audio/speech`

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, Read};

use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc;

use super::exchange::Exchange;
use super::{convert, data, event_stream, read_json};
use crate::media::{Encoding, FfmpegError, Pipe, compress, wav_bytes};
use crate::protocol::{Code, Command, Error, Event, Message, Speech, SpeechFormat, Usage};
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
    let Speech { text, settings, format, as_events } = read_json(&request, payload, &state, Message::speech).await?;
    if state.warm()?.sessions.engine.capabilities().voices.is_empty() {
        return Err(Error::new(Code::Unsupported, "this server has no voice").into());
    }
    let exchange = Exchange::open(&state, tenant, line, settings).await?;
    exchange.ask(Command::Say(text)).await;
    let mut sound = Sound { exchange, has_begun: false, usage: None };
    if as_events {
        // Events name no content type, so the default cannot depend on whether there is an ffmpeg.
        return stream_events(sound, format.unwrap_or(SpeechFormat::Mp3), &request, &state).await;
    }
    // Until the first sound, a failure can still have its own status.
    let mut pcm = sound.next().await?.unwrap_or_default();
    if format == Some(SpeechFormat::Pcm) {
        sound.exchange.watch(&request, &state);
        let rest = stream::try_unfold(sound, async |mut sound| {
            Ok::<_, Refusal>(sound.next().await?.map(|pcm| (Bytes::from(pcm), sound)))
        });
        return Ok(HttpResponse::Ok().content_type("audio/pcm").streaming(stream::iter([Ok(pcm.into())]).chain(rest)));
    }
    while let Some(more) = sound.next().await? {
        pcm.extend(more);
        if pcm.len() / 2 > MAX_FILE_SECONDS * RATE as usize {
            let message = format!("a file may hold {MAX_FILE_SECONDS} s of speech; ask for less, or for pcm");
            return Err(Error::new(Code::InputBackpressure, message).at("input").into());
        }
    }
    let _line = sound.exchange.end();
    let (content_type, file) = convert(move || whole_file(&pcm, format)).await??;
    Ok(HttpResponse::Ok().content_type(content_type).body(file))
}

fn whole_file(pcm: &[u8], format: Option<SpeechFormat>) -> Result<(&'static str, Vec<u8>), Error> {
    let wav = || ("audio/wav", wav_bytes(&Encoding::Pcm16.decode(pcm).unwrap_or_default(), RATE));
    let Some(compression) = Compression::of(format.unwrap_or(SpeechFormat::Mp3)) else { return Ok(wav()) };
    match compress(pcm.into(), RATE, compression.codec, compression.container) {
        Ok(file) => Ok((compression.content_type, file)),
        Err(FfmpegError::Missing) if format.is_none() => Ok(wav()),
        Err(cause) => Err(compression.failure(&cause)),
    }
}

/// Sends a file in pieces, as its sound is made.
async fn stream_events(
    mut sound: Sound,
    format: SpeechFormat,
    request: &HttpRequest,
    state: &State,
) -> Result<HttpResponse, Refusal> {
    async fn next(sound: &mut Sound, encoder: &mut Option<Encoder>) -> Result<Option<Vec<u8>>, Error> {
        match encoder {
            Some(encoder) => encoder.next(sound).await,
            None => sound.next().await,
        }
    }
    let delta = |piece: Vec<u8>| data(&json!({"type": "speech.audio.delta", "audio": STANDARD.encode(piece)}));
    let mut encoder = Compression::of(format).map(Encoder::start).transpose()?;
    let mut first = if format == SpeechFormat::Wav { endless_wav_header() } else { Vec::new() };
    first.extend(next(&mut sound, &mut encoder).await?.unwrap_or_default());
    sound.exchange.watch(request, state);
    let rest = stream::unfold(Some((sound, encoder)), move |open| async move {
        let (mut sound, mut encoder) = open?;
        let last = match next(&mut sound, &mut encoder).await {
            Ok(Some(piece)) => return Some((delta(piece), Some((sound, encoder)))),
            Ok(None) => {
                let Usage { input_tokens: input, output_tokens: output, .. } = sound.usage.unwrap_or_default();
                let usage = json!({"input_tokens": input, "output_tokens": output, "total_tokens": input + output});
                json!({"type": "speech.audio.done", "usage": usage})
            }
            Err(error) => Refusal::from(error).body(),
        };
        Some((data(&last), None))
    });
    let events = stream::iter([delta(first)]).chain(rest);
    Ok(event_stream().streaming(events.map(|text| Ok::<_, Infallible>(Bytes::from(text)))))
}

/// Readers take the largest lengths to mean that the samples go on to the end.
fn endless_wav_header() -> Vec<u8> {
    let mut header = wav_bytes(&[], RATE);
    for length_at in [4, header.len() - 4] {
        header[length_at..length_at + 4].fill(u8::MAX);
    }
    header
}

/// The speech, as pieces of 16-bit PCM.
struct Sound {
    exchange: Exchange,
    has_begun: bool,
    /// Once it has ended.
    usage: Option<Usage>,
}

impl Sound {
    /// Loses nothing if it is cancelled.
    async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        while self.usage.is_none() {
            match self.exchange.next().await? {
                Event::Audio(delta) => {
                    self.has_begun = true;
                    return Ok(Some(delta.audio));
                }
                Event::ResponseDone(response) => self.usage = Some(response.usage),
                _ => {}
            }
        }
        // With nothing to say there is a moment of silence, since few players open an empty file.
        let has_begun = std::mem::replace(&mut self.has_begun, true);
        Ok((!has_begun).then(|| vec![0; RATE as usize / 5]))
    }
}

/// A format that ffmpeg writes.
#[derive(Clone, Copy)]
struct Compression {
    content_type: &'static str,
    codec: &'static str,
    container: &'static str,
}

impl Compression {
    fn of(format: SpeechFormat) -> Option<Self> {
        let (content_type, codec, container) = match format {
            SpeechFormat::Pcm | SpeechFormat::Wav => return None,
            SpeechFormat::Mp3 => ("audio/mpeg", "libmp3lame", "mp3"),
            SpeechFormat::Opus => ("audio/ogg", "libopus", "ogg"),
            SpeechFormat::Aac => ("audio/aac", "aac", "adts"),
            SpeechFormat::Flac => ("audio/flac", "flac", "flac"),
        };
        Some(Self { content_type, codec, container })
    }

    fn failure(self, cause: &FfmpegError) -> Error {
        let message = format!("this server cannot write {}, because {cause}; ask for wav or pcm", self.content_type);
        Error::new(Code::UnsupportedAudioFormat, message).at("response_format")
    }
}

/// An ffmpeg that compresses sound as it comes. Dropping it closes both pipes, and so ends the program.
struct Encoder {
    compression: Compression,
    /// Until the sound has ended.
    input: Option<mpsc::Sender<Vec<u8>>>,
    output: mpsc::Receiver<Result<Vec<u8>, FfmpegError>>,
}

struct Feed {
    pcm: mpsc::Receiver<Vec<u8>>,
    unread: VecDeque<u8>,
}

impl Read for Feed {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty()
            && let Some(pcm) = self.pcm.blocking_recv()
        {
            self.unread = pcm.into();
        }
        self.unread.read(bytes)
    }
}

impl Encoder {
    fn start(compression: Compression) -> Result<Self, Error> {
        let Compression { codec, container, .. } = compression;
        let ((input, pcm), (pieces, output)) = (mpsc::channel(1), mpsc::channel(1));
        // By default it would fill each of Ogg's pages with a second of sound.
        let options = ["-c:a", codec, "-f", container, "-flush_packets", "1", "-page_duration", "20000"];
        let failed = |cause: io::Error| compression.failure(&cause.into());
        let mut file = Pipe::compress(Feed { pcm, unread: VecDeque::new() }, RATE, &options).map_err(failed)?;
        let deliver = move || {
            let mut buffer = [0; 16 << 10];
            let next = || file.read(&mut buffer).map(|count| (count > 0).then(|| buffer[..count].to_vec())).transpose();
            std::iter::from_fn(next).try_for_each(|piece| pieces.blocking_send(piece.map_err(Into::into)).ok())
        };
        std::thread::Builder::new().name("ffmpeg-output".into()).spawn(deliver).map_err(failed)?;
        Ok(Self { compression, input: Some(input), output })
    }

    async fn next(&mut self, sound: &mut Sound) -> Result<Option<Vec<u8>>, Error> {
        loop {
            let input = self.input.as_ref();
            let feed = async {
                let Some(input) = input else { return std::future::pending().await };
                let Ok(room) = input.reserve().await else { return Ok(false) };
                Ok::<_, Error>(sound.next().await?.map(|pcm| room.send(pcm)).is_some())
            };
            let goes_on = tokio::select! {
                piece = self.output.recv() => {
                    return piece.transpose().map_err(|cause| self.compression.failure(&cause));
                }
                goes_on = feed => goes_on?,
            };
            if !goes_on {
                self.input = None;
            }
        }
    }
}
