//! How tokens are chosen from logits: the settings, their packed form, and the choice itself on the host.

use std::cmp::Ordering;
use std::ops::{Deref, Range};

use super::Shape;
use super::host::HostTensor;

/// How to choose a token. The mask, the penalty and the offsets come first, and then the cuts in the order of their fields.
#[derive(Clone, Copy, Debug)]
pub struct SamplingParams<'a> {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Uniform in `[0, 1)`.
    pub draw: f32,
    pub mask: Option<&'a TokenMask>,
    /// Divides the positive logits of the `earlier` tokens and multiplies the negative ones, once each.
    pub repetition_penalty: f32,
    /// The penalty divides negative logits too, as MiniCPM-o's does.
    pub divides_negatives: bool,
    pub earlier: &'a [u32],
    /// Tokens in rising order, each with what is then added to its logit.
    pub offsets: &'a [(u32, f32)],
    /// Leaves out tokens that are less likely than this share of the favourite, before the temperature.
    pub min_p: f32,
    /// Keeps this many of the likeliest, and the first of equals. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest of the likeliest that have this share of what is left, after the temperature.
    pub top_p: f32,
    /// The tokens whose log-probabilities are wanted as well.
    pub scored: &'a [u32],
}

impl SamplingParams<'_> {
    /// A small model's long tail is noise, and unlike top-p this cut needs no search.
    pub const MIN_P: f32 = 0.05;
}

impl Default for SamplingParams<'_> {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            draw: 0.0,
            mask: None,
            repetition_penalty: 1.0,
            divides_negatives: false,
            earlier: &[],
            offsets: &[],
            min_p: Self::MIN_P,
            top_k: 0,
            top_p: 1.0,
            scored: &[],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampled {
    pub token: u32,
    /// Before the mask, the penalty and the temperature.
    pub log_prob: f32,
}

/// What was chosen for each row.
#[derive(Debug, Default)]
pub struct Samples {
    chosen: Vec<Sampled>,
    scores: Vec<f32>,
    /// Each row's part of `scores`.
    parts: Vec<Range<usize>>,
}

impl Samples {
    /// The log-probabilities of a row's [`SamplingParams::scored`], before the mask, the penalty and the temperature.
    pub fn scores(&self, row: usize) -> &[f32] {
        &self.scores[self.parts[row].clone()]
    }
}

impl Deref for Samples {
    type Target = [Sampled];

    fn deref(&self) -> &[Sampled] {
        &self.chosen
    }
}

/// The tokens that may be chosen, one bit each.
#[derive(Clone, Debug)]
pub struct TokenMask(Vec<u32>);

impl TokenMask {
    pub fn new(vocabulary: usize, allows: impl Fn(u32) -> bool) -> Self {
        let mut words = vec![0; vocabulary.div_ceil(32)];
        for token in (0..vocabulary).filter(|&token| allows(token as u32)) {
            words[token / 32] |= 1 << (token % 32);
        }
        Self(words)
    }

    pub fn allows(&self, token: usize) -> bool {
        has(&self.0, token)
    }
}

