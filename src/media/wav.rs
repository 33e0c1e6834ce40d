//! The WAV headers that the built-in decoder does not take: RF64's, and those with wrong lengths.

use std::io::{self, Cursor, Read};

use super::Spool;

const MAX_CHUNKS: usize = 1000;
const MAX_FORMAT_BYTES: u64 = 64 << 10;

/// A WAV or RF64 file as a plain stream of its format and its samples, or `None` if it is neither. A recorder that wrote
/// to a pipe, or was stopped, leaves lengths that are zero or too large.
pub fn plain_wav(file: &Spool) -> io::Result<Option<impl Read + Send + Sync + use<>>> {
    const UNKNOWN: u32 = u32::MAX;
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    let head = file.bytes_at(0, 12)?;
    if !matches!(head.get(..4), Some(b"RIFF" | b"RF64" | b"BW64")) || head.get(8..) != Some(b"WAVE") {
        return Ok(None);
    }
    let (mut position, mut format, mut long_length) = (12, Vec::new(), None);
    for _ in 0..MAX_CHUNKS {
        let header = file.bytes_at(position, 8)?;
        let Some((name, length)) = header.split_at_checked(4) else { break };
        let (start, length) = (position + 8, number(length));
        let next = start + length.next_multiple_of(2);
        match name {
            b"fmt " => format = file.bytes_at(position, (next - position).min(MAX_FORMAT_BYTES))?,
            b"ds64" => long_length = Some(number(&file.bytes_at(start + 8, 8)?)),
            b"data" => {
                let is_finished = 8 + number(&head[4..8]) == file.length();
                let length = long_length.or((length != u64::from(UNKNOWN)).then_some(length));
                let end = length
                    .filter(|&length| length > 0 || is_finished)
                    .map_or(u64::MAX, |own| start.saturating_add(own));
                let unknown = UNKNOWN.to_le_bytes();
                let header = [b"RIFF", &unknown, b"WAVE", &format[..], b"data", &unknown].concat();
                return Ok(Some(Cursor::new(header).chain(file.slice(start..end))));
            }
            _ => {}
        }
        position = next;
    }
    Err(io::Error::new(io::ErrorKind::InvalidData, "the WAV file has no data chunk"))
}
