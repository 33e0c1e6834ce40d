//! A reply as it is generated: words, with any reasoning left out, and then drafts of calls, whose every token a grammar
//! allows.

use super::emitter::Piece;
use super::sampler::Sampler;
use crate::compute::{SamplingParams, TokenMask};
use crate::engine::job::Completion;
use crate::functions::{Constraint, Tools};
use crate::models::llama::{CallStyle, Chat, Detokenizer};
use crate::speech::HiddenSpans;

pub struct Generation {
    sampler: Sampler,
    /// How many more tokens it may choose.
    allowance: usize,
    context: usize,
    tools: Tools,
    /// The places of the tools that it may call.
    callable: Vec<usize>,
    has_words: bool,
    is_spoken: bool,
    text: Detokenizer,
    hidden: HiddenSpans,
    phase: Phase,
    mask: Option<TokenMask>,
    pending: Option<Pending>,
    /// The words that it has made since this was last drained.
    pub pieces: Vec<Piece>,
    /// The name and arguments of each call. The last is unfinished if it ran out of tokens.
    pub drafts: Vec<(String, String)>,
}

/// In a call it holds a place in a grammar.
enum Phase {
    Words,
    Name(Constraint, String),
    Arguments(Constraint),
}

/// Work with a grammar, which is too slow for a model's thread.
enum Pending {
    /// Of a call, with the text that leads into it.
    Opening(&'static str),
    Token(u32, String),
}

#[derive(PartialEq, Eq)]
pub enum Outcome {
    Open,
    /// It is open, once [`Generation::follow_grammar`] has been called.
    NeedsGrammar,
    Complete,
    OutOfTokens,
}

impl Generation {
    /// For the reply to the prompt `tokens`.
    pub fn new(reply: &Completion, callable: Vec<usize>, chat: &Chat, tokens: &[u32], context: usize) -> Self {
        Self {
            sampler: Sampler::new(reply.sampling, chat.sampling, tokens, chat.vocabulary),
            allowance: reply.max_tokens.clamp(1, context),
            context,
            tools: reply.tools.clone(),
            callable,
            has_words: false,
            is_spoken: reply.delivery.is_some(),
            text: Detokenizer::default(),
            hidden: HiddenSpans::after_prompt(&chat.ending(tokens)),
            phase: Phase::Words,
            mask: None,
            pending: None,
            pieces: Vec::new(),
            drafts: Vec::new(),
        }
    }

    /// For its next token.
    pub fn sampling(&mut self) -> SamplingParams<'_> {
        SamplingParams { mask: self.mask.as_ref(), ..self.sampler.params() }
    }

    /// Starts the reply with a call.
    pub fn insist(&mut self, chat: &Chat, tokens: &mut Vec<u32>) -> Result<(), String> {
        let reasoning = if self.hidden.is_in_reasoning() { "\n</think>\n\n" } else { "" };
        let lead = match chat.call_style {
            CallStyle::Tagged => format!("{reasoning}<tool_call>\n"),
            CallStyle::Bare => reasoning.into(),
            CallStyle::Listed => "<tool_call>[".into(),
            CallStyle::Coached => " ".into(),
        };
        self.open_call(&lead, chat, tokens)?;
        if tokens.len() >= self.context {
            return Err("the context has no room left for a call".into());
        }
        self.constrain()
    }

    /// Takes the token that was sampled, and unless it is a stop adds it to `tokens`.
    pub fn take(&mut self, token: u32, chat: &Chat, tokens: &mut Vec<u32>) -> Outcome {
        if chat.stops.contains(&token) {
            self.finish();
            return Outcome::Complete;
        }
        tokens.push(token);
        self.sampler.take(token);
        self.allowance -= 1;
        let text = self.text.push(chat, token);
        if !matches!(self.phase, Phase::Words) {
            self.pending = Some(Pending::Token(token, text));
        } else if self.take_words(&text, chat, tokens) {
            return Outcome::Complete;
        }
        if self.pending.is_some() { Outcome::NeedsGrammar } else { self.go_on(tokens) }
    }

    /// Adds to `tokens` any that have to follow, and works out which may come after those.
    pub fn follow_grammar(&mut self, chat: &Chat, tokens: &mut Vec<u32>) -> Result<Outcome, String> {
        match self.pending.take() {
            Some(Pending::Opening(lead)) => self.open_call(lead, chat, tokens)?,
            Some(Pending::Token(token, text)) if self.take_call(token, &text, chat, tokens)? => {
                return Ok(Outcome::Complete);
            }
            Some(Pending::Token(..)) | None => {}
        }
        self.constrain().map(|()| self.go_on(tokens))
    }

