//! A response's life: it opens, waits for its transcripts and its turn to speak, streams, and ends exactly once.

use std::collections::VecDeque;
use std::time::Instant;

use super::Dialogue;
use super::looking::Frames;
use crate::engine::{self, Delivery, Job, JobError, JobId, Message, ModelError, Report, Sampling};
use crate::functions::Tools;
use crate::media::{MODEL_RATE, Picture, Resampler};
use crate::protocol::*;
use crate::session::audio::Encoder;
use crate::session::conversation::{Conversation, new_id};
use crate::session::history::{recent, within};
use crate::session::playback::Spoken;
use crate::session::settings::{check, voice};

const MAX_OPEN: usize = 8;
/// The spoken replies that can still be acknowledged or truncated.
const MAX_SPOKEN: usize = 64;

pub struct OpenResponse {
    pub response: Response,
    pub job: Option<JobId>,
    /// The engine's results that have not been sent on yet.
    pub reports: VecDeque<Report>,
    /// What it answers, if that is not the conversation.
    pub input: Option<Conversation>,
    pub frames: Frames,
    /// The frames to tell a video chat's client of, once they have been seen.
    pub consumed: Option<Vec<(Picture, FrameRecord)>>,
    /// Its words, if the thinker is not to write them.
    pub script: Option<String>,
    pub follows_commit: bool,
    /// The server opened it by itself, and no client has asked for it since.
    is_unasked: bool,
    instructions: Option<String>,
    tools: Tools,
    /// It waits for the transcripts of the jobs up to this one.
    last_input: JobId,
    asked: Instant,
    text: String,
    sound: Option<Sound>,
}

struct Sound {
    delivery: Delivery,
    encoder: Encoder,
    /// To the rate that echo is recognised at.
    monitor: Option<Resampler>,
}

impl OpenResponse {
    /// Whether the caller can talk over it.
    pub fn holds_floor(&self) -> bool {
        self.sound.is_some() || !self.response.out_of_band
    }
}

/// What to tell the client of a job that gave no result.
pub fn failure(report: Report) -> Option<Error> {
    match report {
        Report::Failed(error) => {
            let code = match error {
                JobError::TimedOut(_) | JobError::Model(ModelError::CacheFull(_)) => Code::ServerFull,
                JobError::Model(ModelError::TooLong(_)) => Code::PromptTooLong,
                _ => Code::Engine,
            };
            Some(Error::new(code, error.to_string()))
        }
        Report::Busy(full) => Some(Error::new(Code::ServerFull, full.to_string())),
        _ => None,
    }
}

impl Dialogue {
    pub(super) fn has_open_reply(&self) -> bool {
        self.replies.iter().any(|reply| !reply.response.out_of_band)
    }

    pub(super) fn create_response(&mut self, options: ResponseOptions) -> Result<(), Error> {
        if self.settings.conduct.response_needs_input && !self.commits.is_unanswered && !self.has_open_reply() {
            return match self.settings.mode {
                Mode::Native => Ok(()),
                _ => Err(Error::new(
                    Code::ResponseWithoutInput,
                    "there is nothing new to answer; commit some input first",
                )),
            };
        }
        // A client that asks for the reply which its turn has just started gets that one.
        let is_the_same = options == ResponseOptions::default() && !self.commits.is_unanswered;
        if is_the_same && self.replies.iter_mut().any(|reply| std::mem::take(&mut reply.is_unasked)) {
            return Ok(());
        }
        // No client can foresee a remark, so its request waits for that to end.
        if options == ResponseOptions::default() && self.replies.iter().any(|reply| reply.script.is_some()) {
            self.commits.owed = Some(self.now);
            return Ok(());
        }
        self.open_reply(options, self.now, None).map(drop)
    }

