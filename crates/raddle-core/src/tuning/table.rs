//! The text of a tuning table, and the file that holds the user's.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::{Replacement, Result, invalid};

const TITLE: &str = "raddle tuning table";
const VERSION: u32 = 1;

/// Configurations by operator, card and bucket. Each line is those four, with `|` between them.
#[derive(Debug, Default)]
pub(super) struct Table {
    entries: HashMap<String, String>,
    /// What could not be read, each with its cause.
    pub faults: Vec<String>,
}

/// Letter case and the width of spaces say nothing.
fn canonical(text: &str) -> String {
    let field = |field: &str| Vec::from_iter(field.split_whitespace()).join(" ");
    Vec::from_iter(text.to_lowercase().split('|').map(field)).join(" | ")
}

/// The key and the configuration of a line.
fn entry(line: &str) -> Option<(String, String)> {
    let line = canonical(line);
    let (key, config) = line.rsplit_once(" | ")?;
    (key.matches('|').count() == 2 && !config.is_empty()).then(|| (key.into(), config.into()))
}

/// The lines that say something, with their numbers.
fn content(text: &str) -> impl Iterator<Item = (&str, usize)> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
}

fn version(text: &str) -> Option<u32> {
    let (first, _) = content(text).next()?;
    canonical(first).strip_prefix(TITLE)?.trim().parse().ok()
}

fn newer(version: u32) -> String {
    format!("it has version {version}, and this Raddle reads version {VERSION}")
}

impl Table {
    pub fn parse(text: &str) -> Self {
        let mut table = Self::default();
        match version(text) {
            Some(VERSION) => {
                for (line, number) in content(text).skip(1) {
                    match entry(line) {
                        Some((key, config)) => drop(table.entries.insert(key, config)),
                        None => table
                            .faults
                            .push(format!("line {number} is not `operator | card | bucket | configuration`")),
                    }
                }
            }
            Some(other) => table.faults.push(newer(other)),
            None if content(text).next().is_none() => {}
            None => table.faults.push(format!("it does not start with `{TITLE} {VERSION}`")),
        }
        table
    }

