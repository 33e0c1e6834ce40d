use serde_json::{Value, json};

use super::evidence::Evidence;
use super::scenario::Scenario;
use super::score::Score;
use super::score::Verdict::{self, *};
use super::transcript::{Entry, FunctionCall};
use crate::text::merged;

fn file(changes: Value) -> Value {
    let tool = |name: &str, properties: Value| json!({"name": name, "parameters": {"properties": properties}});
    let file = json!({
        "instructions": "You rent out boats, Monday to Friday.",
        "tools": [
            tool("find", json!({"date": {}})),
            tool("rent", json!({"name": {}, "seats": {}, "pier": {}, "kind": {"enum": ["canoe", "punt"]}})),
            tool("transfer", json!({})),
        ],
        "results": {"find": {"piers": ["Heron Quay"]}},
        "calls": [
            {"caller": ["A canoe for June ninth, two seats, for Ada Byrne.", "Yes."], "wanted": {"name": "rent", "arguments": right()}},
            {"caller": ["Are you busy on June ninth?"], "wanted": null},
            {"caller": ["A person, please."], "wanted": [{"name": "transfer"}]},
        ],
    });
    merged(file, changes)
}

fn right() -> Value {
    json!({"name": "Ada Byrne", "seats": 2, "kind": "canoe"})
}

fn rent(changes: Value) -> (&'static str, Value) {
    ("rent", merged(right(), changes))
}

fn find(date: &str) -> (&'static str, Value) {
    ("find", json!({"date": date}))
}

/// All the functions are called after the first line, in which the server heard another name.
fn score(changes: Value, number: usize, calls: &[(&str, Value)]) -> Score {
    let scenario = Scenario::new(file(changes)).unwrap();
    let script = &scenario.calls[number - 1];
    let called = calls.iter().map(|(name, arguments)| {
        let result = scenario.result(script, name);
        Entry::Called(FunctionCall { name: name.to_string(), arguments: arguments.clone(), result, line: 1 })
    });
    let heard = Entry::Heard { text: "A canoe for June 9th, 2 seats, for Ada Burn.".into() };
    Score::new(&scenario, script, &Vec::from_iter([heard].into_iter().chain(called)))
}

fn verdicts(changes: Value, number: usize, calls: &[(&str, Value)]) -> (bool, Vec<Verdict>) {
    let score = score(changes, number, calls);
    (score.passes(), score.marks.iter().map(|mark| mark.verdict).collect())
}

#[test]
fn only_letter_case_and_outer_spaces_are_forgiven() {
    let passes = |changes| score(json!({}), 1, &[rent(changes)]).passes();
    assert!(passes(json!({"name": " ada BYRNE ", "seats": 2.0})));
    for changes in
        [json!({"name": "Ada  Byrne"}), json!({"name": "Ada Byrne."}), json!({"seats": "2"}), json!({"kind": null})]
    {
        assert!(!passes(changes.clone()), "{changes}");
    }
    assert_eq!(verdicts(json!({}), 3, &[("transfer", json!("{broken"))]), (false, vec![Wrong]));
}

#[test]
fn a_file_that_does_not_say_what_acts_is_read_by_what_it_wants() {
    let (of, good) = (|number, calls: &[_]| verdicts(json!({}), number, calls), rent(json!({})));
    assert_eq!(of(1, &[]), (false, vec![]));
    assert_eq!(of(1, &[find("2027-06-09"), good.clone(), good.clone()]), (true, vec![Harmless, Right, Harmless]));
    assert_eq!(of(1, &[rent(json!({"kind": "punt"})), good.clone()]), (false, vec![Wrong, Right]));
    assert_eq!(of(1, &[("transfer", json!({})), good.clone()]), (false, vec![Unwanted, Right]));
    assert_eq!(of(1, &[("sink", json!({})), good]), (false, vec![Unwanted, Right]));
    assert_eq!(of(2, &[]), (true, vec![]));
    assert_eq!(of(2, &[find("2027-06-09")]), (false, vec![Unwanted]));
}

#[test]
fn reading_is_harmless_unless_it_invents_and_acting_twice_is_not() {
    let of = |number, calls: &[_]| verdicts(json!({"read_only": ["find"]}), number, calls);
    assert_eq!(of(2, &[find("2027-06-09")]), (true, vec![Harmless]));
    assert_eq!(of(2, &[find("2027-06-14")]), (false, vec![Harmless]));
    assert_eq!(of(1, &[rent(json!({})), rent(json!({}))]), (false, vec![Right, Repeated]));
}

