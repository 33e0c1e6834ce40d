//! One response, from its opening to its end: what it is to be shown, and what it has sent.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use super::script::Script;
use crate::engine::{self, CallPiece, Completion, Delivery, Ending, Job, JobId, Report, Sampling, Transcript};
use crate::functions::{Call, Tools};
use crate::media::{MODEL_RATE, Picture, Resampler};
use crate::protocol::*;
use crate::session::audio::check_rate;
use crate::session::conversation::{Conversation, new_id};
use crate::session::dialogue::context::Context;
use crate::session::dialogue::language::{follow_caller, follow_writing};
use crate::session::dialogue::prompt::Prompt;
use crate::session::dialogue::vision::{Frames, Vision};
use crate::session::jobs::Owner;
use crate::session::output::Pcm;
use crate::session::playback::{PlaybackLog, Spoken};
use crate::session::settings::{check, named_voice};

/// Why a response opens.
pub enum Cause {
    Request,
    /// The server answers by itself a turn that ended at this moment.
    Turn(Instant),
    /// These words are said as they stand, and answer nothing.
    Remark(String),
    /// A full-duplex model has begun a turn, or with no words has written a call.
    Model {
        has_words: bool,
    },
    /// A video chat's query about these frames.
    Query {
        frames: Vec<(Picture, FrameRecord)>,
        reports_frames: bool,
    },
}

/// A response's own options, laid over the session's settings and checked.
pub struct Options {
    settings: Settings,
    delivery: Option<Delivery>,
    sampling: SamplingOptions,
    out_of_band: bool,
    metadata: Option<serde_json::Value>,
}

impl Options {
    pub(super) fn new(cx: &Context, options: ResponseOptions) -> Result<Self, Error> {
        let mut settings = cx.settings.patched(SettingsPatch {
            instructions: options.instructions.map(Some),
            modality: options.modality,
            voice: options.voice.map(Some),
            speed: options.speed,
            temperature: options.temperature.map(Some),
            max_tokens: options.max_tokens,
            tools: options.tools,
            ..SettingsPatch::default()
        });
        settings.output_format = options.output_format.unwrap_or(settings.output_format);
        check(&settings, &cx.capabilities)?;
        let delivery = cx.delivery(&settings)?;
        delivery.map_or(Ok(()), |delivery| check_rate(cx.capabilities.voices[delivery.voice].sample_rate))?;
        Ok(Self {
            settings,
            delivery,
            sampling: options.sampling,
            out_of_band: options.out_of_band,
            metadata: options.metadata,
        })
    }
}

pub struct OpenResponse {
    response: Response,
    instructions: Option<String>,
    tools: Tools,
    sampling: SamplingOptions,
    sound: Option<Sound>,
    has_named_voice: bool,
    /// What it answers, if that is not the conversation.
    input: Option<Conversation>,
    /// It waits for the transcripts of the jobs up to this one.
    last_input: JobId,
    frames: Frames,
    /// The frames to tell a video chat's client of, once they have been seen.
    consumed: Option<Vec<(Picture, FrameRecord)>>,
    remark: Option<String>,
    /// The server opened it by itself, and no client has asked for it since.
    is_unasked: bool,
    /// The session gives it its reports, or the words of its script.
    is_relayed: bool,
    script: Option<Script>,
    follows_commit: bool,
    asked: Instant,
    job: Option<JobId>,
    /// The engine's results that have not been sent on yet.
    reports: VecDeque<Report>,
    text: String,
}

struct Sound {
    delivery: Delivery,
    rate: u32,
    /// To the rate that echo is recognised at.
    monitor: Option<Resampler>,
}

impl Sound {
    fn new(cx: &Context, delivery: Delivery) -> Self {
        let rate = cx.capabilities.voices[delivery.voice].sample_rate;
        Self { delivery, rate, monitor: Resampler::new(rate, MODEL_RATE).ok() }
    }
}

