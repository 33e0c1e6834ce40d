//! Whole dialogues, with the default sentence encoder, and a thinker that drafts only nonsense.

use std::sync::LazyLock;

use serde_json::json;

use super::*;
use crate::config::Config;
use crate::functions::{Call, WordsAlone, ground};
use crate::models::bert;

const INSTRUCTIONS: &str = "You are Robin at the Harbour Inn. Today is Monday, March 1, 2027. Our phone number is \
    503-555-0142. The pool is open from 7 AM. Call transfer_call with the desk repairs if something is broken or leaking.";

fn tools() -> Tools {
    let text = |description: &str| json!({"type": "string", "description": description});
    let (date, id) = (text("YYYY-MM-DD"), text("Such as HB-1234"));
    let declared = [
        ("find_tables", "Look up the free tables on a date.", json!({"date": date})),
        (
            "book_table",
            "Book a table once the guest has confirmed.",
            json!({"name": text("Full name"), "date": date, "time": text("HH:MM"), "party_size": {"type": "integer"}, "phone": text("Ten digits")}),
        ),
        ("find_booking", "Find a booking.", json!({"email": text("")})),
        ("cancel_booking", "Cancel a booking.", json!({"booking_id": id})),
        ("get_weather", "Get the forecast.", json!({"city": text("")})),
        ("order_taxi", "Order a taxi.", json!({"from_city": text(""), "to_city": text("")})),
        ("transfer_call", "Pass the call on.", json!({"desk": {"enum": ["repairs", "front_desk"]}})),
    ];
    let tool = |(name, description, properties): (&str, &str, Value)| {
        let required: Vec<&String> = properties.as_object().unwrap().keys().collect();
        Tool::new(name, description, Some(&json!({"properties": properties, "required": required}))).unwrap()
    };
    Tools { declared: declared.map(tool).into(), ..Tools::default() }
}

/// What follows each of the caller's turns, which have bars between them.
fn play(script: &str) -> Vec<String> {
    static ENCODER: LazyLock<Arc<dyn Similarity>> = LazyLock::new(|| bert::similarity(&Config::default()).unwrap());
    play_with(&ENCODER, script)
}

fn play_with(similarity: &Arc<dyn Similarity>, script: &str) -> Vec<String> {
    let mut history = vec![(Speaker::Instructions, INSTRUCTIONS.to_owned(), None)];
    let mut answer = |words: &str| {
        history.push((Speaker::Caller, words.into(), None));
        let mut made = Vec::new();
        loop {
            let record = Record::brief(
                history.iter().map(|(speaker, text, call)| (*speaker, text.as_str(), Option::as_ref(call))),
            );
            let mut planner = Planner::new(record, tools(), Arc::clone(similarity));
            let said = loop {
                match planner.next() {
                    Step::Draft(tool, _) => {
                        let names = tool.parameters["properties"].as_object().unwrap().keys();
                        planner.take_draft(
                            tool.name.clone(),
                            names.map(|name| (name.clone(), json!("Atlantis"))).collect(),
                        );
                    }
                    Step::Say(question) => break Some(question),
                    Step::Talk => break Some(String::new()),
                    Step::Call(calls) => {
                        for (name, arguments) in calls {
                            made.push(format!("{name}{arguments}").replace('"', ""));
                            let result = if name == "find_booking" {
                                r#"{"booking_id": "HB-7001"}"#
                            } else {
                                r#"{"times": ["19:30"]}"#
                            };
                            let call = Call { id: String::new(), name, arguments: arguments.to_string(), extra: None };
                            history.push((Speaker::Function, result.into(), Some(call)));
                        }
                        break None;
                    }
                }
            };
            assert!(made.len() < 9, "{made:?}");
            if let Some(said) = said {
                history.push((Speaker::Assistant, if said.is_empty() { "I see.".into() } else { said.clone() }, None));
                return if made.is_empty() { said } else { made.join(" ") };
            }
        }
    };
    script.split(" | ").map(&mut answer).collect()
}

