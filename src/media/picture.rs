//! JPEG and PNG files. A picture stays compressed until its pixels are wanted.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::Cursor;
use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation::{self, Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbaImage};

use super::{Framing, Pixels};

/// Room for a frame of 8K video, or a photo of 24 megapixels.
const MAX_PIXELS: u64 = 36_000_000;
/// The scaler's tables grow with a side, whatever the area.
const MAX_SIDE: u32 = 16_384;
const THUMBNAIL_SIDE: u32 = 64;
/// In a thumbnail, a camera's grain and flicker stay within this many levels.
const NOISE: u8 = 12;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PictureError {
    #[error("the image is neither a JPEG nor a PNG")]
    Format,
    #[error("the image is cut short")]
    Truncated,
    #[error("the image is {0} by {1} pixels; it may have {2} in all, and {MAX_SIDE} on a side")]
    TooLarge(u32, u32, u64),
    #[error("the image is damaged: {0}")]
    Damaged(String),
}

/// Width and height.
type Size = (u32, u32);

/// A file that is whole, and small enough to decode.
#[derive(Clone)]
pub struct Picture {
    file: Arc<[u8]>,
    format: ImageFormat,
    size: Size,
    /// Keyed afresh by each process, so that nobody can make two files collide.
    hash: u64,
}

impl PartialEq for Picture {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Picture({:?}, {} bytes)", self.format, self.file.len())
    }
}

impl Picture {
    /// Reads only the file's framing, so it is quick and allocates no pixels.
    pub fn open(file: Vec<u8>) -> Result<Self, PictureError> {
        let (format, size) = if file.starts_with(b"\xff\xd8\xff") {
            (ImageFormat::Jpeg, walk_jpeg(&file[2..])?)
        } else {
            (ImageFormat::Png, walk_png(file.strip_prefix(b"\x89PNG\r\n\x1a\n").ok_or(PictureError::Format)?)?)
        };
        Ok(Self::new(file, format, size))
    }

    fn new(file: Vec<u8>, format: ImageFormat, size: Size) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self { hash: KEY.hash_one(&file), file: file.into(), format, size }
    }

    pub fn within(&self, max_pixels: u64) -> Result<(), PictureError> {
        check_size(self.size, max_pixels).map(drop)
    }

    pub fn pixel_count(&self) -> u64 {
        u64::from(self.size.0) * u64::from(self.size.1)
    }

    pub fn file(&self) -> &[u8] {
        &self.file
    }

    pub fn data_url(&self) -> String {
        format!("data:{};base64,{}", self.media_type(), STANDARD.encode(self.file()))
    }

    pub fn media_type(&self) -> &'static str {
        self.format.to_mime_type()
    }

    /// Upright and over white. Each framing has the filter that its models were trained with.
    pub fn framed(&self, framing: Framing) -> Result<Pixels, PictureError> {
        let is_square = matches!(framing, Framing::Square(_));
        self.scaled(framing, if is_square { FilterType::Lanczos3 } else { FilterType::CatmullRom })
    }

    /// Upright, and within a square of this side.
    pub fn shrunk(&self, side: u32) -> Result<Self, PictureError> {
        let (pixels, orientation) = self.decode().map_err(|cause| PictureError::Damaged(cause.to_string()))?;
        let side = side.min(pixels.width().max(pixels.height()));
        let mut small = DynamicImage::from(DynamicImage::from(pixels).thumbnail(side, side).into_rgb8());
        small.apply_orientation(orientation);
        let mut file = Vec::new();
        let encoder = image::codecs::jpeg::JpegEncoder::new_with_quality(&mut file, 85);
        small.write_with_encoder(encoder).map_err(|cause| PictureError::Damaged(cause.to_string()))?;
        Ok(Self::new(file, ImageFormat::Jpeg, (small.width(), small.height())))
    }

    pub fn thumbnail(&self) -> Result<Thumbnail, PictureError> {
        self.scaled(Framing::Square(THUMBNAIL_SIDE), FilterType::Bilinear)
            .map(|pixels| Thumbnail(pixels.rgb[..].into()))
    }

    fn scaled(&self, framing: Framing, filter: FilterType) -> Result<Pixels, PictureError> {
        let damaged = |cause: &dyn fmt::Display| PictureError::Damaged(cause.to_string());
        let (pixels, orientation) = self.decode().map_err(|cause| damaged(&cause))?;
        let source = ImageRef::new(pixels.width(), pixels.height(), &pixels, PixelType::U8x4);
        let source = source.map_err(|cause| damaged(&cause))?;
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
        // It is turned after scaling, when that is cheap.
        let is_on_side = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        let turned = |(width, height): Size| if is_on_side { (height, width) } else { (width, height) };
        let scale = |size: Size| {
            let (width, height) = turned(size);
            let mut small = Image::new(width, height, PixelType::U8x4);
            Resizer::new().resize(&source, &mut small, &options).map_err(|cause| damaged(&cause))?;
            let small = RgbaImage::from_vec(width, height, small.into_vec()).expect("the scaler fills its image");
            let mut upright = DynamicImage::from(small);
            upright.apply_orientation(orientation);
            Ok(upright)
        };
        let plain = |own: DynamicImage| Pixels {
            width: own.width(),
            height: own.height(),
            rgb: own.into_rgb8().into_raw().into(),
            slices: Vec::new(),
        };
        let (width, height) = turned(pixels.dimensions());
        let mut whole = plain(scale(framing.fit(width, height))?);
        if let Some(((across, down), (width, height))) = framing.grid(width, height) {
            let large = scale((across * width, down * height))?;
            let slice = |x: u32, y: u32| plain(large.crop_imm(x * width, y * height, width, height));
            whole.slices = (0..down).map(|y| (0..across).map(|x| slice(x, y)).collect()).collect();
        }
        Ok(whole)
    }

    fn decode(&self) -> image::ImageResult<(RgbaImage, Orientation)> {
        let mut decoder = ImageReader::with_format(Cursor::new(&self.file[..]), self.format).into_decoder()?;
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let has_alpha = decoder.color_type().has_alpha();
        let mut pixels = DynamicImage::from_decoder(decoder)?.into_rgba8();
        if has_alpha {
            for [colour @ .., alpha] in pixels.as_chunks_mut::<4>().0 {
                let over_white = |value: u8| 255 - ((u32::from(255 - value) * u32::from(*alpha) + 127) / 255) as u8;
                *colour = colour.map(over_white);
            }
        }
        Ok((pixels, orientation))
    }
}

