//! A pass through an encoder, as a list of operations on tiles of its rows that can stop after any of them.

use std::collections::VecDeque;
use std::ops::Range;

use derive_where::derive_where;

use super::{Encoder, FLOAT_COST, LayerKv, Outline, Part, Piece, Scratch};
use crate::compute::{Attention, Backend, Layout, PAGE_TOKENS, PageTable, Shape};

/// Its memory is kept from one use to the next.
#[derive_where(Default)]
pub struct Pass<B: Backend> {
    /// Those in use come first.
    tiles: Vec<Tile<B>>,
    /// Nothing reads an encoder layer's keys again.
    kv: LayerKv<B>,
    /// Each with its tile and its cost.
    operations: VecDeque<(Operation, usize, usize)>,
    /// The rows of [`Tile::out`] that have been read back.
    values: Vec<f32>,
}

/// Rows that go through each operation together: some of one window's, or all of several.
#[derive_where(Default)]
pub struct Tile<B: Backend> {
    pub x: B::Tensor,
    pub rotary: B::Tensor,
    /// For the stem to keep between its parts, and then for the outputs.
    pub out: B::Tensor,
    /// Where its keys and values go. The outputs of the last layer may use it for their own.
    pub stored: B::Batch,
    /// As much of each window as its queries see.
    attended: B::Batch,
    queries: B::Tensor,
    /// Each piece's window, and its rows of that.
    pieces: Vec<(usize, Range<usize>)>,
}

#[derive(Clone, Copy)]
enum Operation {
    Stem(Part),
    /// Every tile's keys must be stored before any tile attends.
    Project(usize),
    Attend(usize),
    FeedForward(usize),
    Output(usize),
    Read,
}

impl Outline {
    fn project_cost(&self) -> usize {
        6 * self.width * self.width
    }

    fn attend_cost(&self, window_rows: usize) -> usize {
        (4 * window_rows * FLOAT_COST + 2 * self.width) * self.width
    }

    fn feed_forward_cost(&self) -> usize {
        4 * self.width * self.hidden
    }

    pub(super) fn pass_cost(&self, layers: usize, rows: usize) -> usize {
        let layer = self.project_cost() + self.attend_cost(rows) + self.feed_forward_cost();
        rows * (self.stem_cost + layers * layer + self.outputs.len() * self.output_cost)
    }

    /// Cuts a window into even tiles, on which a layer's costliest operation takes about `budget`.
    fn cut(&self, rows: usize, budget: usize) -> impl Iterator<Item = Range<usize>> {
        let costliest = self.project_cost().max(self.attend_cost(rows)).max(self.feed_forward_cost()) * self.granule;
        let granules = rows.div_ceil(self.granule);
        let count = granules.div_ceil(((budget + costliest / 2) / costliest).max(1));
        let edge = move |index: usize| (granules * index / count * self.granule).min(rows);
        (0..count).map(move |index| edge(index)..edge(index + 1))
    }
}

impl<B: Backend> Pass<B> {
    /// Plans a pass over windows of these numbers of rows. One window alone is cut to suit steps of `budget`.
    pub fn begin(&mut self, b: &mut B, encoder: &impl Encoder<B>, rows: &[usize], budget: Option<usize>) {
        let outline = encoder.outline();
        let tiles: Vec<Vec<_>> = match (rows, budget) {
            (&[rows], Some(budget)) => outline.cut(rows, budget).map(|own| vec![(0, own)]).collect(),
            _ => vec![rows.iter().map(|&rows| 0..rows).enumerate().collect()],
        };
        let first_page = |window: usize| rows[..window].iter().map(|rows| rows.div_ceil(PAGE_TOKENS)).sum::<usize>();
        self.kv.reserve(b, [outline.heads, outline.width], first_page(rows.len()));
        let sizes: Vec<usize> = tiles.iter().map(|pieces| pieces.iter().map(|(_, own)| own.len()).sum()).collect();
        self.tiles.resize_with(self.tiles.len().max(tiles.len()), Tile::default);
        for (tile, pieces) in self.tiles.iter_mut().zip(tiles) {
            let (mut stored, mut attended) = (Layout::default(), Layout::default());
            for (window, own) in &pieces {
                stored.push(own.len(), &PageTable::contiguous(first_page(*window), own.end));
                let chunk = encoder.chunk_rows().unwrap_or(rows[*window]);
                for first in own.clone().step_by(chunk) {
                    let seen = rows[*window].min((first / chunk + 1) * chunk);
                    attended.push(seen.min(own.end) - first, &PageTable::contiguous(first_page(*window), seen));
                }
            }
            b.write_batch(&stored, &mut tile.stored);
            b.write_batch(&attended, &mut tile.attended);
            tile.pieces = pieces;
        }
        self.values.clear();
        self.plan(encoder, &sizes, rows.iter().copied().max().unwrap_or(0), budget);
    }

