//! Piper's part of the talker: which clauses share a step, and how much of their work it does.

use super::synthesis::{Phase, Synthesis};
use super::voices::Speaker;
use super::{Codes, SHARED_STEP_FLOPS, Scratch, Voices};
use crate::compute::Backend;
use crate::models::batch::{Batch, Bound, Limits, Status};
use crate::models::roles::Voice;
use crate::models::tts::{self, Acoustics, Manner, TalkerState, Talking, Timed};
use crate::speech::Phonemizer;

/// The ids of a long clause. The text encoder's cache starts with room for a batch of these.
const CLAUSE_IDS: usize = 512;

pub type Talker<B> = tts::Talker<B, Voices<B>>;

impl<B: Backend> Acoustics<B> for Voices<B> {
    type Draft = Synthesis;
    type Frames = Vec<f32>;
    type Memory = Scratch<B>;

    fn voices(&self) -> Vec<Voice> {
        self.iter().map(Speaker::describe).collect()
    }

    fn phonemizer(&self, voice: usize) -> &Phonemizer {
        &self[voice].phonemizer
    }

    fn memory(&self, b: &mut B, limits: Limits) -> Scratch<B> {
        let (mut scratch, clauses) = (Scratch::default(), if limits.is_shared { 2 } else { limits.batch.min(64) });
        self.iter().for_each(|speaker| scratch.attention.reserve(b, speaker.vits.text.kv_shape, clauses * CLAUSE_IDS));
        scratch
    }

    fn begin(&self, voice: usize, symbols: &[char], manner: Manner) -> Synthesis {
        self[voice].vits.begin(symbols, Manner { speed: manner.speed * self[voice].pace, ..manner })
    }

    fn status(&self, clause: &Synthesis) -> Status {
        match clause.phase {
            Phase::Done => Status::Idle,
            _ if clause.lacks_noise() => Status::NeedsCpu,
            _ => Status::Ready,
        }
    }

    fn prepare(&self, clause: &mut Synthesis) {
        clause.draw_noise();
    }

    fn step<'a>(
        &self,
        b: &mut B,
        batch: Batch<'a, TalkerState<Synthesis>, Codes>,
        scratch: &mut Scratch<B>,
    ) -> Vec<&'a mut Talking<Synthesis, Vec<f32>>> {
        let Some((voice, &Synthesis { phase, .. })) = batch.ready[0].state.draft() else { return Vec::new() };
        let (vits, mut rows) = (&self[voice].vits, 0);
        let (layers, row_flops) = vits.work_left(phase);
        // The rows, times their layers, that a step has time for. Others join the first only if all finish the phase.
        let room = if batch.limits.is_shared { SHARED_STEP_FLOPS / row_flops.max(1) } else { usize::MAX };
        let mut chosen = batch.select(Bound::Compute, |sequence| {
            let Some((own_voice, own)) = sequence.state.draft() else { return false };
            let joins = (own_voice, own.phase) == (voice, phase) && (rows == 0 || (rows + own.rows()) * layers <= room);
            rows += if joins { own.rows() } else { 0 };
            joins
        });
        let mut clauses = Vec::from_iter(chosen.iter_mut().filter_map(|sequence| sequence.state.draft_mut()));
        vits.advance(b, &mut clauses, (room / rows.max(1)).max(1), scratch);
        chosen
    }

    fn finish(&self, voice: usize, clause: Synthesis) -> Timed<Vec<f32>> {
        let (length, hop) = (clause.frames(), self[voice].vits.hop());
        Timed { frames: clause.values, length, symbol_ends: clause.symbol_ends, hop }
    }
}
