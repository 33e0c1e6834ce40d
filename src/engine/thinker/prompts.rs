//! What a thinker is asked, as tokens to prefill and a purpose for the logits that follow them. All of this runs on the
//! CPU pool.

use super::generation::Generation;
use super::prefix_cache::{Slot, common_prefix};
use crate::engine::job::{Completion, Embeddings, Message, ModelError, Role, Usage};
use crate::functions::Tool;
use crate::models::llama::{CallStyle, Chat, FewShot};

/// A coached thinker calls a tool when it gives that tool's topic this probability.
const ON_TOPIC: f32 = 0.35;
/// It then chooses among the tools whose topics are at least this share as likely as the likeliest.
const RIVAL: f32 = 0.25;
const MAX_RIVALS: usize = 8;

/// The jobs of these names.
pub enum Question {
    Reply(Completion),
    WeighTurnEnd(Completion),
    Prefill(Completion),
    Judge(Vec<Message>),
}

pub struct Task {
    /// The prompt, and what has been generated.
    pub tokens: Vec<u32>,
    pub media: Vec<Embeddings>,
    /// How many tokens the instructions fill, until they have been shared.
    pub instructions: Option<usize>,
    pub usage: Usage,
    pub purpose: Purpose,
    pub scored: Scored,
    pub slot: Slot,
}

pub enum Purpose {
    Generate(Box<Generation>),
    /// Finds which tool, if any, this reply should call. A group is scored for each.
    FindTopic(Completion),
    WeighTurnEnd,
    Prefill,
    /// Yes is scored, and then no.
    Judge,
}

impl Purpose {
    /// No caller is waiting for it, so it must not make one wait.
    pub fn is_background(&self) -> bool {
        matches!(self, Self::Prefill | Self::Judge)
    }
}

/// Groups of tokens, each of whose total probability is wanted.
#[derive(Clone, Default)]
pub struct Scored {
    pub tokens: Vec<u32>,
    sizes: Vec<usize>,
}

impl Scored {
    fn new(groups: &[Vec<u32>]) -> Self {
        Self { tokens: groups.concat(), sizes: groups.iter().map(Vec::len).collect() }
    }

    pub fn probabilities(&self, log_probs: &[f32]) -> Vec<f32> {
        let mut each = log_probs.iter().map(|log_prob| log_prob.exp());
        self.sizes.iter().map(|&size| each.by_ref().take(size).sum()).collect()
    }
}

pub struct Prompter {
    pub chat: Chat,
    context: usize,
    /// The tokens that end a sentence or a message.
    endings: Scored,
    answers: Scored,
}

impl Prompter {
    pub fn new(chat: Chat, context: usize) -> Self {
        let single_tokens = |texts: [&str; 4]| -> Vec<u32> {
            texts
                .into_iter()
                .filter_map(|text| chat.encode(text).ok())
                .filter(|tokens| tokens.len() == 1)
                .flatten()
                .collect()
        };
        let endings = Scored::new(&[[single_tokens([".", "?", "!", "\n"]), chat.stops.clone()].concat()]);
        let answers = Scored::new(&[["Yes", " Yes", "yes", " yes"], ["No", " No", "no", " no"]].map(single_tokens));
        Self { chat, context, endings, answers }
    }

    pub fn begin(&self, question: Question) -> Result<Task, ModelError> {
        let open_prompt =
            |reply: &Completion| self.chat.open_prompt(&reply.messages, reply.tools.offered(), self.budget(reply));
        match question {
            Question::Reply(reply) => self.answer(reply),
            Question::WeighTurnEnd(mut reply) => {
                // Hearing closes even half a sentence with a full stop.
                if let Some(Message { text, .. }) = reply.messages.last_mut() {
                    text.truncate(text.trim_end_matches(|c: char| !c.is_alphanumeric()).len());
                }
                let task = self.converse(open_prompt(&reply)?, reply, Purpose::WeighTurnEnd)?;
                Ok(Task { scored: self.endings.clone(), ..task })
            }
            Question::Prefill(reply) => self.converse(open_prompt(&reply)?, reply, Purpose::Prefill),
            Question::Judge(messages) => {
                let tokens = self.chat.prompt(&messages, self.context - 1)?;
                let task = self.converse(tokens, Completion { messages, ..Completion::default() }, Purpose::Judge)?;
                Ok(Task { scored: self.answers.clone(), slot: Slot::Aside, ..task })
            }
        }
    }

