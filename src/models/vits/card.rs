//! From a voice's name to its files, and what its `.onnx.json` says.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::media::RATES;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;

#[derive(Default, Deserialize)]
pub struct Card {
    pub audio: AudioCard,
    pub espeak: EspeakCard,
    pub inference: InferenceCard,
    pub phoneme_type: Option<String>,
    pub phoneme_id_map: HashMap<String, Vec<u32>>,
    /// Runs of symbols, such as those of a diphthong, that the voice was trained to take as one.
    pub vowel_clusters: Option<Vec<Vec<String>>>,
    pub num_speakers: Option<usize>,
    pub speaker_id_map: Option<BTreeMap<String, usize>>,
    pub default_speaker_id: Option<usize>,
}

#[derive(Default, Deserialize)]
pub struct AudioCard {
    pub sample_rate: u32,
}

#[derive(Default, Deserialize)]
pub struct EspeakCard {
    pub voice: String,
}

#[derive(Default, Deserialize)]
pub struct InferenceCard {
    pub noise_scale: f32,
    pub length_scale: f32,
    pub noise_w: f32,
}

pub struct Files {
    pub card: Card,
    pub weights: PathBuf,
    pub speaker: usize,
}

impl Files {
    /// Downloads them if need be, the weights only once the card has been accepted.
    pub fn find(checkpoint: &Checkpoint, voice: &str) -> Result<Self> {
        let (voice, speaker) = split_speaker(voice);
        let file = locate(checkpoint, voice)?;
        let card: Card = read_json(&checkpoint.file(&format!("{file}.json"))?)?;
        let kind = card.phoneme_type.as_deref().unwrap_or("espeak");
        ensure!(kind.to_lowercase().ends_with("espeak"), "it reads {kind:?} phonemes, and only espeak's can be made");
        ensure!(RATES.contains(&card.audio.sample_rate), "its sample rate is out of range");
        Ok(Self { speaker: card.speaker(speaker)?, weights: checkpoint.file(&file)?, card })
    }
}

impl Card {
    /// The ids of a clause, framed and padded as Piper does it, and where those of each symbol end. Unknown symbols are
    /// passed over.
    pub fn ids(&self, symbols: &[char]) -> (Vec<u32>, Vec<usize>) {
        let ids_of = |phoneme: &str| self.phoneme_id_map.get(phoneme).into_iter().flatten();
        let clusters = self.vowel_clusters.iter().flatten().map(|cluster| cluster.concat());
        let clusters: Vec<_> = clusters.filter(|cluster| self.phoneme_id_map.contains_key(cluster)).collect();
        let (mut ids, mut ends): (Vec<u32>, _) = (ids_of("^").chain(ids_of("_")).copied().collect(), Vec::new());
        let text = String::from_iter(symbols);
        let mut rest = text.as_str();
        while let Some(symbol) = rest.chars().next() {
            let lengths = clusters.iter().filter(|cluster| rest.starts_with(*cluster)).map(String::len);
            let phoneme;
            (phoneme, rest) = rest.split_at(lengths.fold(symbol.len_utf8(), usize::max));
            if self.phoneme_id_map.contains_key(phoneme) {
                ids.extend(ids_of(phoneme).chain(ids_of("_")));
            }
            ends.extend(phoneme.chars().map(|_| ids.len()));
        }
        ids.extend(ids_of("$"));
        (ids, ends)
    }

    /// Names come before numbers, because some voices' names are numbers too.
    fn speaker(&self, wanted: Option<&str>) -> Result<usize> {
        let Some(wanted) = wanted else { return Ok(self.default_speaker_id.unwrap_or(0)) };
        let (names, last) = (self.speaker_id_map.iter().flatten(), self.num_speakers.unwrap_or(1).saturating_sub(1));
        let named = names.clone().filter(|(name, _)| name.to_lowercase() == wanted.to_lowercase());
        let named = named.max_by_key(|(name, _)| *name == wanted).map(|(_, id)| *id);
        named.or(wanted.parse().ok().filter(|id| *id <= last)).with_context(|| {
            let some: String = names.take(8).map(|(name, _)| format!("{name:?}, ")).collect();
            let choice = if last == 0 { "only one".into() } else { format!("{some}and any number up to {last}") };
            format!("it has no speaker {wanted:?}; it has {choice}")
        })
    }
}

