//! Lays out both sides' sound and words in time. Positions are samples at the models' rate, from the recording's start.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use serde::Serialize;

use crate::media::{MODEL_RATE, Resampler};
use crate::protocol::{Event, Modality, Part, ResponseIds, ResponseStatus, TextMark};
use crate::session::input::{SAMPLES_PER_MS, Unit};
use crate::session::output::Pcm;

const SECOND: u64 = MODEL_RATE as u64;
/// Sound is kept back for this long, since a client says only afterwards where it stopped playing.
const SETTLING: u64 = 10 * SECOND;
/// The caller's sound is taken to have paused if it comes this late.
const JITTER: u64 = SECOND / 2;
/// A longer time with no sound from either side is shortened to this.
const LONGEST_GAP: u64 = 10 * SECOND;
/// The most sound that is held, in 19 MB, for a client that asks for replies faster than they play.
const MAX_HELD: u64 = 300 * SECOND;
/// Words wait this long for their transcript.
const PATIENCE: u64 = 60 * SECOND;

#[derive(Default)]
pub struct Timeline {
    /// A moment, and its position.
    clock: Option<(Instant, u64)>,
    /// Both sides' samples from `written` on.
    frames: VecDeque<[i16; 2]>,
    written: u64,
    /// Where the caller's latest sound ends, here and in the session's input.
    heard: (u64, u64),
    /// The latest pause in the caller's sound.
    pause: Range<u64>,
    /// Where the detector has ended a turn that is about to be committed.
    turn_end: Option<u64>,
    turns: Vec<Turn>,
    replies: Vec<Reply>,
}

struct Turn {
    item_id: String,
    span: Range<u64>,
    words: String,
}

#[derive(Default)]
struct Reply {
    ids: Option<ResponseIds>,
    text: String,
    marks: Vec<TextMark>,
    resampler: Option<Resampler>,
    /// Where its sound is. There are several if playback ran dry.
    spans: Vec<Range<u64>>,
    is_done: bool,
    is_cut: bool,
}

/// What is next in the files.
pub struct Stretch {
    pub frames: Vec<[i16; 2]>,
    pub lines: Vec<Line>,
    pub is_last: bool,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Line {
    pub start: f64,
    pub end: f64,
    pub speaker: &'static str,
    pub text: String,
}

impl Line {
    fn new(span: Range<u64>, speaker: &'static str, text: &str) -> Option<Self> {
        let [start, end] = [span.start, span.end].map(|position| (position / SAMPLES_PER_MS) as f64 / 1000.0);
        Some(Self { start, end, speaker, text: text.trim().into() }).filter(|line| !line.text.is_empty())
    }
}

impl Reply {
    fn end(&self) -> u64 {
        self.spans.last().map_or(0, |span| span.end)
    }

    /// Leaves it this many samples, and gives the places of the rest.
    fn cut(&mut self, mut kept: u64) -> Vec<Range<u64>> {
        let split = |span: &mut Range<u64>| {
            let end = span.end.min(span.start + kept);
            kept -= end - span.start;
            end..std::mem::replace(&mut span.end, end)
        };
        let unheard = Vec::from_iter(self.spans.iter_mut().map(split).filter(|span| !span.is_empty()));
        self.spans.retain(|span| !span.is_empty());
        self.is_cut |= !unheard.is_empty() || !self.is_done;
        unheard
    }

    /// With the words that were heard to their end.
    fn line(&self) -> Option<Line> {
        let played_ms = self.spans.iter().map(|span| span.end - span.start).sum::<u64>() / SAMPLES_PER_MS;
        let last = self.marks.iter().rfind(|mark| mark.audio_end_ms <= played_ms);
        let heard = if self.is_cut { last?.text_chars } else { usize::MAX };
        Line::new(self.spans.first()?.start..self.end(), "assistant", &String::from_iter(self.text.chars().take(heard)))
    }
}

impl Timeline {
    fn position(&self, now: Instant) -> u64 {
        let latest = self.written + self.frames.len() as u64 + LONGEST_GAP;
        let since = |moment| now.saturating_duration_since(moment).as_micros() as u64 * SECOND / 1_000_000;
        self.clock.map_or(0, |(moment, position)| latest.min(position + since(moment)))
    }

