//! A number or an address that a pause has cut into two turns.

use super::reading::small;
use super::reading::words::{Word, is_at, split};

/// Whether the caller's `next` words finish their `last`. The assistant said `before` and `between` around those.
pub fn is_continued(before: &str, last: &str, between: &str, next: &str) -> bool {
    let (last, next) = (split(last), split(next));
    let Some(end) = last.last().filter(|_| !next.is_empty()) else { return false };
    let is_unheeded =
        !between.trim_end().ends_with(['.', '?', '!']) || before.to_lowercase().ends_with(&between.to_lowercase());
    let is_number =
        |words: &[Word], at: usize| words[at].is_digits() || words[at].is("oh double") || small(words, at).is_some();
    let given = (0..last.len()).rev().take_while(|at| is_number(&last, *at)).last().map(|start| &last[start..]);
    let is_restart =
        |given: &[Word]| given.iter().zip(&next).take(3).all(|(own, again)| own.text == again.text) && given.len() > 1;
    let has_more_digits = given.is_some_and(|given| is_number(&next, 0) && !is_restart(given));
    let has_more_letters = end.is_letter() || end.is("at dot is") || is_at(&next, 0, "dot is");
    let has_domain = next[0].is("at") && next.iter().any(|word| word.is("dot") || (word.is_joined && word.gap == "."));
    has_domain || (is_unheeded && (has_more_digits || has_more_letters))
}
