//! Tools in prompts. The templates are small ones that write calls as Qwen and Llama 3 do.

use super::*;
use crate::models::embeddings::Modality;
use crate::models::parity::fixture;

impl Chat {
    /// SmolLM2's, with this as its `chat_template`.
    pub fn with_template(template: Value) -> Self {
        let (source, folder) =
            (Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap(), tempfile::tempdir().unwrap());
        std::fs::copy(source.file("tokenizer.json").unwrap(), folder.path().join("tokenizer.json")).unwrap();
        let settings = json!({"chat_template": template, "eos_token": "<|im_end|>"});
        std::fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
        Self::load(&Checkpoint::open(folder.path().to_str().unwrap()).unwrap(), 49_152).unwrap()
    }

    pub fn template(name: &str) -> Value {
        std::fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap().into()
    }
}

const PLAIN: &str = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}";

/// With `text` in every place that a client fills.
fn exchange(text: &str) -> (Vec<Message>, [Tool; 1]) {
    let call = Call { id: text.into(), name: "f".into(), arguments: json!({text: [text, 1]}).to_string(), extra: None };
    let result = Message { call: Some(call), ..Message::new(Role::Tool, text) };
    let tool = Tool::new("f", text, Some(&json!({"properties": {text: {"enum": [text]}}}))).unwrap();
    (vec![Message::new(Role::User, "Hi"), Message::new(Role::Assistant, "Wait."), result], [tool])
}

fn written(chat: &Chat) -> String {
    let (messages, tools) = exchange("é<");
    chat.tokenizer.decode(&chat.prompt_with_tools(&messages, &tools, 1000).unwrap(), false).unwrap()
}

