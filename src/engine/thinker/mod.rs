//! Any [`Decoder`] as a model that answers [`Question`]s. A step decodes a token for every reply, and may also prefill
//! a chunk of some prompts.

mod emitter;
mod generation;
mod prefix_cache;
mod prompts;
mod reply;
mod sampler;
#[cfg(test)]
mod tests;

use super::job::{Ending, ModelError, Report};
use super::message::Item;
use crate::compute::{Backend, PAGE_TOKENS, Samples, SamplingParams};
use crate::config;
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, SessionId, Status};
use crate::models::llama::Chat;
use crate::models::roles::{Decoder, Prompt, Text};
use crate::models::tokens::TokenBatch;
pub use emitter::{Emitter, Piece};
use generation::Outcome;
use prefix_cache::{PrefixCache, SequenceId};
pub use prompts::Question;
use prompts::{Prompter, Purpose, Task};
use reply::Reply;

pub struct Thinker<D> {
    decoder: D,
    prompter: Prompter,
    config: config::Thinker,
}

#[derive(Default)]
pub struct State {
    phase: Phase,
    /// It outlasts the tasks that go into it.
    reply: Option<Box<Reply>>,
    /// Its place in the prefix cache, from its first step.
    id: Option<SequenceId>,
    /// That place belongs to an earlier task.
    is_stale: bool,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Asked(Question),
    /// The reply has had what it needed, and has more to do.
    Planning,
    Running(Box<Task>),
    /// Its latest token has to go through a grammar.
    Constraining(Box<Task>),
}

pub struct Memory<B: Backend, D: Decoder<B>> {
    kv: B::Kv,
    cache: PrefixCache,
    batch: TokenBatch,
    scratch: D::Scratch,
    samples: Samples,
}

type Thinking = Sequence<State, Item<Text>>;

impl<D> Thinker<D> {
    /// `config.cache_tokens` is not zero.
    pub fn new(decoder: D, chat: Chat, config: config::Thinker) -> Self {
        Self { decoder, prompter: Prompter::new(chat, config.context_tokens.get()), config }
    }

