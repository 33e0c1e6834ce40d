//! Times as people write them in a data set.

/// How many of each make a second. The first that ends the text is taken.
const UNITS: [(&str, f64); 8] = [
    ("ms", 1000.0),
    ("seconds", 1.0),
    ("second", 1.0),
    ("secs", 1.0),
    ("sec", 1.0),
    ("s", 1.0),
    ("秒", 1.0),
    ("", 1.0),
];

/// From a number with or without a unit, `m:ss` or `h:mm:ss`. "1,5" is not read, since it may be one time or two.
pub fn seconds(text: &str) -> Option<f64> {
    let text = text.trim().to_lowercase();
    let seconds = match Vec::from_iter(text.split(':'))[..] {
        [amount] => {
            let (number, in_a_second) =
                UNITS.iter().find_map(|(unit, count)| Some((amount.strip_suffix(unit)?, count)))?;
            number.trim_end().parse::<f64>().ok()? / in_a_second
        }
        [minutes, seconds] => 60.0 * digits(minutes)? + sexagesimal(seconds)?,
        // Subtitle files have a comma before the milliseconds.
        [hours, minutes, seconds] if !minutes.contains('.') => {
            3600.0 * digits(hours)? + 60.0 * sexagesimal(minutes)? + sexagesimal(&seconds.replace(',', "."))?
        }
        _ => return None,
    };
    Some(seconds).filter(|seconds| seconds.is_finite() && *seconds >= 0.0)
}

fn digits(text: &str) -> Option<f64> {
    text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Two digits below 60, and perhaps a fraction.
fn sexagesimal(text: &str) -> Option<f64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    digits(whole).and(digits(fraction))?;
    text.parse().ok().filter(|number| whole.len() == 2 && *number < 60.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_with_one_meaning_is_read() {
        for (texts, expected) in [
            (&["1.5", " 1.5 ", "1.5s", "1.5 S", "1.5 sec", "1.5 seconds", "1500ms", "15e-1", "1.5秒"][..], 1.5),
            (&["20", "0:20", "00:20", "0:00:20", "00:00:20.000000"], 20.0),
            (&["1:02.25", "00:01:02,250"], 62.25),
            (&["60:00", "1:00:00"], 3600.0),
        ] {
            texts.iter().for_each(|text| assert_eq!(seconds(text), Some(expected), "{text}"));
        }
    }

    #[test]
    fn any_other_is_not() {
        let texts = "1,5|1,500|1, 5|0:20,30|1 5|3-5|0:2|0:75|:20|0:20s|-1|-0:20|1.5:00|0:01.5:00|0:0:0:20|2 mins|s|nan|inf|soon|";
        texts.split('|').for_each(|text| assert_eq!(seconds(text), None, "{text}"));
    }
}