    /// For tiles of these sizes.
    fn plan(&mut self, encoder: &impl Encoder<B>, sizes: &[usize], window_rows: usize, budget: Option<usize>) {
        let outline = encoder.outline();
        self.operations.clear();
        let mut push = |operation, tile: usize, cost: usize| {
            self.operations.push_back((operation, tile, cost * sizes[tile]));
        };
        for (tile, rows) in sizes.iter().enumerate() {
            let parts =
                budget.filter(|_| outline.splits_stem).map(|budget| (outline.stem_cost * rows).div_ceil(budget));
            let count = parts.unwrap_or(1).clamp(1, rows.div_ceil(outline.granule));
            (0..count).for_each(|index| push(Operation::Stem(Part { index, count }), tile, outline.stem_cost / count));
        }
        for layer in 0..encoder.layers().len() {
            (0..sizes.len()).for_each(|tile| push(Operation::Project(layer), tile, outline.project_cost()));
            for tile in 0..sizes.len() {
                push(Operation::Attend(layer), tile, outline.attend_cost(window_rows));
                push(Operation::FeedForward(layer), tile, outline.feed_forward_cost());
                for index in (0..outline.outputs.len()).filter(|&index| outline.outputs[index] == layer) {
                    push(Operation::Output(index), tile, outline.output_cost);
                }
                if outline.is_read && layer + 1 == encoder.layers().len() {
                    push(Operation::Read, tile, 0);
                }
            }
        }
    }

    /// Runs at least one operation, and as many more as `budget` allows. `windows` are those that it began with, each
    /// with its slot. After the last operation, gives what was read back for each.
    pub fn advance<E: Encoder<B>>(
        &mut self,
        b: &mut B,
        encoder: &E,
        windows: &[(usize, &E::Window)],
        budget: Option<usize>,
        s: &mut Scratch<B>,
        target: &mut E::Target,
    ) -> Option<Vec<Vec<f32>>> {
        let kv = self.kv.get()?;
        let all = Attention { layer: 0, heads: encoder.outline().heads, causal: false, relative: None };
        let mut spent = 0;
        while let Some(&(operation, tile, cost)) = self.operations.front() {
            if spent > 0 && cost > 0 && budget.is_some_and(|budget| spent + cost > budget) {
                return None;
            }
            self.operations.pop_front();
            spent += cost;
            let tile = &mut self.tiles[tile];
            let piece = |(window, rows): &(usize, Range<usize>)| {
                let (slot, window) = windows[*window];
                Piece { window, rows: rows.clone(), slot }
            };
            let pieces: Vec<_> = tile.pieces.iter().map(piece).collect();
            match operation {
                Operation::Stem(part) => encoder.stem(b, &pieces, part, tile, s),
                Operation::Project(layer) => {
                    encoder.layers()[layer].0.project(b, &tile.x, &mut s.normed, &mut tile.queries);
                    let rotary = (tile.rotary.rows() > 0).then_some(&tile.rotary);
                    b.store_kv(&mut tile.queries, rotary, &tile.stored, kv, all.layer);
                }
                Operation::Attend(layer) => {
                    b.attend(&tile.queries, &all, &tile.attended, kv, &mut s.attended);
                    encoder.layers()[layer].0.merge(b, &mut tile.x, s);
                }
                Operation::FeedForward(layer) => encoder.layers()[layer].1.add_to(b, &mut tile.x, s),
                Operation::Output(index) => encoder.output(b, index, &pieces, tile, s, target),
                Operation::Read => {
                    let mut values = Vec::new();
                    b.read(&tile.out, &mut values);
                    self.values.append(&mut values);
                    // A step waits for the device once, at its end.
                    if !self.operations.is_empty() {
                        return None;
                    }
                }
            }
        }
        let shares: Vec<usize> = windows.iter().map(|(_, window)| encoder.read_share(window)).collect();
        let (total, mut rest) = (shares.iter().sum::<usize>(), &self.values[..]);
        let own = |share: &usize| rest.split_off(..self.values.len() * share / total).unwrap_or_default().to_vec();
        Some(shares.iter().map(own).collect())
    }
}