    /// Fills the batch, and gives its sequences. Prompts join it only when the most urgent sequence has one, since they
    /// slow every reply beside them.
    fn plan<'a, B: Backend>(
        &self,
        b: &mut B,
        Batch { ready, limits }: Batch<'a, State, Item<Text>>,
        Memory { kv, cache, batch, .. }: &mut Memory<B, D>,
    ) -> Vec<(&'a mut Thinking, SequenceId)>
    where
        D: Decoder<B>,
    {
        batch.clear();
        let yielding =
            Vec::from_iter(ready.iter().filter_map(|sequence| Some((!sequence.is_live, sequence.state.id?))));
        let (mut planned, mut prompt_rows) =
            (Vec::<(&mut Thinking, SequenceId)>::new(), self.config.prefill_chunk.get());
        for sequence in ready {
            let Sequence { state: State { phase: Phase::Running(task), id, is_stale, .. }, session, .. } = sequence
            else {
                continue;
            };
            if planned.len() == limits.batch {
                break;
            }
            let may_prefill = match planned.first() {
                None if task.purpose.is_background() => {
                    prompt_rows = prompt_rows.min(self.config.background_chunk.get());
                    true
                }
                None => true,
                Some((first, _)) => {
                    // A second prompt of one session waits, to fork what the first has computed.
                    let is_second = planned.iter().any(|(other, _)| other.session == *session);
                    let is_outranked =
                        task.purpose.is_background() || (limits.is_shared && first.is_live && !sequence.is_live);
                    prompt_rows > 0 && !is_second && !is_outranked
                }
            };
            id.take_if(|_| std::mem::take(is_stale)).into_iter().for_each(|stale| cache.close(stale));
            let id = *id.get_or_insert_with(|| cache.open(*session, task.slot));
            if may_prefill && cache.get(id).tokens.is_empty() {
                task.usage.cached_tokens = cache.resume(id, &task.tokens).min(task.usage.input_tokens);
            }
            let known = cache.get(id).tokens.len();
            let (left, decodes) = (task.tokens.len() - known, task.tokens.len() == known + 1 && known > 0);
            let rows = if decodes { 1 } else { left.min(if may_prefill { prompt_rows } else { 0 }) };
            // Live turns outrank the rest, and then the older the younger, so the first of those that are ready always
            // gets through. One that is not ready yields to any.
            let own_rank = (!sequence.is_live, id);
            let rank = |other: SequenceId| match yielding.iter().find(|(_, ready)| *ready == other) {
                _ if planned.iter().any(|(_, planned)| *planned == other) => None,
                Some(&rank) => Some(rank).filter(|rank| *rank > own_rank),
                None => Some((false, other)),
            };
            let copy = |from, to| b.copy_page(kv, from, to);
            if rows == 0 || !cache.append(id, &task.tokens[known..known + rows], rank, copy) {
                continue;
            }
            prompt_rows = if decodes && planned.is_empty() {
                0
            } else {
                prompt_rows.saturating_sub(usize::from(!decodes) * rows)
            };
            batch.push(&task.tokens[..known + rows], rows, &task.media);
            batch.layout.push(rows, &cache.get(id).table);
            if rows == left && !matches!(task.purpose, Purpose::Prefill) {
                batch.wanted.push(batch.tokens.len() as u32 - 1);
            }
            sequence.stepped = Some(if decodes { Bound::Memory } else { Bound::Compute });
            planned.push((sequence, id));
        }
        planned
    }

    fn sampling<'a>(&'a self, task: &'a mut Task) -> SamplingParams<'a> {
        match &mut task.purpose {
            Purpose::Generate(generation) => {
                let own = generation.sampling();
                SamplingParams { mask: own.mask.or(self.prompter.chat.forced(task.usage.output_tokens)), ..own }
            }
            _ => SamplingParams { scored: &task.scored.tokens, ..SamplingParams::default() },
        }
    }

    /// Acts on a row of logits: the token that was sampled, and the log-probabilities that the task asked for.
    fn accept(&self, sequence: &mut Thinking, token: u32, scores: &[f32], prompt: impl FnOnce(&Task) -> Prompt) {
        let Phase::Running(mut task) = std::mem::take(&mut sequence.state.phase) else { return };
        let (chat, probabilities) = (&self.prompter.chat, task.scored.probabilities(scores));
        let prompt = (task.usage.output_tokens == 0).then(|| prompt(&task));
        let report = match &mut task.purpose {
            Purpose::Generate(generation) => {
                if let Some(reply) = &mut sequence.state.reply {
                    reply.start(prompt, &mut sequence.outputs);
                }
                task.usage.output_tokens += usize::from(!chat.stops.contains(&token));
                let outcome = generation.take(token, chat, &mut task.tokens);
                return Self::pass_on(sequence, task, outcome);
            }
            // Random weights would never find that a turn has ended.
            Purpose::WeighTurnEnd => Report::TurnEnd(if chat.forced(0).is_some() { 1.0 } else { probabilities[0] }),
            Purpose::Prefill => Report::Finished(Ending { usage: task.usage, ..Ending::default() }),
            Purpose::Judge => {
                let [yes, no] = [0, 1].map(|answer| probabilities[answer].max(f32::MIN_POSITIVE).ln());
                Report::Odds(yes - no)
            }
        };
        sequence.outputs.push(Item::Report(report));
    }

    /// Sends what a reply has made, and leaves it in its next phase.
    fn pass_on(Sequence { state, outputs, .. }: &mut Thinking, mut task: Box<Task>, outcome: Outcome) {
        let (Purpose::Generate(generation), Some(reply)) = (&mut task.purpose, &mut state.reply) else { return };
        generation.pieces.drain(..).for_each(|piece| reply.send(piece, outputs));
        match outcome {
            Outcome::Open => state.phase = Phase::Running(task),
            Outcome::NeedsGrammar => state.phase = Phase::Constraining(task),
            Outcome::Complete | Outcome::OutOfTokens => {
                let drafts = std::mem::take(&mut generation.drafts);
                if reply.take_generated(drafts, task.usage, outcome == Outcome::OutOfTokens, outputs) {
                    state.phase = Phase::Planning;
                }
            }
        }
    }
}

impl<B: Backend, D: Decoder<B>> Model<B> for Thinker<D> {
    type Input = Question;
    type Output = Item<Text>;
    type State = State;
    type Memory = Memory<B, D>;

    fn memory(&self, b: &mut B, _: Limits) -> Memory<B, D> {
        // One more, for the copy that a fork makes of its last page.
        let pages = self.config.cache_tokens.div_ceil(PAGE_TOKENS) + 1;
        Memory {
            kv: b.kv(self.decoder.kv_shape(), pages),
            cache: PrefixCache::new(pages),
            batch: TokenBatch::default(),
            scratch: Default::default(),
            samples: Samples::default(),
        }
    }

