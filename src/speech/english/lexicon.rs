//! CMUdict with each letter aligned to its sound. `tools/build_lexicon.py` builds the file and describes its format.

use std::sync::LazyLock;

use super::phones::{self, Phone};

/// A letter and the number of the sound it makes.
pub type Graphone = [u8; 2];

/// Stands before and after every word.
pub const BOUNDARY: Graphone = [b'\n', 0];
/// The sound of each letter of a word that is said letter by letter.
pub const SPELLED: u8 = 1;

pub struct Lexicon {
    sounds: Vec<Vec<Phone>>,
    graphones: &'static [Graphone],
}

impl Lexicon {
    pub fn shared() -> &'static Self {
        static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
            zstd::decode_all(&include_bytes!("lexicon.bin.zst")[..]).expect("the built-in lexicon is a zstd file")
        });
        static LEXICON: LazyLock<Lexicon> = LazyLock::new(|| {
            let header = BYTES.split(|&byte| byte == b'\n').next().unwrap_or_default();
            let sounds = str::from_utf8(header).expect("the built-in lexicon starts with a line of text");
            let graphones = BYTES[header.len() + 1..].as_chunks().0;
            Lexicon { sounds: sounds.split(',').map(phones::parse).collect(), graphones }
        });
        &LEXICON
    }

    /// Every word in order, between boundaries.
    pub fn graphones(&self) -> &'static [Graphone] {
        self.graphones
    }

    pub fn sound(&self, [_, sound]: Graphone) -> &[Phone] {
        &self.sounds[usize::from(sound)]
    }

    /// A binary search that needs no index: it lands anywhere and steps back to the start of that word.
    pub fn find(&self, word: &str) -> Option<&'static [Graphone]> {
        let mut range = &self.graphones[1..];
        while !range.is_empty() {
            let start = range[..range.len() / 2].iter().rposition(|&g| g == BOUNDARY).map_or(0, |at| at + 1);
            let end = start + range[start..].iter().position(|&g| g == BOUNDARY)?;
            range = match range[start..end].iter().map(|[letter, _]| *letter).cmp(word.bytes()) {
                std::cmp::Ordering::Less => &range[end + 1..],
                std::cmp::Ordering::Equal => return Some(&range[start..end]),
                std::cmp::Ordering::Greater => &range[..start],
            };
        }
        None
    }
}
