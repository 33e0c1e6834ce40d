//! A reply as a request for a chat completion.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::config;
use crate::engine::job::{Completion, Message, Role};
use crate::functions::Call;
use crate::text::{hex, without_nulls};

/// These stand where a turn is missing.
const OPENING: &str = "(The conversation begins.)";
const SILENCE: &str = "(The user says nothing. Go on.)";
const AFTER_RESULT: &str = "One moment.";

pub fn body(model: &str, reply: &Completion, config: &config::Remote) -> Value {
    let Completion { messages, tools, sampling, max_tokens, .. } = reply;
    // OpenAI's newer models refuse the older name, which every other server knows.
    let renames_limit = config.extra_body.contains_key("max_completion_tokens");
    let mut body = without_nulls(json!({
        "stream_options": {"include_usage": true},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        // llama.cpp's seeds have 32 bits, and all ones means none.
        "seed": sampling.seed.map(|seed| seed & i32::MAX as u64),
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
    }));
    for (key, value) in &config.extra_body {
        body[key] = json!(value);
    }
    body[if renames_limit { "max_completion_tokens" } else { "max_tokens" }] = json!(max_tokens);
    (body["model"], body["messages"], body["stream"]) = (model.into(), turns(messages).into(), true.into());
    // A named choice is sent as the only tool, since not every server understands one.
    let callable: Vec<Value> = tools.callable().into_iter().map(|place| tools.declared[place].declaration()).collect();
    if !callable.is_empty() {
        body["tools"] = callable.into();
        body["tool_choice"] = if tools.must_call() { "required" } else { "auto" }.into();
        if tools.max_calls() == 1 {
            body["parallel_tool_calls"] = false.into();
        }
    }
    body
}

/// In the only order that Gemma's and Mistral's templates take: one system message, and then turns that alternate from
/// the user's on, to end with the user's or a result.
fn turns(messages: &[Message]) -> Vec<Value> {
    let (system, said): (Vec<&Message>, Vec<&Message>) = messages.iter().partition(|own| own.role == Role::System);
    let mut turns: Vec<Value> = Vec::new();
    // Calls that share a signature were made together, and Gemini wants them back together.
    let extra = |message: &Message| message.call.as_ref().and_then(|call| call.extra.clone());
    let is_joined = |a: &&Message, b: &&Message| a.role == b.role && extra(a) == extra(b);
    for run in said.chunk_by(is_joined) {
        match (turns.last().map(|last| &last["role"]), run[0].role) {
            (None, Role::Assistant | Role::Tool) => turns.push(json!({"role": Role::User, "content": OPENING})),
            (Some(last), Role::User) if last == "tool" => {
                turns.push(json!({"role": Role::Assistant, "content": AFTER_RESULT}))
            }
            _ => {}
        }
        match &run[0].call {
            None => turns.push(json!({"role": run[0].role, "content": content(run)})),
            Some(Call { extra: Some(_), .. }) => add_calls(run, &mut turns),
            // Llama 3's template takes only one call in a turn.
            Some(_) => run.chunks(1).for_each(|one| add_calls(one, &mut turns)),
        }
    }
    match turns.last() {
        None => turns.push(json!({"role": Role::User, "content": OPENING})),
        Some(last) if last["role"] == "assistant" => turns.push(json!({"role": Role::User, "content": SILENCE})),
        Some(_) => {}
    }
    let instructions = (!system.is_empty()).then(|| json!({"role": Role::System, "content": content(&system)}));
    instructions.into_iter().chain(turns).collect()
}

/// The assistant's turn that makes these calls, with any words before them, and then their results.
fn add_calls(results: &[&Message], turns: &mut Vec<Value>) {
    let (mut calls, mut answers) = (Vec::new(), Vec::new());
    for (call, message) in results.iter().filter_map(|message| Some((message.call.as_ref()?, message))) {
        // Mistral's templates take only nine letters and digits.
        let id = format!("{:.9}", hex(&Sha256::digest(&call.id)));
        answers.push(json!({"role": Role::Tool, "tool_call_id": id, "content": message.result()}));
        let (arguments, extra) = (call.parsed_arguments().to_string(), call.extra.clone().filter(|_| calls.is_empty()));
        calls.push(Call { id, name: call.name.clone(), arguments, extra }.as_tool_call());
    }
    let mut turn =
        turns.pop_if(|last| last["role"] == "assistant").unwrap_or(json!({"role": "assistant", "content": ""}));
    turn["tool_calls"] = calls.into();
    turns.extend([turn].into_iter().chain(answers));
}

/// A string, as every server takes it, unless there are pictures.
fn content(run: &[&Message]) -> Value {
    if run.iter().all(|message| message.media.is_empty()) {
        let texts: Vec<&str> = run.iter().map(|message| message.text.as_str()).collect();
        return texts.join(if run[0].role == Role::System { "\n" } else { " " }).into();
    }
    let parts = run.iter().flat_map(|message| {
        let files = message.media.iter().filter_map(|item| item.file.as_ref());
        let pictures = files.map(|file| json!({"type": "image_url", "image_url": {"url": file.data_url()}}));
        pictures.chain((!message.text.is_empty()).then(|| json!({"type": "text", "text": message.text})))
    });
    parts.collect()
}