    fn status(&self, state: &State) -> Status {
        match state.phase {
            Phase::Idle => Status::Idle,
            Phase::Asked(_) | Phase::Planning | Phase::Constraining(_) => Status::NeedsCpu,
            Phase::Running(_) => Status::Ready,
        }
    }

    fn push(&self, sequence: &mut Thinking, question: Question) {
        sequence.state.phase = Phase::Asked(question);
    }

    fn prepare(&self, sequence: &mut Thinking) {
        let task = match std::mem::take(&mut sequence.state.phase) {
            Phase::Asked(Question::Reply(completion)) => {
                sequence.state.reply = Some(Reply::new(completion, &self.prompter.chat).into());
                sequence.state.phase = Phase::Planning;
                return <Self as Model<B>>::prepare(self, sequence);
            }
            Phase::Asked(question) => self.prompter.begin(question),
            Phase::Planning => {
                let Some(reply) = &mut sequence.state.reply else { return };
                let Some(need) = reply.advance(&self.prompter.chat, &mut sequence.outputs) else { return };
                self.prompter.serve(reply, need)
            }
            Phase::Constraining(mut task) => {
                let Purpose::Generate(generation) = &mut task.purpose else { return };
                return match generation.follow_grammar(&self.prompter.chat, &mut task.tokens) {
                    Ok(outcome) => Self::pass_on(sequence, task, outcome),
                    Err(cause) => sequence.failure = Some(ModelError::Call(cause)),
                };
            }
            other => return sequence.state.phase = other,
        };
        match task {
            Ok(task) => {
                (sequence.state.phase, sequence.state.is_stale) =
                    (Phase::Running(task.into()), sequence.state.id.is_some())
            }
            Err(error) => sequence.failure = Some(error),
        }
    }

    fn step(&self, b: &mut B, mut batch: Batch<State, Item<Text>>, memory: &mut Memory<B, D>) {
        let first = &mut *batch.ready[0];
        if let Phase::Running(task) = &first.state.phase
            && matches!(task.purpose, Purpose::Prefill)
            && memory.cache.knows(first.session, &task.tokens)
        {
            return self.accept(first, 0, &[], |_| Prompt::default());
        }
        let mut planned = self.plan(b, batch, memory);
        let Memory { kv, cache, batch, scratch, samples } = memory;
        if planned.is_empty() {
            return;
        }
        let logits = self.decoder.forward(b, batch, kv, scratch);
        let ids = Vec::from_iter(planned.iter().map(|(_, id)| *id));
        planned.retain_mut(|(sequence, id)| {
            let Some(task) = sequence.state.task().filter(|task| task.tokens.len() == cache.get(*id).tokens.len())
            else {
                return false;
            };
            if let Some(length) = task.instructions.take().filter(|&length| length > 0) {
                cache.share_instructions(*id, length);
            }
            let needs_logits = !matches!(task.purpose, Purpose::Prefill);
            if !needs_logits {
                self.accept(sequence, 0, &[], |_| Prompt::default());
            }
            needs_logits
        });
        if !planned.is_empty() {
            let tasks = planned.iter_mut().filter_map(|(sequence, _)| sequence.state.task());
            b.sample(logits, tasks.map(|task| self.sampling(task)), samples);
        }
        for (row, state) in self.decoder.hidden_states(b, batch, scratch) {
            let index = batch.layout.spans().partition_point(|span| span.rows.end <= row);
            cache.add_state(ids[index], batch.layout.spans()[index].position(row), state);
        }
        for (row, (sequence, id)) in planned.into_iter().enumerate() {
            let prompt = |task: &Task| match self.decoder.feeds_talker() {
                true => Prompt {
                    tokens: task.tokens.clone(),
                    media: task.media.clone(),
                    states: cache.get(id).states.clone(),
                },
                false => Prompt::default(),
            };
            self.accept(sequence, samples[row].token, samples.scores(row), prompt);
        }
    }

    fn close(&self, state: State, memory: &mut Memory<B, D>) {
        state.id.into_iter().for_each(|id| memory.cache.close(id));
    }

    fn forget(&self, session: SessionId, memory: &mut Memory<B, D>) {
        memory.cache.forget(session);
    }

    fn page_counts(&self, memory: &Memory<B, D>) -> [usize; 3] {
        memory.cache.page_counts()
    }
}

impl State {
    fn task(&mut self) -> Option<&mut Task> {
        if let Phase::Running(task) = &mut self.phase { Some(task) } else { None }
    }
}
