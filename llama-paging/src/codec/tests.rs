use half::f16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

const FORMATS: [Format; 4] = [Format::Lz4, Format::Lossless, Format::Q8, Format::Q4];

fn shapes(channels: usize) -> impl Iterator<Item = BlockShape> {
    [(Role::Key, false), (Role::Value, false), (Role::Value, true), (Role::Key, true)]
        .into_iter()
        .map(move |(role, transposed)| BlockShape { role, channels, transposed })
}

fn token_and_channel(shape: BlockShape, index: usize) -> (usize, usize) {
    match shape.transposed {
        true => (index % BLOCK_TOKENS, index / BLOCK_TOKENS),
        false => (index / shape.channels, index % shape.channels),
    }
}

fn block_of(shape: BlockShape, mut value: impl FnMut(usize, usize) -> f32) -> Vec<u8> {
    let places = (0..BLOCK_TOKENS * shape.channels).map(|index| token_and_channel(shape, index));
    places.flat_map(|(token, channel)| f16::from_f32(value(token, channel)).to_le_bytes()).collect()
}

/// Bell-shaped noise with a few outlier channels. Every fourth token repeats the first, so that LZ4 pays.
fn plausible(shape: BlockShape, scale: f32) -> Vec<u8> {
    block_of(shape, |token, channel| {
        let token = if token % 4 == 0 || (shape.transposed && token > 127) { 0 } else { token };
        let mut rng = SmallRng::seed_from_u64((token * shape.channels + channel) as u64);
        let noise: f32 = (0..3).map(|_| rng.random_range(-1.0..1.0)).sum();
        scale * if channel % 29 == 3 { 20.0 + 4.0 * noise } else { noise }
    })
}

fn values(halves: &[u8]) -> Vec<f32> {
    halves.as_chunks().0.iter().map(|half| f16::from_le_bytes(*half).to_f32()).collect()
}

/// Encodes and decodes on each back end, at odd addresses, and checks that they agree.
fn round_trip(backends: [Backend; 2], format: Format, shape: BlockShape, block: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let shifted = |bytes: &[u8]| [&[0], bytes].concat();
    let [scalar, native] = backends.map(|backend| {
        let encoded = encode_on(backend, format, shape, &shifted(block)[1..])?;
        let mut decoded = vec![0xa5; block.len() + 1];
        decode_on(backend, format, shape, &shifted(&encoded)[1..], &mut decoded[1..]).unwrap();
        Some((encoded, decoded.split_off(1)))
    });
    assert!(scalar == native, "the back ends differ on {format:?} {shape:?}");
    scalar
}

/// The group of each element, from the words of the specification.
fn group_of(shape: BlockShape, index: usize) -> usize {
    let (token, channel) = token_and_channel(shape, index);
    match (shape.role, shape.transposed) {
        (Role::Key, false) => token / 64 * shape.channels + channel,
        (Role::Key, true) => channel * 4 + token / 64,
        (Role::Value, false) => token * shape.channels.div_ceil(64) + channel / 64,
        (Role::Value, true) => channel / 64 * BLOCK_TOKENS + token,
    }
}

#[test]
fn lossy_formats_follow_their_layout_and_err_by_half_a_step() {
    let backends = Backend::all("lossy codecs");
    for (channels, scale) in [(16, 1.0), (64, 900.0), (80, 1e-4), (192, 1.0)] {
        for (shape, (format, bits)) in shapes(channels).flat_map(|s| [(s, (Format::Q8, 8)), (s, (Format::Q4, 4))]) {
            let block = plausible(shape, scale);
            let (encoded, decoded) = round_trip(backends, format, shape, &block).unwrap();
            let (original, decoded) = (values(&block), values(&decoded));
            let groups = group_of(shape, original.len() - 1) + 1;
            let (numbers, codes) = (values(&encoded[..4 * groups]), &encoded[4 * groups..]);
            assert_eq!(codes.len(), original.len() * bits / 8);

            let mut ranges = vec![(f32::MAX, f32::MIN); groups];
            for (index, value) in original.iter().enumerate() {
                let range = &mut ranges[group_of(shape, index)];
                *range = (range.0.min(*value), range.1.max(*value));
            }
            let top = (1_u32 << bits) - 1;
            for (index, (original, decoded)) in original.iter().zip(decoded).enumerate() {
                let group = group_of(shape, index);
                let code = (u32::from(codes[index * bits / 8]) >> (index * bits % 8)) & top;
                assert_eq!(decoded, f16::from_f32(code as f32 * numbers[group] + numbers[groups + group]).to_f32());
                let step = (ranges[group].1 - ranges[group].0) / top as f32;
                let bound = 0.501 * step + decoded.abs() / 2048.0 + 1e-7;
                assert!((original - decoded).abs() <= bound, "{format:?} {shape:?}: {original} became {decoded}");
            }
        }
    }
}

