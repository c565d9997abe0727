//! What a KV block looks like, and the formats that it can be held in.

/// Tokens in one KV block.
pub const BLOCK_TOKENS: usize = 256;

/// How a block's bytes are encoded. The numbers are written to disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Format {
    /// The bytes as they are.
    Raw = 0,
    /// LZ4. Exact, for any element type.
    Lz4 = 1,
    /// Byte planes and an entropy coder. Exact.
    Lossless = 2,
    /// Eight bits a value. Lossy, F16 only.
    Q8 = 3,
    /// Four bits a value. Lossy, F16 only.
    Q4 = 4,
}

/// Which half of the cache a block belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Keys.
    Key,
    /// Values.
    Value,
}

/// The shape of one layer's keys or values for [`BLOCK_TOKENS`] tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockShape {
    /// Keys or values.
    pub role: Role,
    /// Elements a token, over all KV heads.
    pub channels: usize,
    /// Whether the block is `[channel][token]`, as values are without flash attention, and not
    /// `[token][channel]`.
    pub transposed: bool,
}

impl Format {
    /// Whether decoding gives back only an approximation.
    #[must_use]
    pub fn is_lossy(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4)
    }
}

impl BlockShape {
    /// The rows and columns of a block as it lies in memory, if `len` bytes make two for each element.
    pub(crate) fn half_matrix(self, len: usize) -> Option<(usize, usize)> {
        let matrix = if self.transposed { (self.channels, BLOCK_TOKENS) } else { (BLOCK_TOKENS, self.channels) };
        (len > 0 && self.channels.checked_mul(2 * BLOCK_TOKENS) == Some(len)).then_some(matrix)
    }
}