    /// Says whether the reply is complete.
    fn take_call(&mut self, token: u32, text: &str, chat: &Chat, tokens: &mut Vec<u32>) -> Result<bool, String> {
        Ok(match &mut self.phase {
            Phase::Words => false,
            Phase::Name(grammar, name) => {
                *name += text;
                if grammar.take(token)? {
                    let name = std::mem::take(name);
                    self.open_arguments(name.trim_end_matches(['"', ',']), "", chat, tokens)?;
                }
                false
            }
            Phase::Arguments(grammar) => {
                let has_ended = grammar.take(token)?;
                if let Some((_, arguments)) = self.drafts.last_mut() {
                    *arguments += text;
                    if let Some(whole) = arguments.strip_suffix(chat.call_style.closing()).filter(|_| has_ended) {
                        arguments.truncate(whole.len());
                    }
                }
                has_ended && self.close_call(chat, tokens)?
            }
        })
    }

    fn go_on(&mut self, tokens: &[u32]) -> Outcome {
        if self.allowance > 0 && tokens.len() < self.context {
            return Outcome::Open;
        }
        self.finish();
        let has_whole_calls = !self.drafts.is_empty() && !matches!(self.phase, Phase::Arguments(..));
        if has_whole_calls { Outcome::Complete } else { Outcome::OutOfTokens }
    }

    /// Passes on the words that were held back.
    fn finish(&mut self) {
        if self.drafts.is_empty() && matches!(self.phase, Phase::Words) {
            self.pieces.push(Piece::Words(self.hidden.push("", true)));
        }
    }

    /// Says whether the reply is complete: words after a call could only be a guess at its result.
    fn take_words(&mut self, text: &str, chat: &Chat, tokens: &mut Vec<u32>) -> bool {
        let (words, may_call) = (self.hidden.push(text, false), !self.callable.is_empty());
        // In writing, a brace after words may be code.
        let opens_call = chat.call_style == CallStyle::Bare && !self.has_words;
        let brace = words.find('{').filter(|&at| self.is_spoken || (at == 0 && opens_call));
        if let Some(at) = brace.filter(|_| !self.tools.declared.is_empty()) {
            self.pieces.extend(self.drafts.is_empty().then(|| Piece::Words(words[..at].into())));
            tokens.pop();
            self.pending = match chat.call_style {
                CallStyle::Bare if may_call => Some(Pending::Opening("")),
                CallStyle::Tagged if may_call => Some(Pending::Opening("<tool_call>\n")),
                _ => None,
            };
            return self.pending.is_none();
        } else if !self.drafts.is_empty() && !words.is_empty() {
            return true;
        }
        self.has_words |= !words.is_empty();
        self.pieces.extend(self.drafts.is_empty().then_some(Piece::Words(words)));
        if may_call && chat.call_style == CallStyle::Tagged && self.hidden.is_in_call() {
            self.pending = Some(Pending::Opening(if text.ends_with('\n') { "" } else { "\n" }));
        }
        false
    }

    fn open_call(&mut self, lead: &str, chat: &Chat, tokens: &mut Vec<u32>) -> Result<(), String> {
        let opening = format!("{lead}{}", CallStyle::OPENING);
        let names: Vec<String> = self.callable.iter().map(|&place| self.tools.declared[place].name.clone()).collect();
        if let [name] = &names[..] {
            return self.open_arguments(name, &format!("{opening}{name}\","), chat, tokens);
        }
        let grammar = chat.grammars.one_of(names.iter().map(|name| format!("{name}\",")))?;
        (self.phase, self.text) = (Phase::Name(grammar, String::new()), Detokenizer::default());
        dictate(&opening, chat, tokens)
    }

    fn open_arguments(&mut self, name: &str, lead: &str, chat: &Chat, tokens: &mut Vec<u32>) -> Result<(), String> {
        let tool = self.tools.declared.iter().find(|tool| tool.name == name).ok_or("the thinker named no tool")?;
        (self.phase, self.text) = (Phase::Arguments(chat.grammars.arguments(tool)?), Detokenizer::default());
        self.drafts.push((name.into(), String::new()));
        dictate(&format!("{lead}{}", chat.call_style.middle()), chat, tokens)
    }

    /// Says whether the reply is complete.
    fn close_call(&mut self, chat: &Chat, tokens: &mut Vec<u32>) -> Result<bool, String> {
        (self.phase, self.hidden) = (Phase::Words, HiddenSpans::default());
        let is_last = chat.call_style != CallStyle::Tagged || self.drafts.len() == self.tools.max_calls();
        if is_last { Ok(true) } else { dictate("</tool_call>", chat, tokens).map(|()| false) }
    }

