use super::*;
use crate::speech::{Clause, Clauses};

/// Each pair is a text and its words, with a comma for each pause inside a written word or a number.
const IDENTIFIERS: &[(&str, &str)] = &[
    ("Good: 5926 is your PIN.", "good five nine two six is your pin"),
    ("The passcode is: 730418", "the passcode is seven three zero, four one eight"),
    ("Access code:\n\n**5926**\nKeep it safe.", "access code five nine two six keep it safe"),
    ("I found the PIN. It's 7315.", "i found the pin it's seven three one five"),
    ("The code for the side gate is 2468.", "the code for the side gate is two four six eight"),
    ("Is the PIN 2019 or 2091?", "is the pin two zero one nine or two zero nine one"),
    ("Enter 61754 now.", "enter six one seven five four now"),
    ("Try 1-888-TEETH.", "try one, eight eight eight teeth"),
    ("Try 212 555 0187 now.", "try two one two, five five five, zero one eight seven now"),
    ("Try (212)555-0187 x31.", "try two one two, five five five, zero one eight seven, extension thirty one"),
    ("Try 212.555.0187.", "try two one two, five five five, zero one eight seven"),
    ("Try +12125550187.", "try plus one, two one two, five five five, zero one eight seven"),
    ("Try +44 20 7946 0321.", "try plus four four, two zero, seven nine four six, zero three two one"),
    ("Dial 555 0187 24 hours a day.", "dial five five five, zero one eight seven twenty four hours a day"),
    (
        "Use 5105 1051 2345 6789.",
        "use five one zero five, one zero five one, two three four five, six seven eight nine",
    ),
    (
        "Use 5105-1051-2345-6789.",
        "use five one zero five, one zero five one, two three four five, six seven eight nine",
    ),
    ("The Visa ending in 1999.", "the visa ending in one nine nine nine"),
    ("Order #61754 ships soon.", "order number six one seven five four ships soon"),
    ("Your ticket—ID:3862—is open.", "your ticket id three eight six two is open"),
    ("Quote R4T96 or INV-2041.", "quote r four t nine six or i n v, two zero four one"),
    ("It is spelled d-a-n-a.", "it is spelled d, a, n, a"),
];

const DATES: &[(&str, &str)] = &[
    ("Born 11-23-1990.", "born november twenty third, nineteen ninety"),
    (
        "Born 23/11/1990 or 05.11.1990.",
        "born november twenty third, nineteen ninety or november fifth, nineteen ninety",
    ),
    ("Born 2-Nov-1990.", "born the second of november, nineteen ninety"),
    ("Sent 2025-07-01T16:05:00Z.", "sent july first, twenty twenty five at four oh five p m u t c"),
    ("Sent 2025-07-01 17:00.", "sent july first, twenty twenty five at five p m"),
    ("Come on 6/8 or 6/10.", "come on june eighth or june tenth"),
    ("Is Thu 1/2 good?", "is thursday january second good"),
    ("The visit is for 3/4.", "the visit is for march fourth"),
    ("It expires 08/2029.", "it expires august twenty twenty nine"),
    ("Come Sat, Oct 4, 2025.", "come saturday october fourth twenty twenty five"),
    ("Come Wed. Apr 2 or 3.", "come wednesday april second or third"),
    ("Closed May 30-June 2.", "closed may thirtieth to june second"),
    ("Hours: tue-sat 9-5:30.", "hours tuesday to saturday nine to five thirty"),
    ("Mon.–Thurs. 8 a.m.-4 p.m. only.", "monday to thursday eight a m to four p m only"),
    ("Sat & Sun 10 AM - noon.", "saturday and sunday ten a m to noon"),
    ("Mon/Wed at 18:30.", "monday, wednesday at six thirty p m"),
];

const ADDRESSES: &[(&str, &str)] = &[
    ("Go to 731 N. Cedar Dr., Apt. 5C.", "go to seven thirty one north cedar drive apartment five c"),
    ("Go to 1205 W Old Mill Rd, Ste 300.", "go to twelve oh five west old mill road suite three hundred"),
    ("Salem, OR 97301", "salem oregon nine seven three zero one"),
    ("Gary IN 46402-1187", "gary indiana four six four zero two, one one eight seven"),
    ("Reno, Nevada 89501", "reno nevada eight nine five zero one"),
    ("We are in Tulsa, OK.", "we are in tulsa oklahoma"),
    ("Write to p.ortiz_71@example.co.uk.", "write to p dot ortiz underscore seven one at example dot co dot u k"),
];

