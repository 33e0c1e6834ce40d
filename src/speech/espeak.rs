//! Languages other than English, through the espeak-ng program.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use unicode_normalization::UnicodeNormalization;

use super::{Phonemes, SpeechError, WordEnd, spoken};

const TIME_LIMIT: Duration = Duration::from_secs(5);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

pub struct Espeak {
    program: &'static str,
    voice: String,
}

impl Espeak {
    pub fn new(voice: &str) -> Result<Self, SpeechError> {
        Self::with_program("espeak-ng", voice)
    }

    fn with_program(program: &'static str, voice: &str) -> Result<Self, SpeechError> {
        let is_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '+');
        if !voice.starts_with(|c: char| c.is_ascii_alphabetic()) || !voice.chars().all(is_name) {
            return Err(SpeechError::BadVoice(voice.into()));
        }
        let tried = |voice: &str| {
            let espeak = Self { program, voice: voice.into() };
            espeak.ipa("1").map(|_| espeak)
        };
        // Piper's Mandarin voices name `cmn`, for which espeak-ng 1.51 turns characters into pinyin and then reads that
        // as English. Its other Mandarin voice gives what Piper's own copy does. Older versions have only the one.
        match voice.to_ascii_lowercase().as_str() {
            "cmn" | "zh" | "zh-cmn" => tried("cmn-latn-pinyin").or_else(|_| tried(voice)),
            _ => tried(voice),
        }
    }

    pub fn phonemize(&self, clause: &str) -> Result<Phonemes, SpeechError> {
        let written = spoken::written_words(clause);
        let mut phonemes = Phonemes::default();
        // espeak-ng prints no punctuation, so it gets one phrase at a time and the marks are put back. A full stop
        // inside a clause belongs to an abbreviation or an ordinal.
        for phrase in written.split_inclusive(|word| word.pause.is_some_and(|mark| mark != '.')) {
            let words: Vec<_> = phrase.iter().filter(|word| !word.core.is_empty()).collect();
            if words.is_empty() {
                continue;
            }
            let text: String =
                words.iter().flat_map(|word| [word.core.as_str(), if word.dotted { ". " } else { " " }]).collect();
            // Doubled square brackets would switch it to reading phoneme names.
            let ipa = self.ipa(&text.replace(['[', ']'], " "))?;
            if ipa.is_empty() {
                continue;
            }
            if !phonemes.symbols.is_empty() {
                phonemes.symbols.push(' ');
            }
            let start = phonemes.symbols.len();
            let mut ends: Vec<_> = (0..=ipa.len()).filter(|&at| ipa.get(at).is_none_or(|&c| c == ' ')).collect();
            if ends.len() != words.len() {
                // It joined or expanded words: share the sounds out by the length of each word.
                let total: usize = words.iter().map(|word| word.core.len()).sum();
                let lengths = words.iter().scan(0, |sum, word| {
                    *sum += word.core.len();
                    Some(*sum)
                });
                ends = lengths.map(|length| (ipa.len() * length).div_ceil(total)).collect();
            }
            let ends =
                words.iter().zip(ends).map(|(word, end)| WordEnd { text_end: word.end, symbols_end: start + end });
            phonemes.words.extend(ends);
            phonemes.symbols.extend(ipa);
            phonemes.symbols.extend(phrase.last().and_then(|word| word.pause));
        }
        Ok(phonemes)
    }

    fn ipa(&self, text: &str) -> Result<Vec<char>, SpeechError> {
        let output = self.run(text).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => SpeechError::EspeakMissing(self.voice.clone()),
            _ => SpeechError::Espeak { voice: self.voice.clone(), cause: error.to_string() },
        })?;
        // A borrowed word is wrapped in language names: "(en)...(de)".
        let sounds: String = output.split(['(', ')']).step_by(2).collect();
        Ok(sounds.split_whitespace().collect::<Vec<_>>().join(" ").nfd().filter(|&c| c != '\u{200d}').collect())
    }

    fn run(&self, text: &str) -> io::Result<String> {
        let mut child = Command::new(self.program)
            .args(["-q", "--ipa", "-b", "1", "--stdin", "-v", &self.voice])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (sender, receiver) = mpsc::sync_channel(1);
        let line = format!("{text}\n");
        // The pipes block, so another thread works them; killing the child releases it.
        let pipes = thread::Builder::new().name("espeak-ng".into()).spawn(move || {
            // A refused write means that the child has exited, and its status says why.
            let _ = stdin.map(|mut stdin| stdin.write_all(line.as_bytes()));
            let _ = sender.send((read_text(stdout), read_text(stderr)));
        });
        let late = |_| io::Error::other(format!("no answer within {} s", TIME_LIMIT.as_secs()));
        let answer = pipes.and_then(|_| receiver.recv_timeout(TIME_LIMIT).map_err(late));
        if answer.is_err() {
            child.kill()?;
        }
        let status = child.wait()?;
        let (output, complaint) = answer?;
        if status.success() {
            return output;
        }
        Err(io::Error::other(format!("{} ({status})", complaint?.lines().next().unwrap_or("it stopped"))))
    }
}

fn read_text(pipe: Option<impl Read>) -> io::Result<String> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
