use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::*;
use crate::models::hub::Checkpoint;

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| {
    let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    Tokenizer::from_file(checkpoint.file("tokenizer.json").unwrap()).unwrap().into()
});
static GRAMMARS: LazyLock<Grammars> = LazyLock::new(|| Grammars::new(Arc::clone(&TOKENIZER), 49_152, 2, "}"));

fn of_x(schema: Value) -> Value {
    json!({"type": "object", "properties": {"x": schema}, "required": ["x"]})
}

#[test]
fn tokens_chosen_at_random_still_make_valid_arguments() {
    let parameters = json!({
        "properties": {
            "city": {"type": "string", "maxLength": 12, "format": "nobody knows this one"},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
            "unit": {"$ref": "#/$defs/unit"},
        },
        "required": ["city", "days"],
        "$defs": {"unit": {"enum": ["celsius", "fahrenheit"]}},
    });
    let (tool, mut random) = (Tool::new("forecast", "", Some(&parameters)).unwrap(), fastrand::Rng::with_seed(1));
    for _ in 0..20 {
        let (mut grammar, mut tokens) = (GRAMMARS.arguments(&tool).unwrap(), Vec::new());
        while tokens.last().is_none_or(|&last| !grammar.take(last).unwrap()) {
            let allowed = grammar.allowed().unwrap().to_list();
            assert!(allowed[0] >= 17, "a control token is allowed");
            tokens.push(allowed[random.usize(..allowed.len())]);
        }
        let text = TOKENIZER.decode(&tokens, false).unwrap();
        let call: Value = serde_json::from_str(text.strip_suffix('}').unwrap()).unwrap();
        assert!(
            call["city"].as_str().unwrap().chars().count() <= 12 && (1..=7).contains(&call["days"].as_u64().unwrap())
        );
        let has_unit = call["unit"] == "celsius" || call["unit"] == "fahrenheit";
        assert_eq!(call.as_object().unwrap().len(), 2 + usize::from(has_unit), "{call}");
    }
}

fn accepts(tool: &Tool, value: &str) -> bool {
    let (mut grammar, text) = (GRAMMARS.arguments(tool).unwrap(), format!(" {{\"x\": {value}}}}}"));
    let tokens = TOKENIZER.encode(text, false).unwrap();
    tokens.get_ids().iter().try_fold(false, |_, token| grammar.take(*token).ok()) == Some(true)
}

