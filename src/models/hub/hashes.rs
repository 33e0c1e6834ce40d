//! The hashes by which the hub and the cache know a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

const SAMPLES: u64 = 1024;

/// Whether `text` is a SHA-1 or SHA-256 in hex, and so safe as a file name.
pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The hub gives a large file's SHA-256 and a small one's git object id. Some mirrors give a plain SHA-1.
pub fn has_hash(path: &Path, hash: &str) -> io::Result<bool> {
    if hash.len() == 64 {
        return Ok(sha256(path)?.eq_ignore_ascii_case(hash));
    }
    let git = Sha1::new_with_prefix(format!("blob {}\0", path.metadata()?.len()));
    Ok(digest(git, path)?.eq_ignore_ascii_case(hash) || digest(Sha1::new(), path)?.eq_ignore_ascii_case(hash))
}

pub fn sha256(path: &Path) -> io::Result<String> {
    digest(Sha256::new(), path)
}

fn digest(mut hasher: impl Digest, path: &Path) -> io::Result<String> {
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 16]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(crate::text::hex(&hasher.finalize()))
}

/// Takes in short pieces from all over a file, which costs the same for one of any size.
pub fn hash_samples(path: &Path, hasher: &mut Sha256) -> io::Result<()> {
    let mut file = File::open(path)?;
    let step = file.metadata()?.len() / SAMPLES;
    for sample in 0..SAMPLES {
        let mut bytes = [0; 256];
        file.seek(SeekFrom::Start(step * sample))?;
        let count = file.read(&mut bytes)?;
        hasher.update(&bytes[..count]);
    }
    Ok(())
}
