//! The words by which a function is known, from its declaration and from the instructions that name it.

use std::collections::HashSet;

use super::Tool;
use super::field::Field;
use super::manner;
use super::reading::Text;
use super::reading::words::{Word, has_phrase, is_at, joined, sentences, shares_stem, split, split_name, stem};

const READS: &str = "get lookup look find check search list show fetch query retrieve track read view calculate convert \
    estimate quote verify locate";
const CREATES: &str = "book reserve schedule make create add set start place order register sign open request arrange file \
    report submit log raise buy purchase enroll enrol put";
/// Each is a list of verbs for one kind of act.
const ACTS: [&str; 8] = [
    CREATES,
    "cancel delete remove withdraw scrap rid stop drop unsubscribe terminate close clear",
    "change update modify move reschedule edit switch push adjust turn set upgrade correct",
    "send text message email tell forward notify",
    "transfer move wire send connect escalate forward",
    "block freeze lock suspend disable deactivate pause shut hold",
    "pay settle charge",
    "renew extend activate reset return refund play end hang call leave take apply restart reboot unlock redeem submit invite dispatch issue hire redirect subscribe",
];
const HANDOFFS: &str = "human agent operator representative person someone somebody manager supervisor staff";
const CONFIRMS: &str = "confirm, confirms, confirmed, confirming, get confirmation, for confirmation, \
    customer's confirmation, caller's confirmation, to agree, agrees, has agreed, yes";
const VAGUE: &str = "current info information detail details function tool use user caller customer given specific \
    existing new return returns specified provided";

pub struct Profile<'a> {
    pub tool: &'a Tool,
    pub fields: Vec<Field<'a>>,
    /// It changes nothing, so a call that was not wanted does little harm.
    pub only_reads: bool,
    /// Its description or the instructions want the caller to confirm it.
    pub needs_yes: bool,
    verb: Option<Word>,
    nouns: Vec<Word>,
    about: Vec<Word>,
    /// The instructions' sentences that name it, each with the words that say when to call.
    rules: Vec<(&'a [Word], &'a [Word])>,
}

/// How strongly some words point to a function. A word of its name counts for 1.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    pub strength: f32,
    pub has_verb: bool,
    /// They name a case in which the instructions want it called.
    pub is_ruled: bool,
    /// They name it as something not to do.
    pub is_refused: bool,
}

impl<'a> Profile<'a> {
    pub fn new(tool: &'a Tool, instructions: &'a Text) -> Self {
        let (name, about) = (split_name(&tool.name), split(&tool.description));
        // In "order_status" the first word is no verb, and its description says so.
        let is_read = about.first().is_some_and(|first| among(first, READS) || first.is("returns what current next"));
        let is_verb = |word: &Word| word.is(READS) || (ACTS.iter().any(|verbs| word.is(verbs)) && !is_read);
        let opens_about =
            |word: &Word| about.first().is_some_and(|first| first.stem == word.stem) && !word.is("returns");
        let place = name.iter().position(is_verb).or(name.iter().position(opens_about));
        // In "order_cancel" the description says which of two verbs it is.
        let place = name.iter().position(|word| opens_about(word) && is_verb(word) && !name[0].is("set")).or(place);
        let verb = place.map(|place| &name[place]);
        let only_reads = verb.map_or(is_read || has_phrase(&name, "status, balance, info"), |verb| verb.is(READS));
        let rules: Vec<(&[Word], &[Word])> = sentences(&instructions.words)
            .filter(|words| {
                instructions.source[words[0].bytes.start..words[words.len() - 1].bytes.end].contains(&tool.name)
            })
            .map(|words| {
                (
                    words,
                    words.iter().position(|word| word.is("if when whenever")).map_or(&[][..], |at| &words[at + 1..]),
                )
            })
            .collect();
        let is_telling = |word: &Word| word.is_content() && !word.is(VAGUE) && !word.is_digits() && !word.is_letter();
        let others = name.iter().enumerate().filter(|(at, word)| Some(*at) != place && is_telling(word));
        let mut nouns: Vec<Word> = others.map(|(_, word)| word.clone()).collect();
        let is_general = |words: &[Word]| {
            let is_named = match verb.filter(|verb| !verb.is("make create set")) {
                Some(verb) => (0..words.len()).any(|at| words[at].stem == verb.stem && !is_noun(words, at)),
                None => nouns.last().is_some_and(|noun| shares_stem(words, noun)),
            };
            has_phrase(words, CONFIRMS) && has_phrase(words, "before, only after, until") && is_named
        };
        let needs_yes = has_phrase(about.get(1..).unwrap_or_default(), CONFIRMS)
            || rules.iter().any(|(words, _)| has_phrase(words, CONFIRMS))
            || sentences(&instructions.words).any(is_general);
        if has_phrase(&name, "human, agent, operator, representative, escalate, handoff, transfer call") {
            nouns.retain(|noun| noun.text != "call");
            nouns.extend(split(HANDOFFS));
        }
        Self {
            tool,
            fields: Field::all(&tool.parameters, &tool.parameters),
            only_reads,
            needs_yes: needs_yes && !only_reads,
            verb: verb.cloned(),
            nouns,
            about: about.iter().take(60).filter(|word| is_telling(word) && !among(word, READS)).cloned().collect(),
            rules,
        }
    }

