//! Compression of KV blocks.
//!
//! An encoded block has no header and no checksum: whoever keeps it also keeps its [`Format`] and [`BlockShape`].
//! Every CPU gives the same bytes.
//!
//! ```
//! use llama_paging::codec::{self, BLOCK_TOKENS, BlockShape, Format, Role};
//!
//! let shape = BlockShape { role: Role::Key, channels: 64, transposed: false };
//! let block = [0x00, 0x3c].repeat(64 * BLOCK_TOKENS); // F16 ones
//! let encoded = codec::encode(Format::Q8, shape, &block).expect("finite values");
//!
//! let mut decoded = vec![0; block.len()];
//! codec::decode(Format::Q8, shape, &encoded, &mut decoded)?;
//! assert_eq!(decoded, block);
//! # Ok::<(), codec::CodecError>(())
//! ```

mod lossless;
mod quant;
#[cfg(test)]
mod tests;

pub(crate) use quant::{GROUP, Layout as QuantLayout};

pub use crate::layout::{BLOCK_TOKENS, BlockShape, Format, Role};
use crate::simd::Backend;

/// Why a block could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CodecError {
    /// No [`Format`] has this number.
    #[error("unknown KV block format {0}")]
    UnknownFormat(u8),
    /// The format cannot hold a block of this shape and size.
    #[error("{format:?} cannot hold a KV block of {channels} channels and {len} bytes")]
    Shape {
        /// The format that was asked for.
        format: Format,
        /// The shape's channels.
        channels: usize,
        /// The size of the decoded block.
        len: usize,
    },
    /// The bytes are not a block of this format and shape.
    #[error("damaged {format:?} KV block: {reason}")]
    Damaged {
        /// The format that was asked for.
        format: Format,
        /// What is wrong with the bytes.
        reason: &'static str,
    },
}

impl TryFrom<u8> for Format {
    type Error = CodecError;

    fn try_from(number: u8) -> Result<Self, CodecError> {
        [Self::Raw, Self::Lz4, Self::Lossless, Self::Q8, Self::Q4]
            .into_iter()
            .find(|format| *format as u8 == number)
            .ok_or(CodecError::UnknownFormat(number))
    }
}

/// Encodes one block, or returns `None` if the format does not apply to it or would save nothing.
///
/// The exact formats take elements of any type. The lossy ones need F16, a multiple of 16 channels, and values that
/// are finite and below 32768 in magnitude.
#[must_use]
pub fn encode(format: Format, shape: BlockShape, block: &[u8]) -> Option<Vec<u8>> {
    encode_on(Backend::best(), format, shape, block)
}

/// Decodes what [`encode`] gave for the same format and shape into `block`, which has the original's length.
///
/// # Errors
///
/// If `encoded` is not such a block; `block` then holds nothing of use. Damage that leaves a well-formed block goes
/// unnoticed.
pub fn decode(format: Format, shape: BlockShape, encoded: &[u8], block: &mut [u8]) -> Result<(), CodecError> {
    decode_on(Backend::best(), format, shape, encoded, block)
}

/// The instructions that the codecs use on this CPU: `"avx2"`, `"neon"` or `"scalar"`.
#[must_use]
pub fn instruction_set() -> &'static str {
    Backend::best().name()
}

fn encode_on(backend: Backend, format: Format, shape: BlockShape, block: &[u8]) -> Option<Vec<u8>> {
    let mut encoded = match format {
        Format::Raw => None,
        Format::Lz4 => Some(lz4_flex::block::compress(block)),
        Format::Lossless => lossless::encode(backend, shape, block),
        Format::Q8 | Format::Q4 => quant::Layout::new(format, shape, block.len())?.encode(backend, block),
    }
    .filter(|encoded| encoded.len() < block.len())?;
    encoded.shrink_to_fit();
    Some(encoded)
}

fn decode_on(
    backend: Backend,
    format: Format,
    shape: BlockShape,
    encoded: &[u8],
    block: &mut [u8],
) -> Result<(), CodecError> {
    let len = block.len();
    match format {
        Format::Raw => expect_len(encoded.len(), len).map(|()| block.copy_from_slice(encoded)),
        Format::Lz4 => lz4_flex::block::decompress_into(encoded, block)
            .map_err(|_| "not an LZ4 block that fits")
            .and_then(|written| expect_len(written, len)),
        Format::Lossless => lossless::decode(backend, shape, encoded, block),
        Format::Q8 | Format::Q4 => quant::Layout::new(format, shape, len)
            .ok_or(CodecError::Shape { format, channels: shape.channels, len })?
            .decode(backend, encoded, block),
    }
    .map_err(|reason| CodecError::Damaged { format, reason })
}

/// The reason of a [`CodecError::Damaged`].
type Damage = &'static str;

fn expect_len(found: usize, expected: usize) -> Result<(), Damage> {
    if found == expected { Ok(()) } else { Err("wrong length") }
}
