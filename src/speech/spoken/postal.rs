//! Postal addresses: house numbers, streets, rooms, American states and ZIP codes.

use super::calendar::{day_named, day_of_month, is_day, is_month};
use super::context::Context;
use super::identifiers::in_groups;
use super::numbers::in_pairs;
use super::patterns::{is_capitalised, is_digit, is_name, is_number};
use super::tables::{ROOMS, STREETS, find, is_among};
use super::times::is_half_of_day;
use super::units::is_counted;

const FULL_STREETS: &str = "street avenue boulevard road drive lane court place parkway highway terrace circle square \
    trail way plaza broadway";
const DIRECTIONS: &str = "N=north;S=south;E=east;W=west;NE=northeast;NW=northwest;SE=southeast;SW=southwest";

const STATES: &str = "AL=Alabama;AK=Alaska;AZ=Arizona;AR=Arkansas;CA=California;CO=Colorado;CT=Connecticut;\
    DE=Delaware;DC=D.C.;FL=Florida;GA=Georgia;HI=Hawaii;ID=Idaho;IL=Illinois;IN=Indiana;IA=Iowa;KS=Kansas;KY=Kentucky;\
    LA=Louisiana;ME=Maine;MD=Maryland;MA=Massachusetts;MI=Michigan;MN=Minnesota;MS=Mississippi;MO=Missouri;MT=Montana;\
    NE=Nebraska;NV=Nevada;NH=New Hampshire;NJ=New Jersey;NM=New Mexico;NY=New York;NC=North Carolina;ND=North Dakota;\
    OH=Ohio;OK=Oklahoma;OR=Oregon;PA=Pennsylvania;PR=Puerto Rico;RI=Rhode Island;SC=South Carolina;SD=South Dakota;\
    TN=Tennessee;TX=Texas;UT=Utah;VT=Vermont;VA=Virginia;WA=Washington;WV=West Virginia;WI=Wisconsin;WY=Wyoming";
/// After a name and a comma, these are as likely to be a degree or a word.
const DOUBTFUL_STATES: &str = "OK HI ID MD PA MS MA LA CT MT ND DC PR";

pub fn read(context: &Context) -> Option<String> {
    if context.word.core.starts_with(is_digit) {
        return number(context);
    }
    if context.word.core.len() > 4 {
        return None;
    }
    direction(context)
        .or_else(|| state(context))
        .or_else(|| room(context))
        .map(String::from)
        .or_else(|| street(context))
}

fn number(context: &Context) -> Option<String> {
    let text = context.word.core.as_str();
    if is_zip(text) && !is_counted(context.next) && context.behind().next().is_some_and(|word| names_state(&word)) {
        return Some(in_groups(text));
    }
    let (number, letter) = text.split_at(text.trim_end_matches(|c: char| c.is_ascii_uppercase()).len());
    if !is_number(number) || number.len() < 3 || letter.len() > 1 {
        return None;
    }
    let label = context.back(if context.previous == "#" { 2 } else { 1 }).to_lowercase();
    let is_room = !context.previous.is_empty()
        && (find(ROOMS, &label).is_some() || is_among("suite room apartment unit flight", &label))
        && !is_counted(context.next);
    (is_room || is_house_number(context)).then(|| in_pairs(number) + &in_groups(letter))
}

fn is_house_number(context: &Context) -> bool {
    let mut names = context.ahead().take(5).take_while(|name| is_street_name(name));
    context.word.core.starts_with(is_digit)
        && context.word.core.chars().all(|c| c.is_ascii_alphanumeric())
        && (context.next == "Broadway" || names.any(|name| is_kind_of_street(name.next)))
}

fn is_street_name(context: &Context) -> bool {
    let name = context.word.core.as_str();
    let is_ordinal = name.starts_with(is_digit) && is_among("st nd rd th", name.trim_start_matches(is_digit));
    let is_when = is_half_of_day(name) || is_day(name) || is_month(name);
    is_ordinal || (is_name(name) && !is_when) || is_among("st ave blvd rd", context.next)
}

fn is_kind_of_street(word: &str) -> bool {
    let lower = word.to_lowercase();
    (is_name(word) || is_among("st ave blvd rd", word))
        && (find(STREETS, &lower).is_some() || is_among(FULL_STREETS, &lower))
}

/// Whether a house number and a street's name lead up to this word.
fn follows_house_number(context: &Context) -> bool {
    let mut before = context.behind().take(6).take_while(|earlier| earlier.word.pause.is_none());
    before.next().is_some_and(|name| is_street_name(&name))
        && before.find(|earlier| !is_street_name(earlier)).is_some_and(|number| is_house_number(&number))
}

