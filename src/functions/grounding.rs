//! Holds a call that a thinker wrote to what was said. Nothing that the thinker itself said counts.

use serde_json::{Map, Value, json};

use super::field::{self, Field, Kind};
use super::profile::Profile;
use super::reading::words::{Word, has_phrase, is_at, phrase_at, sentences, shares_stem, split};
use super::reading::{Mention, Said, Text, Time};
use super::record::{Record, Speaker};
use super::{Tool, manner};
use crate::text::is_unspaced;

/// How alike two codes or addresses are when one is a slip for the other, or its correction.
const ALIKE: f64 = 0.6;
const LEAD_INS: &str = "my full name is, my name is, the name is, name is, this is, i am, i'm, it is, it's, \
    my address is, i live at, i live in, under, in, at, to, for, from";
const PLACEHOLDERS: [&str; 6] = ["", "unknown", "n/a", "none", "null", "string"];

/// The arguments in the forms that the schema describes, and without the optional ones that nobody gave.
pub struct Grounded {
    /// A value that is missing stays as the thinker wrote it.
    pub arguments: Value,
    /// What to ask the caller for.
    pub missing: Vec<String>,
}

pub fn ground(tool: &Tool, draft: Value, record: &Record) -> Grounded {
    let mut grounder = Grounder { record, root: &tool.parameters, missing: Vec::new() };
    Grounded { arguments: grounder.object(&tool.parameters, draft), missing: grounder.missing }
}

/// Whether the caller's last words refuse this tool, or put it off.
pub fn is_refused(tool: &Tool, record: &Record) -> bool {
    let (profile, Some(turn)) = (Profile::new(tool, record.instructions()), record.last_said()) else { return false };
    let words = &record.turns[turn].text.words;
    let was_offered = record.question_before(turn).is_some_and(|question| {
        profile.weigh(question).has_verb || has_phrase(question, "go ahead, correct, right, confirm")
    });
    let is_bare_no = manner::pauses(words) && !words.iter().skip(2).any(Word::is_content) && was_offered;
    let holds = !profile.only_reads && !profile.fields.is_empty();
    manner::clauses(words).into_iter().fold(is_bare_no && holds, |is_refused, clause| {
        let evidence = profile.weigh(&words[clause.clone()]);
        let is_held = manner::holds_back(&words[clause.clone()]) || manner::retraction(&words[clause]).is_some();
        evidence.is_refused || (holds && is_held) || (is_refused && !evidence.has_verb)
    })
}

struct Grounder<'a> {
    record: &'a Record,
    root: &'a Value,
    missing: Vec<String>,
}

impl Grounder<'_> {
    fn object(&mut self, schema: &Value, draft: Value) -> Value {
        let Value::Object(draft) = draft else { return draft };
        let (fields, mut kept) = (Field::all(schema, self.root), Map::new());
        for (name, value) in draft {
            let like_it = json!({"type": if value.is_number() { "number" } else { "string" }});
            let unlisted = Field::new(&name, &like_it, self.root);
            let field = fields.iter().find(|field| field.name == name).unwrap_or(&unlisted);
            let is_only = fields.iter().filter(|other| other.kind == field.kind).count() <= 1;
            let already = self.missing.len();
            let value = self.value(field, value, is_only);
            if field.is_required || self.missing.len() == already {
                kept.insert(name, value);
            } else {
                self.missing.truncate(already);
            }
        }
        kept.into()
    }

    /// `is_only` if the call has no other field of this kind.
    fn value(&mut self, field: &Field, draft: Value, is_only: bool) -> Value {
        match draft {
            Value::Object(_) => self.object(field.schema, draft),
            Value::Array(items) => {
                let item = Field::new(field.name.trim_end_matches('s'), &field.schema["items"], self.root);
                items.into_iter().map(|value| self.value(&item, value, false)).collect()
            }
            Value::Null | Value::Bool(_) => draft,
            _ if field.schema["default"] == draft => draft,
            _ => said(field, &draft, self.record, is_only).unwrap_or_else(|| {
                self.missing.push(field.spoken_name());
                draft
            }),
        }
    }
}