    /// A `remark` is said as it stands, and answers nothing.
    pub(super) fn open_reply(
        &mut self,
        options: ResponseOptions,
        asked: Instant,
        remark: Option<String>,
    ) -> Result<&mut OpenResponse, Error> {
        let ResponseOptions {
            out_of_band,
            input,
            instructions,
            modality,
            output_format,
            voice: voice_name,
            speed,
            temperature,
            max_tokens,
            tools,
            metadata,
        } = options;
        if self.settings.mode == Mode::Transcription || self.capabilities.thinker_model.is_none() {
            return Err(Error::new(Code::Unsupported, "this session only transcribes, and cannot respond"));
        }
        if (!out_of_band && self.has_open_reply()) || self.replies.len() >= MAX_OPEN {
            let message = format!("the conversation already has an active response, {}", self.replies[0].response.id);
            return Err(Error::new(Code::ResponseAlreadyActive, message));
        }
        let mut settings = self.settings.patched(SettingsPatch {
            instructions: instructions.map(Some),
            modality,
            voice: voice_name.map(Some),
            speed,
            temperature: temperature.map(Some),
            max_tokens,
            tools,
            ..SettingsPatch::default()
        });
        settings.output_format = output_format.unwrap_or(settings.output_format);
        check(&settings, &self.capabilities)?;
        let sound = self.sound_for(&settings)?;
        let input = input.map(|items| self.gather_input(items)).transpose()?;

        let id = new_id("resp");
        let (kind, status) = (ItemKind::Message(Role::Assistant), ItemStatus::InProgress);
        let item = Item { id: format!("item_{id}"), kind, status, content: Vec::new() };
        let mut previous_item_id = None;
        if remark.is_some() && (self.commits.owed.is_some() || !self.transcribing.is_empty()) {
            previous_item_id = self.conversation.insert_before_question(item.clone());
        } else if !out_of_band {
            previous_item_id = self.conversation.push(item.clone());
        }
        if !out_of_band && remark.is_none() {
            self.commits.is_unanswered = false;
            self.forgive();
        }
        let frames =
            if input.is_none() && remark.is_none() { self.frames_for_reply() } else { Frames::Chosen(Vec::new()) };
        let response = Response {
            id,
            status: ResponseStatus::InProgress,
            item,
            previous_item_id,
            has_message: remark.is_some() || settings.tools.offered().is_empty(),
            calls: Vec::new(),
            out_of_band,
            modality: if sound.is_some() { Modality::Audio } else { Modality::Text },
            output_format: settings.output_format,
            voice: self.voice_name(&settings),
            temperature: settings.temperature,
            max_tokens: settings.max_tokens,
            metadata,
            usage: Usage::default(),
            playback: Playback::default(),
            latency: Latency::default(),
            frames: FrameCounts::default(),
        };
        self.emit(Event::ResponseOpened(response.clone().into()));
        let (instructions, last_input) = (settings.instructions, self.jobs.latest());
        let reply = OpenResponse {
            response,
            job: None,
            reports: VecDeque::new(),
            input,
            frames,
            consumed: None,
            script: remark,
            follows_commit: true,
            is_unasked: false,
            instructions,
            tools: settings.tools,
            last_input,
            asked,
            text: String::new(),
            sound,
        };
        if let Some(sound) = &reply.sound {
            self.spoken.push_back(Spoken::new(
                reply.response.ids(),
                self.capabilities.voices[sound.delivery.voice].sample_rate,
            ));
            self.spoken.drain(..self.spoken.len().saturating_sub(MAX_SPOKEN));
        }
        let index = self.replies.len();
        self.replies.push(reply);
        Ok(&mut self.replies[index])
    }

    /// A server with no voice answers in text.
    pub(super) fn delivery(&self, settings: &Settings) -> Result<Option<Delivery>, Error> {
        let speaks = settings.modality != Modality::Text && !self.capabilities.voices.is_empty();
        speaks.then(|| Ok(Delivery { voice: voice(settings, &self.capabilities)?, speed: settings.speed })).transpose()
    }

    fn sound_for(&self, settings: &Settings) -> Result<Option<Sound>, Error> {
        let Some(delivery) = self.delivery(settings)? else { return Ok(None) };
        let rate = self.capabilities.voices[delivery.voice].sample_rate;
        let encoder = Encoder::new(rate, settings.output_format)?;
        Ok(Some(Sound { delivery, encoder, monitor: Resampler::new(rate, MODEL_RATE).ok() }))
    }

    /// The messages of the conversation up to the item `before`. A video chat keeps all that the context holds.
    pub(super) fn history(&self, instructions: Option<&str>, before: Option<&str>) -> Vec<Message> {
        let instructions = instructions.or(self.settings.instructions.as_deref()).unwrap_or(&self.config.instructions);
        let messages = self.conversation.messages(instructions, before, &self.vision.embeddings);
        let is_spoken = self.settings.chat.is_none() && matches!(self.delivery(&self.settings), Ok(Some(_)));
        let spoken = Some(self.config.spoken_history_tokens as usize).filter(|limit| is_spoken && *limit > 0);
        // Only a remote thinker can count its own tokens, so much of its context is left spare.
        match (self.capabilities.remote_context, spoken) {
            (Some(context), _) => within(recent(messages, spoken.unwrap_or(context).min(context / 2)), context / 4 * 3),
            (None, Some(limit)) => recent(messages, limit),
            (None, None) => messages,
        }
    }