fn check_size((width, height): Size, max_pixels: u64) -> Result<Size, PictureError> {
    if width == 0 || height == 0 {
        Err(no_pixels())
    } else if width.max(height) > MAX_SIDE || u64::from(width) * u64::from(height) > max_pixels {
        Err(PictureError::TooLarge(width, height, max_pixels))
    } else {
        Ok((width, height))
    }
}

fn no_pixels() -> PictureError {
    PictureError::Damaged("it has no pixels".into())
}

/// A file may state several sizes, and the decoder may believe any, so the largest counts.
fn declare(largest: &mut Option<Size>, size: Size) -> Result<(), PictureError> {
    let sizes = largest.iter().copied().chain([check_size(size, MAX_PIXELS)?]);
    *largest = sizes.max_by_key(|(width, height)| width * height);
    Ok(())
}

/// Follows the segments to the end marker. The decoder would fill a missing half with grey, and say nothing.
fn walk_jpeg(mut rest: &[u8]) -> Result<Size, PictureError> {
    /// Each scan is a pass over all the pixels, however few bytes it has. Encoders write about ten.
    const MAX_SCANS: usize = 100;
    let (mut scans, mut size) = (0, None);
    loop {
        // Compressed data has no markers but stuffed zeros and restarts.
        let is_marker = |pair: &[u8]| pair[0] == 0xff && !matches!(pair[1], 0 | 1 | 0xd0..=0xd8 | 0xff);
        let start = rest.windows(2).position(is_marker).ok_or(PictureError::Truncated)?;
        let length = match rest[start + 1..] {
            [0xd9, ..] => return size.filter(|_| scans > 0).ok_or_else(no_pixels),
            [0xc0..=0xc3 | 0xc5..=0xc7 | 0xc9..=0xcb | 0xcd..=0xcf, high, low, _, h0, h1, w0, w1, ..] => {
                declare(&mut size, (u16::from_be_bytes([w0, w1]).into(), u16::from_be_bytes([h0, h1]).into()))?;
                [high, low]
            }
            [marker, high, low, ..] => {
                scans += usize::from(marker == 0xda);
                [high, low]
            }
            _ => return Err(PictureError::Truncated),
        };
        if scans > MAX_SCANS {
            return Err(PictureError::Damaged(format!("it has more than {MAX_SCANS} scans")));
        }
        rest = rest.get(start + 2 + usize::from(u16::from_be_bytes(length))..).ok_or(PictureError::Truncated)?;
    }
}

fn walk_png(mut rest: &[u8]) -> Result<Size, PictureError> {
    let mut size = None;
    loop {
        let number = |at: usize| rest.get(at..)?.first_chunk().copied().map(u32::from_be_bytes);
        let number = |at| number(at).ok_or(PictureError::Truncated);
        match &number(4)?.to_be_bytes() {
            b"IHDR" => declare(&mut size, (number(8)?, number(12)?))?,
            b"IEND" => return size.ok_or_else(no_pixels),
            _ => {}
        }
        // Its length, its name and a checksum surround the data.
        rest = rest.get((number(0)? as usize).saturating_add(12)..).ok_or(PictureError::Truncated)?;
    }
}

/// A picture at 64 by 64, for telling frames apart.
#[derive(Clone, PartialEq, Eq)]
pub struct Thumbnail(Arc<[u8]>);

impl fmt::Debug for Thumbnail {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Thumbnail")
    }
}

