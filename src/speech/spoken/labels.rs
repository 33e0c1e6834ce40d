//! The words before a number that show it to name something, and not to count it.

use super::context::Context;
use super::patterns::is_capitalised;
use super::tables::is_among;

const CODES: &str = "code codes pin pins zip zipcode postcode id ids passcode password otp cvv cvc ssn npi sku vin \
    isbn iban extension ext digits";
const THINGS: &str = "account acct booking card cell claim confirmation fax invoice member membership mobile order \
    phone policy receipt ref reference reservation routing serial tel telephone ticket tracking transaction visa \
    mastercard prescription rx box";
/// With these before it, as with the two lists above, "number" means an identifier.
const KINDS_OF_NUMBER: &str = "my your his her our their new case model part license licence passport security \
    insurance group customer patient record chart contact callback direct main office work home emergency";

/// These may stand between a label and its value.
const LINKS: &str = "is was are were be been has will would should it it's that that's here here's now still again \
    as follows reads actually not";
/// These open a phrase that says which one is meant: "the code for the door is".
const QUALIFIERS: &str = "for to on of from in at we i you they that which";
const AMOUNTS: &str = "total sum price cost fee balance amount count result answer output value length size population";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Label {
    /// "Code", "PIN", "order number": what follows is an identifier.
    Code,
    /// "Call" or "dial", directly before.
    Dialled,
    /// "Order" or "card", directly before. A quantity could follow too.
    Thing,
    /// "The order is".
    LinkedThing,
    /// "Reach us at", "the number is": a phone number could follow.
    Phone,
    /// "Ends in", of something that may be a period of time.
    Ending,
}

pub fn label(context: &Context) -> Option<Label> {
    let before = words_before(context);
    let lower: Vec<String> = before.iter().map(|earlier| earlier.word.core.to_lowercase()).collect();
    let word = |at: usize| lower.get(at).map_or("", String::as_str);
    let is_code = |at: usize| {
        let is_number = is_among("number numbers #", word(at)) || (word(at) == "no" && before[at].word.dotted);
        let is_kind = [CODES, THINGS, KINDS_OF_NUMBER].iter().any(|list| is_among(list, word(at + 1)));
        is_among(CODES, word(at))
            || (is_number && is_kind && before[at].next != "of")
            || (is_among("four 4", word(at)) && word(at + 1) == "last")
    };
    let verb = usize::from(is_among("in with", word(0)));
    if word(0) == "ending" || (verb == 1 && is_among("ends ending end starts starting begins beginning", word(1))) {
        let has_digits = |at| is_code(at) || is_among("card account phone number visa mastercard one", word(at));
        let is_end = word(verb).starts_with("end");
        return if (verb + 1..before.len()).any(has_digits) {
            Some(Label::Code)
        } else {
            is_end.then_some(Label::Ending)
        };
    }
    let changed = if word(0) == "to" && is_among("changed reset set updated", word(1)) { 2 } else { 0 };
    let links = changed + lower[changed..].iter().take_while(|word| is_among(LINKS, word)).count();
    let is_linked = links > 0 || context.is_after(':');
    let is_qualified = |at: usize| {
        let is_aside = at == links + 1 && is_capitalised(&before[links].word.core);
        is_aside || is_among(QUALIFIERS, word(at - 1))
    };
    let mut subject = (links..before.len()).take_while(|&at| !is_among(AMOUNTS, word(at)) && word(at) != "year");
    if is_code(links)
        || is_labelled_after(context)
        || (is_linked && subject.clone().skip(1).any(|at| is_code(at) && is_qualified(at)))
    {
        Some(Label::Code)
    } else if is_among("call dial text press calling dialing dialling", word(0)) {
        Some(Label::Dialled)
    } else if is_among(THINGS, word(links))
        || is_among("# enter type quote", word(0))
        || (word(0) == "no" && before[0].word.dotted)
    {
        Some(if links == 0 { Label::Thing } else { Label::LinkedThing })
    } else {
        let is_phoned = is_among("at on", word(0)) && subject.any(|at| is_among("call text reach reached", word(at)));
        (is_phoned || (links > 0 && [word(links + 1), word(links)] == ["the", "number"])).then_some(Label::Phone)
    }
}

/// "4821 is your door code".
fn is_labelled_after(context: &Context) -> bool {
    let mut after = context.ahead().take(5).map(|later| later.word.core.to_lowercase());
    context.next == "is"
        && after.nth(1).is_some_and(|word| is_among("your the my", &word))
        && after.take_while(|word| word != "of").any(|word| is_among(CODES, &word))
}

/// Whether the number follows something like "the total is".
pub fn is_amount(context: &Context) -> bool {
    let mut before = words_before(context).into_iter().map(|earlier| earlier.word.core.to_lowercase());
    before.find(|word| !is_among(LINKS, word)).is_some_and(|word| is_among(AMOUNTS, &word) && word != "answer")
}

/// Those of this sentence, nearest first, and of the one before if this is only "It is 4821".
fn words_before<'a>(context: &Context<'a>) -> Vec<Context<'a>> {
    let is_said = |earlier: &Context| {
        earlier.word.core.contains(char::is_alphanumeric) || (earlier.word.core == "#" && !earlier.word.starts_line)
    };
    let mut words: Vec<Context> = Vec::new();
    for earlier in context.behind().filter(is_said) {
        let ends_sentence = matches!(earlier.word.pause, Some('.' | '!' | '?'));
        if ends_sentence && !words.iter().all(|later| is_among(LINKS, &later.word.core.to_lowercase())) {
            break;
        }
        words.push(earlier);
    }
    words
}