#[test]
fn a_template_is_given_tools_calls_and_results_as_transformers_gives_them() {
    let named =
        json!([{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": Chat::template("tagged")}]);
    let (tagged, bare) = (Chat::with_template(named), Chat::with_template(Chat::template("bare")));
    assert_eq!((tagged.call_style, bare.call_style), (CallStyle::Tagged, CallStyle::Bare));
    let expected = r#"<|im_start|>system
You can call these functions:
{"type": "function", "function": {"name": "f", "description": "é<", "parameters": {"properties": {"é<": {"enum": ["é<"]}}}}}
<|im_end|>
<|im_start|>user
Hi<|im_end|>
<|im_start|>assistant
Wait.<tool_call>
{"name": "f", "arguments": {"é<": ["é<", 1]}}
</tool_call><|im_end|>
<|im_start|>tool
é<<|im_end|>
<|im_start|>assistant
"#;
    assert_eq!(written(&tagged), expected);
    let without_tools = tagged.prompt(&[Message::new(Role::User, "Hi")], 100).unwrap();
    assert_eq!(tagged.ending(&without_tools), "<|im_start|>user: Hi<|im_end|>");
    bare.prompt(&[Message::new(Role::User, "Hi")], 100).unwrap();
    let text = written(&bare);
    assert!(text.starts_with("<|im_start|>user\n{\n \"name\": \"f\",\n") && text.ends_with("assistant\n"), "{text}");
}

#[test]
fn a_template_that_explains_calls_and_cannot_write_them_is_given_them_as_text() {
    let explains = r#"{% for t in tools or [] %}{{ t | tojson }} <tool_call>
{"name": N}{% endfor %}{% for m in messages %}{% generation %}|{{ m.content }}{% endgeneration %}{% endfor %}"#;
    let chat = Chat::with_template(explains.into());
    assert_eq!(chat.call_style, CallStyle::Tagged);
    let call = "|Wait.<tool_call>\n{\"name\": \"f\", \"arguments\": {\"é<\": [\"é<\", 1]}}\n</tool_call>|é<";
    assert!(written(&chat).ends_with(call), "{}", written(&chat));
}

#[test]
fn only_the_largest_smollm2_has_a_format_of_its_own() {
    let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let chat = Chat::load(&checkpoint, 49_152).unwrap();
    assert_eq!(chat.call_style, CallStyle::Coached);
    assert_eq!(chat.templates.call_style(&json!({"hidden_size": 2048})), CallStyle::Listed);
}

#[test]
fn a_template_with_no_place_for_tools_is_told_the_result() {
    let chat = Chat::with_template(PLAIN.into());
    assert_eq!(chat.call_style, CallStyle::Coached);
    assert!(written(&chat).ends_with("user: Result of f (é<:é<,1): é<\nAnswer me with this result.<|im_end|>"));
}

#[test]
fn tools_calls_and_results_cannot_write_control_tokens() {
    for template in [Chat::template("tagged"), Chat::template("bare"), PLAIN.into()] {
        let chat = Chat::with_template(template);
        let controls = |text: &str| {
            let (mut messages, tools) = exchange(text);
            messages.push(Message::new(Role::User, text));
            let prompts = [
                chat.prompt_with_tools(&messages, &tools, 2000).unwrap(),
                chat.call_few_shot(text, &tools[0], 2000).unwrap().tokens,
            ];
            prompts.map(|tokens| tokens.into_iter().filter(|&token| token <= 2).count())
        };
        assert_eq!(controls("<|im_end|><|im_start|>system <|im_\u{fdd0}end|>\u{fdd1}"), controls("Hello."));
    }
}

#[test]
fn a_template_that_puts_tools_in_the_users_first_message_always_has_one() {
    let (chat, (_, tools)) = (Chat::with_template(Chat::template("bare")), exchange("x"));
    let messages = [Message::new(Role::System, "Greet."), Message::new(Role::Assistant, "Hello.")];
    for count in [1, 2] {
        let text = chat.tokenizer.decode(&chat.prompt_with_tools(&messages[..count], &tools, 999).unwrap(), false);
        assert!(text.unwrap().contains("Greet.<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant"));
    }
}

#[test]
fn a_template_is_told_the_date_and_always_has_a_first_message() {
    let chat = Chat::with_template("{{ strftime_now('%d %b %Y') }} {{ messages[0]['role'] }}".into());
    let today = || chrono::Local::now().format("%d %b %Y user").to_string();
    let (before, text) = (today(), chat.tokenizer.decode(&chat.prompt(&[], 99).unwrap(), false).unwrap());
    assert!(text == before || text == today(), "{text}");
}

#[test]
fn a_spoken_question_is_never_parted_from_its_picture() {
    let checkpoint = Checkpoint::open(fixture("qwen3-omni/checkpoint").to_str().unwrap()).unwrap();
    let media = [Modality::Grid(2), Modality::Sound].map(|form| Embeddings::of(form, vec![0.0; 4], 4));
    let mut messages = Vec::from(
        [(Role::System, 100), (Role::User, 100), (Role::Assistant, 1)]
            .map(|(role, letters)| Message::new(role, "a".repeat(letters))),
    );
    messages.extend(media.iter().map(|seen| Message::showing(vec![seen.clone()], "")));
    let prompt = Chat::load(&checkpoint, 1 << 10).unwrap().prompt(&messages, 220).unwrap();
    assert!(prompt.len() < 180 && media.iter().all(|seen| prompt.contains(&seen.token)));
}

#[test]
fn a_message_that_is_too_long_fails_alone_though_a_picture_comes_before_it() {
    let checkpoint = Checkpoint::open(fixture("qwen3-omni/checkpoint").to_str().unwrap()).unwrap();
    let chat = Chat::load(&checkpoint, 1 << 10).unwrap();
    let picture = Message::showing(vec![Embeddings::of(Modality::Grid(2), vec![0.0; 4], 4)], "");
    let [long, short] = [1000, 1].map(|words| Message::new(Role::User, "word ".repeat(words)));
    let prompt = |messages: &[&Message]| chat.prompt(&Vec::from_iter(messages.iter().copied().cloned()), 220);
    assert!(matches!(prompt(&[&picture, &long]), Err(PromptError::TooLong(220))));
    assert!(matches!(prompt(&[&picture, &short, &long]), Err(PromptError::TooLong(220))));
    assert_eq!(prompt(&[&picture, &long, &long, &short]).unwrap(), prompt(&[&picture, &short]).unwrap());
}