    /// Sets the clock, if it has not started or a gap has been shortened.
    fn begin_sound(&mut self, now: Instant) -> u64 {
        let position = self.position(now);
        if self.clock.is_none() || position == self.written + self.frames.len() as u64 + LONGEST_GAP {
            self.clock = Some((now, position));
        }
        position
    }

    fn place(&mut self, side: usize, start: u64, samples: &[f32]) -> Range<u64> {
        let start = start.max(self.written);
        let first = (start - self.written) as usize;
        self.frames.resize(self.frames.len().max(first + samples.len()), [0; 2]);
        for (frame, sample) in self.frames.range_mut(first..).zip(samples) {
            frame[side] = (sample * 32768.0) as i16;
        }
        start..start + samples.len() as u64
    }

    pub fn handle_units(&mut self, units: &[Unit], now: Instant) {
        // The session may be offered a unit more than once.
        let new = Vec::from_iter(units.iter().filter(|unit| unit.span.start >= self.heard.1));
        let samples =
            Vec::from_iter(new.iter().flat_map(|unit| unit.samples.iter().take(unit.span.clone().count())).copied());
        let Some(last) = new.last() else { return };
        let position = self.begin_sound(now);
        let due = position.saturating_sub(samples.len() as u64);
        if due > self.heard.0 + JITTER {
            self.pause = self.heard.0..due;
        }
        self.heard = (self.place(0, self.heard.0.max(self.pause.end), &samples).end, last.span.end);
        self.shorten_pause(self.heard.0.saturating_sub(position));
        // Sound that is sent faster than it plays takes the clock with it, so that its answer comes after it.
        if self.heard.0 > position {
            self.clock = Some((now, self.heard.0));
        }
    }

    /// Sound that catches up after a pause was only held up, by the network or a busy server, so it moves back.
    fn shorten_pause(&mut self, by: u64) {
        let by = by.min(self.pause.end.saturating_sub(self.pause.start.max(self.written)));
        if by == 0 {
            return;
        }
        for index in (self.pause.end - self.written) as usize..(self.heard.0 - self.written) as usize {
            self.frames[index - by as usize][0] = std::mem::take(&mut self.frames[index][0]);
        }
        let edges = self.turns.iter_mut().flat_map(|turn| [&mut turn.span.start, &mut turn.span.end]);
        edges.filter(|edge| **edge >= self.pause.end).for_each(|edge| *edge -= by);
        self.pause.end -= by;
        self.heard.0 -= by;
    }

    pub fn handle_reply(&mut self, Pcm { response, samples, rate, marks, .. }: &Pcm, now: Instant) {
        let earliest = self.begin_sound(now);
        let start = self.replies.iter().map(Reply::end).fold(earliest, u64::max);
        let (reply, mut converted) = (self.reply(response), Vec::new());
        reply.marks.extend(marks);
        reply.resampler = reply.resampler.take().or_else(|| Resampler::new(*rate, MODEL_RATE).ok());
        match (&mut reply.resampler, samples) {
            (Some(resampler), Some(samples)) => resampler.push(samples, &mut converted),
            (Some(resampler), None) => resampler.flush(&mut converted),
            (None, _) => {}
        }
        let span = self.place(1, start, &converted);
        let spans = &mut self.reply(response).spans;
        let start = spans.pop_if(|last| last.end == span.start).map_or(span.start, |last| last.start);
        spans.extend(Some(start..span.end).filter(|span| !span.is_empty()));
    }

    fn reply(&mut self, ids: &ResponseIds) -> &mut Reply {
        let index = self.replies.iter().position(|reply| reply.ids.as_ref() == Some(ids)).unwrap_or(self.replies.len());
        self.replies
            .resize_with(self.replies.len().max(index + 1), || Reply { ids: Some(ids.clone()), ..Reply::default() });
        &mut self.replies[index]
    }

