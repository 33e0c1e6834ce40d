//! A file while it is worked on: in memory if it is small, and otherwise in a temporary file with no name.

use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use symphonia::core::io::MediaSource;
use tempfile::SpooledTempFile;

trait Storage: Read + Write + Seek + Send {}

impl<T: Read + Write + Seek + Send> Storage for T {}

/// A clone reads the same bytes, from a position of its own.
#[derive(Clone)]
pub struct Spool {
    storage: Arc<Mutex<dyn Storage>>,
    /// Where its bytes begin in the storage.
    start: u64,
    length: u64,
    position: u64,
}

impl Spool {
    pub fn new(most_in_memory: usize) -> Self {
        Self { storage: Arc::new(Mutex::new(SpooledTempFile::new(most_in_memory))), start: 0, length: 0, position: 0 }
    }

    pub fn append(mut self, bytes: &[u8]) -> io::Result<Self> {
        self.at(self.length)?.write_all(bytes)?;
        self.length += bytes.len() as u64;
        Ok(self)
    }

    pub(super) fn length(&self) -> u64 {
        self.length
    }

    /// As much of the range as there is.
    pub(super) fn slice(&self, range: Range<u64>) -> Self {
        let (start, end) = (range.start.min(self.length), range.end.min(self.length));
        Self {
            storage: self.storage.clone(),
            start: self.start + start,
            length: end.saturating_sub(start),
            position: 0,
        }
    }

    /// Fewer than `count` at the end.
    pub(super) fn bytes_at(&self, position: u64, count: u64) -> io::Result<Vec<u8>> {
        let mut part = self.slice(position..position.saturating_add(count));
        let mut bytes = vec![0; part.length as usize];
        part.read_exact(&mut bytes).map(|()| bytes)
    }

    fn at(&self, position: u64) -> io::Result<MutexGuard<'_, dyn Storage + 'static>> {
        let mut storage = self.storage.lock().unwrap_or_else(PoisonError::into_inner);
        storage.seek(SeekFrom::Start(self.start + position)).map(|_| storage)
    }
}

impl From<Vec<u8>> for Spool {
    fn from(bytes: Vec<u8>) -> Self {
        Self { start: 0, length: bytes.len() as u64, position: 0, storage: Arc::new(Mutex::new(Cursor::new(bytes))) }
    }
}

impl Read for Spool {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let position = self.position.min(self.length);
        let count = Read::take(&mut *self.at(position)?, self.length - position).read(bytes)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Spool {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

impl MediaSource for Spool {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.length)
    }
}