const LOOKALIKES: &[(&str, &str)] = &[
    ("The population is 730418.", "the population is seven hundred thirty thousand four hundred eighteen"),
    ("Your account balance is 1350.", "your account balance is one thousand three hundred fifty"),
    ("The code is 1200 lines long.", "the code is one thousand two hundred lines long"),
    ("We order 2750 boxes.", "we order two thousand seven hundred fifty boxes"),
    ("The lease ends in 2031.", "the lease ends in twenty thirty one"),
    ("Seats 250-1500 people.", "seats two hundred fifty to one thousand five hundred people"),
    ("Pay 10000 or 20000.", "pay ten thousand or twenty thousand"),
    ("# 2024 Review", "twenty twenty four review"),
    ("Pour on 3/4 cup, then 1 1/2 tsp.", "pour on three quarters of a cup then one and a half teaspoons"),
    ("Cook on 1/2 power.", "cook on one half power"),
    ("Cut it by 1/3.", "cut it by one third"),
    ("Rated 4/5, and won 3-2 in 14:15.", "rated four out of five and won three to two in fourteen fifteen"),
    ("Take B12 for COVID-19.", "take b twelve for covid nineteen"),
    ("He sat in the sun, or they wed.", "he sat in the sun or they wed"),
    ("The Sun may mar 2 photos of Sun Valley.", "the sun may mar two photos of sun valley"),
    ("Ask Jan 2 questions, OK?", "ask jan two questions okay"),
    ("Patient ID 83417 sees Dr. Cho, MD.", "patient id eight three four one seven sees doctor cho md"),
];

fn cut<'a>(pieces: impl IntoIterator<Item = &'a str>) -> Vec<Clause> {
    let mut cutter = Clauses::default();
    let mut clauses: Vec<_> = pieces.into_iter().flat_map(|piece| cutter.push(piece)).collect();
    clauses.extend(cutter.finish());
    clauses
}

/// What is said, and where in the reply each written word ends.
fn read(clauses: &[Clause]) -> (String, Vec<usize>) {
    let (mut said, mut ends, mut start) = (String::new(), Vec::new(), 0);
    for clause in clauses {
        for word in words(&clause.before, &clause.text) {
            said.extend([&word.said.to_lowercase().replace('.', " "), " "]);
            ends.push(start + word.text_end);
        }
        start += clause.text.len();
    }
    (said.split_whitespace().collect::<Vec<_>>().join(" ").replace(" ,", ","), ends)
}

fn check(cases: &[(&str, &str)]) {
    let found = cases.iter().map(|&(written, said)| (written, read(&cut([written])).0, said));
    let wrong: Vec<_> = found.filter(|(_, found, said)| found != said).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn identifiers_are_said_digit_by_digit_in_their_groups() {
    check(IDENTIFIERS);
}

#[test]
fn dates_days_and_hours_are_said_in_words() {
    check(DATES);
}

#[test]
fn addresses_are_said_in_full() {
    check(ADDRESSES);
}

#[test]
fn quantities_and_ordinary_words_stay_what_they_are() {
    check(LOOKALIKES);
}

/// The words before each case move it across every place where a clause of any pace is cut.
#[test]
fn neither_the_pieces_nor_the_cuts_change_what_is_said_or_where_words_end() {
    let mut random = fastrand::Rng::with_seed(16);
    for (case, _) in [IDENTIFIERS, DATES, ADDRESSES, LOOKALIKES].concat() {
        for (opening, most_words) in [("", 16), ("Yes. ", 26), ("Yes. Good. ", 42)] {
            for count in (most_words - 16)..most_words {
                let text = format!("{opening}{}{case} That is all.", "very ".repeat(count));
                let pieces = cut(text.split_inclusive(|_| random.u8(..4) == 0));
                assert_eq!(pieces, cut([text.as_str()]));
                assert_eq!(read(&pieces), read(&[Clause::whole(text.clone())]), "{pieces:#?}");
            }
        }
    }
}

#[test]
fn a_word_ends_where_it_is_written_however_much_is_said_for_it() {
    let text = "Café code: 7304, Mon-Fri 9-5pm.";
    let ends = read(&cut([text])).1;
    let written = ends.iter().map(|&end| text[..end].rsplit(' ').next().unwrap());
    assert_eq!(written.collect::<Vec<_>>(), text.split(' ').collect::<Vec<_>>());
}

#[test]
fn a_first_clause_does_not_wait_for_what_it_labels_but_a_date_waits_for_its_year() {
    let first = |text: &str| Clauses::default().push(text).into_iter().next().map(|clause| clause.text);
    assert_eq!(first("The passcode is: ").as_deref(), Some("The passcode is:"));
    assert_eq!(first("In Salem,").as_deref(), Some("In Salem,"));
    assert_eq!(first("On Oct 4, w").as_deref(), Some("On Oct 4,"));
    assert_eq!(first("On Oct 4, 2025, ").as_deref(), Some("On Oct 4, 2025,"));
    assert!(first(&"1 2 3 4 5 ".repeat(6)).is_some());
}
