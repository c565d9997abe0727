//! Showing a model a picture.

use std::path::{Path, PathBuf};

use llama_paging::context::LlamaContext;
use llama_paging::model::LlamaModel;
use llama_paging::mtmd::{
    MtmdBitmap, MtmdContext, MtmdContextParams, MtmdEvalError, MtmdInputText, mtmd_default_marker,
};
use llama_paging_models::Spec;

use crate::fixtures::data_folder;
use crate::{decode, tokens};

/// The path of a seeded projector for that model.
pub fn projector_path(spec: Spec) -> PathBuf {
    spec.write_projector(data_folder()).unwrap_or_else(|error| panic!("cannot generate a projector: {error:#}"))
}

/// Loads a projector on the CPU, or on the first GPU that the process has. `None` if llama.cpp refuses it.
pub fn load_projector(path: &Path, model: &LlamaModel, use_gpu: bool) -> Option<MtmdContext> {
    extern "C" fn ignore(_: llama_cpp_sys_2::ggml_log_level, _: *const libc::c_char, _: *mut libc::c_void) {}
    if std::env::var_os("LLAMA_PAGING_TEST_LOG").is_none() {
        // SAFETY: the callback is static, and `exclusive` keeps other threads out of mtmd.
        unsafe { llama_cpp_sys_2::mtmd_helper_log_set(Some(ignore), std::ptr::null_mut()) };
    }
    let params = MtmdContextParams { use_gpu, n_threads: 2, ..MtmdContextParams::default() };
    MtmdContext::init_from_file(path.to_str().expect("the path is UTF-8"), model, &params).ok()
}

/// A red disc on white.
pub fn red_disc(width: u32, height: u32) -> MtmdBitmap {
    let pixel = |x: u32, y: u32| {
        let is_inside = x.abs_diff(width / 2).pow(2) + y.abs_diff(height / 2).pow(2) < (height * 2 / 5).pow(2);
        if is_inside { [230, 20, 20] } else { [255; 3] }
    };
    let data: Vec<u8> = (0..height).flat_map(|y| (0..width).flat_map(move |x| pixel(x, y))).collect();
    MtmdBitmap::from_image_data(width, height, &data).expect("the picture has its size")
}

/// Appends `text` and then the picture to sequence 0.
pub fn show(
    context: &mut LlamaContext,
    projector: &mut MtmdContext,
    text: &str,
    picture: &MtmdBitmap,
) -> Result<(), MtmdEvalError> {
    let text =
        MtmdInputText { text: format!("{text}{}", mtmd_default_marker()), add_special: false, parse_special: true };
    let (chunks, next) =
        (projector.tokenize(text, &[picture]).expect("it tokenises"), context.kv_cache_seq_pos_max(0) + 1);
    chunks.eval_chunks(projector, context, next, 0, 512, false).map(drop)
}

/// Shows a small picture, and gives the logits after a few more tokens.
#[track_caller]
pub fn look(context: &mut LlamaContext, projector: &mut MtmdContext) -> Vec<f32> {
    show(context, projector, "a", &red_disc(128, 128)).expect("the picture is evaluated");
    decode(context, &tokens(3, 4))
}

/// Looks at three pictures, with a call of `between` before each, and gives all the logits.
#[track_caller]
pub fn look_thrice(model: &LlamaModel, spec: Spec, use_gpu: bool, between: &dyn Fn()) -> Vec<f32> {
    let mut projector = load_projector(&projector_path(spec), model, use_gpu).expect("the projector loads");
    let mut context = crate::context(model, crate::context_params(512));
    [(); 3].map(|()| (between(), look(&mut context, &mut projector)).1).concat()
}