fn has(bits: &[u32], token: usize) -> bool {
    bits.get(token / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

/// [`SamplingParams`] with nothing borrowed.
pub(super) struct Rule {
    temperature: f32,
    draw: f32,
    log_min_p: f32,
    top_p: f32,
    penalty: f32,
    /// What a negative logit is multiplied by in its place.
    negative_penalty: f32,
    top_k: usize,
    /// Parts of [`Rules::lists`]. The first two have a bit for each token, and an empty mask allows them all.
    mask: Range<usize>,
    earlier: Range<usize>,
    scored: Range<usize>,
    /// Pairs of a token and the bits of its offset.
    offsets: Range<usize>,
    /// Where its token, that token's log-probability and its scores are among the words of the results.
    result: usize,
}

impl Rule {
    pub const WORDS: usize = 16;

    /// As `kernels/sampling.cu` reads it.
    pub fn words(&self) -> impl Iterator<Item = u32> {
        let floats = [self.temperature, self.draw, self.log_min_p, self.top_p, self.penalty, self.negative_penalty]
            .map(f32::to_bits);
        let lists = [&self.mask, &self.earlier, &self.scored, &self.offsets]
            .into_iter()
            .flat_map(|list| [list.start, list.len()]);
        let counts = [self.top_k.min(i32::MAX as usize)].into_iter().chain(lists).chain([self.result]);
        floats.into_iter().chain(counts.map(|count| count as u32))
    }
}

/// A rule for each row, in one round after another.
#[derive(Default)]
pub(super) struct Rules {
    all: Vec<Rule>,
    pub lists: Vec<u32>,
    pub rows: usize,
    pub result_words: usize,
}

impl Rules {
    pub fn write<'a>(&mut self, params: impl Iterator<Item = SamplingParams<'a>>, rounds: usize) {
        let Self { all, lists, .. } = self;
        all.clear();
        lists.clear();
        let append = |lists: &mut Vec<u32>, words: &[u32]| {
            lists.extend(words);
            lists.len() - words.len()..lists.len()
        };
        // Neighbours often share a mask.
        let (mut latest, mut result): (Option<(&TokenMask, Range<usize>)>, _) = (None, 0);
        for own in params {
            if let Some(mask) = own.mask
                && latest.as_ref().is_none_or(|(known, _)| !std::ptr::eq(*known, mask))
            {
                latest = Some((mask, append(lists, &mask.0)));
            }
            let start = lists.len();
            for &token in own.earlier.iter().filter(|_| own.repetition_penalty != 1.0) {
                let word = start + token as usize / 32;
                lists.resize(lists.len().max(word + 1), 0);
                lists[word] |= 1 << (token % 32);
            }
            let earlier = start..lists.len();
            lists.extend(own.offsets.iter().flat_map(|(token, offset)| [*token, offset.to_bits()]));
            all.push(Rule {
                temperature: own.temperature,
                draw: own.draw,
                log_min_p: own.min_p.ln(),
                top_p: own.top_p,
                penalty: own.repetition_penalty,
                negative_penalty: if own.divides_negatives {
                    own.repetition_penalty.recip()
                } else {
                    own.repetition_penalty
                },
                top_k: own.top_k,
                mask: own.mask.and(latest.clone()).map_or(0..0, |(_, words)| words),
                offsets: earlier.end..lists.len(),
                earlier,
                scored: append(lists, own.scored),
                result,
            });
            result += 2 + own.scored.len();
        }
        assert!(all.len().is_multiple_of(rounds), "the rounds have different numbers of rows");
        (self.rows, self.result_words) = (all.len() / rounds, result);
    }

    pub fn rounds(&self) -> impl Iterator<Item = &[Rule]> {
        self.all.chunks(self.rows.max(1))
    }

    /// Panics unless its rules fit these logits.
    pub fn round(&self, round: usize, logits: &impl Shape) -> &[Rule] {
        let rules = &self.all[round * self.rows..][..self.rows];
        let fits = |rule: &Rule| {
            (rule.mask.is_empty() || 32 * rule.mask.len() >= logits.cols())
                && self.lists[rule.scored.clone()].iter().all(|&token| (token as usize) < logits.cols())
        };
        assert!(self.rows <= logits.rows() && rules.iter().all(fits));
        rules
    }

    pub fn unpack(&self, results: &[u32], out: &mut Samples) {
        out.chosen.clear();
        out.scores.clear();
        out.parts.clear();
        for rule in &self.all {
            let (words, start) = (&results[rule.result..][..2 + rule.scored.len()], out.scores.len());
            out.chosen.push(Sampled { token: words[0], log_prob: f32::from_bits(words[1]) });
            out.scores.extend(words[2..].iter().copied().map(f32::from_bits));
            out.parts.push(start..out.scores.len());
        }
    }
}

/// The sampler of a backend whose tensors are in main memory.
#[derive(Default)]
pub struct HostSampler {
    rules: Rules,
    results: Vec<u32>,
    penalised: Vec<f32>,
    candidates: Vec<Candidate>,
}

/// A token and its logit.
type Candidate = (usize, f32);

fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

impl HostSampler {
    pub(super) fn write<'a>(&mut self, params: impl Iterator<Item = SamplingParams<'a>>, rounds: usize) {
        self.rules.write(params, rounds);
        self.results.resize(self.rules.result_words, 0);
    }

    /// Gives each token to `chosen`.
    pub(super) fn draw(
        &mut self,
        logits: &HostTensor,
        round: usize,
        log_sum_exp: impl Fn(&[f32]) -> f32,
        mut chosen: impl FnMut(u32),
    ) {
        let Self { rules, results, penalised, candidates } = self;
        for (row, rule) in rules.round(round, logits).iter().enumerate() {
            let [mask, earlier, scored, offsets] =
                [&rule.mask, &rule.earlier, &rule.scored, &rule.offsets].map(|list| &rules.lists[list.clone()]);
            let (logits, is_plain) = (logits.row(row), earlier.is_empty() && offsets.is_empty());
            penalised.clear();
            if !is_plain {
                let weaken =
                    |logit: f32| if logit < 0.0 { logit * rule.negative_penalty } else { logit / rule.penalty };
                let all = logits.iter().enumerate();
                penalised.extend(all.map(|(token, &logit)| if has(earlier, token) { weaken(logit) } else { logit }));
                for &[token, bits] in offsets.as_chunks().0 {
                    penalised.get_mut(token as usize).into_iter().for_each(|logit| *logit += f32::from_bits(bits));
                }
            }
            let token = choose(if is_plain { logits } else { penalised }, rule, mask, candidates) as u32;
            let total = log_sum_exp(logits);
            results[rule.result] = token;
            for (out, &token) in results[rule.result + 1..].iter_mut().zip([token].iter().chain(scored)) {
                *out = (logits[token as usize] - total).to_bits();
            }
            chosen(token);
        }
    }

    pub(super) fn read(&self, out: &mut Samples) {
        self.rules.unpack(&self.results, out);
    }
}

