//! From a conversation to tokens through the checkpoint's own chat template, and from tokens back to text.

mod coaching;
mod marks;
mod template;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::GenerationConfig;
use crate::compute::TokenMask;
use crate::functions::{Call, Grammars, Similarity, Tool, WordsAlone};
use crate::models::embeddings::Embeddings;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;
use crate::models::stand_in::ForcedReply;
use crate::models::tokenizer::read_tokenizer;
use crate::speech::HiddenSpans;
use crate::text::spaced;
pub use coaching::FewShot;
use marks::{Marks, content};
pub use template::CallStyle;
use template::Templates;

/// A Unicode noncharacter. Text is encoded in separate pieces wherever it stands, so that what a caller writes
/// can never spell a control token.
const BREAK: char = '\u{fdd0}';
/// Follows the last message when a prompt is to stop there.
const OPEN_END: char = '\u{fdd1}';
/// A message's role and separators, as if they were this many bytes of text.
const MESSAGE_BYTES: usize = 24;

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    /// Pictures and sounds, which come before the text.
    pub media: Vec<Embeddings>,
    pub text: String,
    /// What a message of [`Role::Tool`] is the result of.
    pub call: Option<Call>,
    /// The words of its sounds, which a thinker that hears is not shown.
    pub transcript: String,
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, media: Vec::new(), text: text.into(), call: None, transcript: String::new() }
    }

    /// The user's pictures, and words about them.
    pub fn showing(media: Vec<Embeddings>, text: impl Into<String>) -> Self {
        Self { media, ..Self::new(Role::User, text) }
    }

    /// What the thinker is told that a call gave.
    pub fn result(&self) -> &str {
        if self.text.is_empty() { "No result has come yet." } else { &self.text }
    }

    /// Prose has about four bytes to a token.
    pub fn rough_tokens(&self) -> usize {
        self.size() / 4
    }

    /// In bytes, with its pictures and its role counted as if they were text.
    fn size(&self) -> usize {
        let call = self.call.as_ref().map_or(0, |call| call.name.len() + call.arguments.len() + 4 * MESSAGE_BYTES);
        self.text.len() + call + 4 * self.media.iter().map(|item| item.rows).sum::<usize>() + MESSAGE_BYTES
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    /// The assistant's call and its result as one message, so that no cut of history can part them. It has no text
    /// while the result is missing.
    Tool,
}

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error(
        "the instructions, the tools and the last message do not fit in the {0} tokens that the context has for a prompt"
    )]
    TooLong(usize),
    #[error("the model's chat template refused the conversation: {0}")]
    Template(#[from] minijinja::Error),
    #[error("the model's tokenizer failed: {0}")]
    Tokenizer(tokenizers::Error),
    #[error("the model's chat template has no place for these pictures")]
    Blind,
}