    pub(super) fn advance_replies(&mut self) {
        let mut index = 0;
        while index < self.replies.len() {
            self.start_reply(index);
            index += usize::from(self.stream_reply(index));
        }
        let is_free = !self.has_open_reply() && self.transcribing.is_empty();
        let may_answer = is_free && !self.caller_may_be_speaking() && !self.must_listen();
        if let Some(since) = self.commits.owed.take_if(|_| may_answer) {
            match self.open_reply(ResponseOptions::default(), since, None) {
                Ok(reply) => {
                    reply.is_unasked = true;
                    self.start_reply(self.replies.len() - 1);
                    self.stream_reply(self.replies.len() - 1);
                }
                // A server that only transcribes owes nothing.
                Err(error) if error.code == Code::Unsupported => {}
                Err(error) => self.emit(Event::Error(error)),
            }
        }
    }

    fn start_reply(&mut self, index: usize) {
        let reply = &self.replies[index];
        let awaits_words =
            reply.script.is_none() && self.transcribing.iter().any(|transcribing| transcribing.job <= reply.last_input);
        let awaits_floor = reply.sound.is_some() && self.replies[..index].iter().any(|earlier| earlier.sound.is_some());
        if reply.job.is_some() || awaits_words || awaits_floor {
            return;
        }
        let (instructions, item_id) = (reply.instructions.clone(), reply.response.item.id.clone());
        let delivery = reply.sound.as_ref().map(|sound| sound.delivery);
        let (job, reports) = match self.script_for(index) {
            Some(script) => (self.jobs.submit(Job::Say(script, delivery)), VecDeque::new()),
            None if self.awaits_embeddings(index) => return,
            None => {
                let mut messages = match &self.replies[index].input {
                    Some(input) => input.messages(
                        instructions.as_ref().unwrap_or(&self.config.instructions),
                        None,
                        &self.vision.embeddings,
                    ),
                    // A turn that the server answers by itself has left the last reply playing, or has stopped it.
                    None => self.once_played(self.replies[index].is_unasked, |dialogue| {
                        dialogue.history(instructions.as_deref(), Some(&item_id))
                    }),
                };
                let OpenResponse { response, input, frames, tools, .. } = &self.replies[index];
                if let Frames::Chosen(frames) = frames {
                    self.show_frames(&mut messages, frames);
                }
                let seed = self.settings.chat.as_ref().and_then(|chat| chat.seed).unwrap_or_else(|| fastrand::u64(..));
                self.submit_reply(engine::Completion {
                    messages,
                    tools: tools.clone(),
                    sampling: Sampling { temperature: response.temperature.unwrap_or(0.0), seed },
                    max_tokens: response.max_tokens.unwrap_or(self.config.max_reply_tokens.get() as usize),
                    delivery,
                    aside: response.out_of_band || input.is_some(),
                })
            }
        };
        self.report_frames(index);
        self.vision.feed.onset.take_if(|_| self.audio.item_id.is_none());
        let reply = &mut self.replies[index];
        reply.response.latency.heard = Some(self.now - reply.asked);
        (reply.job, reply.reports, reply.input, reply.frames) = (Some(job), reports, None, Frames::Chosen(Vec::new()));
    }

    /// Sends on what the engine has made, and says whether the reply is still open.
    fn stream_reply(&mut self, index: usize) -> bool {
        // It does not start over someone who may be taking the turn back.
        let reply = &self.replies[index];
        if reply.sound.is_some()
            && reply.text.is_empty()
            && self.caller_may_be_speaking()
            && self.audio.turns.is_doubtful()
        {
            return true;
        }
        while let Some(report) = self.replies[index].reports.pop_front() {
            match report {
                Report::Text(text) => self.send_text(index, text),
                Report::Clause(clause) => {
                    let id = &self.replies[index].response.id;
                    self.spoken
                        .iter_mut()
                        .filter(|spoken| spoken.ids.response_id == *id)
                        .for_each(|s| s.add_clause(&clause));
                    self.send_text(index, clause.text);
                }
                Report::Audio(samples) => self.send_audio(index, Some(&samples)),
                Report::Call(piece) => self.send_call(index, piece),
                Report::Finished(ending) => {
                    self.send_audio(index, None);
                    let response = &mut self.replies[index].response;
                    let own = self.spoken.iter_mut().filter(|spoken| spoken.ids.response_id == response.id);
                    own.filter(|_| ending.is_untimed).for_each(Spoken::spread_words);
                    let engine::Usage { input_tokens, cached_tokens, output_tokens } = ending.usage;
                    response.usage = Usage { input_tokens, cached_tokens, output_tokens };
                    let Latency { heard, first_token, first_text, .. } = &mut response.latency;
                    // A speculation's clock started before the turn's.
                    let by_engine = heard.zip(ending.first_token).map(|(heard, token)| heard + token);
                    *first_token = by_engine.map(|token| token.min(first_text.unwrap_or(token)));
                    self.end_reply(
                        index,
                        if ending.out_of_tokens { ResponseStatus::OutOfTokens } else { ResponseStatus::Completed },
                    );
                    return false;
                }
                report => {
                    let Some(error) = failure(report) else { continue };
                    self.end_reply(index, ResponseStatus::Failed(error));
                    return false;
                }
            }
        }
        true
    }