/// What the end of a response means for the rest of the session.
pub struct Ended {
    pub response: Response,
    /// It opened after the client's latest commit, and ran its course.
    pub answers_commit: bool,
    /// A remark that the caller talked over before its first word, which is still due.
    pub unsaid_remark: Option<String>,
}

impl OpenResponse {
    pub fn new(cx: &Context, vision: &Vision, options: Options, input: Option<Conversation>, cause: Cause) -> Self {
        let Options { settings, delivery, sampling, out_of_band, metadata } = options;
        let id = new_id("resp");
        let (kind, status) = (ItemKind::Message(Role::Assistant), ItemStatus::InProgress);
        let response = Response {
            item: Item { id: format!("item_{id}"), kind, status, content: Vec::new() },
            id,
            status: ResponseStatus::InProgress,
            previous_item_id: None,
            has_message: matches!(cause, Cause::Remark(_)) || settings.tools.offered().is_empty(),
            calls: Vec::new(),
            out_of_band,
            modality: if delivery.is_some() { Modality::Audio } else { Modality::Text },
            output_format: settings.output_format,
            voice: cx.voice_name(&settings),
            temperature: settings.temperature,
            max_tokens: settings.max_tokens,
            metadata,
            usage: Usage::default(),
            playback: Playback::default(),
            latency: Latency::default(),
            frames: FrameCounts::default(),
        };
        let mut open = Self {
            response,
            has_named_voice: named_voice(&settings, &cx.capabilities).is_some(),
            instructions: settings.instructions,
            tools: settings.tools,
            sampling,
            sound: delivery.map(|delivery| Sound::new(cx, delivery)),
            frames: if input.is_none() { vision.frames_for_reply(cx.now) } else { Frames::Chosen(Vec::new()) },
            input,
            last_input: cx.jobs.latest(),
            consumed: None,
            remark: None,
            is_unasked: false,
            is_relayed: false,
            script: None,
            follows_commit: true,
            asked: cx.now,
            job: None,
            reports: VecDeque::new(),
            text: String::new(),
        };
        match cause {
            Cause::Request => {}
            Cause::Model { has_words } => {
                (open.is_relayed, open.response.has_message) = (true, open.response.has_message || has_words);
            }
            Cause::Turn(ended) => (open.is_unasked, open.asked) = (true, ended),
            Cause::Remark(words) => (open.remark, open.frames) = (Some(words), Frames::Chosen(Vec::new())),
            Cause::Query { frames, reports_frames } => {
                open.frames = Frames::Chosen(frames.iter().map(|(picture, _)| picture.clone()).collect());
                open.consumed = reports_frames.then_some(frames);
            }
        }
        open
    }

    pub fn announce(&mut self, cx: &mut Context, playback: &mut PlaybackLog, previous_item_id: Option<String>) {
        self.response.previous_item_id = previous_item_id;
        cx.emit(Event::ResponseOpened(self.response.clone().into()));
        if let Some(sound) = &self.sound {
            playback.push(Spoken::new(self.response.ids(), sound.rate));
        }
    }

    /// Its later events name the item before each of its own, which may have been deleted or trimmed meanwhile.
    pub fn relink(&mut self, conversation: &Conversation) {
        let Response { item, previous_item_id, calls, .. } = &mut self.response;
        let links = calls.iter_mut().map(|call| (&call.item_id, &mut call.previous_item_id));
        for (id, previous) in links.chain([(&item.id, previous_item_id)]) {
            if previous.as_ref().is_some_and(|previous| conversation.get(previous).is_none()) {
                *previous = conversation.id_before(id);
            }
        }
    }

    pub fn response(&self) -> &Response {
        &self.response
    }

    pub fn delivery(&self) -> Option<Delivery> {
        self.sound.as_ref().map(|sound| sound.delivery)
    }

    /// Whether the caller can talk over it.
    pub fn holds_floor(&self) -> bool {
        self.sound.is_some() || !self.response.out_of_band
    }

    pub fn remark(&self) -> Option<&str> {
        self.remark.as_deref()
    }

    pub fn answers_conversation(&self) -> bool {
        self.input.is_none() && !self.response.out_of_band
    }