fn street(context: &Context) -> Option<String> {
    let Context { word, previous, next, .. } = *context;
    let lower = word.core.to_lowercase();
    let name = find(STREETS, &lower)?;
    let is_on = |name: Context| is_street_name(&name) && is_among("on along off", name.previous);
    if follows_house_number(context)
        || (word.core == "St" && !previous.is_empty() && context.behind().take(1).any(is_on))
    {
        // The dot of "St." was taken for that of a title.
        let pauses = word.dotted && is_name(next) && find(DIRECTIONS, next).is_none();
        return Some(format!("{name} {}", if pauses { "," } else { "" }));
    }
    let is_named = is_name(previous) || previous.starts_with(is_digit);
    let is_street = match lower.as_str() {
        "st" | "dr" => is_named && (!is_name(next) || find(DIRECTIONS, next).is_some_and(|_| next.len() == 2)),
        "ave" | "blvd" | "rd" | "hwy" | "pkwy" => true,
        _ => is_capitalised(previous) && is_capitalised(&word.core) && !is_name(next),
    };
    is_street.then(|| name.into())
}

fn direction(context: &Context) -> Option<&'static str> {
    let name = find(DIRECTIONS, &context.word.core.replace('.', ""))?;
    let before = context.behind().next()?;
    let opens = !context.previous.is_empty() && is_house_number(&before) && !is_kind_of_street(context.next);
    let closes = is_kind_of_street(&before.word.core) && (before.word.pause.is_none() || before.word.dotted);
    (opens || (closes && !is_zip(context.next))).then_some(name)
}

fn room(context: &Context) -> Option<&'static str> {
    let Context { word, previous, next, .. } = *context;
    let is_numbered = next.contains(is_digit) || next == "#" || (next.len() == 1 && is_name(next) && next != "I");
    let is_floor = !is_number(previous) && day_of_month(previous).is_some() && is_name(&word.core);
    find(ROOMS, &word.core.to_lowercase()).filter(|_| is_numbered || is_floor)
}

fn state(context: &Context) -> Option<&'static str> {
    let Context { word, next, .. } = *context;
    let code = word.core.as_str();
    let name = find(STATES, code).or_else(|| find(STATES, &code.to_uppercase()).filter(|_| is_zip(next)))?;
    let town = context.back(1);
    let has_comma = context.is_after(',');
    if is_zip(next) && !context.ahead().nth(1).is_some_and(|after| is_counted(&after.word.core)) {
        let is_placed = match code {
            // "Member ID 88213" is not in Idaho, whose codes start with 83.
            "ID" => has_comma && next.starts_with("83"),
            "OR" | "IN" | "OK" | "ME" => is_capitalised(town) || (has_comma && is_name(town)),
            _ if is_among("or in ok me hi oh id", &code.to_lowercase()) && !is_name(code) => false,
            _ => is_name(code) || has_comma,
        };
        return is_placed.then_some(name);
    }
    let is_town = is_capitalised(town) && day_named(town).is_none() && !is_month(town);
    if !has_comma || !is_town || is_name(next) || find(STATES, code).is_none() {
        return None;
    }
    // What comes before the town: "in", or the rest of an address.
    let lead = context.behind().skip(1).find(|word| !is_capitalised(&word.word.core) || word.word.pause.is_some());
    let is_place = lead.is_some_and(|lead| {
        let text = lead.word.core.as_str();
        is_among("in near from", text) || is_kind_of_street(text) || (text.contains(is_digit) && is_name(lead.previous))
    });
    let is_word = is_among("OR IN ME OH", code) && word.pause.is_none();
    let is_question = code == "OK" && word.pause == Some('?');
    ((is_place && !is_question) || !(is_word || is_among(DOUBTFUL_STATES, code))).then_some(name)
}

fn names_state(context: &Context) -> bool {
    let word = context.word.core.as_str();
    let is_in_full = STATES.split(';').any(|state| state.rsplit(['=', ' ']).next() == Some(word));
    matches!(context.word.pause, None | Some(',')) && (is_in_full || word == "D.C" || state(context).is_some())
}

fn is_zip(word: &str) -> bool {
    let (first, extra) = word.split_once('-').unwrap_or((word, "0000"));
    is_number(first) && is_number(extra) && [first.len(), extra.len()] == [5, 4]
}