    pub fn handle_event(&mut self, event: &Event, now: Instant) {
        match event {
            Event::Text { response, modality: Modality::Audio, delta } => self.reply(response).text += delta,
            Event::ResponseDone(response) if response.modality == Modality::Audio => {
                let reply = self.reply(&response.ids());
                reply.is_done = true;
                // Its text may have run ahead of its sound.
                reply.is_cut |= matches!(response.status, ResponseStatus::Cancelled(_) | ResponseStatus::Failed(_));
                self.replies.retain(|reply| !reply.is_done || !reply.spans.is_empty());
            }
            Event::ReplyCut { response: ResponseIds { item_id, .. }, audio_end_ms, .. }
            | Event::ItemTruncated { item_id, audio_end_ms, .. } => self.cut(item_id, *audio_end_ms),
            Event::PlaybackAcknowledged { item_id, playback, truncate: true, .. } => {
                self.cut(item_id, playback.committed_ms)
            }
            Event::SpeechStopped { audio_end_ms, .. } => {
                self.turn_end = (self.heard.0 + audio_end_ms * SAMPLES_PER_MS).checked_sub(self.heard.1)
            }
            Event::Committed(committed) => {
                let end = self.turn_end.take().unwrap_or(self.heard.0).min(self.position(now));
                if let [Part::Audio { duration_ms: length @ 1.., .. }] = committed.item.content[..] {
                    let span = end.saturating_sub(length * SAMPLES_PER_MS)..end;
                    self.turns.push(Turn { item_id: committed.item.id.clone(), span, words: String::new() });
                }
            }
            _ => {}
        }
    }

    fn cut(&mut self, item_id: &str, audio_end_ms: u64) {
        let reply = self.replies.iter_mut().find(|reply| reply.ids.as_ref().is_some_and(|ids| ids.item_id == item_id));
        for span in reply.map(|reply| reply.cut(audio_end_ms * SAMPLES_PER_MS)).unwrap_or_default() {
            let [start, end] = [span.start, span.end].map(|position| position.saturating_sub(self.written) as usize);
            self.frames.range_mut(start..end).for_each(|frame| frame[1] = 0);
        }
        let end = self.replies.iter().map(Reply::end).fold(self.heard.0, u64::max);
        self.frames.truncate(end.saturating_sub(self.written) as usize);
    }

    /// A second or more that has settled.
    pub fn poll_stretch(&mut self, words: impl Fn(&str) -> String, now: Instant) -> Option<Stretch> {
        self.turns.iter_mut().filter(|turn| turn.words.is_empty()).for_each(|turn| turn.words = words(&turn.item_id));
        let last = self.written + self.frames.len() as u64;
        let end = self.position(now).saturating_sub(SETTLING).clamp(last.saturating_sub(MAX_HELD), last);
        (end >= self.written + SECOND).then(|| self.take(end, false))
    }

    /// What had not been played by now never will be.
    pub fn finish(mut self, words: impl Fn(&str) -> String, now: Instant) -> Stretch {
        self.turns.iter_mut().filter(|turn| turn.words.is_empty()).for_each(|turn| turn.words = words(&turn.item_id));
        let end = self.position(now).clamp(self.written, self.written + self.frames.len() as u64);
        for reply in &mut self.replies {
            reply.cut(reply.spans.iter().map(|span| span.end.min(end).saturating_sub(span.start)).sum());
        }
        self.take(end, true)
    }

