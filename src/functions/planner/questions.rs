//! What the planner says to a caller. A small thinker that was asked to put these in its own words would add to them.

use serde_json::Value;

use crate::functions::field::{Field, Kind};
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, joined, shares_stem, split_name};

const MAX_LISTED_CHOICES: usize = 6;

/// Opens the first question for a call. Later turns find in it which call is under way.
pub fn lead(profile: &Profile) -> String {
    profile
        .act()
        .map_or_else(|| format!("For the {}", joined(&split_name(&profile.tool.name))), |act| format!("To {act}"))
}

pub fn ask(profile: &Profile, field: &Field, is_first: bool) -> String {
    let (name, choices) = (field.spoken_name(), field.choices());
    let question = match field.kind {
        Kind::Choice if (2..=MAX_LISTED_CHOICES).contains(&choices.len()) => {
            let names: Vec<String> = choices.iter().map(plain).collect();
            format!("which {name}: {} or {}?", names[..names.len() - 1].join(", "), names[names.len() - 1])
        }
        Kind::Flag => format!("is it a yes or a no for {name}?"),
        Kind::DateTime => format!("what day and time is the {name}?"),
        Kind::Number if name.ends_with('s') && !name.contains(' ') => format!("how many {name}?"),
        Kind::List => format!("what are the {name}?"),
        _ => format!("what is the {name}?"),
    };
    if is_first { format!("{}, {question}", lead(profile)) } else { question[..1].to_uppercase() + &question[1..] }
}

pub fn read_back(profile: &Profile, arguments: &Value) -> String {
    let given = profile
        .fields
        .iter()
        .filter_map(|field| Some(format!("the {} is {}", field.spoken_name(), plain(arguments.get(field.name)?))));
    let details = given.collect::<Vec<_>>().join(", ");
    format!("{}, {details}{}shall I go ahead?", lead(profile), if details.is_empty() { "" } else { "; " })
}

pub fn plain(value: &Value) -> String {
    match value {
        Value::String(text) if text.contains('@') => text.clone(),
        Value::String(text) => text.replace('_', " "),
        Value::Bool(is_so) => (if *is_so { "yes" } else { "no" }).into(),
        Value::Array(values) => values.iter().map(plain).collect::<Vec<_>>().join(" and "),
        Value::Object(fields) => fields.values().map(plain).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// The field that a question asks for.
pub fn asked_field(question: &[Word], profile: &Profile) -> Option<usize> {
    // "To track the order, what is the postcode?" does not ask for the order.
    let question = &question
        [question.iter().position(|word| word.is("what what's which how when where who shall should")).unwrap_or(0)..];
    let score = |field: &Field| {
        let names = [&field.label[..], &split_name(&field.spoken_name())].concat();
        let usual = match field.kind {
            Kind::Date => "when, day",
            Kind::Time | Kind::DateTime => "when, time",
            Kind::Number => "how many, how much, how long",
            Kind::Place | Kind::Address => "where",
            Kind::Person => "who",
            _ => "",
        };
        let named = question
            .iter()
            .filter(|word| shares_stem(&names, word) && (word.is_content() || word.is("from to in out")));
        2 * named.count() + usize::from(has_phrase(question, usual))
    };
    let scores = profile.fields.iter().map(score).enumerate().rev();
    scores
        .filter(|(_, score)| *score > 0 && !has_phrase(question, "shall i, anything else"))
        .max_by_key(|(_, score)| *score)
        .map(|(place, _)| place)
}
