//! A reply as a request for a chat completion.

use serde_json::{Value, json};

use crate::config;
use crate::engine::job::{Completion, Message, Role};

pub fn body(model: &str, reply: &Completion, config: &config::Remote) -> Value {
    let Completion { messages, tools, sampling, max_tokens, .. } = reply;
    // OpenAI's newer models refuse the older name, which every other server knows.
    let renames_limit = config.extra_body.contains_key("max_completion_tokens");
    let mut body = json!({"stream_options": {"include_usage": true}, "temperature": sampling.temperature});
    if sampling.temperature > 0.0 {
        body["seed"] = (sampling.seed & i32::MAX as u64).into();
    }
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

/// Neighbours with one role are joined, since many templates insist that roles alternate.
fn turns(messages: &[Message]) -> Vec<Value> {
    let mut turns: Vec<Value> = Vec::new();
    for run in messages.chunk_by(|a, b| a.role == b.role && a.call.is_none()) {
        let Some(call) = &run[0].call else {
            turns.push(json!({"role": run[0].role, "content": content(run)}));
            continue;
        };
        let mut turn =
            turns.pop_if(|last| last["role"] == "assistant").unwrap_or(json!({"role": "assistant", "content": ""}));
        let function = json!({"name": call.name, "arguments": call.parsed_arguments().to_string()});
        turn["tool_calls"] = json!([{"id": call.id, "type": "function", "function": function}]);
        turns.extend([turn, json!({"role": Role::Tool, "tool_call_id": call.id, "content": run[0].result()})]);
    }
    turns
}

/// A string, as every server takes it, unless there are pictures.
fn content(run: &[Message]) -> Value {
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
