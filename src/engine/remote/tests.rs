use serde_json::{Value, json};

use super::request;
use super::stream::Stream;
use crate::engine::job::{CallPiece, Completion, Delivery, Message, Role};
use crate::engine::thinker::Piece;
use crate::functions::{Call, Tool, Tools};

/// The pieces of these deltas, sent in pieces of `size` bytes, with a bar before and after each call's name.
fn read(deltas: &[Value], end: &str, size: usize) -> Result<String, String> {
    let tools = Tools { declared: [Tool::new("f", "", None).unwrap()].into(), ..Tools::default() };
    let reply = Completion { tools, delivery: Some(Delivery { voice: 0, speed: 1.0 }), ..Completion::default() };
    let events =
        deltas.iter().map(|delta| format!(": ping\r\n\r\ndata:{}\r\n\r\n", json!({"choices": [{"delta": delta}]})));
    let (text, mut stream) = (events.collect::<String>() + end, Stream::new(&reply, false));
    let pushed = text.as_bytes().chunks(size).try_for_each(|bytes| stream.push(bytes).map(drop));
    pushed.and_then(|()| stream.finish()).map_err(|failure| failure.cause)?;
    let spell = |piece| match piece {
        Piece::Call(CallPiece::Name(name)) => format!("|{name}|"),
        Piece::Words(text) | Piece::Call(CallPiece::Arguments(text)) => text,
        Piece::Call(CallPiece::Extra(extra)) => format!("+{extra}"),
    };
    Ok(stream.pieces.into_iter().map(spell).collect())
}

fn call(index: u32, id: Option<&str>, name: Option<&str>, arguments: &str) -> Value {
    json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]})
}

const DONE: &str = "data: [DONE]\n\n";

#[test]
fn a_stream_reads_the_same_however_it_is_cut() {
    let deltas = [
        json!({"reasoning_content": "Hm.", "reasoning": "Hm."}),
        json!({"content": "<thi"}),
        json!({"content": "nk>Hm.</think>\n\nCafé."}),
        call(0, Some("a"), Some("f"), "{\"x\""),
        call(0, None, None, ": 1}"),
        call(0, Some("b"), Some("f"), ""),
        json!({"content": "It is done."}),
    ];
    for size in [1, 7, 4096] {
        assert_eq!(read(&deltas, DONE, size).unwrap(), "Café.|f|{\"x\": 1}|f|{}");
    }
}

#[test]
fn what_is_not_a_whole_and_valid_reply_fails_by_its_cause() {
    let words = json!({"content": "Hi"});
    for (delta, end, cause) in [
        (words.clone(), "", "broke off"),
        (words.clone(), "data: {\n\n", "not JSON"),
        (words.clone(), "data: {\"error\": {\"message\": \"oh\"}}\n\n", "failed"),
        (words, &"x".repeat(2 << 20), "more than"),
        (json!({"content": "x".repeat(300_000)}), DONE, "past any limit"),
        (json!({"content": "<tool_call>{"}), DONE, "tool calling"),
        (json!({"content": "<tool_call>{}</tool_call>"}), DONE, "tool calling"),
        (json!({"content": "{\"name\": \"f\"}"}), DONE, "tool calling"),
        (json!({"content": "<think>Hm.</think> "}), DONE, "empty reply"),
        (json!({"reasoning": "Hm."}), "data: {\"choices\": [{\"finish_reason\": \"length\"}]}\n\n", "reasons first"),
        (call(0, None, Some("g"), "{}"), DONE, "not offered"),
        (call(0, None, Some("f"), "{\"x\""), DONE, "no JSON object"),
        (call(1, None, None, "{}"), DONE, "out of order"),
    ] {
        assert!(read(&[delta], end, 4096).is_err_and(|found| found.contains(cause)), "{cause}");
    }
}

#[test]
fn calls_past_the_limit_are_dropped_and_the_rest_kept() {
    let most = Tools::default().max_calls();
    let deltas =
        (0..most as u32 + 2).flat_map(|index| [call(index, None, Some("f"), "{"), call(index, None, None, "}")]);
    assert_eq!(read(&deltas.collect::<Vec<_>>(), DONE, 4096).unwrap(), "|f|{}".repeat(most));
}

#[test]
fn calls_whose_pieces_alternate_or_have_no_index_come_out_whole() {
    let pieces = [(0, Some("f"), "{\"a\""), (1, Some("f"), "{\"b\""), (0, None, ":1}"), (1, None, ":2}")];
    let deltas = pieces.map(|(index, name, text)| call(index, None, name, text));
    assert_eq!(read(&deltas, DONE, 9).unwrap(), r#"|f|{"a":1}|f|{"b":2}"#);
    let whole = |extra: Value| json!({"id": "", "function": {"name": "f", "arguments": "{}"}, "extra_content": extra});
    let both = json!({"tool_calls": [whole(json!({"s": 1})), whole(Value::Null)]});
    assert_eq!(read(&[both], DONE, 9).unwrap(), r#"|f|{}+{"s":1}|f|{}+{"s":1}"#);
}

#[test]
fn parts_and_a_byte_order_mark_are_read_and_an_empty_delta_is_no_sign_of_life() {
    let reply = Completion::default();
    let mut stream = Stream::new(&reply, false);
    let mut push = |lead: &str, delta: Value| {
        stream.push(format!("{lead}data: {}\n\n", json!({"choices": [{"delta": delta}]})).as_bytes()).unwrap()
    };
    let parts = json!([{"type": "thinking", "text": "Hm."}, {"type": "text", "text": "Hi."}]);
    assert!(push("\u{feff}", json!({"content": parts})) && push("", json!({"reasoning": "Hm."})));
    assert!(!push("", json!({})) && !push("", json!({"role": "assistant", "content": "", "tool_calls": []})));
    assert!(matches!(&stream.pieces[..], [Piece::Words(words)] if words == "Hi."));
}

/// A letter for each message's role. A capital is a call with that signature, and a digit counts a turn's calls.
#[test]
fn roles_alternate_from_the_users_to_the_users_or_a_result() {
    for (said, sent) in [
        ("", "u"),
        ("s", "su"),
        ("sa", "suau"),
        ("suasuu", "suau"),
        ("suaas", "suau"),
        ("suattu", "sua1ta1tau"),
        ("stu", "sua1tau"),
        ("uXXYYta", "ua2tta2tta1tau"),
    ] {
        let message = |(place, letter): (usize, char)| {
            let extra = letter.is_uppercase().then(|| json!({"signature": letter}).into());
            let call = Call { id: place.to_string(), name: "f".into(), arguments: String::new(), extra };
            match letter {
                's' => Message::new(Role::System, "x"),
                'u' => Message::new(Role::User, "x"),
                'a' => Message::new(Role::Assistant, "x"),
                _ => Message { call: Some(call), ..Message::new(Role::Tool, "x") },
            }
        };
        let reply = Completion { messages: said.char_indices().map(message).collect(), ..Completion::default() };
        let body = request::body("m", &reply, &Default::default());
        let spell = |turn: &Value| {
            let calls = turn["tool_calls"].as_array().map(|calls| calls.len().to_string());
            assert!(turn["tool_call_id"].as_str().is_none_or(|id| id.len() == 9));
            format!("{:.1}{}", turn["role"].as_str().unwrap(), calls.unwrap_or_default())
        };
        assert_eq!(body["messages"].as_array().unwrap().iter().map(spell).collect::<String>(), sent, "{said}");
        assert!(body.get("temperature").is_none() && body.get("seed").is_none());
    }
}
