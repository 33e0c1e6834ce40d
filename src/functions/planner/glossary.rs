//! What the instructions and a field's description say that its values stand for, as in "downtown (DTN)".

use std::ops::Range;

use serde_json::Value;

use crate::functions::codes::Fit;
use crate::functions::field::{Field, Kind};
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, is_at, sentences, shares_stem, split_name};
use crate::functions::reading::{Mention, Said, Text};

const MAX_ENTRIES: usize = 64;
const CALLER: &str = "caller caller's customer customer's user user's member member's patient patient's their signed";

pub struct Entry<'a> {
    pub value: Value,
    /// Those that no other value has.
    pub words: Vec<&'a Word>,
}

pub fn entries<'a>(field: &'a Field, profile: &'a Profile, instructions: &'a Text) -> Vec<Entry<'a>> {
    let stated = || items(&instructions.words).map(|item| &instructions.words[item]);
    let described = || items(&field.about).map(|item| &field.about[item]);
    let mut all: Vec<(Value, Vec<&Word>)> = match field.kind {
        Kind::Choice => {
            let gloss = |value: &Value| {
                let name = value.as_str().unwrap_or_default();
                let own = split_name(name);
                let items = described().filter(|item| names(item, &own)).flatten();
                // In passing, the instructions may put a choice beside any word. Only its names stand for it.
                let stated = stated().filter(|item| names(item, &own)).flat_map(|item| {
                    let defines =
                        item.iter().any(|word| word.gap.contains('(')) || (item.len() <= 7 && has_phrase(item, "is"));
                    item.iter().filter(move |word| defines || (word.is_capital && !word.opens_sentence))
                });
                (value.clone(), items.chain(stated).chain(profile.cases_for(name)).collect())
            };
            field.choices().iter().take(MAX_ENTRIES).map(gloss).collect()
        }
        Kind::Flag => {
            let gloss =
                |name: &str| described().filter(|item| item.iter().any(|word| word.is(name))).flatten().collect();
            vec![(true.into(), gloss("true")), (false.into(), gloss("false"))]
        }
        Kind::Translated => {
            let gloss = |item: &'a [Word]| {
                let code = item.iter().position(|word| word.is_acronym && word.gap.ends_with('('))?;
                let name = item[..code].iter().rev().take_while(|word| word.is_capital);
                Some((Value::from(item[code].text.to_uppercase()), name.collect()))
                    .filter(|(value, _)| field.allows(value))
            };
            stated().filter_map(gloss).filter(|_| field.is_about("iata airport station")).take(MAX_ENTRIES).collect()
        }
        _ => {
            // The business's own number is never the caller's.
            let is_ours =
                |start: usize| has_phrase(&instructions.words[start.saturating_sub(4)..start], "our, us, ring, call");
            let given = instructions.mentions.iter().filter(|mention| {
                is_for(field, mention, &instructions.words)
                    && !(field.kind == Kind::Phone && is_ours(mention.words.start))
            });
            let gloss = |mention: &Mention| {
                let item = items(&instructions.words).find(|item| item.contains(&mention.words.start))?;
                Some((field.write(&mention.said)?, instructions.words[item].iter().collect()))
            };
            given.take(MAX_ENTRIES).filter_map(gloss).collect()
        }
    };
    let is_alone = all.len() == 1;
    let is_common =
        |word: &Word| profile.is_named_by(word) || shares_stem(&field.label, word) || (is_alone && profile.knows(word));
    all.iter_mut().for_each(|(_, words)| {
        words.retain(|word| word.is_content() && !word.is_digits() && !word.is("true false") && !is_common(word));
    });
    let entry = |(value, words): &(Value, Vec<&'a Word>)| {
        let others = || all.iter().filter(|(other, _)| other != value).flat_map(|(_, words)| words);
        let own = words.iter().filter(|word| others().all(|other| other.stem != word.stem));
        Entry { value: value.clone(), words: own.copied().collect() }
    };
    all.iter().map(entry).collect()
}

/// From a sentence such as "The caller's account number is 4471."
pub fn callers_own(field: &Field, instructions: &Text) -> Option<Value> {
    let words = &instructions.words;
    let is_callers = |mention: &&Mention| {
        let start = mention.words.start;
        let before = &words[words[..=start].iter().rposition(|word| word.opens_sentence).unwrap_or(0)..start];
        let near = &before[before.len().saturating_sub(6)..];
        let is_labelled = field.label.iter().all(|word| shares_stem(near, word) || word.is("number no id"));
        let is_its_kind = match (field.kind, &mention.said) {
            (Kind::Code, Said::Code(code)) => is_labelled || field.form.fit(code) == Fit::Exact,
            (Kind::Phone, _) => is_labelled || near.iter().any(|word| word.is("number phone mobile calling")),
            (Kind::Email, _) => !field.is_named("new"),
            (Kind::Person, _) => is_labelled || is_at(words, start.wrapping_sub(1), "as with"),
            (Kind::Address, _) => is_labelled,
            _ => false,
        };
        let is_ours = near.iter().any(|word| word.is("our us"));
        is_its_kind
            && !is_ours
            && !shares_stem(&field.label, &words[start])
            && before.iter().any(|word| word.is(CALLER))
    };
    instructions.mentions.iter().filter(is_callers).find_map(|mention| field.write(&mention.said))
}

fn is_for(field: &Field, mention: &Mention, words: &[Word]) -> bool {
    let is_labelled =
        words.get(mention.words.start.wrapping_sub(1)).is_some_and(|word| shares_stem(&field.label, word));
    match (field.kind, &mention.said) {
        (Kind::Code, Said::Code(code)) => is_labelled || (field.form.fit(code) == Fit::Exact && code.len() > 3),
        (Kind::Number, Said::Number(_)) => is_labelled,
        (Kind::Email, Said::Email(_)) | (Kind::Phone, Said::Code(_)) => true,
        _ => false,
    }
}

/// Whether an item has a choice's name. A name such as "A" has to have its capital.
fn names(item: &[Word], name: &[Word]) -> bool {
    let is_same = |(word, own): (&Word, &Word)| {
        word.stem == own.stem && (own.is_content() || (own.is_acronym && word.is_acronym))
    };
    !name.is_empty() && item.windows(name.len()).any(|run| run.iter().zip(name).all(is_same))
}

/// The parts of sentences that commas, semicolons and "and" divide, outside brackets.
fn items(words: &[Word]) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    sentences(words).flat_map(move |sentence| {
        let (first, mut depth) = (next, 0);
        next += sentence.len();
        let opens = |&(at, word): &(usize, &Word)| {
            depth += word.gap.matches('(').count();
            depth = depth.saturating_sub(word.gap.matches(')').count());
            at == 0 || (depth == 0 && (word.gap.contains([',', ';']) || word.is("and")))
        };
        let starts: Vec<usize> =
            sentence.iter().enumerate().filter(opens).map(|(at, _)| first + at).chain([next]).collect();
        (1..starts.len()).map(move |at| starts[at - 1]..starts[at])
    })
}
