//! Sample formats on the wire: little-endian PCM and ITU-T G.711.

use super::MediaError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Pcm16,
    F32,
    Ulaw,
    Alaw,
}

impl Encoding {
    pub fn sample_bytes(self) -> usize {
        match self {
            Self::Pcm16 => 2,
            Self::F32 => 4,
            Self::Ulaw | Self::Alaw => 1,
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Result<Vec<f32>, MediaError> {
        self.check(bytes).map(|()| self.samples(bytes))
    }

    /// Refuses a partial sample and a non-finite one. It is many times quicker than decoding.
    pub fn check(self, bytes: &[u8]) -> Result<(), MediaError> {
        let sample_bytes = self.sample_bytes();
        if !bytes.len().is_multiple_of(sample_bytes) {
            return Err(MediaError::PartialSample { bytes: bytes.len(), sample_bytes });
        }
        // A pass that never stops early can use vector instructions.
        if self == Self::F32 && !floats(bytes).fold(true, |all, sample| all & sample.is_finite()) {
            return Err(MediaError::NonFinite { index: floats(bytes).take_while(|sample| sample.is_finite()).count() });
        }
        Ok(())
    }

    /// Decodes bytes that have been checked. Floats past full scale are clipped, so that no later stage can overflow.
    pub fn samples(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Pcm16 => bytes.as_chunks().0.iter().map(|&pair| to_float(i16::from_le_bytes(pair))).collect(),
            Self::Ulaw => bytes.iter().map(|&code| to_float(expand_ulaw(code))).collect(),
            Self::Alaw => bytes.iter().map(|&code| to_float(expand_alaw(code))).collect(),
            Self::F32 => floats(bytes).map(|sample| sample.clamp(-1.0, 1.0)).collect(),
        }
    }

    pub fn encode(self, samples: &[f32]) -> Vec<u8> {
        let samples = samples.iter().copied();
        match self {
            Self::Pcm16 => samples.flat_map(|sample| to_pcm(sample).to_le_bytes()).collect(),
            Self::F32 => samples.flat_map(f32::to_le_bytes).collect(),
            Self::Ulaw => samples.map(|sample| compress_ulaw(to_pcm(sample))).collect(),
            Self::Alaw => samples.map(|sample| compress_alaw(to_pcm(sample))).collect(),
        }
    }
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&quad| f32::from_le_bytes(quad))
}

fn to_float(sample: i16) -> f32 {
    f32::from(sample) / 32768.0
}

pub(super) fn to_pcm(sample: f32) -> i16 {
    // The cast saturates.
    (sample * 32768.0).round() as i16
}

// A G.711 code is a tiny float: a sign, three bits of exponent and four of mantissa, with some bits inverted.

/// Added to a µ-law magnitude so that every segment starts at a power of two.
const ULAW_BIAS: u16 = 0x84;
const ALAW_INVERTED: u8 = 0x55;

fn compress_ulaw(sample: i16) -> u8 {
    let biased = (sample.unsigned_abs() + ULAW_BIAS).min(0x7fff);
    let exponent = biased.ilog2() - 7;
    let mantissa = (biased >> (exponent + 3)) as u8 & 0xf;
    !(u8::from(sample < 0) << 7 | (exponent as u8) << 4 | mantissa)
}

fn expand_ulaw(code: u8) -> i16 {
    let code = !code;
    let biased = (u16::from(code & 0xf) * 8 + ULAW_BIAS) << (code >> 4 & 7);
    let magnitude = (biased - ULAW_BIAS) as i16;
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

fn compress_alaw(sample: i16) -> u8 {
    let magnitude = if sample < 0 { !sample } else { sample } as u16;
    let exponent = magnitude.max(0x80).ilog2() - 7;
    let mantissa = (magnitude >> (exponent.max(1) + 3)) as u8 & 0xf;
    (u8::from(sample >= 0) << 7 | (exponent as u8) << 4 | mantissa) ^ ALAW_INVERTED
}

fn expand_alaw(code: u8) -> i16 {
    let code = code ^ ALAW_INVERTED;
    let middle = i16::from(code & 0xf) * 16 + 8;
    let magnitude = match code >> 4 & 7 {
        0 => middle,
        exponent => (middle + 0x100) << (exponent - 1),
    };
    if code & 0x80 == 0 { -magnitude } else { magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn g711_has_the_standard_code_points() {
        assert_eq!([0x00, 0x80, 0xff, 0xef, 0x4a].map(expand_ulaw), [-32124, 32124, 0, 132, -1244]);
        assert_eq!([0x2a, 0xaa, 0xd5, 0x55, 0x00].map(expand_alaw), [-32256, 32256, 8, -8, -5504]);
        assert_eq!(Encoding::Ulaw.encode(&[0.0, 2.0, -2.0]), [0xff, 0x80, 0x00]);
        assert_eq!(Encoding::Alaw.encode(&[0.0, 2.0, -2.0]), [0xd5, 0xaa, 0x2a]);
    }

    #[test]
    fn every_sample_survives_within_its_step() {
        for sample in i16::MIN..=i16::MAX {
            let step = i32::from(sample).abs() / 30 + 9;
            for back in [expand_ulaw(compress_ulaw(sample)), expand_alaw(compress_alaw(sample))] {
                assert!((i32::from(back) - i32::from(sample)).abs() <= step, "{sample} came back as {back}");
            }
            assert_eq!(to_pcm(to_float(sample)), sample);
        }
    }

    #[test]
    fn broken_samples_are_refused() {
        assert!(matches!(Encoding::Pcm16.decode(&[0; 3]), Err(MediaError::PartialSample { bytes: 3, .. })));
        let bytes = Encoding::F32.encode(&[0.5, f32::NAN]);
        assert!(matches!(Encoding::F32.decode(&bytes), Err(MediaError::NonFinite { index: 1 })));
        assert_eq!(Encoding::F32.decode(&Encoding::F32.encode(&[0.25, -1e30])).unwrap(), [0.25, -1.0]);
    }
}
