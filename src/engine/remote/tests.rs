use serde_json::{Value, json};

use super::stream::Stream;
use crate::engine::job::{CallPiece, Completion, Delivery};
use crate::engine::thinker::Piece;
use crate::functions::{Tool, Tools};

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
