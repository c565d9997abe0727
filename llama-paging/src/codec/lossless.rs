//! The exact codec: byte planes and Zstandard's entropy coder.
//!
//! The low byte of an F16 is noise. The high byte (sign, exponent and two bits) is not, least of all once the byte
//! that is typical of its channel has been taken away.
//!
//! ```text
//! typical  u8 x channels
//! high     a Zstandard frame: each element's high byte minus its channel's typical byte, modulo 256
//! low      a Zstandard frame: each element's low byte
//! ```
//!
//! A block whose elements are not two bytes wide is one Zstandard frame.

use zstd::zstd_safe::{self, CCtx, CParameter, DCtx, ParamSwitch, WriteBuf};

use super::{BLOCK_TOKENS, BlockShape, Damage, expect_len};
use crate::simd::{Backend, Simd, Task};

const BAD_FRAME: Damage = "not a Zstandard frame that fits";

pub(super) fn encode(backend: Backend, shape: BlockShape, block: &[u8]) -> Option<Vec<u8>> {
    let (mut context, mut encoded) = (CCtx::create(), Vec::with_capacity(block.len()));
    if shape.half_matrix(block.len()).is_none() {
        append_frame(&mut context, &mut encoded, block, ParamSwitch::Enable)?;
        return Some(encoded);
    }
    let Planes { typical, high, low } = backend.run(Split { shape, block });
    encoded.extend(typical);
    append_frame(&mut context, &mut encoded, &high, ParamSwitch::Enable)?;
    append_frame(&mut context, &mut encoded, &low, ParamSwitch::Disable)?;
    Some(encoded)
}

pub(super) fn decode(backend: Backend, shape: BlockShape, encoded: &[u8], block: &mut [u8]) -> Result<(), Damage> {
    let mut context = DCtx::create();
    if shape.half_matrix(block.len()).is_none() {
        return read_frame(&mut context, encoded, block.len(), block);
    }
    let (typical, frames) = encoded.split_at_checked(shape.channels).ok_or("wrong length")?;
    let first = zstd_safe::find_frame_compressed_size(frames).map_err(|_| BAD_FRAME)?;
    let (high, low) = frames.split_at_checked(first).ok_or(BAD_FRAME)?;

    let len = block.len() / 2;
    let mut planes = Planes { typical: typical.to_vec(), high: Vec::with_capacity(len), low: Vec::with_capacity(len) };
    read_frame(&mut context, high, len, &mut planes.high)?;
    read_frame(&mut context, low, len, &mut planes.low)?;
    backend.run(Join { shape, planes, block });
    Ok(())
}

/// `None` if the frame does not fit the spare capacity of `encoded`.
fn append_frame(context: &mut CCtx, encoded: &mut Vec<u8>, bytes: &[u8], entropy_coding: ParamSwitch) -> Option<()> {
    // Short matches in noise cost more than they save, and slow decoding. This still finds repeated rows.
    for parameter in
        [CParameter::CompressionLevel(-16), CParameter::MinMatch(7), CParameter::LiteralCompressionMode(entropy_coding)]
    {
        context.set_parameter(parameter).ok()?;
    }
    let end = encoded.len() as u64;
    let mut tail = std::io::Cursor::new(encoded);
    tail.set_position(end);
    context.compress2(&mut tail, bytes).ok().map(drop)
}

fn read_frame(context: &mut DCtx, frame: &[u8], len: usize, to: &mut (impl WriteBuf + ?Sized)) -> Result<(), Damage> {
    expect_len(context.decompress(to, frame).map_err(|_| BAD_FRAME)?, len)
}

struct Planes {
    typical: Vec<u8>,
    high: Vec<u8>,
    low: Vec<u8>,
}

/// The typical byte for each column of a row. A transposed row is a single channel, which is spread over `spare`.
#[inline(always)]
fn typical_of<'a>(shape: BlockShape, typical: &'a [u8], row: usize, spare: &'a mut [u8; BLOCK_TOKENS]) -> &'a [u8] {
    if shape.transposed {
        spare.fill(typical[row]);
        spare
    } else {
        typical
    }
}

#[inline(always)]
fn columns(shape: BlockShape) -> usize {
    if shape.transposed { BLOCK_TOKENS } else { shape.channels }
}

// The loops of `Split` and `Join` are plain enough for the compiler to vectorise for the back end that runs them.
struct Split<'a> {
    shape: BlockShape,
    block: &'a [u8],
}

impl Task for Split<'_> {
    type Output = Planes;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> Planes {
        let (shape, elements) = (self.shape, self.block.as_chunks::<2>().0);
        let (mut high, mut low) = (vec![0; elements.len()], vec![0; elements.len()]);
        for (element, (high, low)) in elements.iter().zip(high.iter_mut().zip(&mut low)) {
            let element = u16::from_le_bytes(*element);
            (*high, *low) = ((element >> 8) as u8, element as u8);
        }

        // The sum of a channel's magnitudes in the low half, and the count of its negative signs in the high half.
        let tally = |byte: &u8| u32::from(byte & 0x7f) | (u32::from(byte >> 7) << 16);
        let mut sums = vec![0_u32; shape.channels];
        for (row, bytes) in high.chunks_exact(columns(shape)).enumerate() {
            if shape.transposed {
                sums[row] = bytes.iter().map(tally).sum();
            } else {
                sums.iter_mut().zip(bytes).for_each(|(sum, byte)| *sum += tally(byte));
            }
        }
        let mean = |sum: u32| ((sum as usize + BLOCK_TOKENS / 2) / BLOCK_TOKENS) as u8;
        let typical: Vec<u8> = sums.iter().map(|sum| mean(sum & 0xffff) | (mean(sum >> 16) << 7)).collect();

        let mut spare = [0; BLOCK_TOKENS];
        for (row, bytes) in high.chunks_exact_mut(columns(shape)).enumerate() {
            for (byte, typical) in bytes.iter_mut().zip(typical_of(shape, &typical, row, &mut spare)) {
                *byte = byte.wrapping_sub(*typical);
            }
        }
        Planes { typical, high, low }
    }
}

struct Join<'a> {
    shape: BlockShape,
    planes: Planes,
    block: &'a mut [u8],
}

impl Task for Join<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { shape, planes, block } = self;
        let (columns, mut spare) = (columns(shape), [0; BLOCK_TOKENS]);
        let rows = planes.high.chunks_exact(columns).zip(planes.low.chunks_exact(columns));
        for (row, (elements, (high, low))) in block.as_chunks_mut().0.chunks_exact_mut(columns).zip(rows).enumerate() {
            let typical = typical_of(shape, &planes.typical, row, &mut spare);
            for ((element, typical), (high, low)) in elements.iter_mut().zip(typical).zip(high.iter().zip(low)) {
                *element = [*low, high.wrapping_add(*typical)];
            }
        }
    }
}
