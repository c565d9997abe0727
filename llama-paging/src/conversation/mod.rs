//! Conversations that outlive the process.

mod capture;
mod folder;
mod format;

use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::token::LlamaToken;

use llama_paging_sys::{LLAMA_STATE_SEQ_VERSION, llama_paging_cell};

use capture::Capture;
pub(crate) use folder::Folder;
use format::{Cache, History, Identity, SavedData, SavedStream};

use crate::error::{PagerError, Result};
use crate::hooks::{Runtime, Sequence, Stream};
use crate::layout::{BLOCK_TOKENS, Layer, Role};
use crate::residency::Stored;
use crate::store::checksum;

/// What an app saved with a sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conversation {
    /// The tokens, as they were given.
    pub tokens: Vec<LlamaToken>,
    /// The app's own bytes.
    pub metadata: Vec<u8>,
}

/// What a save did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SaveReport {
    /// Bytes written to flash: the blocks that had changed, and the conversation's own file.
    pub written_bytes: u64,
}

/// Named sequences on flash, from [`Pager::conversations`](crate::Pager::conversations).
///
/// A name has 1 to 200 bytes, with no slash, control character or leading dot. Where the file system ignores case, a
/// save is refused whose name differs only in case from another's.
///
/// ```no_run
/// # use llama_paging::{Pager, PagerConfig, PagerError, context::LlamaContext, token::LlamaToken};
/// # fn chat(context: &mut LlamaContext<'_>, new_turn: Vec<LlamaToken>) -> Result<(), PagerError> {
/// let pager = Pager::new(PagerConfig::new("cache").with_conversations("chats"))?;
/// // Load the model and make the context here.
/// let chats = pager.conversations()?;
/// let mut tokens = match chats.resume(context, 0, "holiday") {
///     Err(PagerError::NoSuchConversation(_)) => Vec::new(),
///     resumed => resumed?.tokens,
/// };
/// // Decode the new turn here.
/// tokens.extend(new_turn);
/// chats.save(context, 0, "holiday", &tokens, b"anything")?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Copy)]
pub struct Conversations<'pager> {
    runtime: &'pager Runtime,
    folder: &'pager Folder,
}

impl<'pager> Conversations<'pager> {
    pub(crate) fn new(runtime: &'pager Runtime, folder: &'pager Folder) -> Self {
        Self { runtime, folder }
    }

    /// Saves a sequence, writing only the KV blocks that flash does not hold yet. When it returns,
    /// the save survives a loss of power.
    ///
    /// # Errors
    ///
    /// If flash is full or fails, the quota is reached, or the context is not paged. The name then
    /// holds either the last save or this one, whole.
    pub fn save(
        &self,
        context: &mut LlamaContext<'_>,
        sequence: i32,
        name: &str,
        tokens: &[LlamaToken],
        metadata: &[u8],
    ) -> Result<SaveReport> {
        self.runtime.check_ready()?;
        let sequence = Sequence::of(self.runtime, context, sequence)?;
        let streams = sequence.streams()?;
        let identity = identify(&sequence, &streams)?;
        let mut index = self.folder.lock();
        self.folder.check_name(name)?;
        let written_before = self.runtime.engine.stats().bytes_written;

        let earlier = index.slots_of(name).map(|slot| (slot.address.checksum, slot.clone())).collect();
        let mut capture = Capture {
            engine: &self.runtime.engine,
            store: &self.folder.store,
            earlier,
            slots: Default::default(),
            written_bytes: 0,
        };
        let cache = Cache {
            identity,
            recurrent_version: LLAMA_STATE_SEQ_VERSION,
            recurrent_state: sequence.recurrent_state()?,
            streams: streams.iter().map(|stream| capture.stream(stream)).collect::<Result<_>>()?,
        };
        let Capture { earlier, slots, written_bytes, .. } = capture;
        drop(earlier);
        let history = History { tokens: tokens.iter().map(|token| token.0).collect(), metadata: metadata.to_vec() };
        self.runtime
            .engine
            .note_written(written_bytes + self.folder.commit(&mut index, name, &history, &cache, slots)?);
        Ok(SaveReport { written_bytes: self.runtime.engine.stats().bytes_written - written_before })
    }