#[test]
fn lossy_formats_save_what_they_promise() {
    for shape in shapes(192) {
        let block = plausible(shape, 1.0);
        let saved = |format| 1.0 - encode(format, shape, &block).unwrap().len() as f64 / block.len() as f64;
        assert!(saved(Format::Q8) >= 0.46 && saved(Format::Q4) >= 0.70);
    }
}

#[test]
fn exact_formats_give_back_elements_of_any_type() {
    let backends = Backend::all("exact codecs");
    for shape in shapes(64).chain(shapes(7)) {
        let mut block = plausible(shape, 1.0);
        block[..8].copy_from_slice(&[0x00, 0x7c, 0x00, 0xfc, 0x01, 0x7e, 0xff, 0xff]);
        // F16, then the sizes of Q8_0 and F32.
        for block in [&block[..], &block[..block.len() * 17 / 32], &block.repeat(2)] {
            for format in [Format::Lz4, Format::Lossless] {
                assert!(round_trip(backends, format, shape, block).unwrap().1 == block, "{format:?} {shape:?}");
            }
        }
    }
}

#[test]
fn constant_blocks_and_extreme_values_survive() {
    let backends = Backend::all("codecs on extreme values");
    for (shape, format) in shapes(32).flat_map(|shape| FORMATS.map(|format| (shape, format))) {
        for constant in [0.0, -3.25, 6e-8, 32752.0] {
            let block = block_of(shape, |_, _| constant);
            assert!(round_trip(backends, format, shape, &block).unwrap().1 == block);
        }
        for magnitude in [0.0, 6e-8, 32752.0] {
            let block =
                block_of(shape, |token, channel| if (token + channel) % 3 == 0 { -magnitude } else { magnitude });
            let decoded = values(&round_trip(backends, format, shape, &block).unwrap().1);
            assert!(values(&block).iter().zip(decoded).all(|(a, b)| (a - b).abs() <= magnitude / 500.0));
        }
        for unfit in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -65504.0, 32768.0] {
            let block = block_of(shape, |token, channel| if (token, channel) == (255, 31) { unfit } else { 1.0 });
            let decoded = round_trip(backends, format, shape, &block).map(|(_, decoded)| decoded);
            assert!(decoded == (!format.is_lossy()).then_some(block));
        }
    }
}

#[test]
fn nothing_is_encoded_where_it_does_not_apply_or_pay() {
    let shape = BlockShape { role: Role::Key, channels: 24, transposed: false };
    let mut noise = vec![0_u8; 24 * 512];
    SmallRng::seed_from_u64(1).fill(&mut noise[..]);
    for format in FORMATS {
        assert_eq!(encode(format, shape, &noise), None);
        assert_eq!(encode(format, BlockShape { channels: 0, ..shape }, &[]), None);
    }
    let zeros = vec![0; noise.len()];
    assert_eq!(encode(Format::Raw, shape, &zeros), None);
    assert_eq!(encode(Format::Q8, shape, &zeros), None);
    assert!(matches!(decode(Format::Q8, shape, &zeros, &mut noise), Err(CodecError::Shape { channels: 24, .. })));
    decode(Format::Raw, shape, &zeros, &mut noise).unwrap();
    assert_eq!(noise, zeros);
}

#[test]
fn damaged_input_never_panics_and_a_wrong_length_is_an_error() {
    let backends = Backend::all("codecs on damaged input");
    let mut rng = SmallRng::seed_from_u64(2);
    for (shape, format) in shapes(16).flat_map(|shape| FORMATS.map(|format| (shape, format))) {
        let block = plausible(shape, 1.0);
        let good = encode(format, shape, &block).unwrap();
        let decode_all = |shape, encoded: &[u8], len| {
            let [scalar, native] = backends.map(|backend| {
                let mut block = vec![0; len];
                decode_on(backend, format, shape, encoded, &mut block).map(|()| block)
            });
            assert!(scalar == native);
            scalar
        };
        for _ in 0..40 {
            let mut bad = good.clone();
            let reach = [40, bad.len()][rng.random_range(0..2)];
            for _ in 0..1 << rng.random_range(0..8) {
                bad[rng.random_range(0..reach)] = rng.random();
            }
            let _ = decode_all(shape, &bad, block.len());
            let channels = [0, 1, 32, usize::MAX][rng.random_range(0..4)];
            let _ = decode_all(BlockShape { channels, ..shape }, &bad, rng.random_range(0..3) * block.len());

            assert!(decode_all(shape, &good[..rng.random_range(0..good.len())], block.len()).is_err());
            assert!(decode_all(shape, &good, rng.random_range(0..block.len())).is_err());
        }
        assert!(decode_all(shape, &good, block.len() + 2).is_err());
    }
}

#[test]
fn format_numbers_round_trip() {
    for number in 0..5 {
        assert_eq!(Format::try_from(number).unwrap() as u8, number);
    }
    assert_eq!(Format::try_from(5), Err(CodecError::UnknownFormat(5)));
}
