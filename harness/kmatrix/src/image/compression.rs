//! The compressions that distributions use for packages, kernels and modules.

use std::io::{self, BufRead, Read};

/// Far above a kernel with full debug information.
const MAX_UNPACKED: u64 = 2 << 30;

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Xz,
    Zstd,
    Lz4,
}

fn compression_of(start: &[u8]) -> Option<Compression> {
    match start {
        [0x1f, 0x8b, ..] => Some(Compression::Gzip),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Some(Compression::Xz),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Compression::Zstd),
        [0x02, 0x21, 0x4c, 0x18, ..] => Some(Compression::Lz4),
        _ => None,
    }
}

pub fn is_compressed(start: &[u8]) -> bool {
    compression_of(start).is_some()
}

/// Reads one compressed stream, or plain data as it is.
pub fn decoder<'a>(mut data: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match compression_of(data.fill_buf()?) {
        Some(Compression::Gzip) => Box::new(flate2::bufread::GzDecoder::new(data)),
        Some(Compression::Xz) => Box::new(liblzma::bufread::XzDecoder::new(data)),
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::with_buffer(data)?.single_frame();
            // The kernel is packed with `zstd -22 --ultra`.
            decoder.window_log_max(30)?;
            Box::new(decoder)
        }
        Some(Compression::Lz4) => Box::new(lz4_flex::frame::FrameDecoder::new(data)),
        None => Box::new(data),
    })
}

pub fn unpack(data: &[u8]) -> io::Result<Vec<u8>> {
    let mut unpacked = Vec::new();
    if decoder(data)?
        .take(MAX_UNPACKED)
        .read_to_end(&mut unpacked)? as u64
        == MAX_UNPACKED
    {
        return Err(io::Error::other(
            "it unpacks to more than the limit of 2 GiB",
        ));
    }
    Ok(unpacked)
}