    /// Replaces a sequence with a saved one. Its KV counts as evicted, so this reads none of it, and
    /// the next decode restores it while it computes.
    ///
    /// A damaged KV block shows only then: the decode fails, and [`Pager::take_error`](crate::Pager::take_error)
    /// says why. Clear the sequence and decode its tokens again.
    ///
    /// # Errors
    ///
    /// If there is no such conversation, it is damaged, it was saved with another model or other KV
    /// settings, or it does not fit. The sequence is left as it was, and [`Conversations::history`]
    /// may still work.
    pub fn resume(&self, context: &mut LlamaContext<'_>, sequence: i32, name: &str) -> Result<Conversation> {
        self.runtime.check_ready()?;
        let mut index = self.folder.lock();
        let (conversation, cache) = (self.history(name)?, self.folder.cache(name)?);
        let mut sequence = Sequence::of(self.runtime, context, sequence)?;
        let mut streams = sequence.streams()?;
        check_match(name, &cache, identify(&sequence, &streams)?, &streams)?;
        let slots = self.folder.claim(&mut index, name, &cache)?;

        let (mut emptied, mut mapped) = (Vec::new(), Vec::new());
        for (saved, stream) in cache.streams.iter().zip(&mut streams) {
            for (block, place) in saved.blocks.iter().zip(place_cells(saved, stream)?) {
                for ((buffer, tensor), data) in stream.tensors.iter().zip(&block.data) {
                    let unit = stream.unit(buffer, tensor, place);
                    emptied.push(unit.alone());
                    let stored =
                        data.map(|SavedData { address, degraded }| Stored { slot: slots[&address].clone(), degraded });
                    mapped.extend(stored.map(|stored| (unit, stored)));
                }
            }
        }
        self.runtime.engine.read_ahead(Default::default());
        sequence.clear();
        self.runtime.engine.clear(&emptied);
        self.runtime.engine.map_blocks(mapped);
        sequence.fill(&cache.recurrent_state, &streams).inspect_err(|_| sequence.clear())?;
        Ok(conversation)
    }

    /// Starts to read a conversation's KV into RAM, and returns at once. Call it before loading the model: flash is
    /// then busy while llama.cpp parses the vocabulary and makes the context, and [`Conversations::resume`] finds the
    /// blocks waiting. Weights go first, nothing is read while memory is short, and an eviction frees what was.
    ///
    /// # Errors
    ///
    /// If there is no such conversation, or its file is damaged.
    pub fn prefetch(&self, name: &str) -> Result<()> {
        self.runtime.check_ready()?;
        let mut index = self.folder.lock();
        self.folder.check_own(name)?;
        let cache = self.folder.cache(name)?;
        let slots = self.folder.claim(&mut index, name, &cache)?;
        let blocks = cache.streams.iter().flat_map(|stream| &stream.blocks);
        let mut saved: Vec<_> = blocks.flat_map(|block| block.data.iter().enumerate()).collect();
        saved.sort_by_key(|&(tensor, _)| tensor);
        let in_order = saved.into_iter().filter_map(|(_, data)| Some(slots[&data.as_ref()?.address].clone()));
        self.runtime.engine.read_ahead(in_order.collect());
        Ok(())
    }

    /// A conversation's tokens and metadata, which are kept apart from its KV and need no model.
    ///
    /// # Errors
    ///
    /// If there is no such conversation, or that part of it is damaged.
    pub fn history(&self, name: &str) -> Result<Conversation> {
        self.runtime.check_ready()?;
        let History { tokens, metadata } = self.folder.history(name)?;
        Ok(Conversation { tokens: tokens.into_iter().map(LlamaToken).collect(), metadata })
    }

