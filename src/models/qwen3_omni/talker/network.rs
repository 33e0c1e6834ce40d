//! The weights of the talker, which reads a token of the reply and chooses a frame's first code, and of the code
//! predictor, which chooses the rest. Codes stay on the device until the frame is whole.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::compute::{
    Activation, Backend, KvShape, Layout, Merge, PAGE_TOKENS, PageTable, Pages, Precision, Samples, SamplingParams,
    Shape, TokenMask, Weights,
};
use crate::models::embeddings::{self, Embeddings, Modality, Position};
use crate::models::files::Tensors;
use crate::models::llama::{self, Decoder, Pass};
use crate::models::roles::Prompt;
use crate::models::sections::{ensure_in_range, section};

/// The end of its vocabulary is for controls and speakers.
const CONTROLS: usize = 1024;

#[derive(Deserialize)]
pub struct Config {
    pub num_code_groups: usize,
    pub codec_bos_id: u32,
    pub codec_eos_token_id: u32,
    codec_pad_id: u32,
    codec_nothink_id: u32,
    codec_think_bos_id: u32,
    codec_think_eos_id: u32,
    /// By name, in lower case.
    pub speaker_id: BTreeMap<String, u32>,
}

/// Tokens of the thinker's.
#[derive(Deserialize)]
pub struct Marks {
    im_start_token_id: u32,
    user_token_id: u32,
    assistant_token_id: u32,
    pub tts_pad_token_id: u32,
    tts_bos_token_id: u32,
    pub tts_eos_token_id: u32,
}

pub struct Network<B: Backend> {
    pub config: Config,
    pub marks: Marks,
    /// A copy of the thinker's embeddings, so that the two can be on different devices.
    words: B::Matrix,
    from_word: [B::Matrix; 2],
    from_state: [B::Matrix; 2],
    /// The talker's own embeddings, then those of each further group of codes, and last a row of zeros.
    codes: B::Tensor,
    decoder: Decoder<B>,
    head: B::Matrix,
    predictor: Decoder<B>,
    /// One for each group after the first.
    heads: Vec<B::Matrix>,
}

/// One input: a word or a state of the thinker's, to which codes are added.
pub struct Row {
    pub word: u32,
    pub state: Option<Arc<[f32]>>,
    /// A whole frame, one control, or none.
    pub codes: Vec<u32>,
    pub position: Position,
}

pub struct Scratch<B: Backend> {
    pass: Pass<B>,
    words: B::Indices,
    codes: B::Indices,
    /// The rows that have a state of the thinker's.
    shown: B::Indices,
    input: B::Tensor,
    wide: B::Tensor,
    summed: B::Tensor,
    hidden: B::Tensor,
    predictor_kv: B::Kv,
    /// One for each place in a frame. They depend only on the number of frames, which seldom changes.
    places: Vec<Pass<B>>,
    frames: usize,
    every_row: B::Indices,
    sampler: B::Sampler,
    chosen: B::Indices,
    samples: Samples,
    /// The latest of the talker, and of the predictor.
    pub logits: [B::Tensor; 2],
}

impl<B: Backend> Network<B> {
    pub fn new(b: &mut B, json: &Value, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let (config, marks): (Config, Marks) = (section(json, "/talker_config")?, section(json, "")?);
        let decoder = |part: &str, prefix| -> Result<_> {
            Ok(llama::Config { norms_heads: true, ..llama::Config::of_decoder(&json["talker_config"][part], prefix)? })
        };
        let (thinker, own) = (llama::Config::from_json(json)?, decoder("text_config", "talker.model")?);
        let predictor = decoder("code_predictor_config", "talker.code_predictor.model")?;
        let (width, groups) = (own.width, config.num_code_groups);
        ensure_in_range("talker", &[groups])?;
        ensure!(predictor.width == width, "the code predictor is not as wide as the talker");
        let codebook: usize = section(json, "/code2wav_config/codebook_size")?;
        let quantizers: usize = section(json, "/code2wav_config/num_quantizers")?;
        ensure!(
            (own.vocabulary, predictor.vocabulary, groups) == (codebook.saturating_add(CONTROLS), codebook, quantizers),
            "the talker's codes are not those of code2wav"
        );
        let controls = [config.codec_bos_id, config.codec_eos_token_id, config.codec_pad_id, config.codec_nothink_id];
        let controls = controls.into_iter().chain([config.codec_think_bos_id, config.codec_think_eos_id]);
        let words = [marks.im_start_token_id, marks.assistant_token_id];
        let mut words =
            words.into_iter().chain([marks.tts_pad_token_id, marks.tts_bos_token_id, marks.tts_eos_token_id]);
        ensure!(
            controls.chain(config.speaker_id.values().copied()).all(|code| (code as usize) < own.vocabulary)
                && words.all(|word| (word as usize) < thinker.vocabulary),
            "config.json names a token that is outside the vocabulary"
        );

        let linear = |b: &mut B, layer: &str, outputs, inputs| {
            tensors.joined(b, &[(layer.into(), outputs)], inputs, Activation::None, precision)
        };
        let resize = |b: &mut B, layer: &str| -> Result<_> {
            let first = format!("talker.{layer}.linear_fc1");
            let widen = tensors.matrix(b, &first, precision, || {
                // A gate whose other half is always one is a plain SiLU.
                let layer = tensors.linear(&first, own.hidden, thinker.width)?;
                let ones =
                    Weights { values: vec![0.0; layer.values.len()], bias: Some(vec![1.0; own.hidden]), ..layer };
                Ok(layer.stack(ones).with(Activation::SwiGlu))
            })?;
            Ok([widen, linear(b, &format!("talker.{layer}.linear_fc2"), width, own.hidden)?])
        };
        let mut codes = tensors.values("talker.model.codec_embedding.weight", &[own.vocabulary, width])?;
        let mut heads = Vec::new();
        for group in 0..groups - 1 {
            codes.extend(
                tensors.values(&format!("{}.codec_embedding.{group}.weight", predictor.prefix), &[codebook, width])?,
            );
            heads.push(linear(b, &format!("talker.code_predictor.lm_head.{group}"), codebook, width)?);
        }
        codes.resize(codes.len() + width, 0.0);
        Ok(Self {
            words: linear(b, &format!("{}.embed_tokens", thinker.prefix), thinker.vocabulary, thinker.width)?,
            from_word: resize(b, "text_projection")?,
            from_state: resize(b, "hidden_projection")?,
            codes: b.tensor(&codes, width),
            head: linear(b, "talker.codec_head", own.vocabulary, width)?,
            decoder: Decoder::load(b, own, tensors, precision)?,
            predictor: Decoder::load(b, predictor, tensors, precision)?,
            heads,
            config,
            marks,
        })
    }