    pub fn job(&self) -> Option<JobId> {
        self.job
    }

    pub fn has_started(&self) -> bool {
        self.job.is_some() || self.is_relayed
    }

    pub fn last_input(&self) -> JobId {
        self.last_input
    }

    pub fn is_unasked(&self) -> bool {
        self.is_unasked
    }

    pub fn has_begun(&self) -> bool {
        !self.text.is_empty()
    }

    /// A client has asked for a reply. Says whether this one, which the server opened by itself, can be it.
    pub fn handle_request(&mut self) -> bool {
        std::mem::take(&mut self.is_unasked)
    }

    pub fn handle_commit(&mut self) {
        self.follows_commit = false;
    }

    pub fn handle_transcript(&mut self, item_id: &str, index: usize, transcript: &Transcript) {
        self.input.iter_mut().for_each(|input| input.set_speech(item_id, index, transcript));
    }

    pub fn handle_report(&mut self, report: Report) {
        self.reports.push_back(report);
    }

    pub fn dictate(&mut self, cx: &Context, playback: &mut PlaybackLog, text: &str, is_last: bool) {
        if self.script.is_none() && !self.has_named_voice {
            self.change_voice(cx, playback, self.delivery().map(|own| follow_writing(cx, text, own)));
        }
        self.script.get_or_insert_default().push(text, is_last);
    }

    pub fn takes_words(&self) -> bool {
        self.script.as_ref().is_none_or(Script::has_room)
    }

    /// A script is said by one job after another, and finishes with the last.
    pub fn poll_report(&mut self, cx: &mut Context) -> Option<Report> {
        let (report, delivery) = (self.reports.pop_front(), self.delivery());
        let is_between_jobs = self.job.is_none() || matches!(report, Some(Report::Finished(_)));
        let Some(script) = self.script.as_mut().filter(|_| is_between_jobs) else { return report };
        self.job = script.take().map(|words| cx.jobs.submit(Owner::Responses, Job::Say(words, delivery)));
        (self.job.is_none() && script.is_complete()).then(|| Report::Finished(Ending::default()))
    }

    pub fn choose_frames(&mut self, vision: &Vision) {
        if let Frames::UpTo(number) = self.frames
            && let Some(chosen) = vision.feed().choose(number)
        {
            self.frames = Frames::Chosen(chosen);
        }
    }

    pub fn is_choosing_frames(&self) -> bool {
        matches!(self.frames, Frames::UpTo(_))
    }

    /// All that it has to see before it can start.
    pub fn pictures(&self, conversation: &Conversation) -> Vec<Picture> {
        let earlier = || conversation.pictures(Some(&self.response.item.id));
        match (&self.input, &self.frames) {
            _ if self.job.is_some() || self.remark.is_some() => Vec::new(),
            (Some(input), _) => input.pictures(None),
            (None, Frames::UpTo(_)) => earlier(),
            (None, Frames::Chosen(frames)) => [&earlier(), &frames[..]].concat(),
        }
    }

    pub fn awaits_embeddings(&self, conversation: &Conversation, vision: &Vision) -> bool {
        let is_unseen = |picture: &Picture| vision.embeddings().get(picture).is_none();
        vision.is_in_use() && (self.is_choosing_frames() || self.pictures(conversation).iter().any(is_unseen))
    }

    pub fn forget(&mut self, picture: &Picture) {
        self.input.iter_mut().for_each(|input| input.forget(picture));
        self.consumed.iter_mut().for_each(|frames| frames.retain(|(other, _)| other != picture));
        if let Frames::Chosen(frames) = &mut self.frames {
            frames.retain(|other| other != picture);
        }
    }

