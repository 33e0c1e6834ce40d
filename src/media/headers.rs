//! The few things about audio containers that the decoders get wrong, each of which would cut or lose a recording.

use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};

use super::Spool;

const TAG_HEADER_BYTES: usize = 10;
/// Two hours of a live stream's segments have about 3600. Later tags are passed over as damage is.
const MAX_TAGS: usize = 10_000;
const MAX_WAV_CHUNKS: usize = 1000;
const MAX_WAV_FORMAT_BYTES: u64 = 64 << 10;
/// Each costs a process.
const MAX_OGG_PARTS: usize = 16;

/// The length of the ID3v2 tag that these bytes begin, if they begin one.
fn tag_length(bytes: &[u8]) -> Option<u64> {
    let &[b'I', b'D', b'3', 2..=4, 0, flags, ref size @ ..] = bytes.first_chunk::<TAG_HEADER_BYTES>()? else {
        return None;
    };
    let body = size.iter().try_fold(0, |sum, &byte| (byte < 0x80).then_some(sum << 7 | u64::from(byte)))?;
    let has_footer = flags & 0x10 != 0;
    Some(body + TAG_HEADER_BYTES as u64 * (1 + u64::from(has_footer)))
}

pub fn after_tags(file: &Spool) -> io::Result<Spool> {
    let mut untagged = Untagged::new(file.clone());
    untagged.skip_tags().map(|start| file.slice(start..file.length()))
}

/// An MP3 or AAC stream without its ID3v2 tags. Joined files have them in the middle, where a cover's bytes would be
/// taken for frames.
pub struct Untagged {
    file: Spool,
    skipped: usize,
}

impl Untagged {
    pub fn new(file: Spool) -> Self {
        Self { file, skipped: 0 }
    }

    /// Gives the position after them.
    fn skip_tags(&mut self) -> io::Result<u64> {
        let mut position = self.file.stream_position()?;
        while self.skipped < MAX_TAGS
            && let Some(length) = tag_length(&self.file.bytes_at(position, TAG_HEADER_BYTES as u64)?)
        {
            (position, self.skipped) = (position + length, self.skipped + 1);
        }
        self.file.seek(SeekFrom::Start(position))
    }
}

impl Read for Untagged {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let start = self.skip_tags()?;
        let count = self.file.read(bytes)?;
        if self.skipped == MAX_TAGS || count == 0 {
            return Ok(count);
        }
        let next_tag =
            memchr::memmem::find_iter(&bytes[..count], b"ID3").find(|&at| tag_length(&bytes[at..count]).is_some());
        // The last few bytes may begin one.
        let kept = next_tag.unwrap_or(count.saturating_sub(TAG_HEADER_BYTES) + 1);
        self.file.seek(SeekFrom::Start(start + kept as u64)).map(|_| kept)
    }
}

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
    for _ in 0..MAX_WAV_CHUNKS {
        let header = file.bytes_at(position, 8)?;
        let Some((name, length)) = header.split_at_checked(4) else { break };
        let (start, length) = (position + 8, number(length));
        let next = start + length.next_multiple_of(2);
        match name {
            b"fmt " => format = file.bytes_at(position, (next - position).min(MAX_WAV_FORMAT_BYTES))?,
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

/// Cuts a chained Ogg file wherever its codec changes. ffmpeg stops there, and reports no failure.
pub fn split_ogg_by_codec(file: &Spool) -> io::Result<Vec<Spool>> {
    const BEGINS_A_STREAM: u8 = 2;
    let (mut pages, mut position) = (BufReader::new(file.clone()), 0);
    let (mut starts, mut codec, mut is_past_headers) = (vec![0], None, false);
    let (mut header, mut lengths) = ([0; 27], [0; 255]);
    while pages.read_exact(&mut header).is_ok()
        && header.starts_with(b"OggS")
        && let lengths = &mut lengths[..header[26].into()]
        && pages.read_exact(lengths).is_ok()
    {
        let (body, length) =
            (position + (header.len() + lengths.len()) as u64, lengths.iter().copied().map(u16::from).sum::<u16>());
        let begins = header[5] & BEGINS_A_STREAM != 0;
        if begins && (is_past_headers || codec.is_none()) {
            let own = file.bytes_at(body, 5)?;
            if codec.replace(own.clone()).is_some_and(|last| last != own) {
                starts.push(position);
            }
            if starts.len() > MAX_OGG_PARTS {
                return Err(io::Error::other(format!(
                    "a chained Ogg file may change its codec {} times",
                    MAX_OGG_PARTS - 1
                )));
            }
        }
        (is_past_headers, position) = (!begins, body + u64::from(length));
        pages.seek_relative(length.into())?;
    }
    starts.push(file.length());
    Ok(starts.windows(2).map(|part| file.slice(part[0]..part[1])).collect())
}