    pub fn kv_shape(&self) -> KvShape {
        self.decoder.config.kv_shape()
    }

    /// For steps of up to `batch` replies.
    pub fn scratch(&self, b: &mut B, batch: usize) -> Scratch<B> {
        let groups = self.config.num_code_groups;
        Scratch {
            pass: Pass::default(),
            words: Default::default(),
            codes: Default::default(),
            shown: Default::default(),
            input: Default::default(),
            wide: Default::default(),
            summed: Default::default(),
            hidden: Default::default(),
            predictor_kv: b.kv(self.predictor.config.kv_shape(), batch * groups.div_ceil(PAGE_TOKENS)),
            places: (0..groups).map(|_| Pass::default()).collect(),
            frames: 0,
            every_row: Default::default(),
            sampler: Default::default(),
            chosen: Default::default(),
            samples: Samples::default(),
            logits: Default::default(),
        }
    }

    /// The codes that may begin a frame, and with `may_end` the one that ends the speech.
    pub fn first_codes(&self, may_end: bool) -> TokenMask {
        let (vocabulary, end) = (self.decoder.config.vocabulary, self.config.codec_eos_token_id);
        TokenMask::new(vocabulary, |code| if code == end { may_end } else { (code as usize) < vocabulary - CONTROLS })
    }

    /// The rows before the first frame. The talker hears all that the user has said and shown, and nothing else of
    /// the conversation. `newline` is the token that ends the line of a role's name.
    pub fn prompt(&self, asked: &Prompt, speaker: u32, newline: u32) -> VecDeque<Row> {
        let (Marks { im_start_token_id: start, tts_pad_token_id: pad, .. }, config) = (&self.marks, &self.config);
        let (mut heard, mut is_user) = (Vec::new(), false);
        for (place, token) in asked.tokens.iter().enumerate() {
            if token == start {
                is_user = asked.tokens.get(place + 1) == Some(&self.marks.user_token_id);
            }
            heard.extend(is_user.then_some(place));
        }
        let state = |place: &usize| asked.states.binary_search_by_key(place, |(own, _)| *own).ok();
        let states = heard.iter().map(|place| state(place).map(|index| Arc::clone(&asked.states[index].1)));
        let mut tokens: Vec<u32> = heard.iter().map(|&place| asked.tokens[place]).collect();
        tokens.extend([*start, self.marks.assistant_token_id, newline, *pad, *pad, *pad, *pad]);
        tokens.push(self.marks.tts_bos_token_id);
        let controls = [
            config.codec_nothink_id,
            config.codec_think_bos_id,
            config.codec_think_eos_id,
            speaker,
            config.codec_pad_id,
        ];
        // The reference gives its talker the tokens of a video one after another, as if they were words.
        let stills: Vec<Embeddings> =
            asked.media.iter().filter(|own| !matches!(own.modality, Modality::Video(..))).cloned().collect();
        let mut prompt: VecDeque<Row> = embeddings::positions(&tokens, &stills)
            .zip(&tokens)
            .zip(states.chain(std::iter::repeat(None)))
            .map(|((position, &token), state)| Row {
                word: if token < Embeddings::FIRST_TOKEN { token } else { *pad },
                state,
                codes: Vec::new(),
                position,
            })
            .collect();
        prompt.iter_mut().rev().zip(controls.into_iter().rev()).for_each(|(row, control)| row.codes.push(control));
        prompt
    }

