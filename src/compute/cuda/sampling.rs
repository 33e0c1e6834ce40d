//! Sampling settings on a GPU, and the launch of `kernels/sampling.cu`.

use super::launch::{Argument, Grid, arguments};
use super::memory::Buffer;
use super::stream::Stream;
use super::tensor::{Indices, Tensor, rung};
use crate::compute::sampling::{Rule, Rules};
use crate::compute::{Samples, SamplingParams};

const MOST_THREADS: usize = 1024;
/// A small vocabulary gets fewer threads, which wait less for one another.
const TOKENS_PER_THREAD: usize = 8;

#[derive(Default)]
pub struct Sampler {
    rules: Rules,
    /// Each round's rules, padded to a rung, and then their lists.
    table: Buffer,
    lists_start: usize,
    results: Buffer,
}

impl Sampler {
    pub(super) fn write<'a>(
        &mut self,
        stream: &mut Stream,
        params: impl Iterator<Item = SamplingParams<'a>>,
        rounds: usize,
        words: &mut Vec<u32>,
    ) {
        self.rules.write(params, rounds);
        words.clear();
        for round in self.rules.rounds() {
            words.extend(round.iter().flat_map(Rule::words));
            words.extend(std::iter::repeat_n(u32::MAX, (rung(round.len()) - round.len()) * Rule::WORDS));
        }
        self.lists_start = words.len();
        words.extend(&self.rules.lists);
        stream.reserve(&mut self.table, size_of_val(&words[..]));
        stream.upload(words, &self.table, 0);
        stream.reserve(&mut self.results, self.rules.result_words * size_of::<u32>());
    }

    pub(super) fn draw(&self, stream: &mut Stream, logits: &Tensor, round: usize, first_row: u32, out: &mut Indices) {
        let (count, first_row) = (self.rules.round(round, logits).len(), first_row as usize);
        (out.count, out.largest) = (count, (first_row + logits.cols).saturating_sub(1));
        stream.reserve(&mut out.buffer, rung(count) * size_of::<u32>());
        let [rules, lists] = [round * rung(count) * Rule::WORDS, self.lists_start]
            .map(|word| Argument::at(&self.table, word * size_of::<u32>()));
        let threads = logits.cols.div_ceil(TOKENS_PER_THREAD).next_multiple_of(32).min(MOST_THREADS);
        let arguments = arguments![&logits.buffer, logits.cols, rules, lists, &self.results, first_row, &out.buffer];
        // SAFETY: each row that is not padding has logits, lists that fit them, and a place for its results.
        unsafe { stream.launch("pick_tokens", Grid::of(rung(count), threads), arguments) }
    }

    pub(super) fn read(&self, stream: &mut Stream, words: &mut Vec<u32>, out: &mut Samples) {
        stream.download(&self.results, self.rules.result_words, words);
        self.rules.unpack(words, out);
    }
}
