//! Cuts a stream of samples into units. A unit is reserved while it is on offer, so that a refusal loses nothing.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reservation(u64);

/// A unit's samples, padded to its full size.
#[derive(Debug, PartialEq)]
pub struct Payload {
    /// Where the samples before the padding stand in the stream.
    pub span: Range<u64>,
    pub samples: Vec<f32>,
}

#[derive(Default)]
pub struct Packetizer {
    buffer: VecDeque<f32>,
    /// How many samples have been appended in all.
    end: u64,
    /// Oldest first, and unpadded.
    reserved: Vec<(Reservation, Vec<f32>)>,
    reservations: u64,
}

impl Packetizer {
    pub fn append(&mut self, samples: &[f32]) {
        self.buffer.extend(samples);
        self.end += samples.len() as u64;
    }

    /// What is buffered and not reserved.
    pub fn pending(&self) -> Range<u64> {
        self.end - self.buffer.len() as u64..self.end
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    pub fn holds(&self, samples: usize) -> bool {
        self.buffer.len() >= samples
    }

    /// Reserves the oldest `unit` samples, or all if there are fewer.
    pub fn reserve(&mut self, unit: usize) -> (Reservation, Payload) {
        let payload = self.take(unit);
        self.reservations += 1;
        let unpadded = payload.samples[..(payload.span.end - payload.span.start) as usize].to_vec();
        self.reserved.push((Reservation(self.reservations), unpadded));
        (Reservation(self.reservations), payload)
    }

    fn take(&mut self, unit: usize) -> Payload {
        let (start, count) = (self.pending().start, unit.min(self.buffer.len()));
        let mut samples: Vec<f32> = self.buffer.drain(..count).collect();
        samples.resize(unit, 0.0);
        // One huge packet must not set the session's size for good.
        if self.buffer.len() < unit {
            self.buffer.shrink_to(16_384);
        }
        Payload { span: start..start + count as u64, samples }
    }

    /// Its samples are gone for good. In any order, and harmless for one that has ended.
    pub fn commit(&mut self, reservation: Reservation) {
        self.reserved.retain(|(other, _)| *other != reservation);
    }

    /// Returns its samples and those of every later reservation to the front of the buffer, oldest first.
    pub fn roll_back(&mut self, reservation: Reservation) {
        let Some(first) = self.reserved.iter().position(|(other, _)| *other == reservation) else { return };
        for (_, samples) in self.reserved.drain(first..).rev() {
            samples.into_iter().rev().for_each(|sample| self.buffer.push_front(sample));
        }
    }

    /// Drops what is buffered, and ends every reservation.
    pub fn clear(&mut self) {
        self.buffer = VecDeque::new();
        self.reserved.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting(to: u8) -> Packetizer {
        let mut packetizer = Packetizer::default();
        packetizer.append(&(1..=to).map(f32::from).collect::<Vec<_>>());
        packetizer
    }

    #[test]
    fn a_rollback_returns_later_reservations_in_order_and_without_padding() {
        let mut packetizer = counting(7);
        let [first, second, third, last] = [(); 4].map(|()| packetizer.reserve(2));
        assert_eq!(last.1, Payload { span: 6..7, samples: vec![7.0, 0.0] });
        packetizer.append(&[8.0]);
        packetizer.commit(third.0);
        packetizer.roll_back(second.0);
        packetizer.roll_back(last.0);
        packetizer.roll_back(third.0);
        assert_eq!(packetizer.buffer, [3.0, 4.0, 7.0, 8.0]);
        packetizer.roll_back(first.0);
        assert_eq!(packetizer.buffer, [1.0, 2.0, 3.0, 4.0, 7.0, 8.0]);
    }

    #[test]
    fn nothing_returns_after_a_clear() {
        let mut packetizer = counting(3);
        let (reservation, _) = packetizer.reserve(2);
        packetizer.clear();
        packetizer.roll_back(reservation);
        assert_eq!(packetizer.pending(), 3..3);
    }
}
