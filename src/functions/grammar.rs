//! Which tokens may come next in a call, by llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::json;
use tokenizers::Tokenizer;

use super::Tool;
use super::schema::enforce;

/// The compiler recurses through references, and has no bound of its own that fits an ordinary thread.
const COMPILER_STACK_BYTES: usize = 64 << 20;

pub type Compiled = OnceLock<Result<Matcher, String>>;

/// Compiles grammars over one thinker's vocabulary.
pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    info: TokRxInfo,
    /// What the thinker writes after a call's arguments.
    pub closing: &'static str,
    /// Made at the first use, since most servers never need it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// A place in a grammar.
pub struct Constraint(Matcher);

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, stop: u32, closing: &'static str) -> Self {
        Self { tokenizer, info: TokRxInfo::new(vocabulary as u32, stop), closing, factory: OnceLock::new() }
    }

    /// Compiles the tools that have not been compiled yet, up to the first that cannot be. That takes a while.
    pub fn check(&self, tools: &[Tool]) -> Result<(), String> {
        tools.iter().try_for_each(|tool| self.compiled(tool).map(drop))
    }

    /// For a space, the tool's arguments and the closing.
    pub fn arguments(&self, tool: &Tool) -> Result<Constraint, String> {
        self.compiled(tool).map(|matcher| Constraint(matcher.deep_clone()))
    }

    pub fn one_of(&self, texts: impl Iterator<Item = String>) -> Result<Constraint, String> {
        let texts: Vec<String> = texts.map(|text| json!(text).to_string()).collect();
        self.compile(format!("start: {}", texts.join(" | "))).map(Constraint)
    }

    fn compiled<'a>(&self, tool: &'a Tool) -> Result<&'a Matcher, String> {
        let compile = || {
            enforce(&tool.parameters, |schema| {
                self.compile(format!("start: \" \" %json {schema} {}", json!(self.closing)))
            })
        };
        let compile = || {
            std::thread::scope(|scope| {
                let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
                let compiling = thread.spawn_scoped(scope, compile).map_err(brief)?;
                compiling.join().unwrap_or_else(|_| Err("the grammar compiler failed on it".into()))
            })
        };
        let compiled = tool.grammar.get_or_init(compile).as_ref();
        compiled.map_err(|cause| format!("the parameters of the tool {} cannot be enforced: {cause}", tool.name))
    }

    fn compile(&self, lark: String) -> Result<Matcher, String> {
        let factory = self.factory.get_or_init(|| self.factory().map_err(brief)).as_ref()?;
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(brief)?;
        let mut matcher = Matcher::new(Ok(parser));
        matcher.compute_mask().map_err(brief)?;
        Ok(matcher)
    }

    fn factory(&self) -> anyhow::Result<ParserFactory> {
        let mut tokenizer = serde_json::to_value(&*self.tokenizer)?;
        // No grammar allows a special token, and no added one belongs within arguments.
        for added in tokenizer["added_tokens"].as_array_mut().into_iter().flatten() {
            added["special"] = true.into();
        }
        let mut tokens = llguidance::token_bytes_from_tokenizer_json(&tokenizer)?;
        tokens.resize(self.info.vocab_size as usize, Vec::new());
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&self.info, &tokens)));
        let mut factory = ParserFactory::new_simple(&vocabulary)?;
        // A mask is computed while the thinker holds a device. The default fuel for one is about 15 ms.
        *factory.quiet().limits_mut() = ParserLimits {
            initial_lexer_fuel: 250_000,
            max_lexer_states: 10_000,
            max_grammar_size: 50_000,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(factory)
    }
}

impl Constraint {
    pub fn allowed(&mut self) -> Result<SimpleVob, String> {
        self.0.compute_mask().map_err(brief)
    }

    /// Says whether the grammar has ended.
    pub fn take(&mut self, token: u32) -> Result<bool, String> {
        self.0.consume_token(token).map_err(brief)?;
        Ok(self.0.is_stopped())
    }
}

fn brief(cause: impl std::fmt::Display) -> String {
    format!("{cause:#}").lines().next().unwrap_or_default().chars().take(200).collect()
}