    fn take(&mut self, end: u64, is_last: bool) -> Stretch {
        let frames = self.frames.drain(..(end - std::mem::replace(&mut self.written, end)) as usize).collect();
        let is_final = |turn: &mut Turn| turn.span.end + if turn.words.is_empty() { PATIENCE } else { 0 } <= end;
        let turns = self.turns.extract_if(.., |turn| is_last || is_final(turn));
        let replies = self.replies.extract_if(.., |reply| is_last || (reply.is_done && reply.end() <= end));
        let mut lines = Vec::from_iter(turns.filter_map(|turn| Line::new(turn.span, "caller", &turn.words)));
        lines.extend(replies.filter_map(|reply| reply.line()));
        lines.sort_by(|a, b| a.end.total_cmp(&b.end));
        Stretch { frames, lines, is_last }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::protocol::Settings;

    fn second(start: u64) -> Unit {
        let span = start * SECOND..(start + 1) * SECOND;
        Unit {
            span,
            samples: vec![0.5; SECOND as usize],
            frames: Vec::new(),
            hints: Default::default(),
            is_final: false,
        }
    }

    /// Each side's loudness in the middle of each second.
    fn sketch(frames: &[[i16; 2]]) -> Vec<[bool; 2]> {
        frames.iter().skip(8000).step_by(16_000).map(|frame| frame.map(|sample| sample > 1000)).collect()
    }

    fn reply(ids: ResponseIds, seconds: usize, marks: Vec<TextMark>) -> Pcm {
        Pcm {
            response: ids,
            samples: Some(vec![0.5; seconds * 24_000]),
            rate: 24_000,
            format: Settings::default().output_format,
            playback: Default::default(),
            marks,
            latency: Default::default(),
        }
    }

    #[test]
    fn sound_that_was_held_up_and_catches_up_has_no_pause_in_it() {
        let (mut timeline, start) = (Timeline::default(), Instant::now());
        let at = |s| start + Duration::from_secs(s);
        for (unit, arrival) in [(0, 0), (1, 3), (2, 3), (3, 3), (4, 6)] {
            timeline.handle_units(&[second(unit)], at(arrival));
        }
        let (caller, quiet) = ([true, false], [false; 2]);
        let frames = timeline.finish(|_| String::new(), at(6)).frames;
        assert_eq!(sketch(&frames), [caller, caller, caller, caller, quiet, quiet, caller]);
    }

    #[test]
    fn replies_that_come_faster_than_they_play_are_not_all_held() {
        let (mut timeline, now) = (Timeline::default(), Instant::now());
        let ids = ResponseIds { response_id: "r".into(), item_id: "i".into() };
        timeline.handle_reply(&reply(ids, 310, Vec::new()), now);
        assert!(timeline.poll_stretch(|_| String::new(), now).is_some());
        assert_eq!(timeline.frames.len() as u64, MAX_HELD);
    }

    #[test]
    fn a_burst_is_followed_by_its_reply_which_ends_where_it_was_cut_and_a_long_gap_is_shortened() {
        let (mut timeline, start) = (Timeline::default(), Instant::now());
        let (at, ids) =
            (|s| start + Duration::from_secs(s), ResponseIds { response_id: "r".into(), item_id: "i".into() });
        timeline.handle_units(&[second(0), second(1)], at(0));
        timeline.handle_units(&[second(1)], at(0));
        let delta = "One two three".into();
        timeline.handle_event(&Event::Text { response: ids.clone(), modality: Modality::Audio, delta }, at(1));
        let marks =
            [(3, 900), (7, 1900), (13, 3900)].map(|(text_chars, audio_end_ms)| TextMark { text_chars, audio_end_ms });
        let pcm = reply(ids, 4, marks.into());
        timeline.handle_reply(&pcm, at(1));
        timeline
            .handle_event(&Event::ItemTruncated { item_id: "i".into(), content_index: 0, audio_end_ms: 2000 }, at(4));
        timeline.handle_units(&[second(2)], at(3600));
        let Stretch { frames, lines, .. } = timeline.finish(|_| String::new(), at(3601));
        let (caller, reply, quiet) = ([true, false], [false, true], [false; 2]);
        assert_eq!(sketch(&frames), [&[caller, caller, quiet, reply, reply][..], &[quiet; 9], &[caller]].concat());
        assert_eq!(lines, [Line { start: 3.0, end: 5.0, speaker: "assistant", text: "One two".into() }]);
    }
}
