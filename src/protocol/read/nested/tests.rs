use serde_json::{Value, json};

use crate::protocol::*;

const DIALECTS: [Dialect; 3] = [Dialect::Ga, Dialect::Beta, Dialect::Duplex];
const DETECTION: &str = "audio.input.turn_detection";

/// `value` at the end of a path with dots.
fn at(path: &str, value: Value) -> Value {
    path.rsplit('.').fold(value, |value, key| json!({key: value}))
}

fn after(dialect: Dialect, updates: &[Value]) -> Settings {
    let defaults = Wire { dialect, extensions: false, server: Default::default() }.default_settings();
    updates.iter().fold(defaults, |settings, session| {
        let text = json!({"type": "session.update", "session": session}).to_string();
        match Message::parse(&text, dialect, 64).unwrap().read(dialect) {
            Reading::Request(Request { command: Command::Update(patch), .. }) => settings.patched(*patch),
            _ => panic!("{text} is refused"),
        }
    })
}

/// The path of each value that is not an object.
fn leaves(value: &Value) -> Vec<String> {
    let within = |(key, inner): (&String, &Value)| match inner.is_object() {
        true => leaves(inner).iter().map(|rest| format!("{key}.{rest}")).collect(),
        false => vec![key.clone()],
    };
    value.as_object().into_iter().flatten().flat_map(within).collect()
}

/// Every nested object under each of its names, with two sets of values that differ in all but the type.
fn objects() -> Vec<(&'static [&'static str], [Value; 2])> {
    let vad = |kind, n: u32| {
        json!({
            "type": kind, "threshold": 0.25 * f64::from(n), "prefix_padding_ms": n, "silence_duration_ms": 100 * n,
            "min_speech_duration_ms": 40 * n, "idle_timeout_ms": 5000 * n, "create_response": n == 3,
        })
    };
    let semantic = |(eagerness, n)| crate::text::merged(vad("semantic_vad", n), json!({"eagerness": eagerness}));
    let transcription = |(word, delay)| json!({"model": word, "language": word, "languages": [word], "prompt": word, "keywords": [word], "delay": delay});
    let format = |kind| [16_000, 48_000].map(|rate| json!({"type": kind, "rate": rate}));
    let formats = &["audio.input.format", "audio.output.format", "input_audio_format", "output_audio_format"];
    let echoed = &["metadata", "prompt", "tracing", "truncation", "reasoning", "audio.input.noise_reduction"];
    vec![
        (&[DETECTION, "turn_detection"], [1, 3].map(|n| vad("server_vad", n))),
        (&[DETECTION, "turn_detection"], [("low", 1), ("high", 3)].map(semantic)),
        (
            &["audio.input.transcription", "input_audio_transcription"],
            [("de", "low"), ("es", "high")].map(transcription),
        ),
        (formats, format("audio/pcm")),
        (formats, format("G711_ULAW")),
        (&["audio.output"], [("a", 0.5), ("b", 2.0)].map(|(voice, speed)| json!({"voice": voice, "speed": speed}))),
        (echoed, [1, 2].map(|n| json!({"type": "t", "a": n, "b": {"c": [n], "d": {"e": n, "f": n}}}))),
        (
            &["extra_body"],
            [1, 2].map(|n| json!({"force_listen_count": n, "context_max_units": n, "speak_first": n == 1})),
        ),
    ]
}

#[test]
fn one_field_of_any_object_changes_that_field_alone() {
    for (dialect, (paths, [first, second])) in
        DIALECTS.into_iter().flat_map(|own| std::iter::repeat(own).zip(objects()))
    {
        for (path, leaf) in paths.iter().flat_map(|path| std::iter::repeat(path).zip(leaves(&first))) {
            let (pointer, mut whole) = (format!("/{}", leaf.replace('.', "/")), first.clone());
            let value = second.pointer(&pointer).unwrap();
            *whole.pointer_mut(&pointer).unwrap() = value.clone();
            let updates = [at(path, first.clone()), at(path, at(&leaf, value.clone()))];
            let (before, stepwise) = (after(dialect, &updates[..1]), after(dialect, &updates));
            assert_eq!(stepwise, after(dialect, &[at(path, whole)]), "{dialect:?} {path}.{leaf}");
            let is_read = leaf != "type" && (*path != "extra_body" || dialect == Dialect::Duplex);
            assert!(stepwise != before || !is_read, "{dialect:?} {path}.{leaf}");
            assert_eq!(after(dialect, &[updates[0].clone(), at(path, json!({}))]), before, "{dialect:?} {path}");
        }
    }
}