pub struct Chat {
    tokenizer: Arc<Tokenizer>,
    templates: Templates,
    control_tokens: Vec<String>,
    /// The tokens that open and close hidden spans. They are decoded even if they are special.
    tags: Vec<(u32, &'static str)>,
    pub call_style: CallStyle,
    /// Its template writes a message's calls. Otherwise they go in the message's text.
    writes_calls: bool,
    /// Its template takes a list of parts for a message that has media.
    takes_parts: bool,
    pub grammars: Arc<Grammars>,
    /// The tokens that end a reply.
    pub stops: Vec<u32>,
    pub vocabulary: u32,
    pub sampling: GenerationConfig,
    /// For the planner, if that makes its calls.
    pub similarity: Arc<dyn Similarity>,
    forced: Option<ForcedReply>,
}

impl Chat {
    pub fn load(checkpoint: &Checkpoint, vocabulary: usize) -> Result<Self> {
        let json = |file: &str| -> Result<Value> {
            checkpoint.optional_file(file)?.map_or(Ok(Value::Null), |path| read_json(&path))
        };
        let tokenizer = Arc::new(read_tokenizer(checkpoint)?);
        let largest = tokenizer.get_vocab(true).into_values().max().unwrap_or(0);
        ensure!((largest as usize) < vocabulary, "its tokenizer has more than the model's {vocabulary} tokens");
        let (templates, listed) = if checkpoint.is_random {
            (Templates::stand_in(&json("config.json")?)?, Value::Null)
        } else {
            let templates = Templates::load(checkpoint, &json("tokenizer_config.json")?)?;
            (templates, json("generation_config.json")?["eos_token_id"].take())
        };

        let listed = listed.as_array().map_or(std::slice::from_ref(&listed), Vec::as_slice);
        let listed = listed.iter().filter_map(Value::as_u64).filter(|&id| id < vocabulary as u64).map(|id| id as u32);
        let mut stops: Vec<u32> = listed.chain(tokenizer.token_to_id(&templates.eos)).collect();
        stops.sort_unstable();
        stops.dedup();
        ensure!(!stops.is_empty(), "it names no token that ends a reply");

        let added = tokenizer.get_added_tokens_decoder().into_values().map(|token| token.content);
        let control_tokens = added.filter(|token| token.starts_with(['<', '[']) && token.len() > 2).collect();
        let tags = HiddenSpans::tags().filter_map(|tag| Some((tokenizer.token_to_id(tag)?, tag))).collect();
        let call_style = templates.call_style(&json("config.json")?);
        let writes_calls = templates.writes_calls(call_style);
        let grammars = Grammars::new(Arc::clone(&tokenizer), vocabulary, stops[0], call_style.closing()).into();
        let forced = checkpoint.is_random.then(|| ForcedReply::new(&tokenizer, vocabulary));
        let (vocabulary, sampling) = (vocabulary as u32, GenerationConfig::default());
        Ok(Self {
            tokenizer,
            templates,
            control_tokens,
            tags,
            call_style,
            writes_calls,
            takes_parts: json("config.json")?["model_type"] != "minicpmo",
            grammars,
            stops,
            vocabulary,
            sampling,
            similarity: Arc::new(WordsAlone),
            forced,
        })
    }

    /// Leaves its calls to the planner, whatever it was trained to do.
    pub fn use_planner(&mut self) {
        if !self.call_style.is_planned() {
            (self.call_style, self.writes_calls) = (CallStyle::Coached, false);
            let (tokenizer, closing) = (Arc::clone(&self.tokenizer), self.call_style.closing());
            self.grammars = Grammars::new(tokenizer, self.vocabulary as usize, self.stops[0], closing).into();
        }
    }

    /// With random weights, the tokens that may follow the first `written` of a reply. They make it three sentences.
    pub fn forced(&self, written: usize) -> Option<&TokenMask> {
        self.forced.as_ref().map(|forced| forced.mask(written))
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>, PromptError> {
        let mut tokens = Vec::new();
        for piece in text.split(BREAK) {
            tokens.extend(self.tokenizer.encode_fast(piece, false).map_err(PromptError::Tokenizer)?.get_ids());
        }
        Ok(tokens)
    }

    /// With no control tokens, whatever it spells.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>, PromptError> {
        self.encode(&self.as_text(text))
    }

    /// The last few tokens as they were written, control tokens included.
    pub fn ending(&self, tokens: &[u32]) -> String {
        self.tokenizer.decode(&tokens[tokens.len().saturating_sub(8)..], false).unwrap_or_default()
    }

    /// At most `budget` tokens that ask for the assistant's next message.
    pub fn prompt(&self, messages: &[Message], budget: usize) -> Result<Vec<u32>, PromptError> {
        self.prompt_with_tools(messages, &[], budget)
    }

    pub fn prompt_with_tools(
        &self,
        messages: &[Message],
        tools: &[Tool],
        budget: usize,
    ) -> Result<Vec<u32>, PromptError> {
        self.fit(messages, &self.declare(tools), budget, false)
    }

    /// At most `budget` tokens that stop after the text of the last message, or after the tools if they come later.
    pub fn open_prompt(&self, messages: &[Message], tools: &[Tool], budget: usize) -> Result<Vec<u32>, PromptError> {
        let tools = self.declare(tools);
        if !tools.is_empty() && messages.iter().all(|message| message.role == Role::System) {
            return self.fit(&[messages, &[Message::new(Role::User, "")]].concat(), &tools, budget, true);
        }
        self.fit(messages, &tools, budget, true)
    }

