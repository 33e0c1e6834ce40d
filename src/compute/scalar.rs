//! The operations too light to be worth a fast version on a CPU.

use super::host::HostTensor;
use super::{CarrySpan, Shape};

pub fn gather(x: &HostTensor, rows: &[u32], out: &mut HostTensor, accumulate: bool) {
    out.prepare(rows.len(), x.cols(), accumulate);
    for (to, &from) in rows.iter().enumerate() {
        for (out, value) in out.row_mut(to).iter_mut().zip(x.row(from as usize)) {
            *out = if accumulate { *out + value } else { *value };
        }
    }
}

pub fn scatter(x: &HostTensor, rows: &[u32], out: &mut HostTensor) {
    assert_eq!(x.rows(), rows.len());
    for (from, &to) in rows.iter().enumerate() {
        out.row_mut(to as usize).copy_from_slice(x.row(from));
    }
}

pub fn sum_rows(x: &HostTensor, rows: &[u32], terms: usize, out: &mut HostTensor) {
    out.resize(rows.len() / terms, x.cols());
    out.fill(0.0);
    for (at, &from) in rows.iter().enumerate() {
        out.row_mut(at / terms).iter_mut().zip(x.row(from as usize)).for_each(|(out, value)| *out += value);
    }
}

pub fn carry(x: &HostTensor, spans: &[CarrySpan], kept: usize, slots: &mut HostTensor, out: &mut HostTensor) {
    assert!(slots.cols() == x.cols() && spans.iter().map(|span| span.rows).sum::<usize>() == x.rows());
    out.resize(x.rows() + spans.len() * kept, x.cols());
    let (old, mut from, mut to) = (kept * x.cols(), 0, 0);
    for span in spans {
        let (slot, new) = (&mut slots[span.slot * old..][..old], span.rows * x.cols());
        if span.is_new {
            slot.fill(0.0);
        }
        let joined = &mut out[to..][..old + new];
        joined[..old].copy_from_slice(slot);
        joined[old..].copy_from_slice(&x[from..][..new]);
        slot.copy_from_slice(&joined[new..]);
        (from, to) = (from + new, to + old + new);
    }
}

pub fn sample_gaussians(stats: &HostTensor, rows: &[u32], noise: &mut HostTensor) {
    assert_eq!((noise.rows(), noise.cols() * 2), (rows.len(), stats.cols()));
    for (to, &from) in rows.iter().enumerate() {
        let (means, log_deviations) = stats.row(from as usize).split_at(noise.cols());
        for ((value, mean), log_deviation) in noise.row_mut(to).iter_mut().zip(means).zip(log_deviations) {
            *value = mean + *value * log_deviation.exp();
        }
    }
}

/// Neural spline flows (Durkan et al., <https://arxiv.org/abs/1906.04032>), with linear tails.
pub fn invert_spline(knots: &HostTensor, bound: f32, x: &mut HostTensor, col: usize) {
    /// The least width, height and slope of a bin.
    const FLOOR: f32 = 1e-3;
    let bins = knots.cols().div_ceil(3);
    let sizes = |raw: &[f32]| -> Vec<f32> {
        let top = raw.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = raw.iter().map(|value| (value - top).exp()).sum();
        let share = |value: &f32| FLOOR + (1.0 - FLOOR * bins as f32) * (value - top).exp() / total;
        raw.iter().map(|value| 2.0 * bound * share(value)).collect()
    };
    for row in 0..x.rows() {
        let y = &mut x.row_mut(row)[col];
        if y.abs() > bound {
            continue;
        }
        let knots = knots.row(row);
        let (widths, heights) = (sizes(&knots[..bins]), sizes(&knots[bins..2 * bins]));
        let (mut bin, mut left, mut bottom) = (0, -bound, -bound);
        while bin + 1 < bins && *y >= bottom + heights[bin] {
            (bin, left, bottom) = (bin + 1, left + widths[bin], bottom + heights[bin]);
        }
        let slope_at = |knot: usize| {
            if knot.is_multiple_of(bins) { 1.0 } else { FLOOR + knots[2 * bins + knot - 1].exp().ln_1p() }
        };
        let (mean_slope, rise) = (heights[bin] / widths[bin], *y - bottom);
        let bend = rise * (slope_at(bin) + slope_at(bin + 1) - 2.0 * mean_slope);
        let a = heights[bin] * (mean_slope - slope_at(bin)) + bend;
        let b = heights[bin] * slope_at(bin) - bend;
        let c = -mean_slope * rise;
        *y = left + widths[bin] * 2.0 * c / (-b - (b * b - 4.0 * a * c).max(0.0).sqrt());
    }
}

pub fn replace_where(keys: &[u32], key: u32, with: u32, rows: &mut [u32]) {
    assert_eq!(keys.len(), rows.len());
    rows.iter_mut().zip(keys).filter(|(_, own)| **own == key).for_each(|(row, _)| *row = with);
}