impl Thumbnail {
    fn gaps(&self, other: &Self) -> impl Iterator<Item = u8> {
        self.0.iter().zip(other.0.iter()).map(|(ours, theirs)| ours.abs_diff(*theirs))
    }

    /// The mean level.
    pub fn brightness(&self) -> f32 {
        self.0.iter().map(|&level| f32::from(level)).sum::<f32>() / self.0.len() as f32
    }

    pub fn is_blank(&self) -> bool {
        self.0.iter().zip(self.0[..3].iter().cycle()).all(|(level, first)| level.abs_diff(*first) <= NOISE)
    }

    /// One less the mean squared difference, as a share of the largest possible.
    pub fn similarity(&self, other: &Self) -> f64 {
        let squares: u64 = self.gaps(other).map(|gap| u64::from(gap).pow(2)).sum();
        1.0 - squares as f64 / (self.0.len() as f64 * 255.0 * 255.0)
    }

    /// The share of the picture that has changed by more than noise. Unlike a mean, it notices a small object.
    pub fn change(&self, other: &Self) -> f32 {
        self.gaps(other).filter(|&gap| gap > NOISE).count() as f32 / self.0.len() as f32
    }
}

#[cfg(test)]
pub mod tests {
    use image::{Rgb, RgbImage};

    use super::*;

    pub fn drawn(width: u32, height: u32, format: ImageFormat, colour: impl Fn(u32, u32) -> [u8; 3]) -> Picture {
        let mut file = Cursor::new(Vec::new());
        RgbImage::from_fn(width, height, |x, y| Rgb(colour(x, y))).write_to(&mut file, format).unwrap();
        Picture::open(file.into_inner()).unwrap()
    }

    pub fn grey(level: u8) -> Picture {
        drawn(8, 8, ImageFormat::Png, |_, _| [level; 3])
    }

    /// `make_pictures.py` saves one drawing in many ways, and beside each what Pillow shows for it.
    #[test]
    fn every_kind_of_file_shows_what_pillow_shows() {
        let folder = std::fs::read_dir(crate::models::parity::fixture("pictures")).unwrap();
        let files: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
        let saved: Vec<_> = files.iter().filter(|path| path.extension().unwrap() != "rgb").collect();
        assert!(saved.len() >= 20);
        for path in saved {
            let found = Picture::open(std::fs::read(path).unwrap()).unwrap().framed(Framing::Square(16)).unwrap().rgb;
            let expected = std::fs::read(path.with_extension("rgb")).unwrap();
            let worst = found.iter().zip(&expected).map(|(found, expected)| found.abs_diff(*expected)).max().unwrap();
            assert!(found.len() == expected.len() && worst <= 8, "{}: off by {worst}", path.display());
        }
    }

    #[test]
    fn a_file_cut_anywhere_is_refused_and_one_with_padding_is_not() {
        for format in [ImageFormat::Jpeg, ImageFormat::Png] {
            let file = drawn(40, 30, format, |x, y| [x as u8 * 6, y as u8 * 8, 255]).file().to_vec();
            // The last four bytes of a PNG are only the checksum of its end.
            for end in 8..file.len() - 4 {
                assert_eq!(Picture::open(file[..end].into()), Err(PictureError::Truncated), "{format:?} to {end}");
            }
            assert!(Picture::open([file, vec![0; 100]].concat()).unwrap().thumbnail().is_ok());
        }
    }

    #[test]
    fn huge_dimensions_are_refused_from_the_header() {
        let mut png = grey(0).file().to_vec();
        png[16..24].copy_from_slice(&[0, 0, 0x30, 0, 0, 0, 0x30, 0]);
        assert_eq!(Picture::open(png), Err(PictureError::TooLarge(12_288, 12_288, MAX_PIXELS)));
        let mut jpeg = drawn(8, 8, ImageFormat::Jpeg, |_, _| [0; 3]).file().to_vec();
        let header = jpeg.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
        jpeg[header + 5..header + 9].copy_from_slice(&[0, 1, 0xff, 0xff]);
        assert_eq!(Picture::open(jpeg), Err(PictureError::TooLarge(65_535, 1, MAX_PIXELS)));
    }

    #[test]
    fn damage_never_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for format in [ImageFormat::Jpeg, ImageFormat::Png] {
            let file = drawn(24, 24, format, |x, y| [x as u8 * 9, y as u8 * 9, 0]).file().to_vec();
            let refused = (0..300).filter(|_| {
                let mut file = file.clone();
                (0..3).for_each(|_| *random.choice(&mut file).unwrap() = random.u8(..64));
                Picture::open(file).and_then(|picture| picture.thumbnail()).is_err()
            });
            assert!(refused.count() > 0);
        }
    }

    #[test]
    fn similarity_is_one_less_the_mean_squared_difference() {
        let [black, dark, white] = [0, 51, 255].map(|level| grey(level).thumbnail().unwrap());
        assert_eq!([&black, &dark, &white].map(|other| black.similarity(other)), [1.0, 0.96, 0.0]);
    }
}