    /// A missing file is an empty table.
    pub fn read(path: &Path) -> Self {
        match fs::read(path) {
            Ok(bytes) => Self::parse(&String::from_utf8_lossy(&bytes)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            Err(error) => Self { faults: vec![error.to_string()], ..Self::default() },
        }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.entries.get(&canonical(key)).map(String::as_str)
    }

    /// Puts one entry in the file at `path`, keeps all its other lines, and gives the table that results.
    pub fn update(path: &Path, key: &str, config: &str) -> Result<Self> {
        let update = || -> io::Result<Vec<u8>> {
            let folder = path.parent().unwrap_or(Path::new("."));
            fs::create_dir_all(folder)?;
            // The table itself is replaced, so a lock on it would not stop the next writer.
            let lock = File::create(path.with_extension("lock"))?;
            lock.lock()?;
            let old = usable_text(path)?;
            let replaced = |line: &[u8]| {
                entry(&String::from_utf8_lossy(line)).is_some_and(|(known, _)| known == canonical(key))
            };
            let lines = old.trim_ascii_end().split(|&byte| byte == b'\n');
            let mut text = Vec::from_iter(lines.filter(|line| !replaced(line))).join(&b'\n');
            write!(text, "\n{key} | {config}\n")?;
            let replacement = Replacement::new(path)?;
            replacement.file().write_all(&text)?;
            replacement.finish()?;
            Ok(text)
        };
        let text = update().map_err(|cause| invalid!("could not save to {}: {cause}", path.display()))?;
        Ok(Self::parse(&String::from_utf8_lossy(&text)))
    }
}

/// The file's text, or that of an empty table. A file that is no table is set aside, under a name of its own.
fn usable_text(path: &Path) -> io::Result<Vec<u8>> {
    let empty = format!("{TITLE} {VERSION}").into_bytes();
    let text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(empty),
        bytes => bytes?,
    };
    match version(&String::from_utf8_lossy(&text)) {
        Some(VERSION) => Ok(text),
        Some(other) => Err(io::Error::other(newer(other))),
        None => {
            let names = (1..).map(|number| path.with_extension(format!("damaged-{number}")));
            if let Some(aside) = names.into_iter().find(|name| !name.exists()) {
                fs::rename(path, &aside)?;
                tracing::warn!("{} is no tuning table, and is now {}", path.display(), aside.display());
            }
            Ok(empty)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = include_str!("../../../../tests/fixtures/tuning-1.txt");
    const KEY: &str = "matmul | sm_90a, 132 SMs | 512x512x512 plain, transposed weights";
    const CONFIG: &str = "hopper m=64 n=32 groups=1 teams=1 sharing=0 splits=1 stretches=1";

    #[test]
    fn version_1_opens_however_an_editor_saved_it() {
        let saved = [
            FIXTURE.to_owned(),
            format!("\u{feff}{}", FIXTURE.replace('\n', "\r\n\r\n")),
            format!("# mine\n{}", FIXTURE.to_uppercase().replace(' ', " \t")),
            FIXTURE.replace(" | ", "|").trim_end().to_owned(),
        ];
        for text in saved {
            let table = Table::parse(&text);
            assert_eq!((table.get(KEY), table.entries.len(), &table.faults[..]), (Some(CONFIG), 2, &[][..]));
        }
    }

    #[test]
    fn damage_is_named_and_costs_no_more_than_it_must() {
        let cut = Table::parse(&format!("{FIXTURE}linear | sm_9"));
        assert_eq!(cut.get(KEY), Some(CONFIG));
        assert!(cut.faults[0].starts_with("line 4 "), "{:?}", cut.faults);
        for (text, cause) in [("{}", "does not start with"), ("raddle tuning table 2\n", "version 2")] {
            let table = Table::parse(&format!("{text}\n{KEY} | {CONFIG}"));
            assert!(table.get(KEY).is_none() && table.faults[0].contains(cause), "{table:?}");
        }
    }

    #[test]
    fn saving_loses_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tuning.txt");
        for (number, damaged) in [(1, &b"\xff\xfe"[..]), (2, b"notes")] {
            fs::write(&path, damaged).unwrap();
            assert!(!Table::read(&path).faults.is_empty());
            assert_eq!(Table::update(&path, KEY, "tiled").unwrap().get(KEY), Some("tiled"));
            assert_eq!(fs::read(path.with_extension(format!("damaged-{number}"))).unwrap(), damaged);
        }

        fs::write(&path, format!("{FIXTURE}# mine\nhalf a li")).unwrap();
        Table::update(&path, KEY, "tiled").unwrap();
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.ends_with(&format!("# mine\nhalf a li\n{KEY} | tiled\n")) && !text.contains(CONFIG));

        let with_latin_1 = [FIXTURE.as_bytes(), b"# caf\xe9\n"].concat();
        fs::write(&path, &with_latin_1).unwrap();
        assert_eq!(Table::read(&path).get(KEY), Some(CONFIG));
        Table::update(&path, "op | card | bucket", "tiled").unwrap();
        assert!(fs::read(&path).unwrap().starts_with(&with_latin_1));

        fs::write(&path, "raddle tuning table 2").unwrap();
        assert!(Table::update(&path, KEY, "tiled").unwrap_err().to_string().contains("version 2"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "raddle tuning table 2");
    }

    #[test]
    fn writers_at_the_same_time_keep_each_other_s_entries() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("cache/tuning.txt");
        std::thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    for bucket in 0..10 {
                        Table::update(path, &format!("op | card {writer} | {bucket}"), "tiled").unwrap();
                    }
                });
            }
        });
        assert_eq!(Table::read(path).entries.len(), 40);
    }
}
