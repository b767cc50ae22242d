//! `raddle detect`

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use raddle_core::DeviceChoice;
use raddle_vision::{Detection, Detector, DetectorOptions, Picture};
use serde::Serialize;

use super::terminal::{is_closed_pipe, print_json, say};

#[derive(Args)]
pub struct Arguments {
    /// A GTR checkpoint: a file, or on the Hub OWNER/NAME or OWNER/NAME/FILE
    model: String,
    /// JPEG, PNG or WebP files, or folders of them
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    /// Keep what scores above this, from 0 to 1
    #[arg(long, default_value_t = 0.25, value_name = "SCORE")]
    threshold: f32,
    /// Save each picture here, with its labelled boxes
    #[arg(long, value_name = "DIR")]
    draw: Option<PathBuf>,
    /// The side of the square that the model sees, a multiple of 32
    #[arg(long, default_value_t = 640, value_name = "PIXELS")]
    size: usize,
    /// auto, cpu, cuda, cuda:N or sim
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Print a JSON object on a line for each picture
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    image: &'a str,
    width: u32,
    height: u32,
    detections: &'a [Detection],
}

fn is_picture(path: &Path) -> bool {
    path.extension()
        .is_some_and(|own| ["jpg", "jpeg", "png", "webp"].iter().any(|known| own.eq_ignore_ascii_case(known)))
}

/// A file itself, or a folder's pictures by name. Hidden files there, such as macOS leaves, are none.
fn pictures(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let listed = path
        .read_dir()
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
    let mut files = listed.map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?;
    files.retain(|file| {
        is_picture(file)
            && !file.is_dir()
            && file.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    });
    files.sort();
    ensure!(!files.is_empty(), "{} has no JPEG, PNG or WebP files", path.display());
    Ok(files)
}

/// The picture's own name, with a number if another had that.
fn unused_name(picture: &Path, used: &mut HashSet<OsString>) -> OsString {
    let extension = picture.extension().filter(|_| is_picture(picture)).unwrap_or("png".as_ref());
    let mut names = (1..).map(|number| {
        let mut name = picture.file_stem().unwrap_or_default().to_owned();
        name.push(if number == 1 { ".".into() } else { format!("-{number}.") });
        name.push(extension);
        name
    });
    names.find(|name| used.insert(name.to_ascii_lowercase())).unwrap_or_default()
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        ensure!(
            (0.0..=1.0).contains(&self.threshold),
            "`--threshold` is {}, but must be from 0 to 1",
            self.threshold
        );
        let mut failures = 0;
        let mut report = |error: anyhow::Error| {
            failures += 1;
            let _ = writeln!(io::stderr(), "error: {error}");
        };
        let files = self
            .images
            .iter()
            .filter_map(|path| pictures(path).map_err(&mut report).ok())
            .collect::<Vec<_>>()
            .concat();
        if let Some(folder) = &self.draw {
            let target = fs::create_dir_all(folder).and_then(|()| folder.canonicalize());
            let target = target.map_err(|cause| anyhow!("cannot make {}: {cause}", folder.display()))?;
            let is_there =
                |file: &PathBuf| file.canonicalize().is_ok_and(|file| file.parent() == Some(&target));
            ensure!(
                !files.iter().any(is_there),
                "`--draw` would overwrite the pictures in {}; choose another folder",
                folder.display()
            );
        }
        let mut options = DetectorOptions::default();
        (options.device, options.size) = (self.device, self.size);
        let (mut detector, mut used) = (Detector::load_with(&self.model, options)?, HashSet::new());

        for file in &files {
            let Ok(mut picture) = Picture::open(file).map_err(|error| report(error.into())) else { continue };
            let detections = detector
                .detect(&picture, self.threshold)
                .map_err(|error| anyhow!("{}: {error}", file.display()))?;
            let (width, height) = picture.size();
            match self.print(&Line { image: &file.to_string_lossy(), width, height, detections: &detections })
            {
                // The pictures are still wanted.
                Err(error) if self.draw.is_some() && is_closed_pipe(&error) => {}
                printed => printed?,
            }
            if let Some(folder) = &self.draw {
                picture.draw(&detections);
                picture
                    .save(folder.join(unused_name(file, &mut used)))
                    .unwrap_or_else(|error| report(error.into()));
            }
        }
        ensure!(failures == 0, "{failures} of the pictures or folders failed");
        Ok(())
    }

    fn print(&self, line: &Line<'_>) -> Result<()> {
        if self.json {
            return print_json(line);
        }
        say!("{}: {} found", line.image, line.detections.len())?;
        for Detection { label, score, corners: [left, top, right, bottom], .. } in line.detections {
            say!(
                "  {score:.2}  {left:5.0} {top:5.0} {right:5.0} {bottom:5.0}  {}",
                label.replace(char::is_control, " ")
            )?;
        }
        Ok(())
    }
}
