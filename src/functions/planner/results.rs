//! The values that a function's result gives a field of another function.

use serde_json::{Value, json};

use super::context::Context;
use crate::functions::codes::Fit;
use crate::functions::field::{Field, Kind};
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, joined, shares_stem, split_name};
use crate::functions::reading::{Said, Text, ordinal, part_of_day};
use crate::functions::record::{Speaker, Turn};

const MAX_VALUES: usize = 512;
/// Of an entry, only this many values count, and none longer than this many bytes.
const MAX_PARTS: usize = 10;
const MAX_DESCRIBED: usize = 120;
const MONEY: &str = "price cost rate fare fee amount balance due total usd day night";
/// These point at a value that the caller has just been told.
const SAME_DAY: &str = "that day, that date, same day, same date, the day, then";
const WHOLE_SUM: &str =
    "whole, full, all of it, it all, it off, pay it, pay that, everything, the balance, that amount";

/// A value in a result, with its key and the object that holds it.
struct Offer<'a> {
    value: Value,
    key: &'a str,
    entry: &'a Value,
}

pub struct Returned<'a> {
    pub cx: Context<'a>,
    pub profile: &'a Profile<'a>,
    /// The result's turn.
    pub turn: usize,
}

impl Returned<'_> {
    /// With whether the caller picked it from several.
    pub fn value(&self, field: &Field) -> Option<(Value, bool)> {
        let Turn { data, text, .. } = &self.cx.record.turns[self.turn];
        let mut offers = Vec::new();
        collect(data, "", data, &mut offers);
        offers.retain_mut(|offer| self.fitted(field, offer).map(|value| offer.value = value).is_some());
        let in_prose = || {
            let is_named = |start: usize| {
                text.words[start.saturating_sub(3)..start].iter().any(|word| shares_stem(&field.label, word))
            };
            let is_exact = |said: &Said| matches!(said, Said::Code(code) if field.form.fit(code) == Fit::Exact);
            let mut found = text.mentions.iter().filter(|own| is_named(own.words.start) || is_exact(&own.said));
            found.find_map(|own| field.write(&own.said)).filter(|_| data.is_null() && field.kind == Kind::Code)
        };
        match &offers[..] {
            [] => Some((in_prose()?, false)),
            [first, rest @ ..] if rest.iter().all(|other| other.value == first.value) => {
                Some((first.value.clone(), false)).filter(|_| self.needs_no_choosing(field))
            }
            _ => self.chosen(&offers).map(|offer| (offer.value.clone(), true)),
        }
    }

    /// What the function was given, if it has the same field.
    pub fn argument(&self, field: &Field) -> Option<Value> {
        let arguments = self.cx.record.turns[self.turn].call.as_ref()?.parsed_arguments();
        let is_same = |(name, _): &(&String, &Value)| joined(&split_name(name)) == joined(&field.label);
        arguments.as_object()?.iter().find(is_same).and_then(|(_, value)| allowed(field, value))
    }

    fn later_words(&self) -> impl DoubleEndedIterator<Item = &Text> {
        let later = self.cx.record.turns[self.turn..].iter();
        later.filter(|turn| turn.speaker == Speaker::Caller).map(|turn| &turn.text)
    }

    fn is_said(&self, phrases: &str) -> bool {
        self.later_words().any(|text| has_phrase(&text.words, phrases))
    }

    /// An offer in the field's form, if it may be for that field.
    fn fitted(&self, field: &Field, offer: &Offer) -> Option<Value> {
        let Turn { call, text, .. } = &self.cx.record.turns[self.turn];
        let key = split_name(offer.key);
        let is_same = field.label.iter().all(|word| shares_stem(&key, word));
        let read = |wanted: fn(&Said) -> bool| {
            let text = Text::read(offer.value.as_str()?, self.cx.record.today);
            text.mentions.iter().filter(|own| wanted(&own.said)).find_map(|own| field.write(&own.said))
        };
        match field.kind {
            Kind::Code => {
                let name = split_name(&call.as_ref()?.name);
                let is_its_id =
                    |word: &Word| shares_stem(&name, word) || (shares_stem(&text.words, word) && !word.is("id"));
                let fit = offer.value.as_str().map_or(Fit::Possible, |code| field.form.fit(code));
                let is_no_more = key.iter().all(|word| shares_stem(&field.label, word) || word.is("id number no code"));
                let is_named = (is_same && is_no_more && fit != Fit::Wrong)
                    || (offer.key == "id" && field.label.iter().any(is_its_id));
                allowed(field, &offer.value)
                    .filter(|_| is_named || (fit == Fit::Exact && field.form.has_lettered_example()))
            }
            Kind::Date if self.is_said(SAME_DAY) => read(|said| matches!(said, Said::Date(_))),
            Kind::Time if is_same || key.iter().any(|word| word.is("time times slots")) => {
                read(|said| matches!(said, Said::Time(time) if !time.is_doubtful))
            }
            Kind::Number
                if self.is_said(WHOLE_SUM) && key.iter().any(|word| word.is("balance due owed total amount")) =>
            {
                allowed(field, &offer.value).filter(|_| field.is_about("amount"))
            }
            Kind::Date | Kind::Time | Kind::DateTime | Kind::Number | Kind::Flag | Kind::Text => None,
            _ => allowed(field, &offer.value).filter(|_| is_same),
        }
    }

    /// Whether a result's only value stands, though the caller has not picked it.
    fn needs_no_choosing(&self, field: &Field) -> bool {
        // The address that is to be changed is not the one on file.
        let is_subject =
            !self.profile.only_reads && field.label.iter().any(|word| word.is("new") || self.profile.is_named_by(word));
        match field.kind {
            Kind::Code | Kind::Date | Kind::Number => true,
            Kind::Email | Kind::Phone | Kind::Person | Kind::Address | Kind::Place => !is_subject,
            _ => false,
        }
    }

    /// The one that the caller has picked out: by its place, as the cheapest, or by something in it.
    fn chosen<'a>(&self, offers: &'a [Offer<'a>]) -> Option<&'a Offer<'a>> {
        let asked = self.cx.record.turns[..self.turn].iter().rfind(|turn| turn.speaker == Speaker::Caller);
        let mut left = Vec::from_iter(offers);
        let texts = || self.later_words().rev().chain(asked.map(|turn| &turn.text));
        for text in texts() {
            let scores = Vec::from_iter(left.iter().map(|offer| self.shared(offer, text)));
            let (best, mut scores) = (scores.iter().copied().max().unwrap_or(0), scores.into_iter());
            left.retain(|_| scores.next() == Some(best));
        }
        if let [first, rest @ ..] = &left[..]
            && rest.iter().all(|other| other.value == first.value)
        {
            return Some(first);
        }
        self.later_words().rev().find_map(|text| by_rank(&left, text)).or_else(|| self.most_like(&left, texts()))
    }

    /// How many words and values an offer has in common with something said.
    fn shared(&self, offer: &Offer, said: &Text) -> usize {
        let own = Text::read(&offer.described(), self.cx.record.today);
        let is_same = |a: &Said, b: &Said| match (a, b) {
            (Said::Time(said), Said::Time(own)) => {
                !own.is_doubtful && (!said.is_doubtful || said.minutes % 60 > 0) && said.may_be(own.on_24_hour_clock())
            }
            (Said::Month(first), Said::Date(date)) => first.format("%m").to_string() == date.format("%m").to_string(),
            (Said::Number(_) | Said::Code(_) | Said::Name(_), _) => false,
            _ => a == b,
        };
        let part = |minutes: u32| [12 * 60, 17 * 60].iter().filter(|from| minutes >= **from).count();
        let is_in_part = |mention: &Said| match (mention, part_of_day(&said.words)) {
            (Said::Time(time), Some(minutes)) => !time.is_doubtful && part(time.on_24_hour_clock()) == part(minutes),
            _ => false,
        };
        let is_word = |word: &&Word| word.is_content() && !word.is_digits() && !self.profile.is_named_by(word);
        said.words.iter().filter(is_word).filter(|word| shares_stem(&own.words, word)).count()
            + said.mentions.iter().filter(|said| own.mentions.iter().any(|own| is_same(&said.said, &own.said))).count()
            + usize::from(own.mentions.iter().any(|own| is_in_part(&own.said)))
    }

    /// For "that one", by what the caller was asking about.
    fn most_like<'a, 'b>(
        &self,
        offers: &[&'a Offer<'a>],
        texts: impl Iterator<Item = &'b Text>,
    ) -> Option<&'a Offer<'a>> {
        let texts = Vec::from_iter(texts.take(3));
        let likeness = |offer: &Offer| {
            let own = joined(&Vec::from_iter(
                split_name(&offer.described()).into_iter().filter(|word| word.text.len() > 2 && !word.is_digits()),
            ));
            texts.iter().map(|text| self.cx.similarity.between(&text.source, &own)).fold(0.0, f32::max)
        };
        let mut ranked = Vec::from_iter(
            offers.iter().take(8).filter(|_| self.is_said("that one")).map(|offer| (likeness(offer), *offer)),
        );
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        ranked.first().zip(ranked.get(1)).filter(|(best, next)| best.0 - next.0 >= 0.08).map(|(best, _)| best.1)
    }
}

