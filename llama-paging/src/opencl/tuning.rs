//! How kernels are shaped for a device, from its limits.

use super::driver::Facts;
use crate::os::io_alignment;

/// Every kernel can run in work-groups of this size.
pub(super) const MIN_GROUP: usize = 64;
/// What portable attention needs for a head of 256.
const MIN_LOCAL_BYTES: u64 = 12 << 10;
/// What the tiled matrix product needs.
const TILE_LOCAL_BYTES: u64 = 17 << 10;
/// What tiled attention needs.
const ATTENTION_TILE_LOCAL_BYTES: u64 = 25 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    /// A CPU: one item does a whole row with vector instructions, since barriers are dear there.
    Vector,
    /// Any GPU: neighbouring items read neighbouring bytes, and meet in local memory.
    Portable,
    /// NVIDIA from Ampere on: warp shuffles and matrix units, by inline PTX.
    Nvidia,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tuning {
    pub style: Style,
    /// The size of a work-group, where a kernel leaves it open and can run so many items.
    pub items: usize,
    pub has_tiles: bool,
    pub has_attention_tiles: bool,
    pub compute_units: usize,
    /// The driver rounds large allocations up to a multiple of this.
    pub granule: usize,
}

impl Tuning {
    pub fn new(facts: &Facts, portable: bool) -> Self {
        let style = match facts {
            _ if portable => Style::Portable,
            Facts { is_cpu: true, .. } => Style::Vector,
            Facts { nvidia_generation: 8.., .. } => Style::Nvidia,
            _ => Style::Portable,
        };
        Self {
            style,
            items: if facts.group_items >= 128 { 128 } else { MIN_GROUP },
            has_tiles: facts.group_items >= 256 && facts.local_bytes >= TILE_LOCAL_BYTES,
            has_attention_tiles: facts.group_items >= 256 && facts.local_bytes >= ATTENTION_TILE_LOCAL_BYTES,
            compute_units: facts.compute_units,
            granule: if facts.nvidia_generation > 0 { 2 << 20 } else { io_alignment() },
        }
    }

    /// How many items reduce a row of `width` together. The order of a sum depends on nothing else.
    pub fn team(&self, width: usize) -> usize {
        match self.style {
            Style::Vector => 1,
            _ if width <= 256 => 32,
            Style::Portable => MIN_GROUP,
            Style::Nvidia => 256,
        }
    }
}

/// Why the kernels cannot run on a device, if its properties already tell.
pub(super) fn shortcoming(facts: &Facts) -> Option<String> {
    let Facts { version: (major, minor), group_items, local_bytes, .. } = *facts;
    Some(match facts {
        Facts { available: false, .. } => "its driver says that it is not available".to_owned(),
        _ if (major, minor) < (1, 2) => format!("it has OpenCL {major}.{minor}, and 1.2 is needed"),
        Facts { has_compiler: false, .. } => "its driver has no compiler".to_owned(),
        Facts { little_endian: false, .. } => "it is big-endian".to_owned(),
        Facts { has_long: false, .. } => "it has no 64-bit integers".to_owned(),
        _ if group_items < MIN_GROUP => format!("a work-group has {group_items} items, and {MIN_GROUP} are needed"),
        _ if local_bytes < MIN_LOCAL_BYTES => {
            format!("it has {local_bytes} bytes of local memory, and {MIN_LOCAL_BYTES} are needed")
        }
        _ => return None,
    })
}
