//! A packed matrix as bytes, so that it need be packed only once.

use std::io::{self, Read, Write};

use super::int8::WeightBlock;
use super::matrix::{Matrix, Panels};
use super::memory::{Arena, cast, cast_mut};
use super::simd::{Isa, LANES};
use super::tile::PANEL;
use crate::compute::{Activation, QUANT_BLOCK};

/// Goes up with every change to the order or meaning of these bytes.
pub const VERSION: u32 = 2;

impl Matrix {
    /// Only int8 is worth keeping: anything else is as quick to pack as to read.
    pub(super) fn save(&self, out: &mut dyn Write) -> io::Result<()> {
        let Panels::Int8(blocks) = &self.panels else { return Err(io::ErrorKind::Unsupported.into()) };
        let header = [self.inputs, self.taps, self.cols, self.activation as usize].map(|field| field as u32);
        let checked = [cast(&header), cast(self.bias.as_flattened().as_flattened()), cast(blocks)];
        // The header has a sum of its own, since it says how much memory to take.
        checked.iter().try_for_each(|part| out.write_all(part).and_then(|()| out.write_all(&sum(part))))
    }

    pub(super) fn restore(isa: Isa, arena: &mut Arena, from: &mut dyn Read) -> io::Result<Self> {
        let mut header = [0_u32; 4];
        read_checked(from, cast_mut(&mut header))?;
        let [inputs, taps, cols, activation] = header.map(|field| field as usize);
        let activation = *Activation::ALL.get(activation).ok_or(io::ErrorKind::InvalidData)?;
        let panels = cols.div_ceil(if activation.is_gated() { LANES } else { PANEL });
        let mut bias = vec![[[0.0; LANES]; 2]; panels];
        read_checked(from, cast_mut(bias.as_flattened_mut().as_flattened_mut()))?;
        let mut blocks = arena.allocate::<WeightBlock>(panels * taps * inputs.div_ceil(QUANT_BLOCK));
        read_checked(from, cast_mut(&mut blocks))?;
        Ok(Self { panels: Panels::Int8(blocks), bias, inputs, taps, cols, activation, isa })
    }
}

fn sum(bytes: &[u8]) -> [u8; 4] {
    crc32fast::hash(bytes).to_le_bytes()
}

fn read_checked(from: &mut dyn Read, into: &mut [u8]) -> io::Result<()> {
    let mut expected = [0; 4];
    from.read_exact(into).and_then(|()| from.read_exact(&mut expected))?;
    if sum(into) == expected { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}