    /// The tools as the template is given them.
    fn declare(&self, tools: &[Tool]) -> Vec<Value> {
        let tools = tools.iter().filter(|_| !self.call_style.is_planned());
        tools.map(|tool| self.as_data(&tool.declaration())).collect()
    }

    /// Leaves out the oldest turns until the rest fit. The cuts are a stride apart, counted from the start of the
    /// conversation, so the prompt keeps its beginning, and with it its cache, for many turns.
    fn fit(&self, messages: &[Message], tools: &[Value], budget: usize, open: bool) -> Result<Vec<u32>, PromptError> {
        let (instructions, turns) = messages.split_at(messages.iter().take_while(|m| m.role == Role::System).count());
        let fixed: usize = instructions.iter().map(Message::size).sum();
        let total: usize = turns.iter().map(Message::size).sum();
        // A question is never parted from its pictures, nor from the results that answer it.
        let is_question = |message: &Message| matches!(message.role, Role::User | Role::Tool);
        let question = turns.iter().rposition(|message| !is_question(message)).map_or(0, |before| before + 1);
        let has_picture = |message: &Message| !message.media.iter().all(Embeddings::is_sound);
        let last_words =
            turns.iter().rposition(|message| message.role == Role::User).filter(|_| question < turns.len());
        let last = (question..turns.len()).rfind(|&at| has_picture(&turns[at])).or(last_words);
        let last = last.unwrap_or(turns.len().saturating_sub(1));
        let (mut dropped, mut next_cut) = (0, 0);
        for first in 0..=last {
            let is_last = first == last;
            if is_last || first == 0 || (dropped >= next_cut && turns[first].role == Role::User) {
                next_cut = dropped + budget;
                // Far more bytes than prose has to a token are not worth encoding to find out.
                if fixed + total - dropped <= budget * if is_last { 16 } else { 6 } {
                    let kept = || instructions.iter().chain(&turns[first..]);
                    let encode = |open| self.show(self.encode(&self.render(kept(), tools, open)?)?, kept());
                    // An open prompt is cut where the whole one would be, so that the two share a cache.
                    let whole = encode(false)?;
                    if whole.len() <= budget {
                        return if open { encode(true) } else { Ok(whole) };
                    }
                }
            }
            dropped += turns.get(first).map_or(0, Message::size);
        }
        // A message that was too long to answer has become part of this question, and no cut can pass its pictures.
        let (earlier, latest) =
            turns.split_at(last_words.filter(|&at| at > last + 1).ok_or(PromptError::TooLong(budget))?);
        let pictures = earlier.iter().skip(question).filter(|message| has_picture(message));
        self.fit(&Vec::from_iter(instructions.iter().chain(pictures).chain(latest).cloned()), tools, budget, open)
    }

    /// Puts each media item's own tokens in place of its mark.
    fn show<'a>(&self, tokens: Vec<u32>, messages: impl Iterator<Item = &'a Message>) -> Result<Vec<u32>, PromptError> {
        let mut media = messages.flat_map(|message| &message.media).peekable();
        let mut shown = Vec::with_capacity(tokens.len());
        for token in tokens {
            let marks = |item| Marks::of(item, self.takes_parts);
            match media.next_if(|item| self.tokenizer.token_to_id(marks(item).mark) == Some(token)) {
                Some(item) => shown.extend(marks(item).tokens(item, &self.tokenizer).ok_or(PromptError::Blind)?),
                None => shown.push(token),
            }
        }
        media.next().map_or(Ok(shown), |_| Err(PromptError::Blind))
    }

