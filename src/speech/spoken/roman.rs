//! Roman numerals.

use super::context::Context;
use super::numbers::{cardinal, ordinal};
use super::tables::is_among;

/// A Roman numeral, where the word before shows that it is one or its letters leave no doubt.
pub fn read(context: &Context) -> Option<String> {
    let numeral = context.word.core.as_str();
    let units = numeral.trim_start_matches('X');
    let ones = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"].iter().position(|known| *known == units)?;
    let n = (10 * (numeral.len() - units.len()) + ones) as u64;
    let counted = "War Chapter Part Act Volume Book Phase Stage Type Title Section Class Level Episode Bowl";
    let rulers = "Henry Edward George Charles Louis Elizabeth James William Richard Paul Napoleon Alexander Peter";
    if !(1..40).contains(&n) {
        None
    } else if is_among(counted, context.previous) {
        Some(cardinal(n))
    } else if is_among(rulers, context.previous) && (numeral != "I" || context.next.is_empty()) {
        Some(format!("the {}", ordinal(n)))
    } else {
        (numeral.len() > 1 && !is_among("IV XX XXX", numeral)).then(|| cardinal(n))
    }
}
