//! The bytes of a conversation's file. docs/store-format.md specifies them.

use crate::codec::{BLOCK_TOKENS, Format};
use crate::fs::ALIGNMENT;
use crate::store::{Address, checksum};

const MAGIC: [u8; 8] = *b"LLPGCONV";
const VERSION: u32 = 1;
pub(super) const HEADER_BYTES: usize = 56;
/// For a file, and for a block.
pub(super) const MAX_BYTES: usize = 1 << 30;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    Newer(u32),
    Damaged(&'static str),
}

type Parsed<T> = Result<T, Flaw>;

/// Where a part of the file is, and its checksum.
#[derive(Clone, Copy, Debug)]
pub(super) struct Section {
    pub start: usize,
    pub len: usize,
    checksum: u64,
}

pub(super) struct Header {
    pub history: Section,
    pub cache: Section,
}

/// What the app said and stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    pub tokens: Vec<i32>,
    pub metadata: Vec<u8>,
}

/// What the KV is good for. Each is a hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Identity {
    pub model: u64,
    pub tensors: u64,
    pub settings: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Cache {
    pub identity: Identity,
    /// llama.cpp's version of sequence state, and the bytes that it wrote.
    pub recurrent_version: u32,
    pub recurrent_state: Vec<u8>,
    pub streams: Vec<SavedStream>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct SavedStream {
    pub head: u32,
    pub blocks: Vec<SavedBlock>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SavedBlock {
    pub number: u32,
    pub cells: Vec<SavedCell>,
    /// For each tensor. `None` if it is all zeros.
    pub data: Vec<Option<SavedData>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SavedData {
    pub address: Address,
    /// It has been through a lossy codec.
    pub degraded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SavedCell {
    pub place: u8,
    /// The position, the two further coordinates that images have, and the token.
    pub fields: [i32; 4],
}

const _: () = assert!(BLOCK_TOKENS == u8::MAX as usize + 1);

impl Cache {
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.streams
            .iter()
            .flat_map(|stream| &stream.blocks)
            .flat_map(|block| block.data.iter().flatten())
            .map(|data| data.address)
    }
}

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn put(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    /// A count that does not fit makes a file past [`MAX_BYTES`], which is never written.
    fn list<T>(&mut self, items: &[T], mut write: impl FnMut(&mut Self, &T)) -> &mut Self {
        self.put((items.len() as u32).to_le_bytes());
        items.iter().for_each(|item| write(self, item));
        self
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.put((bytes.len() as u32).to_le_bytes()).put(bytes)
    }

    fn block(&mut self, block: &SavedBlock) {
        self.put(block.number.to_le_bytes());
        self.list(&block.cells, |out, cell| {
            out.put([cell.place]).put(cell.fields.map(i32::to_le_bytes).as_flattened());
        });
        self.list(&block.data, |out, data| {
            let nothing = Address { offset: 0, len: 0, format: Format::Raw, checksum: 0 };
            let Address { offset, len, format, checksum } = data.map_or(nothing, |data| data.address);
            let degraded = data.is_some_and(|data| data.degraded);
            out.put(offset.to_le_bytes())
                .put(len.to_le_bytes())
                .put([format as u8, degraded.into()])
                .put(checksum.to_le_bytes());
        });
    }
}

pub(super) fn encode(history: &History, cache: &Cache) -> Vec<u8> {
    let [mut header, mut first, mut second] = <[Writer; 3]>::default();
    first.list(&history.tokens, |out, token| _ = out.put(token.to_le_bytes())).bytes(&history.metadata);

    let Identity { model, tensors, settings } = cache.identity;
    second.put([model, tensors, settings].map(u64::to_le_bytes).as_flattened());
    second.put(cache.recurrent_version.to_le_bytes()).bytes(&cache.recurrent_state);
    second
        .list(&cache.streams, |out, stream| _ = out.put(stream.head.to_le_bytes()).list(&stream.blocks, Writer::block));

    header.put(MAGIC).put(VERSION.to_le_bytes()).put([0; 4]);
    for section in [&first.0, &second.0] {
        header.put((section.len() as u64).to_le_bytes()).put(checksum(section).to_le_bytes());
    }
    header.put(checksum(&header.0).to_le_bytes());
    [header.0, first.0, second.0].concat()
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Flaw::Damaged("it ends too soon"))?;
        self.0 = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn i32(&mut self) -> Parsed<i32> {
        self.take().map(i32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.take().map(u64::from_le_bytes)
    }

    /// Grows with what it finds, so a count that lies allocates nothing.
    fn list<T>(&mut self, mut read: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        (0..self.u32()?).map(|_| read(self)).collect()
    }

    fn bytes(&mut self) -> Parsed<Vec<u8>> {
        let len = self.u32()? as usize;
        self.0.split_off(..len).map(<[u8]>::to_vec).ok_or(Flaw::Damaged("it ends too soon"))
    }

    fn data(&mut self) -> Parsed<Option<SavedData>> {
        let (offset, len, [format, degraded], checksum) = (self.u64()?, self.u32()?, self.take()?, self.u64()?);
        let format = Format::try_from(format).map_err(|_| Flaw::Damaged("a block has an unknown format"))?;
        require(
            offset.is_multiple_of(ALIGNMENT as u64) && offset < 1 << 60 && len as usize <= MAX_BYTES,
            "a block is out of range",
        )?;
        Ok((len > 0)
            .then_some(SavedData { address: Address { offset, len, format, checksum }, degraded: degraded != 0 }))
    }

    fn block(&mut self) -> Parsed<SavedBlock> {
        let number = self.u32()?;
        let cells = self.list(|cell| {
            Ok(SavedCell { place: cell.take::<1>()?[0], fields: [cell.i32()?, cell.i32()?, cell.i32()?, cell.i32()?] })
        })?;
        let in_order = cells.is_sorted_by(|a, b| a.place < b.place);
        require(
            !cells.is_empty() && in_order && cells.iter().all(|cell| cell.fields[0] >= 0),
            "a block's cells make no sense",
        )?;
        Ok(SavedBlock { number, cells, data: self.list(Self::data)? })
    }

    fn stream(&mut self) -> Parsed<SavedStream> {
        let (head, blocks) = (self.u32()?, self.list(Self::block)?);
        require(blocks.is_sorted_by(|a, b| a.number < b.number), "its blocks are out of order")?;
        Ok(SavedStream { head, blocks })
    }
}

fn require(holds: bool, otherwise: &'static str) -> Parsed<()> {
    if holds { Ok(()) } else { Err(Flaw::Damaged(otherwise)) }
}

impl Header {
    pub fn decode(bytes: &[u8]) -> Parsed<Self> {
        let mut reader = Reader(bytes);
        require(reader.take()? == MAGIC, "it is not a conversation")?;
        let (version, _) = (reader.u32()?, reader.u32()?);
        let [history_len, history_sum, cache_len, cache_sum] =
            [reader.u64()?, reader.u64()?, reader.u64()?, reader.u64()?];
        require(reader.u64()? == checksum(&bytes[..HEADER_BYTES - 8]), "its header fails its checksum")?;
        if version > VERSION {
            return Err(Flaw::Newer(version));
        }
        require(
            history_len.saturating_add(cache_len) <= (MAX_BYTES - HEADER_BYTES) as u64,
            "it claims to be over 1 GiB",
        )?;
        let history = Section { start: HEADER_BYTES, len: history_len as usize, checksum: history_sum };
        Ok(Self { history, cache: Section { start: history.end(), len: cache_len as usize, checksum: cache_sum } })
    }
}

impl Section {
    pub fn end(&self) -> usize {
        self.start + self.len
    }

    fn reader<'a>(&self, file: &'a [u8], otherwise: &'static str) -> Parsed<Reader<'a>> {
        let bytes = file.get(self.start..self.end()).ok_or(Flaw::Damaged("it ends too soon"))?;
        require(checksum(bytes) == self.checksum, otherwise).map(|()| Reader(bytes))
    }
}

impl History {
    pub fn decode(header: &Header, file: &[u8]) -> Parsed<Self> {
        let mut reader = header.history.reader(file, "its history fails its checksum")?;
        Ok(Self { tokens: reader.list(Reader::i32)?, metadata: reader.bytes()? })
    }
}

impl Cache {
    pub fn decode(header: &Header, file: &[u8]) -> Parsed<Self> {
        let mut reader = header.cache.reader(file, "its list of KV blocks fails its checksum")?;
        Ok(Self {
            identity: Identity { model: reader.u64()?, tensors: reader.u64()?, settings: reader.u64()? },
            recurrent_version: reader.u32()?,
            recurrent_state: reader.bytes()?,
            streams: reader.list(Reader::stream)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn example() -> (History, Cache) {
        let address = Address { offset: 8192, len: 100, format: Format::Q8, checksum: 7 };
        let cells = vec![SavedCell { place: 0, fields: [0, 0, 0, 5] }, SavedCell { place: 255, fields: [1, 2, 3, 6] }];
        let block = |number| SavedBlock {
            number,
            cells: cells.clone(),
            data: vec![Some(SavedData { address, degraded: true }), None],
        };
        let streams = vec![SavedStream { head: 3, blocks: vec![block(0), block(4)] }, SavedStream::default()];
        let identity = Identity { model: 1, tensors: 2, settings: 3 };
        let cache = Cache { identity, recurrent_version: 4, recurrent_state: vec![9; 10], streams };
        (History { tokens: vec![5, 6], metadata: b"notes".to_vec() }, cache)
    }

    fn decode(file: &[u8]) -> (Parsed<History>, Parsed<Cache>) {
        let header = || Header::decode(file);
        (
            header().and_then(|header| History::decode(&header, file)),
            header().and_then(|header| Cache::decode(&header, file)),
        )
    }

    /// Makes the checksums right for whatever the file now holds.
    fn reseal(file: &mut [u8], history_len: usize) {
        let (header, body) = file.split_at_mut(HEADER_BYTES);
        header[24..32].copy_from_slice(&checksum(&body[..history_len]).to_le_bytes());
        header[40..48].copy_from_slice(&checksum(&body[history_len..]).to_le_bytes());
        let sum = checksum(&header[..48]);
        header[48..].copy_from_slice(&sum.to_le_bytes());
    }

    #[test]
    fn any_flipped_bit_or_cut_is_noticed_and_spares_the_history_if_it_comes_after() {
        let (history, cache) = example();
        let file = encode(&history, &cache);
        assert_eq!(decode(&file), (Ok(history.clone()), Ok(cache)));
        let cache_start = Header::decode(&file).unwrap().cache.start;
        for at in 0..file.len() {
            let mut flipped = file.clone();
            flipped[at] ^= 1 << (at % 8);
            for damaged in [&flipped[..], &file[..at]] {
                match decode(damaged) {
                    (Ok(found), Err(Flaw::Damaged(_))) => assert!(at >= cache_start && found == history),
                    (Err(Flaw::Damaged(_)), _) => assert!(at < cache_start),
                    other => panic!("byte {at}: {other:?}"),
                }
            }
        }
    }

    #[test]
    fn a_newer_version_and_a_huge_size_are_refused_by_the_header_alone() {
        let (history, cache) = example();
        for (at, flaw) in [(8, Flaw::Newer(0x41)), (23, Flaw::Damaged("it claims to be over 1 GiB"))] {
            let mut file = encode(&history, &cache);
            file[at] |= 0x40;
            reseal(&mut file, 0);
            assert_eq!(Header::decode(&file[..HEADER_BYTES]).err(), Some(flaw));
        }
    }

    #[test]
    fn nonsense_with_right_checksums_is_refused_or_reads_back_as_itself() {
        let (history, cache) = example();
        let original = encode(&history, &cache);
        let history_len = Header::decode(&original).unwrap().history.len;
        let mut rng = SmallRng::seed_from_u64(7);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let mut file = original.clone();
            for _ in 0..rng.random_range(1..4) {
                file[rng.random_range(8..original.len())] = [0, 0xff, rng.random()][rng.random_range(0..3)];
            }
            reseal(&mut file, history_len);
            if let (Ok(history), Ok(cache)) = decode(&file) {
                assert_eq!(decode(&encode(&history, &cache)), (Ok(history), Ok(cache)));
                accepted += 1;
            }
        }
        assert!((1000..19_000).contains(&accepted), "{accepted}");
    }
}
