//! Finds where files were joined, as `cat` joins them. A decoder would stop there, or misread the rest, and report
//! nothing. MP3 needs no cutting, since each of its frames describes itself to the decoder.

use std::io::{self, BufReader, Read};

use file_format::FileFormat;

use super::Spool;
use super::id3::tag_length;

/// Where the next file begins, if there is one that needs a decoder of its own.
pub fn find(file: &Spool, kind: FileFormat) -> io::Result<Option<u64>> {
    match kind {
        FileFormat::WaveformAudio => next_wav(file),
        FileFormat::FreeLosslessAudioCodec => next_flac(file),
        FileFormat::AdvancedAudioCoding => next_aac(file),
        _ if is_ogg(kind) => next_ogg(file),
        _ => Ok(None),
    }
}

pub fn is_ogg(kind: FileFormat) -> bool {
    kind.name().starts_with("Ogg ")
}

fn next_wav(file: &Spool) -> io::Result<Option<u64>> {
    let end = file.bytes_at(4, 4)?.first_chunk().map_or(0, |&length| u64::from(u32::from_le_bytes(length))) + 8;
    let next = file.bytes_at(end, 12)?;
    Ok((next.starts_with(b"RIFF") && next.ends_with(b"WAVE")).then_some(end))
}

/// By its signature and the header of its first block, which is always 34 bytes long.
fn next_flac(file: &Spool) -> io::Result<Option<u64>> {
    const STEP: usize = 16 << 10;
    for start in (1..file.length()).step_by(STEP) {
        let bytes = file.bytes_at(start, STEP as u64 + 7)?;
        let is_file = |&at: &usize| matches!(bytes[at + 4..], [0 | 0x80, 0, 0, 34, ..]);
        if let Some(at) = memchr::memmem::find_iter(&bytes, b"fLaC").find(is_file) {
            return Ok(Some(start + at as u64));
        }
    }
    Ok(None)
}

/// The first ADTS frame with another profile, rate or number of channels.
fn next_aac(file: &Spool) -> io::Result<Option<u64>> {
    let (mut frames, mut header) = (BufReader::new(file.clone()), [0; 10]);
    let (mut position, mut first) = (0, None);
    while frames.read_exact(&mut header).is_ok() {
        let length = match header {
            [0xff, 0xf0..=0xff, a, b, c, d, ..] => {
                let format = (a & 0xfd, b & 0xc0);
                if *first.get_or_insert(format) != format {
                    return Ok(Some(position));
                }
                Some(u64::from(u32::from_be_bytes([0, b, c, d]) >> 5 & 0x1fff)).filter(|&length| length >= 7)
            }
            _ => tag_length(&header),
        };
        let Some(length) = length else { break };
        frames.seek_relative(length as i64 - header.len() as i64)?;
        position += length;
    }
    Ok(None)
}

/// The first link of a chain with another codec. ffmpeg reads across the other links.
fn next_ogg(file: &Spool) -> io::Result<Option<u64>> {
    const BEGINS_A_STREAM: u8 = 2;
    let (mut pages, mut header, mut lengths) = (BufReader::new(file.clone()), [0; 27], [0; 255]);
    let (mut position, mut first, mut is_past_headers) = (0, None, true);
    while pages.read_exact(&mut header).is_ok()
        && header.starts_with(b"OggS")
        && let lengths = &mut lengths[..header[26].into()]
        && pages.read_exact(lengths).is_ok()
    {
        let body = position + (header.len() + lengths.len()) as u64;
        let begins = header[5] & BEGINS_A_STREAM != 0;
        if begins && is_past_headers {
            let codec = file.bytes_at(body, 5)?;
            if *first.get_or_insert_with(|| codec.clone()) != codec {
                return Ok(Some(position));
            }
        }
        let length: u16 = lengths.iter().copied().map(u16::from).sum();
        pages.seek_relative(length.into())?;
        (position, is_past_headers) = (body + u64::from(length), !begins);
    }
    Ok(None)
}
