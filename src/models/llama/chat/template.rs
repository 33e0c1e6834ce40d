//! A checkpoint's chat templates, run as transformers runs them.

use std::fmt::Write;

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, context};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Value, json};

use crate::models::files::{read_json, read_text};
use crate::models::hub::Checkpoint;
use crate::models::stand_in;
use crate::text::Spaced;

const PROBE_DESCRIPTION: &str = "Sounds the depth.";

/// How a thinker writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStyle {
    /// As Qwen and Hermes do: JSON within `<tool_call>` tags, after any words.
    Tagged,
    /// As Llama 3 does: JSON in place of any words.
    Bare,
    /// As SmolLM2-1.7B does: a JSON list within the tags, in answer to a prompt of its own that has no room for talk.
    Listed,
    /// It was never taught to, so it is shown examples.
    Coached,
}

impl CallStyle {
    pub const OPENING: &str = "{\"name\": \"";

    /// Its calls are the planner's, and it only drafts arguments for them.
    pub fn is_planned(self) -> bool {
        matches!(self, Self::Listed | Self::Coached)
    }

    /// What stands between the comma after a call's name and the space before its arguments.
    pub fn middle(self) -> &'static str {
        if self == Self::Bare { " \"parameters\":" } else { " \"arguments\":" }
    }

    /// What follows the arguments, as far as it may share a token with their end.
    pub fn closing(self) -> &'static str {
        if self == Self::Tagged { "}\n" } else { "}" }
    }
}

pub struct Templates {
    jinja: Environment<'static>,
    pub bos: String,
    pub eos: String,
    /// False, since a caller would hear reasoning only as silence. A thinker with a talker was trained without it.
    enable_thinking: minijinja::Value,
}

impl Templates {
    /// `settings` is the checkpoint's `tokenizer_config.json`.
    pub fn load(checkpoint: &Checkpoint, settings: &Value) -> Result<Self> {
        let file = |name| checkpoint.optional_file(name)?.map(|path| read_text(&path)).transpose();
        let (plain, with_tools) = match file("chat_template.jinja")? {
            Some(plain) => (Some(plain), file("additional_chat_templates/tool_use.jinja")?),
            None => {
                let listed = match &settings["chat_template"] {
                    Value::Null => match checkpoint.optional_file("chat_template.json")? {
                        Some(path) => read_json::<Value>(&path)?["chat_template"].take(),
                        None => Value::Null,
                    },
                    listed => listed.clone(),
                };
                let named = |name| listed.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
                (listed.as_str().or(named("default")).map(String::from), named("tool_use").map(String::from))
            }
        };
        let plain = plain.context("it has no chat template")?;
        let jinja = environment(with_tools.unwrap_or_else(|| plain.clone()), plain);
        let token = |key: &str| settings[key].as_str().or(settings[key]["content"].as_str()).unwrap_or("").to_owned();
        let jinja = jinja.context("cannot understand its chat template")?;
        let config = checkpoint.optional_file("config.json")?.map(|path| read_json::<Value>(&path)).transpose()?;
        let has_talker = config.is_some_and(|config| config["enable_audio_output"] == true);
        let enable_thinking = if has_talker { minijinja::Value::UNDEFINED } else { false.into() };
        Ok(Self { jinja, bos: token("bos_token"), eos: token("eos_token"), enable_thinking })
    }

    /// For random weights.
    pub fn stand_in(config: &Value) -> Result<Self> {
        let template = stand_in::chat_template(config);
        let jinja = environment(template.clone(), template)?;
        Ok(Self { jinja, bos: String::new(), eos: stand_in::STOP.into(), enable_thinking: false.into() })
    }

    pub fn render(&self, turns: &[Value], tools: &[Value], asks_for_reply: bool) -> Result<String, Error> {
        let has_tools = !tools.is_empty() || turns.iter().any(|turn| turn["role"] == "tool");
        self.jinja.get_template(if has_tools { "tools" } else { "plain" })?.render(context! {
            messages => minijinja::Value::from(Serde(turns)),
            tools => minijinja::Value::from(Serde(Some(tools).filter(|tools| !tools.is_empty()))),
            add_generation_prompt => asks_for_reply,
            bos_token => self.bos.as_str(),
            eos_token => self.eos.as_str(),
            enable_thinking => self.enable_thinking.clone(),
        })
    }

    /// Found by having the template write a call, or explain one. `config` is the checkpoint's `config.json`.
    pub fn call_style(&self, config: &Value) -> CallStyle {
        let text = self.probe();
        let is_declared = text.contains(PROBE_DESCRIPTION);
        match [CallStyle::Tagged, CallStyle::Bare].into_iter().find(|style| self.writes_calls(*style)) {
            Some(style) if is_declared => style,
            _ if is_declared && text.contains("<tool_call>\n{\"name\": ") => CallStyle::Tagged,
            // The smaller SmolLM2s have the same template, but were not trained to call.
            _ if text.contains("named SmolLM,") && config["hidden_size"].as_u64() >= Some(2048) => CallStyle::Listed,
            _ => CallStyle::Coached,
        }
    }

    pub fn writes_calls(&self, style: CallStyle) -> bool {
        let tag = if style == CallStyle::Tagged { "<tool_call>\n" } else { "" };
        self.probe().contains(&format!(
            "{tag}{}probe\",{} {{\"n\": 1}}{}",
            CallStyle::OPENING,
            style.middle(),
            style.closing()
        ))
    }

    fn probe(&self) -> String {
        let parameters =
            json!({"type": "object", "properties": {"n": {"type": "integer", "description": "A number."}}});
        let tool = json!({"name": "probe", "description": PROBE_DESCRIPTION, "parameters": parameters});
        let call = json!({"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"n": 1}}});
        let turns = [
            json!({"role": "user", "content": "Hello."}),
            json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        ];
        self.render(&turns, &[json!({"type": "function", "function": tool})], false).unwrap_or_default()
    }
}

fn environment(with_tools: String, plain: String) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    jinja.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        let written = write!(text, "{}", chrono::Local::now().format(format));
        written.map(|()| text).map_err(|_| Error::new(ErrorKind::InvalidOperation, "strftime_now has a bad format"))
    });
    jinja.add_filter("tojson", to_json);
    // Python's `None` is not iterable, and templates test for tools that way.
    jinja.add_test("iterable", |value: minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    for (name, source) in [("plain", plain), ("tools", with_tools)] {
        // A block of transformers' own marks what is trained on, and changes nothing that is written.
        let source = source
            .replace(" endgeneration ", " endif ")
            .replace("% generation ", "% if true ")
            .replace("%- generation ", "%- if true ");
        jinja.add_template_owned(name, source)?;
    }
    Ok(jinja)
}

/// As Python's `json.dumps` writes it. Jinja's own filter escapes for HTML, which no model was trained on.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut text = Vec::new();
    let written = match options.get::<Option<usize>>("indent")?.map(|width| vec![b' '; width.min(16)]) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut text, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut text, Spaced)),
    };
    written.map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
