//! Letter-to-sound for words outside the lexicon: a joint-sequence n-gram model (Bisani and Ney, 2008) over the
//! lexicon's letter and sound pairs, with Witten-Bell smoothing.
//!
//! A whole model would be many times the lexicon's size, and one word needs very little of it. So only the n-grams
//! spelled like part of the word are counted, in one pass over the lexicon when the word turns up.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use super::lexicon::{BOUNDARY, Graphone, Lexicon, SPELLED};

/// With its two boundaries, a word has one bit per position in a `u32`.
pub const MAX_LETTERS: usize = 30;
const ORDER: usize = 7;
const BEAM: usize = 24;
/// How much more than plain Witten-Bell to trust the shorter history. Chosen on held-out words.
const SMOOTHING: f32 = 4.0;

pub struct Guesser {
    lexicon: &'static Lexicon,
    corpus: &'static [Graphone],
    /// Single graphones and pairs are most of the counting, so they are counted once for all words.
    short: Trie,
    /// Every sound of each letter.
    choices: HashMap<u8, Vec<Graphone>>,
}

impl Guesser {
    pub fn new(lexicon: &'static Lexicon, corpus: &'static [Graphone]) -> Self {
        let mut short = Trie::new();
        corpus.windows(2).for_each(|pair| short.count(pair));
        let mut choices: HashMap<u8, Vec<Graphone>> = HashMap::new();
        for graphone in (0..128).flat_map(|letter| (0..=u8::MAX).map(move |sound| [letter, sound])) {
            if graphone[1] != SPELLED && short.find(&[graphone]).is_some() {
                choices.entry(graphone[0]).or_default().push(graphone);
            }
        }
        Self { lexicon, corpus, short, choices }
    }

    /// The likeliest sounds for the first [`MAX_LETTERS`] letters of a lower-case word.
    pub fn guess(&self, word: &str) -> Vec<Graphone> {
        let inner = word.bytes().filter(|letter| self.choices.contains_key(letter)).take(MAX_LETTERS);
        let letters: Vec<u8> = [BOUNDARY[0]].into_iter().chain(inner).chain([BOUNDARY[0]]).collect();
        let long = self.count_matches(&letters);
        let mut beam = vec![(0.0, vec![BOUNDARY])];
        for letter in &letters[1..] {
            let mut steps = Vec::new();
            for (score, path) in &beam {
                let histories = self.histories(&long, path);
                for &next in &self.choices[letter] {
                    steps.push((score + probability(&histories, next).ln(), path, next));
                }
            }
            steps.sort_by(|a, b| b.0.total_cmp(&a.0));
            beam = steps.iter().take(BEAM).map(|(score, path, next)| (*score, [path, &[*next][..]].concat())).collect();
        }
        // An n-gram cannot see that a word has exactly one main stress.
        let stresses =
            |path: &[Graphone]| path.iter().flat_map(|&g| self.lexicon.sound(g)).filter(|p| p.is_main()).count();
        let (_, best) = beam.iter().find(|(_, path)| stresses(path) == 1).unwrap_or(&beam[0]);
        best[1..best.len() - 1].to_vec()
    }

    /// Counts each stretch of the corpus spelled like two or more of `letters` in a row, and the graphone after it.
    fn count_matches(&self, letters: &[u8]) -> Trie {
        let mut positions = [0u32; 256];
        letters.iter().enumerate().for_each(|(at, &letter)| positions[usize::from(letter)] |= 1 << at);
        let mut trie = Trie::new();
        for window in self.corpus.windows(ORDER) {
            let starts = |offset: usize| positions[usize::from(window[offset][0])] >> offset;
            let (mut matching, mut length) = (starts(0) & starts(1), 1);
            while matching != 0 && length < ORDER - 1 {
                length += 1;
                matching &= starts(length);
            }
            if length > 1 {
                trie.count(&window[..=length]);
            }
        }
        trie
    }

    /// The endings of `path` that the corpus has, shortest first.
    fn histories<'a>(&'a self, long: &'a Trie, path: &[Graphone]) -> Vec<(&'a Trie, u32)> {
        let history = |length: usize| {
            let trie = if length < 2 { &self.short } else { long };
            Some((trie, trie.find(&path[path.len() - length..])?))
        };
        (0..=path.len().min(ORDER - 1)).map_while(history).collect()
    }
}

fn probability(histories: &[(&Trie, u32)], next: Graphone) -> f32 {
    histories.iter().fold(0.0, |shorter, &(trie, history)| {
        let node = trie.nodes[history as usize];
        let seen = trie.child(history, next).map_or(0, |child| trie.nodes[child as usize].count);
        let reserve = SMOOTHING * node.children.max(1) as f32;
        (seen as f32 + reserve * shorter) / (node.count as f32 + reserve)
    })
}

/// N-gram counts. Node 0 is the empty history.
struct Trie {
    nodes: Vec<Node>,
    edges: HashMap<u64, u32, BuildHasherDefault<EdgeHasher>>,
}

#[derive(Clone, Copy, Default)]
struct Node {
    count: u32,
    children: u32,
}

impl Trie {
    fn new() -> Self {
        Self { nodes: vec![Node::default()], edges: HashMap::default() }
    }

    /// Counts every prefix of `ngram`.
    fn count(&mut self, ngram: &[Graphone]) {
        let mut node = 0;
        self.nodes[0].count += 1;
        for &graphone in ngram {
            node = *self.edges.entry(edge(node, graphone)).or_insert_with(|| {
                self.nodes[node as usize].children += 1;
                self.nodes.push(Node::default());
                self.nodes.len() as u32 - 1
            });
            self.nodes[node as usize].count += 1;
        }
    }

    fn child(&self, node: u32, graphone: Graphone) -> Option<u32> {
        self.edges.get(&edge(node, graphone)).copied()
    }

    fn find(&self, ngram: &[Graphone]) -> Option<u32> {
        ngram.iter().try_fold(0, |node, &graphone| self.child(node, graphone))
    }
}

fn edge(node: u32, graphone: Graphone) -> u64 {
    u64::from(node) << 16 | u64::from(u16::from_le_bytes(graphone))
}

/// Hashing is most of a guess's time, and the keys come from the lexicon, so one multiplication is enough.
#[derive(Default)]
struct EdgeHasher(u64);

impl Hasher for EdgeHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, value: u64) {
        self.0 = (self.0 ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
