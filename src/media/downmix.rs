//! Mixes channels to mono. A miswired cable or a "wide" effect inverts one channel, and a plain mean would be silence.

/// A channel is inverted when its correlation with the first is below minus this, and restored when it is positive.
const OPPOSED: f32 = 0.5;
/// The correlation is taken over about this many samples of a channel.
const MEMORY: f32 = 32_768.0;

#[derive(Default)]
pub struct Downmix {
    channels: Vec<Channel>,
}

#[derive(Clone, Default)]
struct Channel {
    energy: f32,
    /// The sum of its products with the first channel.
    agreement: f32,
    is_inverted: bool,
}

impl Downmix {
    pub fn mix(&mut self, interleaved: &[f32], count: usize) -> Vec<f32> {
        if count <= 1 {
            return interleaved.into();
        }
        self.channels.resize(count, Channel::default());
        let frames = interleaved.chunks_exact(count);
        let kept = (-(frames.len() as f32) / MEMORY).exp();
        let mut first_energy = None;
        for (index, channel) in self.channels.iter_mut().enumerate() {
            let with = |other: usize| frames.clone().map(|frame| frame[index] * frame[other]).sum::<f32>();
            channel.energy = kept * channel.energy + with(index);
            channel.agreement = kept * channel.agreement + with(0);
            let scale = (*first_energy.get_or_insert(channel.energy) * channel.energy).sqrt();
            channel.is_inverted = channel.agreement < if channel.is_inverted { 0.0 } else { -OPPOSED * scale };
        }
        let signed = |(sample, channel): (&f32, &Channel)| if channel.is_inverted { -sample } else { *sample };
        frames.map(|frame| frame.iter().zip(&self.channels).map(signed).sum::<f32>() / count as f32).collect()
    }
}
