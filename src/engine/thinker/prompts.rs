//! What a thinker is asked, as tokens to prefill and a purpose for the logits that follow them. All of this runs on the
//! CPU pool.

use super::generation::Generation;
use super::prefix_cache::{Slot, common_prefix};
use super::reply::{Need, Reply};
use crate::engine::job::{Completion, Embeddings, Message, ModelError, Role, Sampling, Usage};
use crate::functions::{Tool, ToolChoice, Tools};
use crate::models::llama::{Chat, FewShot};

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

    /// A reply that begins here makes no call.
    pub fn begin(&self, question: Question) -> Result<Task, ModelError> {
        let open_prompt =
            |reply: &Completion| self.chat.open_prompt(&reply.messages, reply.tools.offered(), self.budget(reply));
        match question {
            Question::Reply(reply) => self.generate(reply, Vec::new()),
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

    /// The task that gives a reply what it needs next.
    pub fn serve(&self, reply: &Reply, need: Need) -> Result<Task, ModelError> {
        let completion = reply.completion();
        match need {
            Need::Words(callable) => self.generate(completion, callable),
            Need::Draft(tool, request) => self.draft(completion, *tool, &request),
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

    fn draft(&self, reply: Completion, tool: Tool, request: &str) -> Result<Task, ModelError> {
        let mut few_shot = self.chat.call_few_shot(request, &tool, self.budget(&reply))?;
        let tools = Tools { declared: [tool].into(), choice: ToolChoice::Required, one_at_a_time: true };
        // Words are to be copied, which chance and penalties would spoil.
        let sampling = Sampling { temperature: Some(0.0), repetition_penalty: Some(1.0), ..Sampling::default() };
        let reply = Completion { tools, sampling, ..reply };
        let mut generation = Generation::new(&reply, vec![0], &self.chat, &few_shot.tokens, self.context);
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