impl Offer<'_> {
    /// Its key and value, and its entry's other plain values.
    fn described(&self) -> String {
        let plain = |value: &Value| value.as_str().map(String::from);
        let is_alone = self.entry[self.key] == self.value;
        let is_about_one = self.entry[self.key].is_array() || self.has_siblings();
        let others = self.entry.as_object().into_iter().flatten().filter(|(key, _)| is_alone || *key != self.key);
        let texts = others.filter_map(|(_, value)| plain(value)).filter(|_| is_about_one);
        let parts = [self.key.into()].into_iter().chain(plain(&self.value)).chain(texts);
        parts.filter(|part| part.len() <= MAX_DESCRIBED).take(MAX_PARTS).collect::<Vec<_>>().join("; ")
    }

    /// Whether its entry is about one thing, and not a table of dates or the like.
    fn has_siblings(&self) -> bool {
        let shape = |value: &Value| value.as_str().map(|text| text.replace(|own: char| own.is_ascii_digit(), "0"));
        self.entry
            .as_object()
            .is_some_and(|fields| fields.values().any(|value| shape(value) != shape(&self.entry[self.key])))
    }

    fn price(&self) -> Option<f64> {
        let mut fields = self.entry.as_object()?.iter();
        fields.find_map(|(key, value)| value.as_f64().filter(|_| split_name(key).iter().any(|word| word.is(MONEY))))
    }
}