    fn constrain(&mut self) -> Result<(), String> {
        self.mask = match &mut self.phase {
            Phase::Words => None,
            Phase::Name(grammar, _) | Phase::Arguments(grammar) => {
                let allowed = grammar.allowed()?;
                Some(TokenMask::new(allowed.len(), |token| allowed.is_allowed(token)))
            }
        };
        Ok(())
    }
}

/// Text that leaves the thinker no choice is prefilled, like a prompt.
fn dictate(text: &str, chat: &Chat, tokens: &mut Vec<u32>) -> Result<(), String> {
    tokens.extend(chat.encode(text).map_err(|cause| cause.to_string())?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::functions::Tool;

    fn take(generation: &mut Generation, token: u32, chat: &Chat, tokens: &mut Vec<u32>) -> Outcome {
        match generation.take(token, chat, tokens) {
            Outcome::NeedsGrammar => generation.follow_grammar(chat, tokens).unwrap(),
            outcome => outcome,
        }
    }

    /// Stands in for a thinker that wants to write `wish`, and reads what is dictated to it. Gives the pieces,
    /// with a bar before and after each name.
    fn write(template: &str, is_spoken: bool, wish: &str) -> (String, Outcome) {
        let chat = Chat::with_template(Chat::template(template));
        let tools =
            ["get_time", "get_weather"].map(|name| Tool::new(name, "", Some(&json!({"type": "object"}))).unwrap());
        let reply = Completion {
            tools: Tools { declared: tools.into(), ..Tools::default() },
            max_tokens: 99,
            ..Completion::default()
        };
        let (mut generation, mut tokens) = (Generation::new(&reply, vec![0, 1], &chat, &[], 1000), Vec::new());
        generation.is_spoken = is_spoken;
        let mut outcome = Outcome::Open;
        while outcome == Outcome::Open {
            let mut detokenizer = Detokenizer::default();
            let so_far: String = tokens.iter().map(|&token| detokenizer.push(&chat, token)).collect();
            let Some(&token) = chat.encode(wish.strip_prefix(&so_far).expect(&so_far)).unwrap().first() else { break };
            assert!(generation.sampling().mask.is_none_or(|mask| mask.allows(token as usize)), "{so_far}");
            outcome = take(&mut generation, token, &chat, &mut tokens);
        }
        let words =
            generation.pieces.into_iter().map(|piece| if let Piece::Words(text) = piece { text } else { "?".into() });
        (
            words.chain(generation.drafts.iter().map(|(name, arguments)| format!("|{name}|{arguments}"))).collect(),
            outcome,
        )
    }

    #[test]
    fn words_and_calls_are_told_apart_and_reasoning_is_neither() {
        let call = |name, arguments| {
            format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
        };
        let (first, second) = (call("get_weather", r#"{"at": {"x": "é}"}}"#), call("get_time", "{}"));
        let (text, outcome) =
            write("tagged", true, &format!("<think>{first}</think>\n\nOne moment.{first}\n{second} It is sunny."));
        assert_eq!(text, r#"One moment.|get_weather|{"at": {"x": "é}"}}|get_time|{}"#);
        assert!(outcome == Outcome::Complete);

        let (text, outcome) = write("bare", false, r#"{"name": "get_time", "parameters": {"zone": 1}} and so on"#);
        assert!(text == r#"|get_time|{"zone": 1}"# && outcome == Outcome::Complete, "{text}");
        assert_eq!(write("bare", false, "A set is {1, 2}.").0, "A set is {1, 2}.");
        assert_eq!(write("bare", true, "Wait.\n{\"name\": \"get_time\", \"parameters\": {}}").0, "Wait.\n|get_time|{}");
    }

    #[test]
    fn a_call_that_lacks_its_tags_is_given_them_and_is_not_spoken() {
        let chat = Chat::with_template(Chat::template("tagged"));
        let tools = Tools { declared: [Tool::new("f", "", None).unwrap()].into(), ..Tools::default() };
        let (reply, mut tokens) = (Completion { tools, max_tokens: 9, ..Completion::default() }, Vec::new());
        let mut generation = Generation { is_spoken: true, ..Generation::new(&reply, vec![0], &chat, &[], 1000) };
        take(&mut generation, chat.encode("{\"").unwrap()[0], &chat, &mut tokens);
        assert_eq!(tokens, chat.encode("<tool_call>\n{\"name\": \"f\", \"arguments\":").unwrap());
        assert!(matches!(&generation.pieces[..], [Piece::Words(words)] if words.is_empty()));
        assert_eq!(generation.drafts, [("f".into(), String::new())]);
    }
}
