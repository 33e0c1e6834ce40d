//! The operations too light to be worth a fast version on a CPU.

use super::host::HostTensor;
use super::{Pick, Shape};

pub fn gather(x: &HostTensor, rows: &[u32], out: &mut HostTensor, accumulate: bool) {
    out.prepare(rows.len(), x.cols(), accumulate);
    for (to, &from) in rows.iter().enumerate() {
        for (out, value) in out.row_mut(to).iter_mut().zip(x.row(from as usize)) {
            *out = if accumulate { *out + value } else { *value };
        }
    }
}

pub fn pick(logits: &[f32], rule: &Pick) -> usize {
    let allowed = |token| rule.mask.is_none_or(|mask| mask.allows(token));
    let (mut best, mut top) = (0, f32::NEG_INFINITY);
    for (token, &logit) in logits.iter().enumerate() {
        if logit > top && allowed(token) {
            (best, top) = (token, logit);
        }
    }
    if rule.temperature <= 0.0 {
        return best;
    }
    let floor = top + Pick::MIN_P.ln();
    let candidates = logits.iter().enumerate().filter(|&(token, &logit)| logit >= floor && allowed(token));
    let mut weights = candidates.map(|(token, logit)| (token, ((logit - top) / rule.temperature).exp()));
    let mut remaining = rule.draw * weights.clone().map(|(_, weight)| weight).sum::<f32>();
    let drawn = weights.find(|(_, weight)| {
        remaining -= weight;
        remaining < 0.0
    });
    drawn.map_or(best, |(token, _)| token)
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
