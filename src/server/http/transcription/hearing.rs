//! Takes a recording through the engine a few pieces at a time, so that its length costs no memory but for its words.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Recipient;
use actix_web::web;
use tokio::sync::mpsc;

use super::options::{Format, Options};
use super::segments::Word;
use crate::engine::{
    Full, Inbox, Job, JobError, JobId, Progress, Report, SessionHandle, TimedWord, Transcript, Utterance,
};
use crate::media::{FRAME, MODEL_RATE, MediaError, Spool, Upload};
use crate::models::segments::{SECOND, next_segment};
use crate::models::vad::Vad;
use crate::protocol::{Code, Error};
use crate::server::State;
use crate::server::http::convert;
use crate::session::{failure, has_words, is_sentence};
use crate::text::is_unspaced;

const PIECE_S: usize = 30;
/// Enough to fill a batch on a CPU.
const MAX_PIECES: usize = 4;
const RETRY: Duration = Duration::from_millis(50);
const SAMPLES_PER_MS: usize = SECOND / 1000;

/// Dropping it stops the work.
pub struct Hearing {
    state: web::Data<State>,
    session: SessionHandle,
    inbox: (Recipient<Progress>, mpsc::Receiver<(Instant, Progress)>),
    /// Until its last piece has been cut.
    upload: Option<Upload>,
    /// The samples that have been cut.
    length: usize,
    /// For the next piece.
    hints: Utterance,
    weighs_speech: bool,
    pieces: VecDeque<Piece>,
    jobs: u64,
    /// The pieces that the engine has transcribed.
    done: usize,
    heard: Heard,
}

struct Piece {
    job: JobId,
    /// [`Hearing::done`] when it was submitted.
    done_before: usize,
    start: usize,
    utterance: Utterance,
    transcript: Option<Transcript>,
}

#[derive(Default)]
pub struct Heard {
    pub text: String,
    /// If times were asked for. Their texts add up to `text`.
    pub words: Vec<Word>,
    /// In the order that they were first spoken.
    pub languages: Vec<String>,
    pub seconds: f64,
}

impl Hearing {
    pub async fn open(
        file: Spool,
        options: &Options,
        session: SessionHandle,
        state: web::Data<State>,
    ) -> Result<Self, Error> {
        let max_seconds = state.max_upload_s;
        let upload = convert(move || Upload::open(&file, MODEL_RATE, max_seconds)).await?.map_err(unreadable)?;
        Ok(Self {
            state,
            session,
            inbox: Inbox::open(),
            upload: Some(upload),
            length: 0,
            hints: options.utterance.clone(),
            weighs_speech: matches!(options.format, Format::Verbose { .. }),
            pieces: VecDeque::new(),
            jobs: 0,
            done: 0,
            heard: Heard::default(),
        })
    }

    /// The text that the next piece adds, which may be empty. `None` after the last.
    pub async fn next(&mut self) -> Result<Option<String>, Error> {
        let state = self.state.clone();
        let closed = || Error::new(Code::ServerFull, Full::Closed.to_string());
        let work = async {
            loop {
                // Pieces go one at a time until there is a language for the rest to follow.
                let is_settled = self.hints.language.is_some() || self.hints.likely_language.is_some();
                if self.pieces.front().is_some_and(|piece| piece.transcript.is_some())
                    && let Some(Piece { start, utterance, transcript: Some(transcript), .. }) = self.pieces.pop_front()
                {
                    return self.add(start, utterance.samples, transcript).await.map(Some);
                } else if self.pieces.len() < if is_settled { MAX_PIECES } else { 1 }
                    && let Some(upload) = self.upload.take()
                {
                    self.cut(upload).await?;
                } else if self.pieces.is_empty() {
                    return Ok(None);
                } else {
                    let (_, progress) = self.inbox.1.recv().await.ok_or_else(closed)?;
                    self.handle(progress).await?;
                }
            }
        };
        tokio::select! {
            next = work => next,
            () = state.drained() => Err(closed()),
        }
    }

    /// Gives up its place in the engine.
    pub fn end(self) -> Heard {
        Heard { seconds: self.length as f64 / f64::from(MODEL_RATE), ..self.heard }
    }

