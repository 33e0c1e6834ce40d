//! From a client's packets to one stream at the models' rate, scored for voice activity.

use std::collections::VecDeque;
use std::ops::Range;

use super::packetizer::{Packetizer, Payload};
use crate::media::{FRAME, MODEL_RATE, Resampler};
use crate::models::vad::Vad;
use crate::protocol::Hints;
use crate::session::input::{Frame, Unit};

pub struct Stream {
    pub packetizer: Packetizer,
    /// With the rate that it converts from.
    resampler: Option<(u32, Resampler)>,
    vad: Vad,
    unscored: Vec<f32>,
    /// These two are filed by position, so a unit that is rolled back finds them again.
    frames: VecDeque<Frame>,
    hints: VecDeque<(Range<u64>, Hints)>,
    pub quiet_below: f32,
    /// The end of the latest frame that was not quiet.
    pub last_speech: Option<u64>,
}

impl Stream {
    pub fn new() -> Self {
        Self {
            packetizer: Packetizer::default(),
            resampler: None,
            vad: Vad::new(),
            unscored: Vec::new(),
            frames: VecDeque::new(),
            hints: VecDeque::new(),
            quiet_below: 1.0,
            last_speech: None,
        }
    }

    /// `rate` has been checked.
    pub fn append(&mut self, samples: &[f32], rate: u32, hints: Hints) {
        if self.resampler.as_ref().is_none_or(|(from, _)| *from != rate) {
            self.flush();
            self.resampler = Resampler::new(rate, MODEL_RATE).ok().map(|resampler| (rate, resampler));
        }
        let (start, mut converted) = (self.packetizer.pending().end, Vec::new());
        if let Some((_, resampler)) = &mut self.resampler {
            resampler.push(samples, &mut converted);
        }
        self.push(&converted);
        if hints != Hints::default() {
            let span = start..self.packetizer.pending().end.max(start + 1);
            // Packets with no audio would otherwise pile up here.
            self.hints.retain(|(other, _)| *other != span);
            self.hints.push_back((span, hints));
        }
    }

    /// Takes the samples that the resampler was holding back.
    pub fn flush(&mut self) {
        let mut tail = Vec::new();
        if let Some((_, resampler)) = &mut self.resampler {
            resampler.flush(&mut tail);
        }
        self.push(&tail);
    }

    fn push(&mut self, samples: &[f32]) {
        let mut end = self.packetizer.pending().end - self.unscored.len() as u64;
        self.packetizer.append(samples);
        let unscored = [&self.unscored, samples].concat();
        let (frames, rest) = unscored.as_chunks::<FRAME>();
        for frame in frames {
            end += FRAME as u64;
            let score = self.vad.score(frame);
            self.frames.push_back(Frame { end, score });
            self.last_speech = if score >= self.quiet_below { Some(end) } else { self.last_speech };
        }
        self.unscored = rest.into();
    }

    pub fn clear(&mut self) {
        self.flush();
        self.packetizer.clear();
        self.release();
        self.hints.clear();
        self.last_speech = None;
    }

    /// The words hinted by a packet with no audio, once every unit before it has gone.
    pub fn take_last_words(&mut self) -> Option<String> {
        self.hints.drain(..).find_map(|(_, hints)| hints.transcript).map(|words| format!(" {words}"))
    }

    /// Forgets the frames and hints of audio that has left for good.
    pub fn release(&mut self) {
        let start = self.packetizer.pending().start;
        self.frames.drain(..self.frames.partition_point(|frame| frame.end <= start));
        self.hints.drain(..self.hints.partition_point(|(span, _)| span.end <= start));
    }

    pub fn unit(&self, Payload { span, samples }: Payload, is_final: bool) -> Unit {
        let frame_after = |position: u64| self.frames.partition_point(|frame| frame.end <= position);
        let frames = self.frames.range(frame_after(span.start)..frame_after(span.end)).copied().collect();
        let mut hints = Hints::default();
        let later = self.hints.range(self.hints.partition_point(|(packet, _)| packet.end <= span.start)..);
        for (packet, said) in later.take_while(|(packet, _)| packet.start < span.end) {
            hints.is_speech = hints.is_speech.max(said.is_speech);
            hints.force_listen |= said.force_listen;
            hints.force_barge_in |= said.force_barge_in;
            hints.overlap_action = said.overlap_action.or(hints.overlap_action);
            if let Some(words) = said.transcript.as_ref().filter(|_| packet.end <= span.end) {
                hints.transcript.get_or_insert_default().extend([" ", words]);
            }
        }
        Unit { span, samples, frames, hints, is_final }
    }
}