    /// The names of all conversations, sorted.
    ///
    /// # Errors
    ///
    /// If the folder cannot be read.
    pub fn list(&self) -> Result<Vec<String>> {
        self.runtime.check_ready()?;
        self.folder.list()
    }

    /// Deletes a conversation, and frees the blocks that no other conversation or context uses.
    ///
    /// # Errors
    ///
    /// If there is no such conversation, or the folder cannot be written.
    pub fn delete(&self, name: &str) -> Result<()> {
        self.runtime.check_ready()?;
        self.runtime.engine.read_ahead(Default::default());
        self.folder.delete(&mut self.folder.lock(), name)
    }
}

impl std::fmt::Debug for Conversations<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Conversations").finish_non_exhaustive()
    }
}

fn identify(sequence: &Sequence<'_>, streams: &[Stream]) -> Result<Identity> {
    let mut tensors = Vec::new();
    for (number, stream) in streams.iter().enumerate() {
        for (buffer, tensor) in &stream.tensors {
            let part = &buffer.region.parts[tensor.first_unit];
            let (Layer::Block(layer), Some(block)) = (part.layer, part.kv()) else { continue };
            let is_value = block.shape.role == Role::Value;
            tensors.extend([
                number as u32,
                layer,
                is_value.into(),
                tensor.element as _,
                block.shape.channels as u32,
                block.shape.transposed.into(),
            ]);
        }
    }
    let hash = |words: &mut dyn Iterator<Item = u32>| checksum(&words.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    Ok(Identity {
        model: sequence.model_identity()?,
        tensors: hash(&mut tensors.into_iter()),
        settings: hash(&mut sequence.settings().iter().map(|value| value.to_bits())),
    })
}

fn check_match(name: &str, cache: &Cache, live: Identity, streams: &[Stream]) -> Result<()> {
    let fits = |(saved, stream): (&SavedStream, &Stream)| {
        saved.blocks.iter().all(|block| block.data.len() == stream.tensors.len())
    };
    let same_shape = cache.streams.len() == streams.len() && cache.streams.iter().zip(streams).all(fits);
    let what = match cache.identity {
        saved if saved.model != live.model => "another model",
        saved if saved.tensors != live.tensors || !same_shape => "another KV type or flash attention setting",
        saved if saved.settings != live.settings => "other RoPE or attention settings",
        _ if !cache.recurrent_state.is_empty() && cache.recurrent_version != LLAMA_STATE_SEQ_VERSION => {
            "recurrent state from another version of llama.cpp"
        }
        _ => return Ok(()),
    };
    Err(PagerError::Mismatch { name: name.to_owned(), what })
}

/// Chooses a block for each saved one, and marks its cells as the sequence's. Blocks go back where
/// they were if they can, since the order of cells decides how attention's sums round.
fn place_cells(saved: &SavedStream, stream: &mut Stream) -> Result<Vec<usize>> {
    let blocks = stream.cells.chunks(BLOCK_TOKENS).enumerate();
    let free: Vec<usize> =
        blocks.filter(|(_, cells)| cells.iter().all(|cell| !cell.theirs)).map(|(block, _)| block).collect();
    let mut places: Vec<usize> = saved.blocks.iter().map(|block| block.number as usize).collect();
    if places.iter().all(|place| free.binary_search(place).is_ok()) {
        stream.head = saved.head.min(stream.cells.len() as u32);
    } else {
        places =
            free.get(..places.len()).ok_or(PagerError::NoRoom { needed: places.len(), free: free.len() })?.to_vec();
        stream.head = (places[0] * BLOCK_TOKENS) as u32;
    }

    stream.cells.iter_mut().for_each(|cell| cell.ours = false);
    for (block, place) in saved.blocks.iter().zip(&places) {
        for cell in &block.cells {
            let [position, x, y, token] = cell.fields;
            let live = llama_paging_cell { position, x, y, token, ours: true, theirs: false };
            stream.cells[place * BLOCK_TOKENS + usize::from(cell.place)] = live;
        }
    }
    Ok(places)
}
