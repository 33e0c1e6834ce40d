//! Packed weights on disk. Whatever is missing, stale or damaged is packed again, so the folder can be deleted at any time.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::hub::hash_samples;
use crate::compute::Backend;

/// One checkpoint's matrices, a file for each.
pub struct WeightCache {
    folder: PathBuf,
    /// Stands for the files that they were packed from, and for the program that did it.
    stamp: [u8; 32],
    is_writable: Cell<bool>,
}

impl WeightCache {
    /// The first of `sources` names the folder, so a checkpoint that changes takes no more room.
    pub fn new(root: &Path, sources: &[PathBuf]) -> io::Result<Self> {
        let mut stamp = Sha256::new_with_prefix(env!("CARGO_PKG_VERSION"));
        for source in sources {
            let facts = fs::metadata(source)?;
            stamp.update(format!("{:?} {} {:?}", fs::canonicalize(source)?, facts.len(), facts.modified()?));
            // Images that are built reproducibly give every file the same time.
            hash_samples(source, &mut stamp)?;
        }
        remove_partial_files(root);
        let name = Sha256::digest(std::path::absolute(&sources[0])?.as_os_str().as_encoded_bytes());
        let name = crate::text::hex(&name[..8]);
        Ok(Self { folder: root.join(name), stamp: stamp.finalize().into(), is_writable: Cell::new(true) })
    }

    pub fn take<B: Backend>(&self, b: &mut B, name: &str) -> Option<B::Matrix> {
        let mut file = BufReader::new(File::open(self.folder.join(b.packing()?).join(name)).ok()?);
        let mut stamp = [0; 32];
        file.read_exact(&mut stamp).ok().filter(|()| stamp == self.stamp)?;
        b.restore(&mut file).ok()
    }

    pub fn put<B: Backend>(&self, b: &B, name: &str, matrix: &B::Matrix) {
        let Some(folder) = b.packing().filter(|_| self.is_writable.get()).map(|packing| self.folder.join(packing))
        else {
            return;
        };
        // Written in place: `take` refuses a file that is not whole, so a kill leaves nothing to clear away. It is a
        // new file, since another server may be writing the old one.
        let path = folder.join(name);
        let write = || {
            fs::create_dir_all(&folder)?;
            fs::remove_file(&path).ok();
            let mut file = match File::create_new(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
                file => BufWriter::new(file?),
            };
            file.write_all(&self.stamp)?;
            b.save(matrix, &mut file)?;
            file.flush()
        };
        if let Err(cause) = write() {
            fs::remove_file(&path).ok();
            self.is_writable.set(false);
            tracing::warn!(
                "cannot keep packed weights in {}, so the next start will be no quicker: {cause}",
                folder.display()
            );
        }
    }
}

/// Earlier versions left these when they were killed while packing.
fn remove_partial_files(root: &Path) {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    // The root may be a folder that the user keeps other things in.
    let is_ours = |folder: &PathBuf| {
        let name = folder.file_name().unwrap_or_default().as_encoded_bytes();
        name.len() == 16 && name.iter().all(u8::is_ascii_hexdigit)
    };
    for file in entries(root.into()).filter(is_ours).flat_map(entries).flat_map(entries) {
        if file.extension().is_some_and(|extension| extension == "partial") {
            fs::remove_file(file).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::twins::{random_tensor, values, weights};
    use crate::compute::{Activation, Merge, Precision};
    use crate::models::parity::cpu;

    #[test]
    fn a_matrix_comes_back_exactly_unless_it_is_stale_or_damaged() {
        let (root, b, rng) = (tempfile::tempdir().unwrap(), &mut cpu(), &mut fastrand::Rng::with_seed(1));
        let sources = [root.path().join("weights")];
        fs::write(&sources[0], "old").unwrap();
        let weight_cache = WeightCache::new(root.path(), &sources).unwrap();
        let matrix = b.matrix(&weights(rng, 100, 1, 40, Activation::SwiGlu), Precision::Int8);
        assert!(weight_cache.take(b, "m").is_none());
        weight_cache.put(b, "m", &matrix);

        let (x, restored) = (random_tensor(b, rng, 3, 100), weight_cache.take(b, "m").unwrap());
        let [expected, found] = [matrix, restored].map(|matrix| {
            let mut out = Default::default();
            b.linear(&x, &matrix, &mut out, Merge::SET);
            values(b, &out)
        });
        assert_eq!(found, expected);

        fs::write(&sources[0], "newer").unwrap();
        assert!(WeightCache::new(root.path(), &sources).unwrap().take(b, "m").is_none());
        let path = weight_cache.folder.join(b.packing().unwrap()).join("m");
        let whole = fs::read(&path).unwrap();
        for at in [0, 35, 60, whole.len() / 2, whole.len() - 1] {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x40;
            for damaged in [&flipped, &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert!(weight_cache.take(b, "m").is_none(), "{at}");
            }
        }
    }
}
