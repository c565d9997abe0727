use super::Element::*;
use super::*;

/// The digests are of what ggml's own `make_block_*` functions give for the same input. They cover every layout that it
/// chooses on x86-64 or AArch64, whichever CPU runs this.
#[test]
fn every_back_end_gives_the_bytes_of_ggml_in_each_of_its_layouts() {
    let digests: [(_, _, _, u64); _] = [
        (Q4_0, 8, 8, 0xc7aa_29dd_7947_533d),
        (Q4_0, 4, 8, 0x6315_1d92_00b2_cd3d),
        (Q4_0, 4, 4, 0xc689_eab0_2db0_28bd),
        (Q8_0, 4, 8, 0xe364_10a6_77e7_d9c0),
        (Q8_0, 4, 4, 0x2d43_2853_a988_abc0),
        (Iq4Nl, 8, 8, 0x2163_786f_5c34_f93d),
        (Iq4Nl, 4, 4, 0x1904_f2f2_c693_86bd),
        (Mxfp4, 8, 8, 0x2023_a7f9_b120_e842),
        (Mxfp4, 4, 4, 0x287d_fc39_028a_db42),
        (Q2K, 8, 8, 0x4118_d6b2_4f0e_56ed),
        (Q4K, 8, 8, 0x901d_7c77_d00d_4350),
        (Q5K, 8, 8, 0xbf3a_b053_3f39_b2f7),
        (Q6K, 8, 8, 0xf431_3b07_f954_d6e5),
        (Q4K, 8, 4, 0xba00_ca6f_85e7_81d0),
        (Q5K, 8, 4, 0x2901_a654_2ea8_4f77),
        (Q6K, 8, 4, 0x9235_6c66_2db3_53e5),
    ];
    let backends = Backend::all("repacking");
    for (element, rows, chunk, expected) in digests {
        let (layout, row_bytes) = (Layout { element, rows, chunk }, 3 * element.block_bytes());
        assert!(Layout::candidates(element).any(|candidate| candidate == layout), "{layout:?}");
        let source: Vec<_> =
            (0..16 * row_bytes as u32).map(|i| ((i * i).wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for backend in backends {
            let mut out = vec![0; source.len()];
            layout.apply(backend, row_bytes, &source, &mut out);
            let digest = out.iter().fold(0u64, |digest, &byte| digest.wrapping_mul(31).wrapping_add(byte.into()));
            assert_eq!(digest, expected, "{layout:?} on {}", backend.name());
        }
    }
}