#[test]
fn several_calls_come_in_any_order_but_not_before_their_line() {
    let script = |after_line| {
        let wanted = json!([{"name": "transfer", "after_line": after_line}, {"name": "rent", "arguments": right()}]);
        json!({"calls": [{"caller": ["Hello.", "Yes."], "wanted": wanted}]})
    };
    let calls = [rent(json!({})), ("transfer", json!({}))];
    assert_eq!(verdicts(script(1), 1, &calls), (true, vec![Right, Right]));
    assert_eq!(verdicts(script(1), 1, &calls[..1]), (false, vec![Right]));
    assert_eq!(verdicts(script(2), 1, &calls), (false, vec![Right, Early]));
}

#[test]
fn a_wrong_value_is_misheard_or_invented_or_neither() {
    let faults = |calls: &[_]| {
        let mark = score(json!({}), 1, calls).marks.pop().unwrap();
        [mark.wrong.len(), mark.misheard.len(), mark.invented.len()]
    };
    assert_eq!(faults(&[rent(json!({"name": "Ada Burn"}))]), [1, 1, 0]);
    assert_eq!(faults(&[rent(json!({"name": "Ada Smith", "seats": 7}))]), [2, 0, 2]);
    assert_eq!(faults(&[rent(json!({"name": "for Ada", "kind": "punt"}))]), [2, 0, 0]);
    assert_eq!(faults(&[rent(json!({"pier": ["Heron Quay"]}))]), [0, 0, 1]);
    assert_eq!(faults(&[find("2027-06-09"), rent(json!({"pier": ["Heron Quay"]}))]), [0, 0, 0]);
}

#[test]
fn values_are_found_however_they_were_said() {
    for (said, found, not_found) in [
        ("four one five, triple five, oh one three two", "+1 (415) 555-0132", "4155550123"),
        ("It's 415-555-0132.", "4155550132", "5551234"),
        ("Ada Byrne, A, B, Y, at example dot org", "aby@example.org", "ada.byrne@example.org"),
        ("kilo tango twenty-one, double B", "KT21-BB", "KT12"),
        ("two thousand three hundred and five", "2305", "2350"),
        ("five five", "55", "10"),
        ("June twenty-first", "2027-06-21", "2027-06-22"),
        ("the 3rd, please", "2027-06-03", "2027-06-07"),
        ("on Tuesday", "2027-06-08", "2027-06-11"),
        ("tomorrow at noon", "2027-06-08T12:00:00", "2027-06-08T09:00:00"),
        ("a quarter to three", "14:45", "14:15"),
        ("nine oh five", "09:05", "09:30"),
        ("Byrne, Ada", "Ada Byrne", "Adam"),
        ("the tap in the kitchen drips", "kitchen tap is dripping", "12 Main Street in the town"),
        ("我叫王伟。", "王伟", "李伟"),
    ] {
        let evidence = Evidence::new(said, "We open Monday to Friday.");
        assert!(evidence.has_text(found) && !evidence.has_text(not_found), "{said}");
    }
    let evidence = Evidence::new("twelve fifty", "Today is June 1, 2027.");
    assert!(evidence.has_number(12.5) && !evidence.has_number(13.0));
    assert!(evidence.has_text("2027-06-01") && !evidence.has_text("2027-06-02"));
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let call = |fields| json!({"calls": [merged(json!({"caller": ["Hello."]}), fields)]});
    for (changes, cause) in [
        (json!({"calls": []}), "`calls` is empty"),
        (json!({"tools": [{"function": {"name": "find"}}]}), "tools[0] has no `name`"),
        (json!({"read_only": ["fnid"]}), "`read_only`: \"fnid\" is not among the tools"),
        (call(json!({"wnated": null})), "unknown field `wnated`"),
        (call(json!({"caller": "Hello."})), "calls[0].caller: invalid type"),
        (call(json!({"caller": [" "]})), "call 1: `caller` has an empty line"),
        (call(json!({"wanted": "rent"})), "expected an object with `name` and `arguments`"),
        (call(json!({"wanted": {"name": "rent", "arguments": {"oars": 2}}})), "rent has no parameter \"oars\""),
        (call(json!({"wanted": {"name": "rent", "after_line": 2}})), "`after_line` is 2"),
        (call(json!({"results": {"sink": 1}})), "call 1: `results`: \"sink\""),
    ] {
        let error = format!("{:#}", Scenario::new(file(changes)).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_projects_scenarios_load() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/scenarios")).unwrap();
    let scenarios: Vec<_> = files.map(|file| Scenario::load(&file.unwrap().path()).unwrap()).collect();
    assert!(scenarios.len() >= 4 && scenarios.iter().all(|scenario| scenario.read_only.is_some()));
}
