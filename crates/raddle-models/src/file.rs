//! Opening a model's files, which often arrive incomplete.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::path::Path;

use crate::error::{ModelError, Result};

const LFS_POINTER_START: &[u8] = b"version https://git-lfs";

/// Whether `path` exists. A link whose target is gone counts: that model is damaged, not without the file.
pub(crate) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Opens a file that exists, is not empty and is not a Git LFS pointer.
pub(crate) fn open(path: &Path) -> Result<File> {
    let mut file = File::open(path).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => ModelError::MissingFile { path: path.to_owned() },
        _ => ModelError::io(path)(cause),
    })?;
    let mut start = Vec::new();
    (&file).take(LFS_POINTER_START.len() as u64).read_to_end(&mut start).map_err(ModelError::io(path))?;
    file.rewind().map_err(ModelError::io(path))?;
    match start.as_slice() {
        [] => Err(ModelError::Damaged { path: path.to_owned(), problem: "is empty".to_owned() }),
        LFS_POINTER_START => Err(ModelError::LfsPointer { path: path.to_owned() }),
        _ => Ok(file),
    }
}