    pub fn completion(&self, cx: &Context, prompt: Prompt, caller_language: Option<&str>) -> Completion {
        let (response, instructions) = (&self.response, self.instructions.as_deref());
        let mut messages = match &self.input {
            Some(input) => {
                let instructions = instructions.unwrap_or(&cx.config.instructions);
                input.messages(instructions, None, &HashMap::new(), prompt.vision.embeddings(), None)
            }
            None => prompt.history(cx, instructions, Some(&response.item.id), None),
        };
        if let Frames::Chosen(frames) = &self.frames {
            prompt.show_frames(cx, &mut messages, frames);
        }
        let SamplingOptions { top_p, seed, presence_penalty, frequency_penalty, repetition_penalty } = self.sampling;
        let (temperature, seed) = (response.temperature, seed.or(cx.settings.chat.as_ref().and_then(|chat| chat.seed)));
        let mut reply = Completion {
            messages,
            tools: self.tools.clone(),
            sampling: Sampling { temperature, top_p, seed, presence_penalty, frequency_penalty, repetition_penalty },
            max_tokens: cx.max_tokens(response.max_tokens),
            delivery: self.delivery(),
            aside: !self.answers_conversation(),
        };
        if !self.has_named_voice && !reply.aside {
            follow_caller(cx, caller_language, &mut reply);
        }
        reply
    }

    /// The caller's language is known only once the response has its transcripts, which may be after it has opened.
    pub fn change_voice(&mut self, cx: &Context, playback: &mut PlaybackLog, delivery: Option<Delivery>) {
        let Some((sound, new)) = self.sound.as_mut().zip(delivery).filter(|(sound, new)| sound.delivery != *new) else {
            return;
        };
        // A client that takes the voice's own rate keeps the one that it knows.
        self.response.output_format.rate.get_or_insert(sound.rate);
        self.response.voice = Some(cx.capabilities.voices[new.voice].name.clone());
        *sound = Sound::new(cx, new);
        playback.of_response_mut(&self.response.id).into_iter().for_each(|spoken| spoken.set_rate(sound.rate));
    }

    /// `reports` are the results that the job has already.
    pub fn start(&mut self, cx: &mut Context, vision: &Vision, job: JobId, reports: VecDeque<Report>) {
        if let Some(frames) = self.consumed.take() {
            let (response_id, selected_ms) = (self.response.id.clone(), vision.clock_ms(cx.now));
            let frames = frames.into_iter().map(|(_, frame)| frame).collect();
            cx.emit(Event::FramesConsumed { response_id, frames, selected_ms });
        }
        self.response.latency.heard = Some(cx.now - self.asked);
        (self.job, self.reports, self.input, self.frames) = (Some(job), reports, None, Frames::Chosen(Vec::new()));
    }

    /// A reply that may call a function has no message until it has words, since it may never have any.
    pub fn open_message(&mut self, cx: &mut Context) {
        if !self.response.has_message && self.response.calls.is_empty() {
            self.response.has_message = true;
            cx.emit(Event::MessageOpened(self.response.clone().into()));
        }
    }

    pub fn send_text(&mut self, cx: &mut Context, delta: String) {
        self.open_message(cx);
        self.text += &delta;
        self.response.latency.first_text.get_or_insert(cx.now - self.asked);
        cx.emit(Event::Text { response: self.response.ids(), modality: self.response.modality, delta });
    }

    /// `None` ends the sound. Gives the samples at the rate that echo is recognised at.
    pub fn send_audio(
        &mut self,
        cx: &mut Context,
        playback: &mut PlaybackLog,
        samples: Option<Vec<f32>>,
    ) -> Option<Vec<f32>> {
        let earliest = playback.end().map_or(cx.now, |end| end.max(cx.now));
        let (sound, spoken) = self.sound.as_mut().zip(playback.of_response_mut(&self.response.id))?;
        let (mut marks, mut monitored) = (Vec::new(), Vec::new());
        if let Some(samples) = &samples {
            marks = spoken.add_audio(samples.len(), earliest);
            sound.monitor.iter_mut().for_each(|monitor| monitor.push(samples, &mut monitored));
            if !samples.is_empty() {
                self.response.latency.first_audio.get_or_insert(cx.now - self.asked);
            }
        }
        let Response { output_format: format, latency, .. } = self.response;
        let (response, playback, is_end) = (self.response.ids(), spoken.cursor(), samples.is_none());
        cx.emit(Pcm { response, samples, rate: sound.rate, format, playback, marks, latency });
        (!is_end).then_some(monitored)
    }

