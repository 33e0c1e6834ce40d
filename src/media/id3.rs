//! Passes over ID3v2 tags, which hold titles and covers.

use std::io::{self, Read, Seek, SeekFrom};

use super::Spool;

const TAG_HEADER_BYTES: usize = 10;
/// Two hours of a live stream's segments have about 3600. Later tags are passed over as damage is.
const MAX_TAGS: usize = 10_000;

/// The length of the ID3v2 tag that these bytes begin, if they begin one.
pub fn tag_length(bytes: &[u8]) -> Option<u64> {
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
