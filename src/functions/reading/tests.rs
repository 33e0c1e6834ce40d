use super::*;

/// The mentions of one kind, on Monday, 1 March 2027.
fn read(kind: &str, text: &str) -> String {
    let shown =
        Text::read(text, NaiveDate::from_ymd_opt(2027, 3, 1).unwrap()).mentions.into_iter().filter_map(|mention| {
            Some(match (kind, mention.said) {
                ("date", Said::Date(date)) | ("month", Said::Month(date)) => date.to_string(),
                ("time", Said::Time(time)) if !time.is_doubtful => {
                    format!(
                        "{}:{:02}{}",
                        time.minutes / 60,
                        time.minutes % 60,
                        if time.is_ambiguous { "?" } else { "" }
                    )
                }
                ("number", Said::Number(number)) | ("seconds", Said::Seconds(number)) => number.to_string(),
                ("email", Said::Email(text)) | ("code", Said::Code(text)) => text,
                ("name", Said::Name(text)) | ("address", Said::Address(text)) => text,
                _ => return None,
            })
        });
    shown.collect::<Vec<_>>().join("; ")
}

#[test]
fn values_are_read_as_they_are_said_and_as_they_are_written() {
    let cases = [
        ("date", "Anything on Tuesday, March ninth?", "2027-03-09"),
        ("date", "the 21st of April, or 3/9, or 2026-12-01", "2027-04-21; 2027-03-09; 2026-12-01"),
        (
            "date",
            "tomorrow, Friday, Monday or the day after tomorrow",
            "2027-03-02; 2027-03-05; 2027-03-08; 2027-03-03",
        ),
        ("date", "last Friday or last Monday", "2027-02-26; 2027-02-22"),
        ("date", "from April third to the fifth, or in two weeks", "2027-04-03; 2027-04-05; 2027-03-15"),
        ("date", "born June twenty-second, nineteen eighty five", "1985-06-22"),
        ("date", "May I have the second one? February thirtieth.", ""),
        ("time", "Two fifteen works for me.", "2:15?"),
        ("time", "7pm, 12 a.m., 14:15, noon, or half past six in the evening", "19:00; 0:00; 14:15; 12:00; 18:30"),
        ("time", "nine oh five, a quarter to one, or at 8", "9:05?; 0:45?; 8:00?"),
        ("time", "four one five, five five five, zero one thirty", ""),
        ("code", "It is four one five, five five five, oh one three two.", "4155550132"),
        ("code", "(415) 555-0132", "415555-0132"),
        ("code", "order ORD-1234, or A B double seven, or eight hundred", "ORD-1234; AB77; 800"),
        ("number", "two hundred and fifty, $1,200.50, minus four, three point five", "250; 1200.5; -4; 3.5"),
        ("number", "twenty dollars and five cents", "20.05"),
        ("number", "50 cents, $.50 or $2k", "0.5; 0.5; 2000"),
        ("seconds", "half an hour, or an hour and ten minutes", "1800; 4200"),
        ("email", "My email is M, G, O, N, Z, at gmail dot com.", "mgonz@gmail.com"),
        (
            "email",
            "It's jo dot walk underscore ninety two at hot mail dot co dot uk, thanks",
            "jo.walk_92@hotmail.co.uk",
        ),
        ("email", "Write to J.Walk_92@example.org. Or S-B-M at outlook.com.", "j.walk_92@example.org; sbm@outlook.com"),
        (
            "email",
            "It is jo at hocmail dot com, or al at email dot com, or vi@gmall.com",
            "jo@hotmail.com; al@email.com; vi@gmall.com",
        ),
        ("email", "We open at nine. Look at the form.", ""),
        ("name", "My name is Maria de Souza, and I am in New York on Friday.", "Maria de Souza; New York"),
        ("name", "My name is Is Emily Brooks?", "Emily Brooks"),
        ("name", "my name is david chen thanks", "david chen"),
        ("name", "It's Tom Fisher, spelled F, I, S, C, H, E, R.", "Tom Fischer"),
        (
            "address",
            "I live at forty two Elm Street, Springfield, and it is cold.",
            "42 Elm Street, Springfield; 42 Elm Street",
        ),
        ("address", "Twelve Kesswin Road, that's K, E, S, W, Y, N.", "12 Keswyn Road"),
        (
            "date",
            "June 6 to 10, a week from today, or this past Sunday",
            "2027-06-06; 2027-06-10; 2027-03-08; 2027-02-28",
        ),
        ("month", "last month, October, or May 2025", "2027-02-01; 2026-10-01; 2025-05-01"),
        ("code", "Booking P, T, six, one, M, A.", "PT61MA"),
        ("code", "Charlie Foxtrot eight three Whiskey Lima", "CF83WL"),
    ];
    let wrong = cases.iter().map(|(kind, text, wanted)| (text, read(kind, text), wanted));
    assert_eq!(wrong.filter(|(_, got, wanted)| got != *wanted).collect::<Vec<_>>(), []);
}
