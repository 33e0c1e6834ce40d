//! The paged cache of keys and values, as 16-bit integers with a step for each head of each token.
//!
//! A page holds a panel's worth of tokens, laid out so that both of attention's products run on the ordinary
//! tile: keys by pair of dimensions and then token, values by panel of dimensions, pair of tokens and dimension.

use super::int16::{PanelPairs, step_of};
use super::math::load_or;
use super::memory::{Arena, Block, cast, cast_mut};
use super::pool::{Disjoint, Pool};
use super::simd::{Isa, LANES, Simd, dispatch};
use super::tile::PANEL;
use crate::compute::host::HostTensor;
use crate::compute::{KvShape, Layout, PAGE_TOKENS, Shape, Shift};

const _: () = assert!(PAGE_TOKENS == PANEL);

pub struct Kv {
    pub(super) shape: KvShape,
    /// By page first, so that pages never used are never touched; then by layer and head. Each head has the steps
    /// of its keys, those of its values, its keys, and its values.
    values: Block<PanelPairs>,
}

/// One head's part of a page. A slot past the end of the sequence holds finite numbers of no meaning.
#[derive(Clone, Copy)]
pub struct HeadPage<'a> {
    pub key_steps: &'a [[f32; LANES]; 2],
    pub value_steps: &'a [[f32; LANES]; 2],
    pub keys: &'a [PanelPairs],
    pub values: &'a [PanelPairs],
}

/// The length of one head's keys in a page, and of its values.
fn half_len(shape: KvShape) -> usize {
    shape.head_dim.next_multiple_of(PANEL) / 2
}

fn head_len(shape: KvShape) -> usize {
    2 + 2 * half_len(shape)
}

fn head_start(shape: KvShape, page: u32, layer: usize, head: usize) -> usize {
    ((page as usize * shape.layers + layer) * shape.heads + head) * head_len(shape)
}

impl Kv {
    pub(super) fn new(shape: KvShape, pages: usize) -> Self {
        Self { shape, values: Arena::default().allocate(head_start(shape, pages as u32, 0, 0)) }
    }

    pub(super) fn grow(&mut self, pages: usize) {
        if head_start(self.shape, pages as u32, 0, 0) > self.values.len() {
            let old = std::mem::replace(self, Self::new(self.shape, pages));
            self.values[..old.values.len()].copy_from_slice(&old.values);
        }
    }

    pub(super) fn copy_page(&mut self, from: u32, to: u32) {
        let start = |page| head_start(self.shape, page, 0, 0);
        self.values.copy_within(start(from)..start(from + 1), start(to));
    }

