//! How to tell that the decoder is going round in circles.

/// If `tokens` end in at least `repeats` copies of one phrase, together at least `span` tokens long, their length
/// up to the end of the first copy.
pub fn before_repetition(tokens: &[u32], repeats: usize, span: usize) -> Option<usize> {
    (1..=tokens.len() / repeats).find_map(|period| {
        let echoed = tokens.iter().rev().zip(tokens.iter().rev().skip(period)).take_while(|(a, b)| a == b).count();
        (echoed + period >= span.max(repeats * period)).then_some(tokens.len() - echoed)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_cut_after_its_first_round() {
        assert_eq!(before_repetition(&[9, 1, 2, 3, 1, 2, 3, 1, 2, 3], 3, 6), Some(4));
        assert_eq!(before_repetition(&[9, 1, 2, 3, 1, 2, 3], 3, 6), None);
        assert_eq!(before_repetition(&[9, 1, 1, 1], 3, 6), None);
    }
}
