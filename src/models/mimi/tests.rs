//! The published weights against transformers' codes and sound. Moshi's tests have Kyutai's names, on a tiny model.

use super::*;
use crate::models::duplex_checks::{assert_near, list, speech};
use crate::models::hub::Checkpoint;
use crate::models::parity::{cpu, floats};

#[test]
#[ignore = "downloads 385 MB; tests/run native-duplex does"]
fn the_published_mimi_gives_the_codes_and_the_sound_of_transformers() {
    let (b, recording) = (&mut cpu(), speech(0, 13 * FRAME));
    let tensors = Tensors::of_file(&Checkpoint::open("kyutai/mimi").unwrap(), "model.safetensors").unwrap();
    let expected: Vec<u32> = list("moshi/reference.json", "published");
    let [exact, usual] = [Precision::F32, Precision::Int8].map(|precision| {
        let codec = Mimi::new(b, &Config::default(), &tensors, (8, true), precision).unwrap();
        let mut results = codec.round_trip(b, &[&speech(5000, 13 * FRAME), &recording], || {});
        assert!(results[1] == codec.round_trip(b, &[&recording], || {})[0]);
        results.remove(1)
    });
    assert_eq!(exact.0, expected);
    let sound = Vec::from_iter(exact.1.iter().step_by(7).copied());
    assert_near("the sound", &sound, &floats("moshi/reference.safetensors", "published.sound"), 1e-3);
    // By default it works in 16-bit integers, whose rounding can tip a near tie between two vectors.
    assert!(usual.0.iter().zip(&expected).filter(|(found, expected)| found != expected).count() <= 2);
    assert_near("in 16 bits", &usual.1[..10 * FRAME], &exact.1[..10 * FRAME], 1e-2);
}
