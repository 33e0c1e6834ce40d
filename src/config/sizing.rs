//! The defaults that follow a GPU's size. A CPU's are the least that any GPU gets.

use std::num::NonZeroUsize;

use serde::Deserialize;

use super::{Hearing, Server, Thinker};

/// Those of them that the file gives, and which therefore stay.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Stated {
    server: Keys,
    hearing: Keys,
    thinker: Keys,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Keys {
    max_sessions: Option<usize>,
    batch: Option<usize>,
    prefill_chunk: Option<usize>,
    background_chunk: Option<usize>,
}

/// Two configs with the same values are equal, wherever those came from.
impl PartialEq for Stated {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

pub fn suit_gpu(
    (server, hearing, thinker): (&mut Server, &mut Hearing, &mut Thinker),
    stated: &Stated,
    processors: usize,
    memory_bytes: usize,
) {
    let rounded = |wanted: usize, most: usize| 1 << wanted.clamp(1, most).ilog2();
    let raise = |value: &mut NonZeroUsize, stated: Option<usize>, wanted: usize| {
        *value = NonZeroUsize::new(wanted).filter(|_| stated.is_none()).map_or(*value, |wanted| wanted.max(*value));
    };
    raise(&mut thinker.batch, stated.thinker.batch, rounded(4 * processors, 512));
    // A chunk has the rows to fill the card in the narrowest product, and still takes only milliseconds.
    raise(&mut thinker.prefill_chunk, stated.thinker.prefill_chunk, rounded(8 * processors, 2048));
    raise(&mut thinker.background_chunk, stated.thinker.background_chunk, rounded(2 * processors, 512));
    // A window of 30 s takes some 200 MB of scratch memory.
    raise(&mut hearing.batch, stated.hearing.batch, rounded(processors.min(memory_bytes >> 30) / 4, 32));
    if stated.server.max_sessions.is_none() {
        server.max_sessions = server.max_sessions.max(rounded(16 * processors, 4096));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn suited(text: &str, processors: usize, gibibytes: usize) -> [usize; 5] {
        let mut config = Config::parse(text).unwrap();
        config.suit_gpu(processors, gibibytes << 30);
        let Config { server, hearing, thinker, .. } = config;
        let [batch, chunk, background, heard] =
            [thinker.batch, thinker.prefill_chunk, thinker.background_chunk, hearing.batch].map(NonZeroUsize::get);
        [batch, chunk, background, heard, server.max_sessions]
    }

    #[test]
    fn an_h100_an_l4_and_a_tiny_card_each_get_their_own() {
        assert_eq!(suited("", 132, 79), [512, 1024, 256, 16, 2048]);
        assert_eq!(suited("", 58, 22), [128, 256, 64, 4, 512]);
        assert_eq!(suited("", 2, 1), [16, 64, 16, 4, 256]);
        assert_eq!(suited(include_str!("../../configs/default.toml"), 132, 79), suited("", 132, 79));
    }

    #[test]
    fn what_the_file_gives_stays_even_if_it_is_a_cpus_default() {
        let text = "thinker.batch = 16\nhearing = { batch = 2 }\n[server]\nmax_sessions = 256";
        assert_eq!(suited(text, 132, 79), [16, 1024, 256, 2, 256]);
        assert_eq!(suited("[thinker]\nprefill_chunk = 64\nbackground_chunk = 8", 132, 79), [512, 64, 8, 16, 2048]);
    }
}