/// The value that was said, if the draft is that or a slip for it.
fn said(field: &Field, draft: &Value, record: &Record, is_only: bool) -> Option<Value> {
    let text = draft.as_str().map_or_else(|| draft.to_string(), String::from);
    let unread = || Some(draft.clone()).filter(|_| !record.is_english());
    match field.kind {
        Kind::Choice | Kind::Flag | Kind::Translated => Some(draft.clone()),
        _ if PLACEHOLDERS.contains(&text.trim().to_lowercase().as_str()) => None,
        Kind::Email | Kind::Phone | Kind::Code => code(field, draft, &text, record, is_only),
        Kind::Date | Kind::Time | Kind::DateTime => moment(field, draft, &text, record, is_only).or_else(unread),
        Kind::Person | Kind::Address | Kind::Street => name(field, &text, record),
        Kind::Place => name(field, &text, record).or_else(unread),
        Kind::Month | Kind::Year => {
            let given: Vec<Value> = sources(record).filter_map(|(_, mention)| field.write(&mention.said)).collect();
            let is_stated = field.kind == Kind::Year && text == record.today.format("%Y").to_string();
            let is_counted = || draft.as_f64().is_some_and(|draft| number(field, draft, record).is_some());
            (is_stated || given.contains(draft) || is_counted()).then(|| draft.clone()).or_else(unread)
        }
        _ if draft.is_number() => {
            number(field, draft.as_f64()?, record).or_else(|| unread().filter(|_| text.len() < 3))
        }
        Kind::Number | Kind::Text | Kind::List | Kind::Object => {
            let is_said = |mention: &Mention| match &mention.said {
                Said::Email(own) | Said::Code(own) if bare(own).len() > 3 => sources(record)
                    .any(|(_, other)| as_code(&other.said).is_some_and(|other| other.contains(&bare(own)))),
                _ => true,
            };
            Text::read(&text, record.today).mentions.iter().all(is_said).then(|| draft.clone())
        }
    }
}

/// The mentions that a value may come from, the caller's last.
fn sources(record: &Record) -> impl DoubleEndedIterator<Item = (usize, &Mention)> {
    [Speaker::Instructions, Speaker::Function, Speaker::Caller].into_iter().flat_map(|speaker| record.mentions(speaker))
}

/// Each sentence that a value may come from. What the instructions say of the assistant is not the caller's.
fn source_sentences(record: &Record) -> impl Iterator<Item = &[Word]> {
    record.turns.iter().filter(|turn| turn.speaker != Speaker::Assistant).flat_map(|turn| {
        let is_own = move |words: &&[Word]| turn.speaker == Speaker::Instructions && is_about_assistant(words);
        sentences(&turn.text.words).filter(move |words| !is_own(words))
    })
}

fn is_about_assistant(words: &[Word]) -> bool {
    has_phrase(words, "you are, you're, your name, this is, our phone, our number, our email")
        && !has_phrase(words, "speaking with, speaking to, talking with, talking to, calling from")
}