#[test]
fn a_booking_gathers_its_values_over_the_call_and_waits_for_a_yes() {
    let said = play(
        "I'd like to book a table for four. | Do you have anything on March ninth? | Seven thirty works. | \
        My name is Ada Quill. | Four one five, five five five, zero one three two. | No, make it six people. | Not yet. | \
        Yes, go ahead. | Thanks for booking it.",
    );
    assert_eq!(
        said[..3],
        ["To book the table, what is the date?", "find_tables{date:2027-03-09}", "What is the full name?"]
    );
    assert_eq!(said[3], "What is the phone number?");
    assert!(
        said[4].contains("size is 4") && said[5].contains("size is 6") && said[5].ends_with("shall I go ahead?"),
        "{said:?}"
    );
    assert_eq!(
        said[6..],
        ["", "book_table{name:Ada Quill,date:2027-03-09,time:19:30,party_size:6,phone:4155550132}", ""]
    );
}

#[test]
fn the_last_turn_gets_the_right_calls_or_rightly_none() {
    let cases = [
        ("What's the weather in Paris and Rome?", "get_weather{city:Paris} get_weather{city:Rome}"),
        ("What's the weather in Oslo? | And in Lima?", "get_weather{city:Lima}"),
        ("What is the weather like outside?", "To get the weather, what is the city?"),
        ("What's the weather? | new york", "get_weather{city:new york}"),
        ("Order a taxi to Bath from Leeds.", "order_taxi{from_city:Leeds,to_city:Bath}"),
        ("Cancel my booking. | My booking number is seven zero zero two.", "cancel_booking{booking_id:HB-7002}"),
        (
            "Find my booking under ada at example dot com and cancel it.",
            "find_booking{email:ada@example.com} cancel_booking{booking_id:HB-7001}",
        ),
        ("The tap is broken and leaking.", "transfer_call{desk:repairs}"),
        ("Is it going to rain in Bergen?", "get_weather{city:Bergen}"),
        ("I need a cab from York to Hull.", "order_taxi{from_city:York,to_city:Hull}"),
        (
            "What's the weather in Oslo, and are there any tables on March ninth?",
            "get_weather{city:Oslo} find_tables{date:2027-03-09}",
        ),
        ("Cancel HB-7002 and HB-7003.", "cancel_booking{booking_id:HB-7002} cancel_booking{booking_id:HB-7003}"),
        ("Cancel booking HB-7002. | Yes, cancel it.", ""),
        ("Don't cancel booking HB-7002.", ""),
        ("Cancel my booking. | It's HB-7002, but not yet.", ""),
        ("Cancel my booking. | I don't have the number.", ""),
        ("What happens if I cancel booking HB-7002?", ""),
        ("Is the pool open on Saturday?", ""),
        ("Is the pool open on March ninth?", ""),
        ("Cancel booking HB-7002 and keep HB-7003.", "cancel_booking{booking_id:HB-7002}"),
        ("What is the capital of Spain?", ""),
        ("How far is London from Paris?", ""),
        ("Leeds to Bath by taxi, please.", "order_taxi{from_city:Leeds,to_city:Bath}"),
        ("I'd like to book a table on March ninth.", "find_tables{date:2027-03-09}"),
        ("Good evening!", ""),
    ];
    let wrong = cases.iter().map(|(script, wanted)| (script, play(script).pop().unwrap(), wanted));
    assert_eq!(wrong.filter(|(_, got, wanted)| got != *wanted).collect::<Vec<_>>(), []);
}

#[test]
fn no_act_follows_from_a_question_a_refusal_or_a_change_of_mind() {
    let booked = "Book a table for two on March ninth at 7 pm, under Ada Quill, on 415-555-0132.";
    for script in [
        "Cancel booking HB-7002. Actually, no.",
        "Cancel booking HB-7002. No, keep it.",
        "If I cancel booking HB-7002, will I get a refund?",
        "I tried to cancel booking HB-7002 yesterday. Did it go through?",
        "I refuse to cancel booking HB-7002.",
        "I want to cancel a booking. | Never mind. | My booking number is HB-7002.",
        "Cancel booking HB-7002. | What's the weather in Oslo? | And you did cancel booking HB-7002",
        &format!("{booked} | I'll book later."),
        &format!("{booked} | Okay, cancel that."),
        &format!("{booked} | Yes. | Actually, make it 8 pm."),
        "Book a table for two on March ninth at 7 pm. 415-555-0132. | Pardon. | Yes.",
        "Cancel booking HB-7002, but not now. | I'll ring when I'm ready.",
        "I want to cancel a booking. | Yes, that one.",
        "Do I have to cancel booking HB-7002 today? | Okay. We are still planning to come.",
        "A table for Ann Smith. Book  Sam",
    ] {
        let last = play(script).pop().unwrap();
        assert!(!last.contains("cancel_booking") && !last.contains("book_table"), "{script}: {last}");
    }
}

