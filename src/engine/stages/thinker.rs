//! The Llama decoder as a stage. Every step batches the replies that are being written.

use std::collections::HashMap;
use std::sync::Arc;

use super::WRONG_STAGE;
use super::sequences::{Sequence, Sequences, common_prefix};
use crate::compute::{Backend, PAGE_TOKENS, PageTable, Pick, Picked};
use crate::config;
use crate::engine::job::{Ending, Message, Reply, Role, Usage};
use crate::engine::stage::{Kind, Product, Products, SeatId, Stage, Ticket, Work};
use crate::models::llama::{Chat, Detokenizer, Llama, PromptError, Scratch, Step};
use crate::speech::HiddenSpans;

pub struct Thinker<B: Backend> {
    llama: Arc<Llama<B>>,
    chat: Arc<Chat>,
    config: config::Thinker,
    /// The tokens that end a sentence or a message.
    endings: Vec<u32>,
    kv: B::Kv,
    sequences: Sequences,
    tasks: HashMap<Ticket, Task>,
    started: u64,
    step: Step,
    /// The task of each row of logits.
    choosing: Vec<Ticket>,
    picked: Vec<Picked>,
    scratch: Scratch<B>,
}

struct Task {
    /// Its place in the order of starting.
    serial: u64,
    sequence: Sequence,
    /// How many tokens the instructions fill, until they have been shared.
    instructions: Option<usize>,
    usage: Usage,
    /// `None` for weighing a turn's end.
    writing: Option<Writing>,
    aside: bool,
}

struct Writing {
    temperature: f32,
    random: fastrand::Rng,
    max_tokens: usize,
    text: Detokenizer,
    hidden: HiddenSpans,
}

impl<B: Backend> Thinker<B> {
    pub fn new(device: &mut B, llama: Arc<Llama<B>>, chat: Arc<Chat>, config: &config::Thinker) -> Self {
        // One more, for the copy that a fork makes of its last page.
        let pages = config.cache_tokens.get().div_ceil(PAGE_TOKENS) + 1;
        let marks = [".", "?", "!", "\n"].into_iter().filter_map(|mark| chat.encode(mark).ok());
        let endings = marks.filter(|tokens| tokens.len() == 1).flatten().chain(chat.stops.clone()).collect();
        let (tasks, started, step, choosing, picked, scratch) = Default::default();
        let (kv, sequences, config) = (device.kv(llama.kv_shape(), pages), Sequences::new(pages), config.clone());
        Self { llama, chat, config, endings, kv, sequences, tasks, started, step, choosing, picked, scratch }
    }

    fn task(&self, work: Work) -> Result<Option<Task>, PromptError> {
        let context = self.config.context_tokens.get();
        let budget = |max_tokens: usize| context - max_tokens.clamp(1, context / 4);
        let (messages, mut tokens, writing, aside) = match work {
            Work::Write(reply) => {
                let tokens = self.chat.prompt(&reply.messages, budget(reply.max_tokens))?;
                let writing = Writing {
                    temperature: reply.sampling.temperature,
                    random: fastrand::Rng::with_seed(reply.sampling.seed),
                    max_tokens: reply.max_tokens.clamp(1, context - tokens.len()),
                    text: Detokenizer::default(),
                    hidden: HiddenSpans::after_prompt(&self.chat.ending(&tokens)),
                };
                (reply.messages, tokens, Some(writing), reply.aside)
            }
            Work::WeighTurnEnd(Reply { mut messages, max_tokens, .. }) => {
                // Hearing closes even half a sentence with a full stop.
                if let Some(Message { text, .. }) = messages.last_mut() {
                    text.truncate(text.trim_end_matches(|c: char| !c.is_alphanumeric()).len());
                }
                let tokens = self.chat.open_prompt(&messages, budget(max_tokens))?;
                (messages, tokens, None, false)
            }
            _ => return Ok(None),
        };
        let system = &messages[..messages.iter().take_while(|message| message.role == Role::System).count()];
        let instructions = self.chat.open_prompt(system, context).ok().map(|own| common_prefix(&own, &tokens));
        let usage = Usage { input_tokens: tokens.len(), ..Usage::default() };
        tokens.reserve(writing.as_ref().map_or(0, |writing| writing.max_tokens));
        let sequence = Sequence { table: PageTable::with_capacity(tokens.capacity()), tokens };
        let task = Task { serial: self.started, sequence, instructions, usage, writing, aside };
        Ok(Some(task).filter(|task| !task.sequence.tokens.is_empty()))
    }

