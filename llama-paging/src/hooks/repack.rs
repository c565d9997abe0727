//! Finds out how the CPU back end repacks a tensor, and the quickest way to do the same.

use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t};
use llama_paging_sys as sys;

use super::tensor::Tensor;
use crate::layout::{LazyRepack, Repack};
use crate::repack::{Element, Layout};
use crate::simd::Backend;
use crate::store::checksum;

/// Every layout of ggml's interleaves a number of rows that divides this.
const GGML_ROWS: usize = 16;
/// The blocks in each row of the sample that layouts are compared on.
const SAMPLE_BLOCKS: usize = 3;

/// `tensor` has been placed in `buffer`, which outlives the result's use.
pub(super) fn repacker(buffer: ggml_backend_buffer_t, tensor: Tensor) -> LazyRepack {
    let (stock, row_bytes) = (StockRepack::new(buffer, &tensor), tensor.nb[1]);
    LazyRepack::new(Box::new(move || match stock.layout() {
        Some(layout) => Repack {
            group_bytes: layout.rows * row_bytes,
            apply: Box::new(move |source, out| layout.apply(Backend::best(), row_bytes, source, out)),
        },
        None => Repack {
            group_bytes: GGML_ROWS * row_bytes,
            apply: Box::new(move |source, out| stock.apply(row_bytes, source, out)),
        },
    }))
}

/// Has the back end repack some rows, by showing it a tensor of just those.
struct StockRepack {
    buffer: ggml_backend_buffer_t,
    template: ggml::ggml_tensor,
}

// SAFETY: repacking reads only the tensor's type, shape and `extra`, which is a static table.
unsafe impl Send for StockRepack {}
// SAFETY: the template is only ever copied.
unsafe impl Sync for StockRepack {}

impl StockRepack {
    fn new(buffer: ggml_backend_buffer_t, tensor: &ggml::ggml_tensor) -> Self {
        // With no name, the patched back end does not log each piece.
        Self { buffer, template: ggml::ggml_tensor { name: [0; _], ..*tensor } }
    }

    fn apply(&self, row_bytes: usize, source: &[u8], out: &mut [u8]) {
        assert!(source.len() == out.len() && out.len().is_multiple_of(row_bytes));
        let ggml::ggml_tensor { ne, nb, .. } = self.template;
        let mut piece = ggml::ggml_tensor {
            ne: [ne[0] * row_bytes as i64 / nb[1] as i64, (out.len() / row_bytes) as i64, 1, 1],
            nb: [nb[0], row_bytes, out.len(), out.len()],
            data: out.as_mut_ptr().cast(),
            ..self.template
        };
        // SAFETY: the piece describes `out` exactly, and the buffer outlives every restore of it.
        unsafe {
            if let Some(set_tensor) = (*self.buffer.cast::<sys::ggml_backend_buffer>()).iface.set_tensor {
                set_tensor(self.buffer, &mut piece, source.as_ptr().cast(), 0, source.len());
            }
        }
    }

    /// The layout that gives the back end's bytes for a sample of noise, if there is one.
    fn layout(&self) -> Option<Layout> {
        let mut candidates = Layout::candidates(element_of(self.template.type_)?);
        let row_bytes = SAMPLE_BLOCKS * self.template.nb[0];
        let noise = (0usize..).flat_map(|index| checksum(&index.to_le_bytes()).to_le_bytes());
        let sample: Vec<_> = noise.take(GGML_ROWS * row_bytes).collect();
        let (mut expected, mut found) = (sample.clone(), sample.clone());
        self.apply(row_bytes, &sample, &mut expected);
        candidates.find(|layout| {
            layout.apply(Backend::best(), row_bytes, &sample, &mut found);
            found == expected
        })
    }
}

fn element_of(kind: ggml::ggml_type) -> Option<Element> {
    Some(match kind {
        ggml::GGML_TYPE_Q4_0 => Element::Q4_0,
        ggml::GGML_TYPE_Q8_0 => Element::Q8_0,
        ggml::GGML_TYPE_IQ4_NL => Element::Iq4Nl,
        ggml::GGML_TYPE_MXFP4 => Element::Mxfp4,
        ggml::GGML_TYPE_Q2_K => Element::Q2K,
        ggml::GGML_TYPE_Q4_K => Element::Q4K,
        ggml::GGML_TYPE_Q5_K => Element::Q5K,
        ggml::GGML_TYPE_Q6_K => Element::Q6K,
        _ => return None,
    })
}
