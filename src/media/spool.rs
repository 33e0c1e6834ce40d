//! A client's file while it is worked on: in memory if it is small, and otherwise in a temporary file with no name.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use symphonia::core::io::MediaSource;
use tempfile::SpooledTempFile;

/// A clone reads the same bytes, from a position of its own.
#[derive(Clone)]
pub struct Spool {
    file: Arc<Mutex<SpooledTempFile>>,
    length: u64,
    position: u64,
}

impl Spool {
    pub fn new(most_in_memory: usize) -> Self {
        Self { file: Mutex::new(SpooledTempFile::new(most_in_memory)).into(), length: 0, position: 0 }
    }

    pub fn append(mut self, bytes: &[u8]) -> io::Result<Self> {
        self.at(self.length)?.write_all(bytes)?;
        self.length += bytes.len() as u64;
        Ok(self)
    }

    fn at(&self, position: u64) -> io::Result<MutexGuard<'_, SpooledTempFile>> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(position)).map(|_| file)
    }
}

impl Read for Spool {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.at(self.position.min(self.length))?.read(bytes)?;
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