    pub fn send_call(
        &mut self,
        cx: &mut Context,
        conversation: &mut Conversation,
        playback: &mut PlaybackLog,
        piece: CallPiece,
    ) {
        let response = &mut self.response;
        match (piece, response.calls.last_mut()) {
            (CallPiece::Arguments(delta), Some(last)) if !delta.is_empty() => {
                last.call.arguments += &delta;
                cx.emit(Event::CallArguments { response_id: response.id.clone(), call: last.ids(), delta });
            }
            (CallPiece::Extra(extra), Some(last)) => last.call.extra = Some(extra.into()),
            (CallPiece::Arguments(_) | CallPiece::Extra(_), _) => {}
            (CallPiece::Name(name), last) => {
                let before = last.map_or(&response.item.id, |last| &last.item_id).clone();
                let (item_id, id) = (new_id("item"), format!("call_{:024x}", fastrand::u128(..1 << 96)));
                let output_index = usize::from(response.has_message) + response.calls.len();
                let call = Call { id, name, arguments: String::new(), extra: None };
                let mut call = CallItem { item_id, previous_item_id: None, output_index, call };
                let is_first_item = output_index == 0;
                if !response.out_of_band {
                    call.previous_item_id = conversation.put(call.item(ItemStatus::InProgress), &before, is_first_item);
                }
                if is_first_item {
                    playback.remove(&response.id);
                }
                response.calls.push(call);
                cx.emit(Event::CallOpened(response.clone().into()));
            }
        }
    }

    /// The engine has finished it. Gives the status to end it with.
    pub fn finish(&mut self, cx: &mut Context, playback: &mut PlaybackLog, ending: Ending) -> ResponseStatus {
        self.send_audio(cx, playback, None);
        if let Some(spoken) = playback.of_response_mut(&self.response.id).filter(|_| ending.is_untimed) {
            spoken.spread_words();
        }
        let engine::Usage { input_tokens, cached_tokens, output_tokens } = ending.usage;
        self.response.usage = Usage { input_tokens, cached_tokens, output_tokens };
        let Latency { heard, first_token, first_text, .. } = &mut self.response.latency;
        // A speculation's clock started before the turn's.
        let by_engine = heard.zip(ending.first_token).map(|(heard, token)| heard + token);
        *first_token = by_engine.map(|token| token.min(first_text.unwrap_or(token)));
        match ending {
            Ending { is_filtered: true, .. } => ResponseStatus::Filtered,
            Ending { out_of_tokens: true, .. } => ResponseStatus::OutOfTokens,
            _ => ResponseStatus::Completed,
        }
    }

    pub fn end(mut self, cx: &mut Context, playback: &mut PlaybackLog, status: ResponseStatus) -> Ended {
        self.open_message(cx);
        let Self { mut response, job, text, follows_commit, remark, .. } = self;
        job.into_iter().for_each(|job| cx.jobs.cancel(job));
        let was_talked_over = text.is_empty() && status == ResponseStatus::Cancelled(CancelReason::TurnDetected);
        let answers_commit = follows_commit && !matches!(status, ResponseStatus::Cancelled(_));
        response.item.status =
            if status == ResponseStatus::Completed { ItemStatus::Completed } else { ItemStatus::Incomplete };
        response.status = status;
        response.item.content = vec![match playback.of_response_mut(&response.id) {
            Some(spoken) => {
                (spoken.is_whole, response.playback) = (is_whole(&response), spoken.cursor());
                Part::Audio { transcript: Some(text), duration_ms: spoken.sent_ms() }
            }
            None => Part::Text(text),
        }];
        Ended { response, answers_commit, unsaid_remark: remark.filter(|_| was_talked_over) }
    }
}

/// Whether all that the thinker wrote has been sent.
pub fn is_whole(response: &Response) -> bool {
    matches!(response.status, ResponseStatus::Completed | ResponseStatus::OutOfTokens | ResponseStatus::Filtered)
}
