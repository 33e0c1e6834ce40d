//! The stream, its graphs and its loading, at their limits. `antiphon doctor` checks the operations.

use fastrand::Rng;

use crate::compute::twins::{indices, values, weights};
use crate::compute::*;

fn cuda() -> Cuda {
    Cuda::new(Gpu::open(0).unwrap().into(), false).unwrap()
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn a_step_that_copies_much_each_way_waits_once() {
    let mut cuda = cuda();
    let numbers = Vec::from_iter((0..5_000_000).map(|number| number as f32));
    let tensors = [3_000_000, 5_000_000, 700].map(|count| cuda.tensor(&numbers[..count], 100));
    assert!(values(&mut cuda, &tensors[1]) == numbers);
    cuda.synchronize().unwrap();
    assert_eq!(cuda.driver_calls().unwrap().waits, 1);
    cuda.tensor(&[1.0], 1);
    cuda.synchronize().unwrap();
    assert_eq!(cuda.driver_calls().unwrap().waits, 2);

    // A read that was begun shares a wait, and one that is too large for that is still right.
    let mut found = Vec::new();
    for (tensor, count, waits) in [(&tensors[2], 700, 3), (&tensors[0], 3_000_000, 5)] {
        cuda.begin_read(tensor);
        values(&mut cuda, &tensors[1]);
        cuda.finish_read(tensor, &mut found);
        assert!(found == numbers[..count] && cuda.driver_calls().unwrap().waits == waits);
    }
    let other = cuda.tensor(&[5.0, 6.0], 1);
    [&tensors[2], &other].into_iter().for_each(|tensor| cuda.begin_read(tensor));
    for (tensor, expected) in [(&tensors[2], &numbers[..700]), (&other, &[5.0, 6.0])] {
        cuda.finish_read(tensor, &mut found);
        assert!(found == expected && cuda.driver_calls().unwrap().waits == 6);
    }
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn more_graphs_than_fit_do_not_evict_one_another_but_unused_ones_make_room() {
    let mut cuda = cuda();
    let (rows, mut out) = (indices(&mut cuda, &[0]), <Cuda as Backend>::Tensor::default());
    let tensors = Vec::from_iter((0..150).map(|value| cuda.tensor(&[value as f32], 1)));
    // Each has a list of its own length.
    let mut built_by = |used: std::ops::Range<usize>, times| {
        let before = cuda.driver_calls().unwrap().graphs;
        for index in std::iter::repeat_n(used, times).flatten() {
            cuda.padded(true, |b| (0..index + 3).for_each(|_| b.gather(&tensors[index], &rows, &mut out, false)));
            assert_eq!(values(&mut cuda, &out), [index as f32]);
        }
        cuda.driver_calls().unwrap().graphs - before
    };
    assert_eq!([built_by(0..150, 8), built_by(140..150, 110)], [128, 10]);
}

/// The uploads go to one place, so each must be made at its own point in the graph.
#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn passes_of_any_length_share_one_graph_with_the_uploads_within_them() {
    let mut cuda = cuda();
    let [mut x, mut sum] = <[<Cuda as Backend>::Tensor; 2]>::default();
    for rows in [3, 700, 1, 40, 40] {
        let order = indices(&mut cuda, &Vec::from_iter(0..rows as u32));
        for term in 1..5 {
            cuda.write(&vec![(term * rows) as f32; rows], 1, &mut x);
            cuda.gather(&x, &order, &mut sum, term > 1);
        }
        assert_eq!(values(&mut cuda, &sum), vec![10.0 * rows as f32; rows]);
    }
    let calls = cuda.driver_calls().unwrap();
    assert_eq!([calls.graphs, calls.replays, calls.waits], [1, 4, 5]);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn a_tensor_that_is_dropped_in_mid_step_is_not_overwritten_by_the_steps_tables() {
    let mut cuda = cuda();
    let (first, x, [mut out, mut other]) =
        (indices(&mut cuda, &[0]), cuda.tensor(&vec![7.0; 1 << 20], 1), Default::default());
    cuda.gather(&x, &first, &mut out, false);
    drop(x);
    cuda.write(&[9.0], 1, &mut other);
    assert_eq!(values(&mut cuda, &out), [7.0]);
}

/// More launches than are gathered at once, and more tables than there is room for.
#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn a_step_that_outgrows_its_graph_is_still_right() {
    let mut cuda = cuda();
    let (first, mut x, mut sum) = (indices(&mut cuda, &[0]), Default::default(), cuda.tensor(&[0.0], 1));
    for term in 0..2100 {
        cuda.write(&vec![term as f32; if (2090..2095).contains(&term) { 300_000 } else { 1 }], 1, &mut x);
        cuda.gather(&x, &first, &mut sum, true);
    }
    assert_eq!(values(&mut cuda, &sum), [2099.0 * 1050.0]);
}

/// It is packed in parallel, through more pinned memory than loading may hold.
#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn a_large_matrix_is_loaded_whole_and_waits_only_when_its_pinned_memory_is_full() {
    let (mut cuda, reference) = (cuda(), &mut Reference::of::<Cuda>());
    let (layer, tokens) = (weights(&mut Rng::with_seed(1), 1024, 1, 40_000, Activation::None), [0, 8191, 8192, 39_999]);
    fn rows<B: Backend>(b: &mut B, table: &B::Matrix, tokens: &[u32]) -> Vec<f32> {
        let (tokens, mut out) = (indices(b, tokens), B::Tensor::default());
        b.embed(table, &tokens, &mut out);
        values(b, &out)
    }
    let (own, twin) = (cuda.matrix(&layer, Precision::Int8), reference.matrix(&layer, Precision::Int8));
    assert_eq!(cuda.driver_calls().unwrap().waits, 1);
    assert_eq!(rows(&mut cuda, &own, &tokens), rows(reference, &twin, &tokens));
}
