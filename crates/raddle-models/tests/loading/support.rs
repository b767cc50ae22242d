use std::fmt::{Debug, Display};
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

pub const LFS_POINTER: &str =
    "version https://git-lfs.github.com/spec/v1\noid sha256:5af571cb\nsize 269060552\n";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// The names and contents of the files directly in `folder`.
pub fn files_in(folder: &Path) -> impl Iterator<Item = (String, Vec<u8>)> + use<> {
    let entries = folder.read_dir().unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file());
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()))
}

pub fn folder_with(files: impl IntoIterator<Item = (impl AsRef<Path>, impl AsRef<[u8]>)>) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, contents) in files {
        fs::write(folder.path().join(name), contents).unwrap();
    }
    folder
}

/// Checks that `result` is an error of one line that has all of `parts`.
#[track_caller]
pub fn assert_says(result: Result<impl Debug, impl Display>, parts: &[&str]) {
    let message = result.map_err(|error| error.to_string()).expect_err(&format!("expected {parts:?}"));
    assert_eq!(message.lines().count(), 1, "{message}");
    for part in parts {
        assert!(message.contains(part), "no {part:?} in: {message}");
    }
}