#[test]
fn with_no_encoder_a_request_in_the_functions_own_words_is_called() {
    let said = play_with(
        &(Arc::new(WordsAlone) as _),
        "Good evening! | What's the weather in Oslo? | Cancel booking HB-7002.",
    );
    assert_eq!(said, ["", "get_weather{city:Oslo}", "cancel_booking{booking_id:HB-7002}"]);
}

#[test]
fn the_end_of_a_number_can_be_corrected() {
    let script = "Book a table for two on March ninth at 7 pm. I'm Ada Quill, on 415-555-0132. | Sorry, the last four are 0123. | Yes.";
    assert!(play(script)[2].ends_with("phone:4155550123}"), "{:?}", play(script));
}

#[test]
fn a_value_that_a_pause_has_cut_in_two_is_read_whole() {
    let start = "Book a table for two on March ninth at 7 pm, under Ada Quill.";
    for parts in [
        "It is four one five | Five five five zero one three two.",
        "Four one five, five | Four one five, five five five, zero one three two",
    ] {
        assert!(play(&format!("{start} | {parts}"))[2].contains("number is 4155550132;"), "{parts}");
    }
    assert_eq!(
        play("Find my booking. | My email is A D. | A at example dot com.")[2],
        "find_booking{email:ada@example.com}"
    );
}

#[test]
fn a_short_result_is_told_as_it_is() {
    for (result, only_reads, told) in [
        (json!({"times": ["10:30", "14:15"]}), true, Some("The times are 10:30 and 14:15.")),
        (json!({"times": []}), true, Some("There are no times.")),
        (json!({"ok": true, "confirmationCode": "K7"}), false, Some("That is done. The confirmation code is K7.")),
        (json!({"status": "declined", "id": 4}), false, Some("The status is declined. The id is 4.")),
        (json!({"error": "No such booking."}), false, Some("That did not work: No such booking.")),
        (json!({"error_code": 7}), false, Some("The error code is 7.")),
        (json!({"ok": false}), false, None),
        (json!({"tables": [{"id": 1}]}), true, None),
        (json!("Snow."), true, None),
    ] {
        assert_eq!(reports::report(&result, only_reads).as_deref(), told);
    }
}

#[test]
fn no_jumble_of_words_and_marks_panics() {
    let parts: Vec<&str> = "book cancel weather taxi at dot @ . , - / : ' é ß İ 中 the of to and not my name is A B 0 9 31 2027 \
        99999999999999999999999 one twenty hundred million double oh half past quarter pm March first th Street in weeks $ \" ? ( ) never mind sorry last month HB-7001 from ;"
        .split(' ')
        .collect();
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..300 {
        let mut turn = || -> String {
            (0..random.usize(..14))
                .flat_map(|_| [parts[random.usize(..parts.len())], [" ", " ", ""][random.usize(..3)]])
                .collect()
        };
        let (turns, tools) = ([turn(), turn()], tools());
        assert_eq!(play_with(&(Arc::new(WordsAlone) as _), &turns.join(" | ")).len(), 2);
        let record = Record::new([(Speaker::Caller, turns[0].as_str(), None)]);
        for tool in tools.declared.iter() {
            let draft =
                tool.parameters["properties"].as_object().unwrap().keys().map(|name| (name.clone(), json!(turns[1])));
            assert!(ground(tool, draft.collect(), &record).arguments.is_object());
        }
    }
}
