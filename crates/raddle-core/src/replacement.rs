//! Files that take another's place only once they are whole.

use std::fs::{self, File};
use std::io;
use std::path::{self, Path, PathBuf};

use tempfile::NamedTempFile;

/// What a path will hold. Until [`Replacement::finish`], it keeps what it had.
pub struct Replacement {
    path: PathBuf,
    draft: NamedTempFile,
}

impl Replacement {
    /// Follows links, keeps an earlier file's permissions, and refuses a folder, a pipe or a device.
    pub fn new(path: &Path) -> io::Result<Self> {
        let earlier = match path.metadata() {
            Ok(metadata) if !metadata.is_file() => return Err(io::Error::other("it is no plain file")),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            found => found.ok(),
        };
        let mut path = path::absolute(path)?;
        while let Ok(target) = fs::read_link(&path) {
            path = path.with_file_name(target);
        }
        // A temporary file's own mode would keep other users out.
        let draft =
            tempfile::Builder::new().make_in(path.with_file_name(""), |name| File::create_new(name))?;
        earlier.map(|earlier| draft.as_file().set_permissions(earlier.permissions())).transpose()?;
        Ok(Self { path, draft })
    }

    /// Where the contents are written.
    pub fn file(&self) -> &File {
        self.draft.as_file()
    }

    /// Puts them on the disk, and in their place.
    pub fn finish(self) -> io::Result<()> {
        self.file().sync_all()?;
        Ok(self.draft.persist(self.path).map(drop)?)
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::os::unix::net::UnixListener;

    use super::*;

    fn replace(path: &Path, text: &str) -> io::Result<()> {
        let replacement = Replacement::new(path)?;
        replacement.file().write_all(text.as_bytes()).and_then(|()| replacement.finish())
    }

    #[test]
    fn a_link_stays_and_its_file_keeps_its_mode() {
        let folder = tempfile::tempdir().unwrap();
        let [link, real] = ["link", "real"].map(|name| folder.path().join(name));
        symlink("real", &link).unwrap();
        replace(&link, "first").unwrap();
        fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
        replace(&link, "second").unwrap();
        drop(Replacement::new(&link).unwrap());
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&real).unwrap(), "second");
        assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    }

    #[test]
    fn only_a_plain_file_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let [socket, circle] = ["socket", "circle"].map(|name| folder.path().join(name));
        let _listener = UnixListener::bind(&socket).unwrap();
        symlink("circle", &circle).unwrap();
        for path in [&socket, folder.path()] {
            assert_eq!(replace(path, "").unwrap_err().to_string(), "it is no plain file");
        }
        assert!(replace(&circle, "").is_err());
    }
}