    /// What follows [`Purpose::FindTopic`], given the probability of each declared tool's topic.
    pub fn follow_topic(&self, reply: Completion, topics: &[f32]) -> Result<Task, ModelError> {
        let mut rivals = reply.tools.callable();
        rivals.sort_by(|a, b| topics[*b].total_cmp(&topics[*a]));
        rivals.truncate(MAX_RIVALS);
        match rivals.first().map(|&likeliest| topics[likeliest]).filter(|&best| best >= ON_TOPIC) {
            Some(best) => rivals.retain(|&tool| topics[tool] >= RIVAL * best),
            None if reply.tools.must_call() => {}
            None => return self.generate(reply, Vec::new()),
        }
        self.coach(&reply, rivals)
    }

    fn answer(&self, reply: Completion) -> Result<Task, ModelError> {
        let (callable, must_call) = (reply.tools.callable(), reply.tools.must_call());
        let last = reply.messages.iter().rfind(|message| message.role != Role::System);
        let is_asked = last.is_some_and(|last| last.role == Role::User);
        if self.chat.call_style != CallStyle::Coached {
            self.generate(reply, callable)
        } else if must_call && callable.len() == 1 {
            self.coach(&reply, callable)
        } else if must_call || (is_asked && !callable.is_empty()) {
            let few_shot = self.chat.topic_few_shot(&reply.messages, reply.tools.offered(), self.context - 1)?;
            let topics = Vec::from_iter(reply.tools.declared.iter().map(|tool| self.chat.topic_tokens(tool)));
            Ok(Task { scored: Scored::new(&topics), ..Task::of_few_shot(few_shot, Purpose::FindTopic(reply)) })
        } else {
            self.generate(reply, Vec::new())
        }
    }

    fn generate(&self, reply: Completion, callable: Vec<usize>) -> Result<Task, ModelError> {
        let mut tokens = self.chat.prompt_with_tools(&reply.messages, reply.tools.offered(), self.budget(&reply))?;
        let mut generation = Generation::new(&reply, callable, &self.chat, &tokens, self.context);
        if reply.tools.must_call() {
            generation.insist(&self.chat, &mut tokens).map_err(ModelError::Prompt)?;
        }
        let slot = if reply.aside { Slot::Aside } else { Slot::Conversation };
        Ok(Task { slot, ..self.converse(tokens, reply, Purpose::Generate(generation.into()))? })
    }

    fn coach(&self, reply: &Completion, callable: Vec<usize>) -> Result<Task, ModelError> {
        let tools: Vec<&Tool> = callable.iter().map(|&place| &reply.tools.declared[place]).collect();
        let mut few_shot = self.chat.call_few_shot(&reply.messages, &tools, self.budget(reply))?;
        let mut generation = Generation::new(reply, callable, &self.chat, &few_shot.tokens, self.context);
        generation.insist(&self.chat, &mut few_shot.tokens).map_err(ModelError::Prompt)?;
        Ok(Task::of_few_shot(few_shot, Purpose::Generate(generation.into())))
    }

    fn budget(&self, reply: &Completion) -> usize {
        self.context - reply.max_tokens.clamp(1, self.context / 4)
    }

    fn converse(&self, tokens: Vec<u32>, reply: Completion, purpose: Purpose) -> Result<Task, ModelError> {
        if tokens.is_empty() {
            return Err(ModelError::EmptyConversation);
        }
        let Completion { messages, tools, .. } = reply;
        let system = &messages[..messages.iter().take_while(|message| message.role == Role::System).count()];
        let own = self.chat.open_prompt(system, tools.offered(), self.context);
        let instructions = own.ok().map(|own| common_prefix(&own, &tokens));
        let media = messages.into_iter().flat_map(|message| message.media).collect();
        Ok(Task {
            media,
            instructions,
            slot: Slot::Conversation,
            ..Task::of_few_shot(FewShot { tokens, examples: 0 }, purpose)
        })
    }
}

impl Task {
    /// Its examples are shared between sessions as instructions are.
    fn of_few_shot(FewShot { tokens, examples }: FewShot, purpose: Purpose) -> Self {
        let usage = Usage { input_tokens: tokens.len(), ..Usage::default() };
        Self {
            tokens,
            media: Vec::new(),
            instructions: Some(examples),
            usage,
            purpose,
            scored: Scored::default(),
            slot: Slot::Aside,
        }
    }
}