    fn code_row(&self, group: usize, code: u32) -> u32 {
        let (first, rest) = (self.decoder.config.vocabulary, self.predictor.config.vocabulary);
        group.checked_sub(1).map_or(0, |later| first + later * rest) as u32 + code
    }

    /// Adds rows to their sequences' pages, and leaves the hidden states and logits of the wanted ones.
    pub fn forward(
        &self,
        b: &mut B,
        rows: &[Row],
        layout: &Layout,
        wanted: &[u32],
        kv: &mut B::Kv,
        s: &mut Scratch<B>,
    ) {
        let Scratch { pass, words, codes, shown, input, wide, summed, hidden, logits: [logits, _], .. } = s;
        let (groups, zeros) = (self.config.num_code_groups, self.codes.rows() as u32 - 1);
        let code = |row: &Row, group: usize| row.codes.get(group).map_or(zeros, |&code| self.code_row(group, code));
        b.write_indices(
            &Vec::from_iter(rows.iter().flat_map(|row| (0..groups).map(move |group| code(row, group)))),
            codes,
        );
        b.write_indices(&Vec::from_iter(rows.iter().map(|row| row.word)), words);
        self.decoder.prepare(b, layout, rows.iter().map(|row| row.position), wanted, pass);
        b.sum_rows(&self.codes, codes, groups, summed);
        let (places, states): (Vec<u32>, Vec<&[f32]>) =
            (0..).zip(rows).filter_map(|(place, row)| Some((place, row.state.as_deref()?))).unzip();
        b.padded(layout.only_decodes() && states.is_empty(), |b| {
            b.embed(&self.words, words, input);
            b.linear(input, &self.from_word[0], wide, Merge::SET);
            b.linear(wide, &self.from_word[1], &mut pass.x, Merge::plus(summed));
            if let Some(first) = states.first() {
                b.write(&states.concat(), first.len(), input);
                b.write_indices(&places, shown);
                b.linear(input, &self.from_state[0], wide, Merge::SET);
                b.linear(wide, &self.from_state[1], input, Merge::SET);
                b.scatter(input, shown, &mut pass.x);
            }
            self.decoder.run(b, kv, pass, |_, _, _| {});
            if !wanted.is_empty() {
                b.norm(&pass.out, &self.decoder.norm, Activation::None, hidden, false);
                b.linear(hidden, &self.head, logits, Merge::SET);
            }
        });
    }

    /// A frame for each row that [`Self::forward`] was asked for. `rules` has one for each of them, for one group after
    /// another. The predictor reads the talker's state, and then each code of the frame as it is chosen.
    pub fn frames(&self, b: &mut B, rules: &[SamplingParams], s: &mut Scratch<B>) -> Vec<Vec<u32>> {
        let groups = self.config.num_code_groups;
        let count = rules.len() / groups;
        self.prepare_places(b, count, s);
        let Scratch { hidden, predictor_kv, places, every_row, sampler, chosen, samples, logits, .. } = s;
        b.write_sampler(rules.iter().copied(), groups, sampler);
        b.padded(true, |b| {
            b.draw(&logits[0], sampler, 0, 0, chosen);
            b.gather(hidden, every_row, &mut places[0].x, false);
            self.predictor.run(b, predictor_kv, &mut places[0], |_, _, _| {});
            for (group, (pass, head)) in (1..).zip(places[1..].iter_mut().zip(&self.heads)) {
                b.gather(&self.codes, chosen, &mut pass.x, false);
                self.predictor.run(b, predictor_kv, pass, |_, _, _| {});
                b.normed_linear(&pass.out, &self.predictor.norm, &mut pass.normed, head, &mut logits[1]);
                b.draw(&logits[1], sampler, group, self.code_row(group, 0), chosen);
            }
        });
        b.read_samples(sampler, samples);
        (0..count).map(|row| samples[row..].iter().step_by(count).map(|code| code.token).collect()).collect()
    }

    fn prepare_places(&self, b: &mut B, count: usize, s: &mut Scratch<B>) {
        if std::mem::replace(&mut s.frames, count) == count {
            return;
        }
        let every_row = Vec::from_iter(0..count as u32);
        b.write_indices(&every_row, &mut s.every_row);
        let mut pages = Pages::new(count * s.places.len().div_ceil(PAGE_TOKENS));
        let mut tables = Vec::from_iter((0..count).map(|_| PageTable::default()));
        for (place, pass) in s.places.iter_mut().enumerate() {
            let mut layout = Layout::default();
            for table in &mut tables {
                pages.extend(table, 1, |_, _| {}).expect("each frame has its pages");
                layout.push(1, table);
            }
            let wanted = if place == 0 { &[] } else { &every_row[..] };
            self.predictor.prepare(b, &layout, std::iter::repeat_n([place as f32; 3], count), wanted, pass);
        }
    }
}