fn bare(code: &str) -> String {
    code.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn as_code(said: &Said) -> Option<String> {
    match said {
        Said::Email(text) | Said::Code(text) | Said::Address(text) => Some(bare(text)),
        Said::Number(number) => Some(bare(&number.to_string())),
        _ => None,
    }
}

fn code(field: &Field, draft: &Value, text: &str, record: &Record, is_only: bool) -> Option<Value> {
    // The draft may be the whole sentence, or digits in words.
    let read = Text::read(text, record.today);
    let within = read
        .mentions
        .iter()
        .filter_map(|mention| field.write(&mention.said))
        .max_by_key(|value| value.to_string().len());
    let wanted = bare(&within.as_ref().unwrap_or(draft).to_string());
    let likeness = |value: &Value| strsim::normalized_levenshtein(&bare(&value.to_string()), &wanted);
    let callers =
        record.mentions(Speaker::Caller).filter_map(|(turn, mention)| Some((turn, field.write(&mention.said)?)));
    let mut alike: Vec<(usize, Value)> = callers.filter(|(_, value)| likeness(value) >= ALIKE).collect();
    let exact = alike.iter().rposition(|(_, value)| likeness(value) == 1.0);
    let is_correction = |turn: usize| has_phrase(&record.turns[turn].text.words, "no, sorry, actually, wrong, meant");
    if let Some(exact) = exact {
        let corrected =
            (exact..alike.len()).rfind(|&at| is_only && alike[at].0 > alike[exact].0 && is_correction(alike[at].0));
        return Some(alike.swap_remove(corrected.unwrap_or(exact)).1);
    }
    // Programs' identifiers have any form. A part of a number, or a word of the request, is none.
    let words = split(text);
    let is_whole = |sentence: &[Word], at: usize| {
        let continues = |at: usize| {
            sentence.get(at).is_some_and(|word| word.is_joined && !word.gap.contains([':', ',', '"', '/', '=']))
        };
        !continues(at) && !continues(at + words.len())
    };
    let has_it = |sentence: &[Word]| {
        let mut runs = sentence.windows(words.len().max(1)).enumerate();
        runs.any(|(at, run)| {
            run.iter().map(|word| &word.text).eq(words.iter().map(|word| &word.text)) && is_whole(sentence, at)
        })
    };
    let is_telling = words.iter().any(|word| word.is_content() && !shares_stem(&field.label, word));
    let fits = field.kind == Kind::Code || within.is_some();
    if is_telling && fits && source_sentences(record).any(has_it) {
        return Some(draft.clone());
    }
    let given = record.mentions(Speaker::Function).filter_map(|(_, mention)| field.write(&mention.said));
    given.into_iter().find(|value| likeness(value) == 1.0).or(alike.pop().map(|(_, value)| value))
}

/// Thinkers are poor at calendars, so a date or time that nobody gave is taken to be the caller's last.
fn moment(field: &Field, draft: &Value, text: &str, record: &Record, is_only: bool) -> Option<Value> {
    let read = Text::read(text, record.today);
    let given = || sources(record).filter(|(turn, mention)| *turn > 0 || mention.said != Said::Date(record.today));
    let latest = || record.mentions(Speaker::Caller).rev().filter(|_| is_only && record.is_english());
    let as_date = |mention: &Mention| if let Said::Date(date) = mention.said { Some(date) } else { None };
    let as_time = |mention: &Mention| if let Said::Time(time) = mention.said { Some(time) } else { None };
    if field.kind == Kind::Date && given().any(|(_, mention)| field.write(&mention.said).as_ref() == Some(draft)) {
        return Some(draft.clone());
    }
    let own_date =
        read.mentions.iter().find_map(as_date).filter(|date| given().any(|(_, other)| as_date(other) == Some(*date)));
    let own_time = read.mentions.iter().find_map(as_time).and_then(|own| {
        let minutes = own.on_24_hour_clock();
        let mut times =
            given().rev().filter(|(turn, _)| *turn > 0).filter_map(|(turn, other)| Some((turn, as_time(other)?)));
        let (turn, said) = times.find(|(_, said)| said.may_be(minutes) || own.may_be(said.minutes))?;
        let as_written = if said.may_be(minutes) { minutes } else { said.minutes };
        let is_copied = said.is_ambiguous && minutes < 8 * 60;
        Some(record.offered(said, turn).unwrap_or(if is_copied {
            record.settle(said, turn).minutes
        } else {
            as_written
        }))
    });
    let date = own_date.or_else(|| latest().find_map(|(_, mention)| as_date(mention)));
    let time = latest().find_map(|(turn, mention)| {
        as_time(mention)
            .filter(|time| !time.is_doubtful || record.offered(*time, turn).is_some())
            .map(|time| record.settle(time, turn).minutes)
    });
    let time = own_time.or(time);
    match field.kind {
        Kind::Date => field.write(&Said::Date(date?)),
        Kind::Time => field.write(&Said::Time(Time { minutes: time?, is_ambiguous: false, is_doubtful: false })),
        // The draft may have a time zone, and a whole day has no time that anyone says.
        _ if own_date.is_some() && (own_time.is_some() || text.contains("00:00:00") || text.contains("23:59")) => {
            Some(draft.clone())
        }
        _ => field.write_date_time(date?, time?),
    }
}

/// Without the words around it, and without any part that nobody gave.
fn name(field: &Field, text: &str, record: &Record) -> Option<Value> {
    if text.contains(is_unspaced) {
        let mut given = record.turns.iter().filter(|turn| turn.speaker != Speaker::Assistant);
        return given.any(|turn| turn.text.source.contains(text)).then(|| json!(text));
    }
    let read = Text::read(text, record.today);
    let start = phrase_at(&read.words, usize::from(is_at(&read.words, 0, "hi hello yes")), LEAD_INS).unwrap_or(0);
    let is_word_said = |sentence: &[Word], word: &Word| {
        let is_short_for = |own: &Word| word.is("st ave rd apt dr blvd") && own.text.starts_with(&word.text[..1]);
        sentence.iter().any(|own| own.text.trim_end_matches("'s") == word.text || is_short_for(own))
    };
    let is_read = |word: &Word| {
        sources(record).any(|(turn, mention)| match &mention.said {
            Said::Name(own) | Said::Address(own) => turn > 0 && split(own).iter().any(|own| own.text == word.text),
            other => word.is_digits() && as_code(other).as_ref() == Some(&word.text),
        })
    };
    let is_said = |word: &Word| source_sentences(record).any(|sentence| is_word_said(sentence, word)) || is_read(word);
    let words = &read.words[start..];
    // A person's name is kept as far as it was said, and a place's in whole parts: "Paris" of "Paris, France".
    let parts = words.chunk_by(|_, next| field.kind != Kind::Person && !next.gap.contains(','));
    let length: usize = parts.take_while(|part| part.iter().all(is_said)).map(<[Word]>::len).sum();
    let is_telling = |word: &Word| {
        (word.is_content() || word.is_capital) && !shares_stem(&field.label, word) && !word.is("caller user customer")
    };
    let value = json!(read.quote(start..start + length));
    (words[..length].iter().any(is_telling) && field.allows(&value)).then_some(value)
}

fn number(field: &Field, draft: f64, record: &Record) -> Option<Value> {
    let is_it = |value: &Value| value.as_f64() == Some(draft);
    let numbers = |speaker| {
        record.mentions(speaker).rev().flat_map(|(_, mention)| match &mention.said {
            Said::Time(time) => [time.minutes / 60, time.minutes / 60 + 12, time.minutes % 60]
                .map(|part| Said::Number(part.into()))
                .into(),
            Said::Date(date) => date
                .format("%Y %m %d")
                .to_string()
                .split(' ')
                .filter_map(|part| part.parse().ok())
                .map(Said::Number)
                .collect(),
            Said::Code(code) => Vec::from_iter(code.parse().ok().map(Said::Number)),
            said => vec![said.clone()],
        })
    };
    // "Five minutes" is not 5 to a function that takes seconds.
    let turns = record.turns.iter().filter(|turn| turn.speaker == Speaker::Caller);
    let converted = turns.rev().find_map(|turn| {
        let mentions = &turn.text.mentions;
        let own = mentions.iter().find(|mention| mention.said == Said::Number(draft))?;
        let length = mentions
            .iter()
            .find(|other| other.words.start == own.words.start && matches!(other.said, Said::Seconds(_)))?;
        field.write(&length.said).filter(|_| length.words.len() == own.words.len() + 1)
    });
    let speakers = [Speaker::Caller, Speaker::Function, Speaker::Instructions].into_iter();
    let mut given = speakers
        .flat_map(numbers)
        .flat_map(|said| [field.write(&said), if let Said::Number(own) = said { Some(json!(own)) } else { None }])
        .flatten();
    // "A pizza" is one.
    let is_one = draft == 1.0 && field.label.iter().any(|word| word.is("quantity qty count page"));
    converted.or_else(|| (is_one || given.any(|value| is_it(&value))).then(|| field::number(draft)))
}
