//! Pictures and sounds as a thinker reads them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::media::Picture;

/// The tokens of videos have this bit too, and no others do.
const VIDEO: u32 = 1 << 30;

/// In time, down and across. Text has the same number for all three.
pub type Position = [f32; 3];

/// An embedding for each token of a picture, a sound or a video.
#[derive(Clone, Debug)]
pub struct Embeddings {
    /// Stands for each of its rows in a prompt. It is in no vocabulary and no other media item has it, so that equal
    /// tokens still mean an equal cache.
    pub token: u32,
    pub rows: usize,
    pub modality: Modality,
    /// A row may go on past its embedding, with one addition for each of the thinker's first layers.
    values: Arc<[f32]>,
    /// In place of embeddings, for a remote thinker.
    pub file: Option<Picture>,
}

#[derive(Clone, Debug)]
pub enum Modality {
    /// A picture whose tokens follow one another as words do.
    Image,
    /// A picture whose tokens stand in rows of this many.
    Grid(usize),
    /// A picture and then any slices of it, in rows of `across`. Each has this many tokens, and a prompt has marks
    /// between them.
    Sliced {
        each: usize,
        across: usize,
    },
    Sound,
    Video(Arc<Video>),
}

/// Frames and sound, in the order of time.
#[derive(Debug)]
pub struct Video {
    parts: Vec<Embeddings>,
    tokens: Vec<VideoToken>,
    /// The position of what follows.
    end: f32,
}

#[derive(Debug)]
struct VideoToken {
    part: usize,
    row: usize,
    position: Position,
}

impl PartialEq for Embeddings {
    fn eq(&self, other: &Self) -> bool {
        self.token == other.token
    }
}

impl Embeddings {
    pub const FIRST_TOKEN: u32 = 1 << 31;
    /// What a file is taken to cost a remote thinker.
    pub const FILE_ROWS: usize = 256;

    pub fn new(values: Vec<f32>, rows: usize) -> Self {
        Self::of(Modality::Image, values, rows)
    }

    pub fn of(modality: Modality, values: Vec<f32>, rows: usize) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let token = Self::FIRST_TOKEN | (COUNT.fetch_add(1, Ordering::Relaxed) % VIDEO);
        Self { token, rows, modality, values: values.into(), file: None }
    }

    pub fn of_file(file: Picture) -> Self {
        Self { file: Some(file), ..Self::new(Vec::new(), Self::FILE_ROWS) }
    }

    /// Deals frames, each `gap` tokens of sound after the last, in among that sound. The same parts make the same
    /// token, so a video that was prefilled ahead is found in the cache.
    pub fn video(frames: &[Self], gap: f32, sounds: &[Self]) -> Self {
        let (parts, mut tokens, mut ticks) = ([frames, sounds].concat(), Vec::new(), 0.0);
        for (part, item) in parts.iter().enumerate() {
            for row in 0..item.rows {
                let [_, down, across] = item.position(row);
                let position = if item.is_sound() { [ticks; 3] } else { [part as f32 * gap, down, across] };
                ticks += f32::from(item.is_sound());
                tokens.push(VideoToken { part, row, position });
            }
        }
        tokens.sort_by(|a, b| a.position[0].total_cmp(&b.position[0]));
        // What follows is placed after the last unbroken run of either kind.
        let last = tokens.chunk_by(|a, b| parts[a.part].is_sound() == parts[b.part].is_sound()).next_back();
        let end = last.into_iter().flatten().flat_map(|token| token.position).fold(0.0, f32::max) + 1.0;
        let mut hasher = DefaultHasher::new();
        (gap.to_bits(), Vec::from_iter(parts.iter().map(|part| part.token))).hash(&mut hasher);
        let (token, rows) = (Self::FIRST_TOKEN | VIDEO | hasher.finish() as u32, tokens.len());
        Self {
            token,
            rows,
            modality: Modality::Video(Video { parts, tokens, end }.into()),
            values: Arc::default(),
            file: None,
        }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.values)
    }

    /// Whether its thinker reads pictures in among sound, as [`Self::video`] has them.
    pub fn can_interleave(&self) -> bool {
        !matches!(self.modality, Modality::Sliced { .. })
    }

    pub fn is_sound(&self) -> bool {
        matches!(self.modality, Modality::Sound)
    }

    pub fn row(&self, row: usize) -> &[f32] {
        if let Modality::Video(video) = &self.modality {
            return video.parts[video.tokens[row].part].row(video.tokens[row].row);
        }
        let width = self.values.len() / self.rows;
        &self.values[row * width..][..width]
    }

    /// Counted from its first token's.
    fn position(&self, row: usize) -> Position {
        match &self.modality {
            Modality::Image | Modality::Sliced { .. } | Modality::Sound => [row as f32; 3],
            Modality::Grid(across) => [0, row / across, row % across].map(|count| count as f32),
            Modality::Video(video) => video.tokens[row].position,
        }
    }

    /// How far a run of its tokens moves on the text after it.
    fn length(&self, run: usize) -> f32 {
        match &self.modality {
            Modality::Image | Modality::Sliced { .. } | Modality::Sound => run as f32,
            Modality::Grid(across) => (self.rows / across).max(*across) as f32,
            Modality::Video(video) => video.end,
        }
    }
}

/// Where each token of a sequence stands. One that is of none of these `media` counts as a word.
pub fn positions<'a>(tokens: &'a [u32], media: &'a [Embeddings]) -> impl Iterator<Item = Position> + 'a {
    let mut next = 0.0;
    tokens.chunk_by(|a, b| a == b || *a.max(b) < Embeddings::FIRST_TOKEN).flat_map(move |run| {
        let (start, item) = (next, media.iter().find(|item| item.token == run[0]));
        next += item.map_or(run.len() as f32, |item| item.length(run.len()));
        (0..run.len()).map(move |row| item.map_or([row as f32; 3], |item| item.position(row)).map(|own| start + own))
    })
}