    async fn cut(&mut self, mut upload: Upload) -> Result<(), Error> {
        let cutting = convert(move || {
            let ahead = upload.peek(PIECE_S * SECOND)?;
            let count = next_segment(ahead, 0, PIECE_S).end;
            let goes_on = count < ahead.len();
            let samples: Arc<[f32]> = upload.take(count).collect();
            Ok((samples, goes_on.then_some(upload)))
        });
        let samples;
        (samples, self.upload) = cutting.await?.map_err(unreadable)?;
        let (start, utterance) = (self.length, Utterance { samples, ..self.hints.clone() });
        self.length += utterance.samples.len();
        let job = self.new_job();
        self.pieces.push_back(Piece { job, done_before: self.done, start, utterance, transcript: None });
        self.submit(self.pieces.len() - 1);
        Ok(())
    }

    fn new_job(&mut self) -> JobId {
        self.jobs += 1;
        JobId(self.jobs)
    }

    fn submit(&self, index: usize) {
        let Piece { job, utterance, .. } = &self.pieces[index];
        self.session.submit(*job, Job::Upload(utterance.clone()), self.inbox.0.clone());
    }

    async fn handle(&mut self, Progress { job, report }: Progress) -> Result<(), Error> {
        let Some(index) = self.pieces.iter().position(|piece| piece.job == job) else { return Ok(()) };
        match report {
            Report::Heard(transcript) => (self.pieces[index].transcript, self.done) = (Some(transcript), self.done + 1),
            Report::Refused(_) => {
                tokio::time::sleep(RETRY).await;
                self.submit(index);
            }
            // It was waiting for this recording's other pieces too.
            Report::Failed(JobError::TimedOut(_)) if self.pieces[index].done_before < self.done => {
                (self.pieces[index].job, self.pieces[index].done_before) = (self.new_job(), self.done);
                self.submit(index);
            }
            report => failure(report).map_or(Ok(()), Err)?,
        }
        Ok(())
    }

    async fn add(&mut self, start: usize, samples: Arc<[f32]>, transcript: Transcript) -> Result<String, Error> {
        let Transcript { text, language, words, .. } = transcript;
        if !has_words(&text) {
            return Ok(String::new());
        }
        if is_sentence(&text) {
            // A recording keeps to one language, unless the client has named several.
            let is_held = self.hints.language.is_none() && self.hints.languages.len() < 2 && !language.is_empty();
            self.hints.language = if is_held { Some(language.clone()) } else { self.hints.language.take() };
            self.hints.likely_language = Some(language.clone());
        }
        if !language.is_empty() && !self.heard.languages.contains(&language) {
            self.heard.languages.push(language);
        }
        let is_joined =
            self.heard.text.is_empty() || (self.heard.text.ends_with(is_unspaced) && text.starts_with(is_unspaced));
        let space = if is_joined { "" } else { " " };
        let scores = if self.weighs_speech { convert(move || speech_scores(&samples)).await? } else { Vec::new() };
        let piece_ms = (start / SAMPLES_PER_MS) as u64;
        for (index, TimedWord { text, start_ms, end_ms, tokens, log_prob }) in words.into_iter().enumerate() {
            let [first, last] = [start_ms, end_ms].map(|ms| ms as usize * SAMPLES_PER_MS / FRAME);
            self.heard.words.push(Word {
                text: if index == 0 { format!("{space}{}", text.trim_start()) } else { text },
                start_ms: piece_ms + u64::from(start_ms),
                end_ms: piece_ms + u64::from(end_ms),
                piece_ms,
                tokens,
                log_prob,
                speech: scores.iter().take(last + 1).skip(first).copied().fold(0.0, f32::max),
            });
        }
        let added = format!("{space}{text}");
        self.heard.text += &added;
        Ok(added)
    }
}

fn speech_scores(samples: &[f32]) -> Vec<f32> {
    let mut vad = Vad::new();
    samples.as_chunks().0.iter().map(|frame| vad.score(frame)).collect()
}

fn unreadable(cause: MediaError) -> Error {
    match cause {
        MediaError::TooLong(limit) => {
            let message = format!("the recording is longer than the limit of {limit} s (server.max_upload_s)");
            Error::new(Code::InputBackpressure, message)
        }
        cause => Error::new(Code::BadAudio, cause.to_string()),
    }
    .at("file")
}