#[test]
fn another_type_starts_afresh_and_null_clears() {
    let vad = json!({"type": "server_vad", "threshold": 0.75, "create_response": false});
    for (path, first, second, expected) in [
        (DETECTION, &vad, json!({"type": "semantic_vad"}), json!({"type": "semantic_vad"})),
        (DETECTION, &vad, json!({"type": "SERVER_VAD"}), vad.clone()),
        (DETECTION, &vad, json!({"threshold": null}), json!({"create_response": false})),
        (DETECTION, &vad, Value::Null, Value::Null),
        (
            "input_audio_transcription",
            &json!({"prompt": "a", "delay": "low"}),
            json!({"delay": null}),
            json!({"prompt": "a"}),
        ),
        ("input_audio_transcription", &json!({"keywords": ["a", "b"]}), json!({"keywords": []}), json!({})),
        ("input_audio_transcription", &json!({"prompt": "a"}), Value::Null, Value::Null),
        ("audio.input.format", &json!({"rate": 48_000}), json!("pcm16"), json!({"rate": 48_000})),
        ("audio.input.format", &json!({"rate": 48_000}), json!({"type": "audio/pcmu"}), json!("g711_ulaw")),
        ("audio.input.format", &json!({"type": "audio/pcma", "rate": 48_000}), json!({"rate": null}), json!("alaw")),
        ("audio.output.format", &json!("g711_ulaw"), json!("pcm16"), json!("pcm16")),
        ("truncation", &json!({"type": "a", "b": 1}), json!({"type": "c"}), json!({"type": "c"})),
        (
            "metadata",
            &json!({"a": {"b": 1, "c": [1, 2]}}),
            json!({"a": {"b": null, "c": [3]}}),
            json!({"a": {"c": [3]}}),
        ),
        ("tracing", &json!({"group_id": "a"}), json!("auto"), json!("auto")),
        ("tracing", &json!({"group_id": "a"}), Value::Null, Value::Null),
    ] {
        for dialect in DIALECTS {
            let stepwise = after(dialect, &[at(path, first.clone()), at(path, second.clone())]);
            assert_eq!(stepwise, after(dialect, &[at(path, expected.clone())]), "{dialect:?} {path} {second}");
        }
    }
}

#[test]
fn a_detector_that_does_not_interrupt_stays_so() {
    let threshold = at(DETECTION, json!({"threshold": 0.75}));
    for (dialect, first) in [
        (Dialect::Ga, at(DETECTION, json!({"interrupt_response": false}))),
        (Dialect::Duplex, json!({"turn_detection": {}, "extra_body": {"overlap_policy": "listen_only"}})),
    ] {
        let settings = after(dialect, &[first, threshold.clone()]);
        let expected = TurnDetection { threshold: 0.75, interrupt_response: false, ..TurnDetection::default() };
        assert_eq!((settings.turn_detection, settings.overlap.policy), (Some(expected), OverlapPolicy::ListenOnly));
    }
    let updates = [threshold, at(DETECTION, Value::Null)];
    assert_eq!(after(Dialect::Duplex, &updates[..1]).overlap.policy, OverlapPolicy::BargeInOnSpeech);
    assert_eq!(after(Dialect::Duplex, &updates).overlap.policy, OverlapPolicy::ListenOnly);
}

#[test]
fn in_the_duplex_dialect_a_value_of_the_wrong_type_changes_nothing() {
    let updates = [json!({"threshold": 0.75}), json!({"threshold": "high", "type": 5}), json!("off")];
    let settings = after(Dialect::Duplex, &updates.map(|update| at(DETECTION, update)));
    assert_eq!(settings.turn_detection, Some(TurnDetection { threshold: 0.75, ..TurnDetection::default() }));
}