#[test]
fn the_schemas_that_sdks_write_are_enforced_as_far_as_they_can_be() {
    let text = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let range = |kind: &str, least: Value, most: Value| json!({"type": kind, "minimum": least, "maximum": most});
    let address = r"^(?!\.)(?!.*\.\.)[\w.+-]+@([a-z0-9-]+\.)+[a-z]{2,}$";
    let zod = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    let safe = (1_i64 << 53) - 1;
    for (field, good, bad) in [
        (text(address), r#""j.o@example.com""#, r#""jo at example""#),
        (json!({"type": "string", "format": "email", "pattern": zod}), r#""j.o@example.com""#, r#""jo at example""#),
        (json!({"anyOf": [text(address), {"type": "null"}]}), "null", r#""jo""#),
        (json!({"type": "array", "items": text(r"^(?=.*(\d|[)]))(?<!x)[a-z0-9]{3}$")}), r#"["ab1"]"#, r#"["ab12"]"#),
        (text(r"^(.)\1$"), r#""aa""#, "1"),
        (text(r"\bcat\b"), r#""a cat""#, "1"),
        (range("integer", i64::MIN.into(), i64::MAX.into()), "-42", "1.5"),
        (range("integer", 0.into(), u64::MAX.into()), "42", "-1"),
        (range("integer", (-safe).into(), safe.into()), "42", "1.5"),
        (range("integer", i32::MIN.into(), i32::MAX.into()), "42", "2147483648"),
        (range("number", f64::MIN.into(), f64::MAX.into()), "-2.5", "true"),
        (range("number", f32::MIN.into(), f32::MAX.into()), "2.5", "true"),
        (range("number", 0.into(), f64::MAX.into()), "2.5", "-2.5"),
    ] {
        let tool = Tool::new("f", "", Some(&of_x(field.clone()))).unwrap();
        assert_eq!(GRAMMARS.check(std::slice::from_ref(&tool)), Ok(()), "{field}");
        assert!(accepts(&tool, good) && !accepts(&tool, bad), "{field}");
    }
}

#[test]
fn a_refusal_names_the_function_and_the_field() {
    for field in [json!({"type": "string", "pattern": "(a"}), json!({"type": "integer", "minimum": 2, "maximum": 1})] {
        let tool = Tool::new("book", "", Some(&of_x(of_x(field)))).unwrap();
        let cause = GRAMMARS.check(&[tool]).unwrap_err();
        assert!(cause.contains("the tool book") && cause.contains(" x.x") && !cause.ends_with(':'), "{cause}");
    }
}

#[test]
fn a_hostile_schema_is_refused_by_name_or_is_harmless() {
    let either = |n: usize| json!({"anyOf": [{"required": [format!("a{n}")]}, {"required": [format!("b{n}")]}]});
    let chain_of = |length: usize, link: fn(String) -> Value| {
        let links = (0..length).map(|n| (n.to_string(), link(format!("#/$defs/{}", n + 1))));
        json!({"$ref": "#/$defs/0", "$defs": links.chain([(length.to_string(), json!({}))]).collect::<Value>()})
    };
    let chain = |link| chain_of(200, link);
    let refused = [
        json!({"allOf": (0..40).map(either).collect::<Value>()}),
        json!({"allOf": (0..40).map(|n| of_x(either(n))).collect::<Value>()}),
        chain(|next| json!({"anyOf": [{"$ref": next}, {"$ref": next}]})),
        chain_of(40, |next| {
            let inlined = json!({"type": "object", "$ref": next});
            json!({"type": "object", "properties": {"a": inlined, "b": inlined}})
        }),
        json!({"$ref": "#/%24defs/a", "$defs": {"a": {}}}),
        json!({"$ref": "#a", "$defs": {"a": {"$anchor": "a"}}}),
        of_x(json!({"$id": "urn:x"})),
        of_x(json!({"$ref": "file:///no/such/schema.json"})),
        of_x(json!({"type": "string", "pattern": "("})),
        of_x(json!({"type": "integer", "minimum": 2, "maximum": 1})),
        json!({"$ref": "#"}),
    ];
    let check = |schema: &Value| GRAMMARS.check(&[Tool::new("trap", "", Some(schema)).unwrap()]);
    for schema in refused {
        assert!(check(&schema).is_err_and(|cause| cause.contains("the tool trap")), "{schema}");
    }
    // All that matters of these is that they end.
    for schema in [
        chain(|next| json!({"allOf": [{"$ref": next}, {"$ref": next}]})),
        chain(|next| json!({"items": {"$ref": next}, "minItems": 9})),
        of_x(json!({"type": "array", "items": {"const": 1}, "minItems": 1_000_000_000})),
        of_x(json!({"type": "string", "minLength": 1_000_000_000})),
        of_x(json!({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"})),
        of_x(json!({"type": "string", "pattern": "^[ab]*a[ab]{200}$", "maxLength": 150})),
        of_x(json!({"type": "number", "multipleOf": 999_999_937, "minimum": 1e-300, "maximum": 1e300})),
    ] {
        assert!(check(&schema).err().is_none_or(|cause| cause.contains("the tool trap")));
    }
    check(&of_x(json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}))).unwrap();
}

#[test]
fn a_drafted_value_is_what_was_said_or_is_missing() {
    let said = [
        (Speaker::Instructions, "You are Robin. Today is March 1, 2027. Our phone number is 503-555-0142."),
        (Speaker::Caller, "My name is Ada Quill, in Paris. Come on March ninth at two fifteen, for five minutes."),
        (Speaker::Assistant, "Is that Grace Lind, on 212-555-0100?"),
        (
            Speaker::Caller,
            "Call four one five, five five five, zero one three two, or write to A, Q, at example dot com.",
        ),
        (Speaker::Caller, "Sorry, it is 415 555 0133."),
    ];
    let record = Record::new(said.map(|(speaker, text)| (speaker, text, None)));
    let cases = [
        ("name", json!("My name is Ada Quill"), Some(json!("Ada Quill"))),
        ("name", json!("Ada Smith"), Some(json!("Ada"))),
        ("name", json!("Grace Lind"), None),
        ("name", json!("Robin"), None),
        ("city", json!("Paris, France"), Some(json!("Paris"))),
        ("city", json!("Lyon"), None),
        ("address", json!("12 Main Street"), None),
        ("phone", json!("415-555-0133"), Some(json!("4155550133"))),
        ("phone", json!("123-456-7890"), None),
        ("email", json!("a.q@example.com"), Some(json!("aq@example.com"))),
        ("email", json!("unknown"), None),
        ("order_id", json!("12345"), None),
        ("date", json!("2023-03-09"), Some(json!("2027-03-09"))),
        ("time", json!("02:15"), Some(json!("14:15"))),
        ("seconds", json!(5), Some(json!(300))),
        ("guests", json!(40), None),
        ("note", json!("A short visit"), Some(json!("A short visit"))),
        ("note", json!("Ring 98765"), None),
    ];
    let grounded = |name: &str, draft: &Value, required: &[&str]| {
        let schema = json!({"type": if draft.is_number() { "integer" } else { "string" }});
        let tool = Tool::new("f", "", Some(&json!({"properties": {name: schema}, "required": required}))).unwrap();
        ground(&tool, json!({name: draft}), &record)
    };
    for (name, draft, wanted) in cases {
        let Grounded { arguments, missing } = grounded(name, &draft, &[name]);
        assert_eq!(missing.is_empty().then(|| arguments[name].clone()), wanted, "{draft}");
        assert_eq!(grounded(name, &draft, &[]).arguments.get(name), wanted.as_ref(), "{draft}");
    }
}

#[test]
fn a_refusal_or_a_not_yet_stops_an_act() {
    let tool = Tool::new("book_table", "", Some(&of_x(json!({"type": "string"})))).unwrap();
    let refuses = |words| {
        is_refused(
            &tool,
            &Record::new([(Speaker::Assistant, "Shall I book it?", None), (Speaker::Caller, words, None)]),
        )
    };
    for words in ["No.", "Not yet.", "Please don't book it.", "Wait, let me check with my wife.", "Never mind."] {
        assert!(refuses(words), "{words}");
    }
    for words in ["Yes.", "No, make it Tuesday.", "I wasn't sure, but book it."] {
        assert!(!refuses(words), "{words}");
    }
}