    fn send_text(&mut self, index: usize, delta: String) {
        self.open_message(index);
        let reply = &mut self.replies[index];
        reply.text += &delta;
        reply.response.latency.first_text.get_or_insert(self.now - reply.asked);
        let event = Event::Text { response: reply.response.ids(), modality: reply.response.modality, delta };
        self.emit(event);
    }

    /// `None` sends the last few samples.
    fn send_audio(&mut self, index: usize, samples: Option<&[f32]>) {
        let earliest = self.playback_end().map_or(self.now, |end| end.max(self.now));
        let reply = &mut self.replies[index];
        let ids = reply.response.ids();
        let spoken = self.spoken.iter_mut().rfind(|spoken| spoken.ids == ids);
        let (Some(sound), Some(spoken)) = (&mut reply.sound, spoken) else { return };
        let mut marks = Vec::new();
        if let Some(samples) = samples {
            marks = spoken.add_audio(samples.len(), earliest);
            let mut played = Vec::new();
            sound.monitor.iter_mut().for_each(|monitor| monitor.push(samples, &mut played));
            self.audio.echo.play(&played, self.audio.position());
        }
        let audio = sound.encoder.encode(samples);
        if !audio.is_empty() {
            let latency = &mut reply.response.latency;
            let first = latency.first_audio.is_none();
            latency.first_audio.get_or_insert(self.now - reply.asked);
            let (codec, rate, playback) = (sound.encoder.codec, sound.encoder.rate, spoken.cursor());
            let delta = AudioDelta { response: ids, audio, codec, rate, first, playback, marks, latency: *latency };
            self.emit(Event::Audio(delta));
        }
    }

    /// The one way that a response ends.
    pub(super) fn end_reply(&mut self, index: usize, status: ResponseStatus) {
        self.open_message(index);
        let OpenResponse { mut response, job, text, follows_commit, script, .. } = self.replies.remove(index);
        // A remark that the caller talked over before its first word is still due.
        if let Some(remark) =
            script.filter(|_| text.is_empty() && status == ResponseStatus::Cancelled(CancelReason::TurnDetected))
        {
            self.watch.remarks.push_front(remark);
        }
        job.into_iter().for_each(|job| self.jobs.cancel(job));
        let is_whole = matches!(status, ResponseStatus::Completed | ResponseStatus::OutOfTokens);
        response.item.status =
            if status == ResponseStatus::Completed { ItemStatus::Completed } else { ItemStatus::Incomplete };
        response.item.content =
            vec![match self.spoken.iter_mut().rfind(|spoken| spoken.ids.response_id == response.id) {
                Some(spoken) => {
                    (spoken.is_whole, response.playback) = (is_whole, spoken.cursor());
                    Part::Audio { transcript: Some(text), duration_ms: spoken.sent_ms() }
                }
                None => Part::Text(text),
            }];
        if let Some(item) = self.conversation.get_mut(&response.item.id) {
            item.clone_from(&response.item);
        }
        if !response.out_of_band {
            self.commits.quiet_since = Some(self.now);
        }
        if self.settings.chat.is_some() && !is_whole {
            self.conversation.withdraw_question(Some(&response.item.id));
        }
        (response.frames, response.status) = (self.vision.feed.counts, status);
        self.file_calls(&response);
        self.record_what_was_heard();
        self.conversation.trim(&self.config);
        if let Some(commit) = &mut self.commits.open {
            commit.is_answered |= follows_commit && !matches!(response.status, ResponseStatus::Cancelled(_));
        }
        self.emit(Event::ResponseDone(response.into()));
    }
}
