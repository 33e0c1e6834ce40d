//! Opus in both directions: the caller's packets with their losses concealed, and replies a frame at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use opus_pure::{Application, MAX_PACKET_BYTES, OpusDecoder, OpusEncoder};

use crate::media::{Encoding, MODEL_RATE};
use crate::protocol::{Codec, OutputFormat};

const RATE: u32 = 24_000;
pub const OUTPUT: OutputFormat = OutputFormat { codec: Codec::Pcm16, rate: Some(RATE) };
pub const BYTES_PER_MS: usize = 2 * RATE as usize / 1000;
pub const FRAME_MS: usize = 20;
/// RTP's clock for Opus, whatever the rate of the sound.
pub const TICKS_PER_MS: u64 = 48;
/// A frame of silence costs nothing to make, and keeps the caller's jitter buffer ready.
const SILENCE: [u8; 3] = [0xf8, 0xff, 0xfe];
/// The encoder looks ahead, so it runs for this many frames after a reply.
const TAIL_FRAMES: usize = 2;

/// At the models' rate. Concealment has faded to nothing after so many, so a longer gap is silence.
const CONCEALED_SAMPLES: usize = 6 * LOST_FRAME;
const LOST_FRAME: usize = FRAME_MS * MODEL_RATE as usize / 1000;
/// A gap in the timestamps is believed as far as the time since the last packet and this, and no further than the next.
const EARLINESS: Duration = Duration::from_millis(200);
const LONGEST_GAP: Duration = Duration::from_secs(2);

pub struct Decoder {
    opus: OpusDecoder,
    /// The timestamp that should come next, and when the last packet did.
    expected: Option<(u64, Instant)>,
}

impl Decoder {
    pub fn new() -> opus_pure::Result<Self> {
        Ok(Self { opus: OpusDecoder::new(MODEL_RATE as i32, 1)?, expected: None })
    }

    /// A packet's samples at the models' rate, after those of any that were lost before it. One that is damaged counts
    /// as lost.
    pub fn decode(&mut self, packet: &[u8], ticks: u64, now: Instant) -> Vec<f32> {
        let Ok(length) = opus_pure::packet::samples(packet, MODEL_RATE as i32) else { return Vec::new() };
        let ticks_per_sample = 1000 * TICKS_PER_MS / u64::from(MODEL_RATE);
        let missing = self.expected.map_or(0, |(due, last)| {
            let most =
                (now.saturating_duration_since(last) + EARLINESS).min(LONGEST_GAP).as_millis() as u64 * TICKS_PER_MS;
            (ticks.saturating_sub(due).min(most) / ticks_per_sample) as usize
        });
        self.expected = Some((ticks + length as u64 * ticks_per_sample, now));
        let mut samples = vec![0.0; missing + length];
        let (lost, own) = samples.split_at_mut(missing);
        let concealed = lost[..missing.min(CONCEALED_SAMPLES)].chunks_exact_mut(LOST_FRAME);
        for (frame, end) in concealed.zip((LOST_FRAME..).step_by(LOST_FRAME)) {
            // A packet may carry a rough copy of the frame before it.
            let decode = if end == missing { OpusDecoder::decode_fec } else { OpusDecoder::decode };
            decode(&mut self.opus, if end == missing { packet } else { &[] }, LOST_FRAME, frame).ok();
        }
        self.opus.decode(packet, length, own).ok();
        samples.iter_mut().for_each(|sample| *sample = if sample.is_finite() { sample.clamp(-1.0, 1.0) } else { 0.0 });
        samples
    }
}

pub struct Player {
    opus: OpusEncoder,
    /// In the format [`OUTPUT`].
    waiting: VecDeque<u8>,
    tail: usize,
}

impl Player {
    pub fn new() -> opus_pure::Result<Self> {
        let mut opus = OpusEncoder::new(RATE as i32, 1, Application::Voip)?;
        (opus.bitrate_bps, opus.complexity, opus.use_inband_fec, opus.packet_loss_perc) = (40_000, 5, true, 5);
        Ok(Self { opus, waiting: VecDeque::new(), tail: 0 })
    }

    pub fn push(&mut self, audio: &[u8]) {
        self.waiting.extend(audio);
    }

    pub fn clear(&mut self) {
        self.waiting = VecDeque::new();
    }

    pub fn waiting_ms(&self) -> usize {
        self.waiting.len() / BYTES_PER_MS
    }

    /// The next packet, and how many of the waiting bytes it holds.
    pub fn next_frame(&mut self) -> (Vec<u8>, usize) {
        let mut audio = Vec::from_iter(self.waiting.drain(..self.waiting.len().min(FRAME_MS * BYTES_PER_MS)));
        let played = audio.len();
        self.tail = if played > 0 { TAIL_FRAMES + 1 } else { self.tail.saturating_sub(1) };
        if self.tail == 0 {
            self.clear();
            return (SILENCE.into(), 0);
        }
        audio.resize(FRAME_MS * BYTES_PER_MS, 0);
        let (samples, mut packet) = (Encoding::Pcm16.samples(&audio), vec![0; MAX_PACKET_BYTES]);
        let length = self.opus.encode(&samples, samples.len(), &mut packet);
        (length.map_or(SILENCE.into(), |length| packet[..length].into()), played)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_packets_are_filled_in_and_no_packet_or_timestamp_can_make_much() {
        let (mut player, mut decoder, start) = (Player::new().unwrap(), Decoder::new().unwrap(), Instant::now());
        player.push(&Encoding::Pcm16.encode(&Vec::from_iter((0..RATE).map(|n| 0.3 * (n as f32 * 0.05).sin()))));
        let mut heard = Vec::new();
        for index in 0..50 {
            let (packet, now) = (player.next_frame().0, start + Duration::from_millis(20 * index));
            heard.extend(
                (![20, 30, 31].contains(&index))
                    .then(|| decoder.decode(&packet, 960 * index, now))
                    .into_iter()
                    .flatten(),
            );
        }
        let power = |frame: &[f32]| frame.iter().map(|sample| sample * sample).sum::<f32>() / frame.len() as f32;
        let faint = heard.chunks(LOST_FRAME).enumerate().filter(|(_, frame)| power(frame) < 0.005);
        // Concealment fades, so the second of two lost frames may be faint.
        assert!(heard.len() == 16_000 && faint.map(|(index, _)| index).all(|index| index == 31));

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let packet = Vec::from_iter((0..random.usize(..200)).map(|_| random.u8(..)));
            let samples = decoder.decode(&packet, random.u32(..).into(), start);
            assert!(samples.len() <= 3200 + 1920 && samples.iter().all(|sample| sample.abs() <= 1.0));
        }
    }
}