/// What sessions call a voice: without its folder or `.onnx`.
pub fn public_name(voice: &str) -> String {
    let (path, speaker) = split_speaker(voice);
    let file = path.rsplit('/').next().unwrap_or(path);
    let stem = if is_file(file) { &file[..file.len() - ".onnx".len()] } else { file };
    speaker.map_or(stem.into(), |speaker| format!("{stem}#{speaker}"))
}

fn split_speaker(voice: &str) -> (&str, Option<&str>) {
    voice.rsplit_once('#').filter(|_| !is_file(voice)).map_or((voice, None), |(voice, speaker)| (voice, Some(speaker)))
}

fn is_file(voice: &str) -> bool {
    voice.to_ascii_lowercase().ends_with(".onnx")
}

/// Piper's collection files voices by language. A user's own folder is usually flat.
fn locate(checkpoint: &Checkpoint, voice: &str) -> Result<String> {
    if is_file(voice) {
        return Ok(voice.into());
    }
    let mut places = vec![format!("{voice}.onnx")];
    if let [locale, speaker, quality] = voice.split('-').collect::<Vec<_>>()[..] {
        let language = locale.split('_').next().unwrap_or(locale);
        places.insert(0, format!("{language}/{locale}/{speaker}/{quality}/{voice}.onnx"));
    }
    for place in &places {
        if checkpoint.optional_file(&format!("{place}.json"))?.is_some() {
            return Ok(place.clone());
        }
    }
    checkpoint.file(&places[0]).map(|_| places.swap_remove(0)).context("there is no such voice")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_speaker_goes_by_name_in_any_case_and_then_by_number() {
        let names = [("Ann", 2), ("1", 3), ("ann", 1)].map(|(name, id)| (name.into(), id));
        let (num_speakers, speaker_id_map, default_speaker_id) = (Some(4), Some(names.into()), Some(2));
        let card = Card { num_speakers, speaker_id_map, default_speaker_id, ..Card::default() };
        let wanted = [None, Some("Ann"), Some("ann"), Some("1"), Some("0")];
        assert_eq!(wanted.map(|wanted| card.speaker(wanted).unwrap()), [2, 2, 1, 3, 0]);
        assert!(card.speaker(Some("ANN")).is_ok() && card.speaker(Some("4")).is_err());
        assert!(Card::default().speaker(Some("Ann")).unwrap_err().to_string().ends_with("only one"));
    }

    #[test]
    fn the_longest_vowel_cluster_is_one_phoneme_and_every_symbol_keeps_an_end() {
        let mut card: Card = serde_json::from_value(serde_json::json!({
            "audio": {"sample_rate": 22_050},
            "espeak": {"voice": "en-us"},
            "inference": {"noise_scale": 0.6, "length_scale": 1.0, "noise_w": 0.8},
            "phoneme_id_map": {"_": [0], "^": [1], "$": [2], "a": [3], "ɪ": [4], "ə": [5], "aɪ": [6], "aɪə": [7]},
            "vowel_clusters": [["a", "ɪ"], ["a", "ɪ", "ə"], ["ɪ", "a"], []],
        }))
        .unwrap();
        let symbols: Vec<char> = "aɪəaɪ?ɪa".chars().collect();
        assert_eq!(card.ids(&symbols), (vec![1, 0, 7, 0, 6, 0, 4, 0, 3, 0, 2], vec![4, 4, 4, 6, 6, 6, 8, 10]));
        card.vowel_clusters = None;
        assert_eq!(card.ids(&symbols[3..]), (vec![1, 0, 3, 0, 4, 0, 4, 0, 3, 0, 2], vec![4, 6, 6, 8, 10]));
    }

    #[test]
    fn a_public_name_keeps_only_the_stem_and_the_speaker() {
        let voices = ["en_GB-vctk-medium#p239", "a/b.ONNX#3", "take#2/b.onnx"];
        assert_eq!(voices.map(public_name), ["en_GB-vctk-medium#p239", "b#3", "b"]);
    }
}