/// "The second one", "the later one" or "the cheapest".
fn by_rank<'a>(offers: &[&'a Offer<'a>], text: &Text) -> Option<&'a Offer<'a>> {
    let words = &text.words;
    let priced = || offers.iter().filter_map(|offer| Some((offer.price()?, *offer)));
    let is_in_date =
        |at: usize| text.mentions.iter().any(|own| matches!(own.said, Said::Date(_)) && own.words.contains(&at));
    if has_phrase(words, "cheapest, cheaper, least expensive, lowest") {
        priced().min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, offer)| offer)
    } else if has_phrase(words, "the last, the later, the latest, the latter") {
        offers.last().copied()
    } else if has_phrase(words, "earliest, the earlier, soonest, the former") {
        offers.first().copied()
    } else {
        let place = (0..words.len()).filter(|at| !is_in_date(*at)).find_map(|at| ordinal(words, at))?.0;
        offers.get((place as usize).checked_sub(1)?).copied()
    }
}

fn collect<'a>(value: &'a Value, key: &'a str, entry: &'a Value, offers: &mut Vec<Offer<'a>>) {
    match value {
        Value::Object(fields) => fields.iter().for_each(|(key, inner)| collect(inner, key, value, offers)),
        Value::Array(values) => values.iter().for_each(|inner| collect(inner, key, entry, offers)),
        Value::String(_) | Value::Number(_) if offers.len() < MAX_VALUES => {
            offers.push(Offer { value: value.clone(), key, entry })
        }
        _ => {}
    }
}

/// As it is, or as a string.
fn allowed(field: &Field, value: &Value) -> Option<Value> {
    let fits = |value: &Value| field.allows(value) && (field.kind != Kind::Choice || field.choices().contains(value));
    [value.clone(), json!(value.to_string())].into_iter().take(1 + usize::from(value.is_number())).find(fits)
}