    #[inline(always)]
    pub(super) fn page(&self, page: u32, layer: usize, head: usize) -> HeadPage<'_> {
        let stored = &self.values[head_start(self.shape, page, layer, head)..][..head_len(self.shape)];
        let (steps, (keys, values)) = (cast(&stored[..2]), stored[2..].split_at(half_len(self.shape)));
        HeadPage {
            key_steps: &steps[0],
            value_steps: &steps[1],
            keys: &keys[..self.shape.head_dim.div_ceil(2)],
            values,
        }
    }

    pub(super) fn store<T: Default>(
        &mut self,
        (isa, pool): (Isa, &mut Pool<T>),
        x: &mut HostTensor,
        rotary: Option<&HostTensor>,
        batch: &Layout,
        layer: usize,
    ) {
        let shape = self.shape;
        let (dim, width, cols) = (shape.head_dim, shape.heads * shape.head_dim, x.cols());
        assert!(x.rows() == batch.rows() && layer < shape.layers);
        if let Some(rotary) = rotary {
            for row in 0..x.rows() {
                dispatch!(isa, _s => rotate(&mut x.row_mut(row)[..cols - width], rotary.row(row)));
            }
        }
        let (x, cache) = (&*x, Disjoint::new(&mut self.values));
        let tasks = if x.rows() < 16 { 1 } else { shape.heads };
        pool.run(tasks, &|task, _| {
            for head in (task..shape.heads).step_by(tasks) {
                for span in batch.spans() {
                    for row in span.rows.clone() {
                        let position = span.position(row);
                        let start = head_start(shape, batch.pages(span)[position / PAGE_TOKENS], layer, head);
                        // SAFETY: each task has its own heads.
                        let stored = unsafe { cache.part(start, head_len(shape)) };
                        let key = &x.row(row)[cols - 2 * width + head * dim..][..dim];
                        let value = &x.row(row)[cols - width + head * dim..][..dim];
                        dispatch!(isa, s => store_token(s, key, value, position % PAGE_TOKENS, stored));
                    }
                }
            }
        });
    }

    pub(super) fn shift<T: Default>(
        &mut self,
        (isa, pool): (Isa, &mut Pool<T>),
        shifts: &[Shift],
        rotary: &HostTensor,
    ) {
        let (shape, cache) = (self.shape, Disjoint::new(&mut self.values));
        assert_eq!((rotary.rows(), rotary.cols()), (shifts.len(), shape.head_dim));
        pool.run(shape.layers * shape.heads, &|task, _| {
            let start = |page| head_start(shape, page, task / shape.heads, task % shape.heads);
            let (mut key, mut value) = (vec![0.0; shape.head_dim], vec![0.0; shape.head_dim]);
            for (row, shift) in shifts.iter().enumerate() {
                for [from, to] in shift.moves() {
                    // SAFETY: each task has its own head, and holds one page of it at a time.
                    load_token(unsafe { cache.part(start(from.0), head_len(shape)) }, from.1, &mut key, &mut value);
                    rotate(&mut key, rotary.row(row));
                    // SAFETY: as above.
                    let stored = unsafe { cache.part(start(to.0), head_len(shape)) };
                    dispatch!(isa, s => store_token(s, &key, &value, to.1, stored));
                }
            }
        });
    }
}

fn load_token(stored: &[PanelPairs], slot: usize, key: &mut [f32], value: &mut [f32]) {
    let (steps, stored) = stored.split_at(2);
    let (steps, (keys, values)) = (cast::<_, f32>(steps), stored.split_at(stored.len() / 2));
    for (at, (key, value)) in key.iter_mut().zip(value).enumerate() {
        let pair = values[(at / PANEL * PAGE_TOKENS + slot) / 2].as_flattened()[at % PANEL];
        *key = f32::from(keys[at / 2].as_flattened()[slot][at % 2]) * steps[slot];
        *value = f32::from(pair[slot % 2]) * steps[PAGE_TOKENS + slot];
    }
}

#[inline(always)]
fn rotate(heads: &mut [f32], angles: &[f32]) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    for head in heads.chunks_exact_mut(angles.len()) {
        let (first, second) = head.split_at_mut(cos.len());
        for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

#[inline(always)]
fn store_token<S: Simd>(s: S, key: &[f32], value: &[f32], slot: usize, stored: &mut [PanelPairs]) {
    let (steps, stored) = stored.split_at_mut(2);
    let (steps, (keys, values)) = (cast_mut::<_, f32>(steps), stored.split_at_mut(stored.len() / 2));
    let (key_step, value_step) = (step_of(s, key), step_of(s, value));
    (steps[slot], steps[PAGE_TOKENS + slot]) = (key_step, value_step);
    for (pairs, run) in keys.as_chunks_mut::<{ LANES / 2 }>().0.iter_mut().zip(key.chunks(LANES)) {
        let rounded = s.store_i16(s.mul(load_or(s, run, 0.0), s.splat(1.0 / key_step)));
        for (tokens, pair) in pairs.iter_mut().zip(rounded.as_chunks().0) {
            tokens.as_flattened_mut()[slot] = *pair;
        }
    }
    for (index, run) in value.chunks(LANES).enumerate() {
        let rounded = s.store_i16(s.mul(load_or(s, run, 0.0), s.splat(1.0 / value_step)));
        for (pair, value) in values[(index / 2 * PAGE_TOKENS + slot) / 2][index % 2].iter_mut().zip(rounded) {
            pair[slot % 2] = value;
        }
    }
}
