//! SmolVLM's vision tower, a SigLIP encoder, and the connector that makes its patches into the thinker's tokens.

mod entry;
#[cfg(test)]
pub(super) mod tests;
mod trunk;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::embeddings::Embeddings;
use super::encoder::{Embedder, Encoder, Layer, MediaEncoder, Outline, Part, Piece, Scratch, Tile};
use super::error::ModelError;
use super::files::Tensors;
use super::roles::VisionEncoder;
use crate::compute::{Activation, Backend, Merge, Precision, Shape};
use crate::media::{Framing, Pixels};
pub use entry::Entry;
pub(super) use trunk::Trunk;

pub type Siglip<B> = MediaEncoder<Tower<B>>;

pub struct Tower<B: Backend> {
    trunk: Trunk<B>,
    outline: Outline,
    /// Squares of this many patches a side become one token.
    scale: usize,
    connector: B::Matrix,
}

impl<B: Backend> Siglip<B> {
    /// `token_width` is the thinker's.
    pub fn new(b: &mut B, json: &Value, tensors: &Tensors, precision: Precision, token_width: usize) -> Result<Self> {
        let trunk = Trunk::new(b, json, (tensors, "model.vision_model"), precision)?;
        let (side, width, scale) = (trunk.side(), trunk.width(), json["scale_factor"].as_u64().unwrap_or(2) as usize);
        ensure!(side.is_multiple_of(scale), "{side} patches do not divide into squares of {scale}");
        let connector = [("model.connector.modality_projection.proj".into(), token_width)];
        Ok(Self(Tower {
            // It is cut between rows of tokens.
            outline: trunk.outline(side * scale, 2 * width * token_width),
            connector: tensors.joined(b, &connector, width * scale * scale, Activation::None, precision)?,
            trunk,
            scale,
        }))
    }
}

impl<B: Backend> VisionEncoder<B> for Siglip<B> {
    fn framing(&self) -> Framing {
        Framing::Square(self.0.pixels())
    }

    fn tokens(&self) -> usize {
        self.0.tokens()
    }
}

impl<B: Backend> Tower<B> {
    /// Along a side.
    fn pixels(&self) -> u32 {
        (self.trunk.side() * self.trunk.patch_side()) as u32
    }

    fn tokens(&self) -> usize {
        (self.trunk.side() / self.scale).pow(2)
    }
}

impl<B: Backend> Embedder<B> for Tower<B> {
    type Input = Pixels;

    fn windows(&self, picture @ &Pixels { width, height, .. }: &Pixels) -> Result<Vec<Vec<f32>>, ModelError> {
        if [width, height] != [self.pixels(); 2] {
            return Err(ModelError::Prompt(format!("a picture of {width} by {height} does not suit the vision tower")));
        }
        Ok(vec![self.trunk.patches(picture)])
    }

    fn embeddings(&self, _: &Vec<f32>, values: Vec<f32>) -> Embeddings {
        Embeddings::new(values, self.tokens())
    }
}

impl<B: Backend> Encoder<B> for Tower<B> {
    /// A picture's patches, row by row.
    type Window = Vec<f32>;
    type Target = ();

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn layers(&self) -> &[Layer<B>] {
        &self.trunk.layers
    }

    fn rows(&self, _: &Vec<f32>) -> usize {
        self.trunk.side().pow(2)
    }

    fn stem(&self, b: &mut B, pieces: &[Piece<Vec<f32>>], _: Part, tile: &mut Tile<B>, s: &mut Scratch<B>) {
        Piece::upload(b, pieces, |patches| patches, self.trunk.patch_values(), &mut s.wide);
        let places: Vec<u32> = pieces.iter().flat_map(|piece| piece.rows.clone()).map(|row| row as u32).collect();
        self.trunk.stem(b, &places, &mut tile.x, s);
    }

    fn output(&self, b: &mut B, _: usize, _: &[Piece<Vec<f32>>], tile: &mut Tile<B>, s: &mut Scratch<B>, (): &mut ()) {
        let (side, scale) = (self.trunk.side() as u32, self.scale as u32);
        // Puts each token's patches side by side.
        let mut order: Vec<u32> = (0..tile.x.rows() as u32).collect();
        order.sort_by_key(|patch| (patch / side / scale, patch % side / scale));
        b.write_indices(&order, &mut s.indices);
        b.norm(&tile.x, &self.trunk.norm, Activation::None, &mut s.normed, false);
        b.gather(&s.normed, &s.indices, &mut s.wide, false);
        s.wide.reshape(self.trunk.width() * self.scale * self.scale);
        b.linear(&s.wide, &self.connector, &mut tile.out, Merge::SET);
    }
}