    /// Fills the step. Prompts join it only when the most urgent task has one, since they slow every reply beside them.
    fn plan(&mut self, device: &mut B, tasks: &[Ticket]) {
        self.step.clear();
        self.choosing.clear();
        let mut planned: Vec<Ticket> = Vec::with_capacity(self.config.batch.get().min(tasks.len()));
        let mut prompt_rows = self.config.prefill_chunk.get();
        for &ticket in tasks {
            let Some(mut task) = self.tasks.remove(&ticket) else { continue };
            // A second prompt of one session waits, to fork what the first has read.
            let may_read = prompt_rows > 0 && planned.iter().all(|other| other.seat != ticket.seat);
            if task.sequence.table.len() == 0 && may_read {
                let siblings = self.tasks.iter().filter(|(other, _)| other.seat == ticket.seat);
                self.sequences.resume(ticket.seat, &mut task.sequence, siblings.map(|(_, task)| &task.sequence));
                task.usage.cached_tokens = task.sequence.table.len().min(task.usage.input_tokens);
            }
            let (known, unread) = (task.sequence.table.len(), task.sequence.unread().len());
            let rows = if unread == 1 && known > 0 { 1 } else { unread.min(if may_read { prompt_rows } else { 0 }) };
            if rows > 0 && self.make_room(device, &mut task, rows, &planned) {
                prompt_rows = if unread == 1 && planned.is_empty() { 0 } else { prompt_rows.saturating_sub(rows) };
                self.step.tokens.extend(&task.sequence.tokens[known..known + rows]);
                self.step.layout.push(rows, &task.sequence.table);
                if rows == unread {
                    self.step.wanted.push(self.step.tokens.len() as u32 - 1);
                    self.choosing.push(ticket);
                }
                planned.push(ticket);
            }
            self.tasks.insert(ticket, task);
            if planned.len() == self.config.batch.get() {
                break;
            }
        }
    }

    /// Finds pages by evicting kept sequences, and then by sending younger tasks back to their start. The oldest
    /// task therefore always gets through.
    fn make_room(&mut self, device: &mut B, task: &mut Task, rows: usize, planned: &[Ticket]) -> bool {
        loop {
            let copy = |from, to| device.copy_page(&mut self.kv, from, to);
            if self.sequences.pages.extend(&mut task.sequence.table, rows, copy).is_ok() {
                return true;
            }
            if !self.sequences.evict() {
                let others = self.tasks.iter_mut().filter(|(ticket, _)| !planned.contains(ticket));
                let holders = others.map(|(_, other)| other).filter(|other| other.sequence.table.len() > 0);
                match holders.max_by_key(|other| other.serial).filter(|youngest| youngest.serial > task.serial) {
                    Some(youngest) => self.sequences.pages.truncate(&mut youngest.sequence.table, 0),
                    None => return false,
                }
            }
        }
    }

    /// Acts on one row of logits, and gives the product that ends the task if this was its last.
    fn choose(&mut self, device: &mut B, row: usize, products: &mut Products) -> Option<Product> {
        let ticket = self.choosing[row];
        let task = self.tasks.get_mut(&ticket)?;
        if let Some(length) = task.instructions.take().filter(|&length| length > 0) {
            self.sequences.share_instructions(&task.sequence, length);
        }
        let Some(writing) = &mut task.writing else {
            let mut log_probs = Vec::new();
            device.log_probs(&self.scratch.logits, row, &self.endings, &mut log_probs);
            return Some(Product::TurnEnd(log_probs.into_iter().map(f32::exp).sum()));
        };
        let token = self.picked[row].token;
        let has_stopped = self.chat.stops.contains(&token);
        let mut text = String::new();
        if !has_stopped {
            task.sequence.tokens.push(token);
            task.usage.output_tokens += 1;
            text = writing.text.push(&self.chat, token);
        }
        let is_last = has_stopped || task.usage.output_tokens == writing.max_tokens;
        products.push((ticket, Product::Token(writing.hidden.push(&text, is_last))));
        is_last.then_some(Product::Written(Ending {
            out_of_tokens: !has_stopped,
            usage: task.usage,
            ..Ending::default()
        }))
    }
}

impl<B: Backend> Stage<B> for Thinker<B> {
    fn start(&mut self, ticket: Ticket, work: Work) -> Result<(), String> {
        if work.kind() != Kind::Thinker {
            return Err(WRONG_STAGE.into());
        }
        self.started += 1;
        let task = self.task(work).map_err(|cause| cause.to_string())?;
        self.tasks.insert(ticket, task.ok_or("the conversation is empty")?);
        Ok(())
    }

    fn stop(&mut self, ticket: Ticket) {
        match self.tasks.remove(&ticket) {
            Some(task) if task.aside => self.sequences.free(task.sequence),
            Some(task) => self.sequences.keep(ticket.seat, task.sequence),
            None => {}
        }
    }

    fn forget(&mut self, seat: SeatId) {
        if let Some(sequence) = self.sequences.take(seat) {
            self.sequences.free(sequence);
        }
    }

    fn step(&mut self, device: &mut B, tasks: &[Ticket], products: &mut Products) {
        self.plan(device, tasks);
        if self.step.tokens.is_empty() {
            return;
        }
        self.llama.forward(device, &self.step, &mut self.kv, &mut self.scratch);
        if self.choosing.is_empty() {
            return;
        }
        let rules = self.choosing.iter().map(|ticket| {
            let writing = self.tasks.get_mut(ticket).and_then(|task| task.writing.as_mut());
            writing.map_or(Pick::default(), |w| Pick { temperature: w.temperature, draw: w.random.f32(), mask: None })
        });
        device.pick(&self.scratch.logits, rules, &mut self.picked);
        for row in 0..self.choosing.len() {
            if let Some(last) = self.choose(device, row, products) {
                let ticket = self.choosing[row];
                self.stop(ticket);
                products.push((ticket, last));
            }
        }
    }
}