    /// Whether a second call adds to the first, and does not replace it.
    pub fn adds(&self) -> bool {
        self.verb.as_ref().is_none_or(|verb| !verb.is(ACTS[2]))
    }

    /// Whether it cancels, blocks or pays, which a caller has to have said in so many words.
    pub fn is_drastic(&self) -> bool {
        self.verb.as_ref().is_some_and(|verb| [ACTS[1], ACTS[5], ACTS[6]].iter().any(|verbs| verb.is(verbs)))
    }

    pub fn is_verb(&self, word: &Word) -> bool {
        let is_kin = |verb: &Word| ACTS[..7].iter().chain([&READS]).any(|verbs| verb.is(verbs) && word.is(verbs));
        self.verb.as_ref().is_some_and(|verb| verb.stem == word.stem || is_kin(verb))
    }

    pub fn is_named_by(&self, word: &Word) -> bool {
        shares_stem(&self.nouns, word) || self.verb.as_ref().is_some_and(|verb| verb.stem == word.stem)
    }

    /// Whether a word is its own or one of its fields', and so is to be expected in an answer to its questions.
    pub fn knows(&self, word: &Word) -> bool {
        self.is_named_by(word)
            || shares_stem(&self.about, word)
            || self.fields.iter().any(|field| shares_stem(&field.label, word))
    }

    /// The words that stand for the choice `value`, by the instructions.
    pub fn cases_for(&self, value: &str) -> impl Iterator<Item = &Word> {
        let value = joined(&split_name(value));
        let rules = self.rules.iter().filter(move |(words, _)| has_phrase(words, &value));
        rules.flat_map(|(_, case)| *case).filter(|word| is_case_word(word))
    }

    pub fn weigh(&self, clause: &[Word]) -> Evidence {
        let (mut evidence, mut ruled, mut seen) = (Evidence::default(), 0, HashSet::new());
        for (at, word) in clause.iter().enumerate() {
            if !(word.is_content() || word.is("tell")) || !seen.insert(&word.stem) {
                continue;
            }
            let is_verb = self.is_verb(word) && !is_noun(clause, at) && !word.text.ends_with("ed");
            let is_case = is_case_word(word) && self.rules.iter().any(|(_, case)| shares_stem(case, word));
            let is_choice = |field: &Field| {
                field
                    .choices()
                    .iter()
                    .filter_map(|value| value.as_str())
                    .any(|value| shares_stem(&split_name(value), word))
            };
            let weight: f32 = match () {
                _ if shares_stem(&self.nouns, word) => 1.0,
                _ if is_verb && self.only_reads => 0.3,
                _ if is_verb && self.is_named_by(word) => 1.0,
                _ if is_verb || is_case => 0.6,
                _ if shares_stem(&self.about, word) || self.is_named_by(word) || self.fields.iter().any(is_choice) => {
                    0.5
                }
                _ if self.fields.iter().any(|field| shares_stem(&field.label, word)) => 0.3,
                _ => continue,
            };
            if weight > 0.5
                && (manner::is_negated(clause, at) || (is_verb && is_at(clause, at.wrapping_sub(1), "can't cannot")))
                && (is_verb || has_phrase(clause, "want, need"))
            {
                return Evidence { is_refused: true, ..Evidence::default() };
            }
            evidence.strength += weight;
            evidence.has_verb |= is_verb;
            ruled += usize::from(is_case);
        }
        let searches = self.verb.as_ref().is_some_and(|verb| verb.is("search find check"));
        evidence.strength += f32::from(searches && !self.fields.is_empty() && manner::asks_for_stock(clause));
        Evidence { is_ruled: ruled > 1, ..evidence }
    }

    /// Its name and the start of its description, as one line.
    pub fn purpose(&self) -> String {
        format!("{}: {}", joined(&split_name(&self.tool.name)), self.tool.summary().unwrap_or_default())
    }

    /// The cases in which the instructions want it called.
    pub fn cases(&self) -> impl Iterator<Item = &[Word]> {
        self.rules.iter().map(|(_, case)| *case).filter(|case| !case.is_empty())
    }

    /// "book the appointment", or nothing if its name has no verb.
    pub fn act(&self) -> Option<String> {
        let (mut rest, verb) = (split_name(&self.tool.name), self.verb.as_ref()?);
        let place = rest.iter().position(|word| word.text == verb.text)?;
        // "billing_make_payment" and "orders_cancel".
        rest = if place + 1 < rest.len() { rest.split_off(place + 1) } else { rest[..place].into() };
        let article = if rest.first().is_some_and(Word::is_content) { " the" } else { "" };
        let rest = joined(&rest);
        let verb = if verb.is("lookup") { "look up" } else { &verb.text };
        Some(format!("{verb}{article} {rest}").trim_end().into())
    }
}

/// "My booking" and "the order" are things, and ask for nothing.
fn is_noun(words: &[Word], at: usize) -> bool {
    is_at(words, at.wrapping_sub(1), "my the a an our that this your") || words[at].text.ends_with("ation")
}

fn among(word: &Word, list: &str) -> bool {
    list.split(' ').any(|own| stem(own) == word.stem)
}

fn is_case_word(word: &Word) -> bool {
    word.is_content() && !word.is(VAGUE) && !word.is("asks ask wants says question call")
}
