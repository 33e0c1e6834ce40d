//! A mixture of experts. Each expert's weights are read once, for all the rows that chose it.

use super::conv::conv;
use super::matrix::Matrix;
use super::pool::Pool;
use crate::compute::host::HostTensor;
use crate::compute::{Conv, ConvSpan, Merge, Mixture, Shape};

#[derive(Default)]
pub struct Mixer {
    ranking: Vec<usize>,
    /// Each choice: its expert, its row and its share.
    choices: Vec<(usize, usize, f32)>,
    inputs: HostTensor,
    hidden: HostTensor,
    results: HostTensor,
}

impl Mixer {
    pub(super) fn mix(
        &mut self,
        pool: &mut Pool<super::Scratch>,
        x: &HostTensor,
        scores: &HostTensor,
        Mixture { up, down, routing }: &Mixture<Vec<Matrix>>,
        out: &mut HostTensor,
    ) {
        assert_eq!((scores.rows(), scores.cols()), (x.rows(), routing.scores()));
        out.prepare(x.rows(), down[0].cols, true);
        let Self { ranking, choices, inputs, hidden, results } = self;
        choices.clear();
        for row in 0..x.rows() {
            let (scores, gate) = scores.row(row).split_at(routing.experts);
            ranking.clear();
            ranking.extend(0..scores.len());
            ranking.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            let (chosen, weight) = (&ranking[..routing.chosen], |expert| f32::exp(scores[expert] - scores[ranking[0]]));
            let among = if routing.renormalises { chosen } else { &ranking[..] };
            let total: f32 = among.iter().map(|&expert| weight(expert)).sum();
            choices.extend(chosen.iter().map(|&expert| (expert, row, weight(expert) / total)));
            choices.extend((scores.len()..up.len()).map(|expert| (expert, row, 1.0 / (1.0 + (-gate[0]).exp()))));
        }
        // A row then adds its experts in their own order, whatever rows are beside it.
        choices.sort_unstable_by_key(|&(expert, row, _)| (expert, row));
        for group in choices.chunk_by(|a, b| a.0 == b.0) {
            let span = [ConvSpan::same(0..group.len(), 1, 1)];
            let (expert, plain) = (group[0].0, Conv::over(&span));
            inputs.resize(group.len(), x.cols());
            for (at, &(_, row, _)) in group.iter().enumerate() {
                inputs.row_mut(at).copy_from_slice(x.row(row));
            }
            conv(pool, inputs, &up[expert], &plain, hidden, Merge::SET);
            conv(pool, hidden, &down[expert], &plain, results, Merge::SET);
            for (at, &(_, row, share)) in group.iter().enumerate() {
                out.row_mut(row).iter_mut().zip(results.row(at)).for_each(|(out, value)| *out += share * value);
            }
        }
    }
}