    fn render<'a>(
        &self,
        messages: impl Iterator<Item = &'a Message>,
        tools: &[Value],
        open: bool,
    ) -> Result<String, PromptError> {
        // Many templates insist that roles alternate. A turn is its texts, with a picture between each and the next.
        let mut turns: Vec<(Role, Vec<String>, Option<&Call>)> = Vec::new();
        let (mut follows_result, mut parts) = (false, Vec::new());
        for message in messages {
            let told = coaching::told(message).filter(|_| self.call_style.is_planned());
            if let (Some(call), None) = (&message.call, &told) {
                let words = turns.pop_if(|(role, ..)| *role == Role::Assistant).map(|(_, texts, _)| texts);
                turns.push((Role::Assistant, words.unwrap_or_else(|| vec![String::new()]), Some(call)));
                turns.push((Role::Tool, vec![self.as_text(message.result())], Some(call)));
                continue;
            }
            let role = if told.is_some() { Role::User } else { message.role };
            let mut texts =
                turns.pop_if(|(last, ..)| *last == role).map_or_else(|| vec![String::new()], |(_, texts, _)| texts);
            texts.extend(message.media.iter().map(|_| String::new()));
            parts.extend(message.media.iter().map(|item| Marks::of(item, self.takes_parts)));
            let last = texts.len() - 1;
            if !texts[last].is_empty() {
                texts[last].push(if role == Role::System || told.is_some() || follows_result { '\n' } else { ' ' });
            }
            texts[last] += &self.as_text(told.as_ref().unwrap_or(&message.text));
            turns.push((role, texts, None));
            follows_result = told.is_some();
        }
        // Llama 3 writes the tools into the user's first message, and most templates read a first message of some kind.
        let first = turns.iter().take_while(|(role, ..)| *role == Role::System).count();
        let needs_user = (self.call_style == CallStyle::Bare && !tools.is_empty()) || (turns.is_empty() && !open);
        if needs_user && turns.get(first).is_none_or(|turn| turn.0 != Role::User) {
            turns.insert(first, (Role::User, vec![String::new()], None));
        }
        if let Some(last) = turns.last_mut().and_then(|(_, texts, _)| texts.last_mut()).filter(|_| open) {
            last.push(OPEN_END);
        }
        let mut parts = parts.into_iter();
        let turns: Vec<Value> =
            turns.iter().map(|(role, texts, call)| self.turn(*role, content(texts, &mut parts), *call)).collect();
        let mut text = self.templates.render(&turns, tools, !open)?;
        text.truncate(text.find(OPEN_END).unwrap_or(text.len()));
        Ok(text)
    }

    fn turn(&self, role: Role, content: Value, call: Option<&Call>) -> Value {
        let Some(call) = call else { return json!({"role": role, "content": content}) };
        let (id, name) = (self.as_text(&call.id), self.as_text(&call.name));
        if role == Role::Tool {
            return json!({"role": role, "content": content, "name": name, "tool_call_id": id});
        }
        let function = json!({"name": name, "arguments": self.as_data(&call.parsed_arguments())});
        if let (false, Some(words)) = (self.writes_calls, content.as_str()) {
            return json!({"role": role, "content": format!("{words}<tool_call>\n{}\n</tool_call>", spaced(&function))});
        }
        json!({"role": role, "content": content, "tool_calls": [{"id": id, "type": "function", "function": function}]})
    }

    /// With every string in it made plain text.
    fn as_data(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.as_text(text).into(),
            Value::Array(values) => values.iter().map(|value| self.as_data(value)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, value)| (self.as_text(key), self.as_data(value))).collect()
            }
            other => other.clone(),
        }
    }

    fn as_text(&self, text: &str) -> String {
        let mut text = text.replace([BREAK, OPEN_END], "");
        if text.contains(['<', '[']) {
            for token in &self.control_tokens {
                text = text.replace(token, &format!("{}{BREAK}{}", &token[..1], &token[1..]));
            }
        }
        text
    }
}

/// Turns a reply's tokens into text as they come, holding back the bytes of an unfinished character.
#[derive(Default)]
pub struct Detokenizer {
    tokens: Vec<u32>,
    prefix: String,
    prefix_index: usize,
    has_begun: bool,
}

impl Detokenizer {
    pub fn push(&mut self, chat: &Chat, token: u32) -> String {
        if let Some((_, tag)) = chat.tags.iter().find(|(own, _)| *own == token) {
            return (*tag).into();
        }
        let Self { tokens, prefix, prefix_index, has_begun } = self;
        let text = tokenizers::step_decode_stream(&chat.tokenizer, vec![token], true, tokens, prefix, prefix_index);
        let mut text = text.ok().flatten().unwrap_or_default();
        // The space after "Assistant:" belongs to the template.
        if !*has_begun {
            text = text.trim_start().into();
            *has_begun = !text.is_empty();
        }
        text
    }
}