/// The draw falls among the tokens that are left in the order of their numbers, which a GPU can find with no sort.
fn choose(logits: &[f32], rule: &Rule, mask: &[u32], candidates: &mut Vec<Candidate>) -> usize {
    let allowed = |token| mask.is_empty() || has(mask, token);
    let (mut best, mut top) = (0, f32::NEG_INFINITY);
    for (token, &logit) in logits.iter().enumerate() {
        if logit > top && allowed(token) {
            (best, top) = (token, logit);
        }
    }
    if rule.temperature <= 0.0 {
        return best;
    }
    let floor = top + rule.log_min_p;
    candidates.clear();
    candidates.reserve(logits.len());
    candidates.extend(logits.iter().copied().enumerate().filter(|&(token, logit)| logit >= floor && allowed(token)));
    let weight = |&(_, logit): &Candidate| f64::from(((logit - top) / rule.temperature).exp());
    // The first candidate by which the weights add up to this share, or pass it. In f32, a sum of thousands would drift
    // by more than one of them.
    let reaching = |candidates: &[Candidate], share: f32, is_reached: fn(f64) -> bool| {
        let mut remaining = f64::from(share) * candidates.iter().map(weight).sum::<f64>();
        candidates.iter().position(|candidate| {
            remaining -= weight(candidate);
            is_reached(remaining)
        })
    };
    if (1..candidates.len()).contains(&rule.top_k) {
        candidates.select_nth_unstable_by(rule.top_k, likeliest_first);
        candidates.truncate(rule.top_k);
    }
    if rule.top_p < 1.0 {
        candidates.sort_unstable_by(likeliest_first);
        let last = reaching(candidates, rule.top_p, |remaining| remaining <= 0.0);
        candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
    }
    candidates.sort_unstable_by_key(|&(token, _)| token);
    reaching(candidates, rule.draw, |remaining| remaining < 0.0).map_or(best, |drawn| candidates[drawn].0)
}
