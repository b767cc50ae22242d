//! Pictures in and out of files.

use std::fs;
use std::io::{Cursor, Write};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use raddle_core::{Replacement, invalid};

use crate::{Error, Result};

/// An upright picture in 8-bit RGB.
#[derive(Clone, Debug)]
pub struct Picture(pub(crate) RgbImage);

/// Whether the scan of a JPEG has its end. The decoder would fill the rest of a cut one with grey.
fn has_end(jpeg: &[u8]) -> bool {
    let mut rest = &jpeg[2..];
    // The segments before it may hold a whole thumbnail.
    while let [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == [0xff, 0xd9])
}

fn decode(bytes: &[u8]) -> std::result::Result<RgbImage, Box<dyn std::error::Error>> {
    let format = image::guess_format(bytes)
        .ok()
        .filter(|format| format.reading_enabled())
        .ok_or("it is not JPEG, PNG or WebP")?;
    if format == ImageFormat::Jpeg && !has_end(bytes) {
        return Err("it is truncated".into());
    }
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(bytes), format), Limits::default());
    limits.max_alloc = Some(8 * Picture::MOST_PIXELS as u64);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if !(1..=Picture::MOST_PIXELS).contains(&(width as usize * height as usize)) {
        return Err(format!(
            "it has {width} x {height} pixels, and the limit is {} in all",
            Picture::MOST_PIXELS
        )
        .into());
    }
    // Viewers also show a picture whose EXIF they cannot read as it is.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

impl Picture {
    /// The most pixels that a file may have.
    pub const MOST_PIXELS: usize = 1 << 28;

    /// Reads a JPEG, PNG or WebP file. It is turned as its EXIF says, 16 bits become 8, and alpha is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let decoded = fs::read(&path).map_err(Into::into).and_then(|bytes| decode(&bytes));
        decoded.map(Self).map_err(|cause| Error::Picture {
            action: "read",
            path: path.as_ref().into(),
            cause: cause.to_string(),
        })
    }

    /// A picture from its rows of red, green and blue bytes.
    pub fn from_rgb(width: u32, height: u32, bytes: Vec<u8>) -> Result<Self> {
        let (length, wanted) = (bytes.len(), (width as usize * height as usize).saturating_mul(3));
        let picture = RgbImage::from_raw(width, height, bytes).filter(|_| length == wanted && length > 0);
        Ok(Self(picture.ok_or_else(|| invalid!("{length} bytes are no picture of {width} x {height}"))?))
    }

    /// Its width and its height.
    pub fn size(&self) -> (u32, u32) {
        self.0.dimensions()
    }

    /// Writes it in the format that the file's extension names.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let save = || -> std::result::Result<_, Box<dyn std::error::Error>> {
            let mut encoded = Cursor::new(Vec::new());
            self.0.write_to(&mut encoded, ImageFormat::from_path(path)?)?;
            let replacement = Replacement::new(path)?;
            replacement.file().write_all(encoded.get_ref())?;
            Ok(replacement.finish()?)
        };
        save().map_err(|cause| Error::Picture {
            action: "write",
            path: path.into(),
            cause: cause.to_string(),
        })
    }
}
