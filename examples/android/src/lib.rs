//! The native side of `org.example.paging.Engine`. docs/android.md shows it in an app.

mod engine;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use jni::JNIEnv;
use jni::objects::{JClass, JString};
use jni::sys::{jint, jlong};
use llama_paging::llama_backend::LlamaBackend;
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;

use crate::engine::Engine;

/// Android ends an app by killing its process, so the engine is never closed.
static ENGINE: OnceLock<Engine> = OnceLock::new();

fn engine() -> Result<&'static Engine> {
    ENGINE.get().context("Engine.open has not finished")
}

/// Turns an error or a panic into an `IllegalStateException`.
fn guard<'a, T: Default>(env: &mut JNIEnv<'a>, call: impl FnOnce(&mut JNIEnv<'a>) -> Result<T>) -> T {
    let result = catch_unwind(AssertUnwindSafe(|| call(env))).unwrap_or_else(|_| Err(anyhow!("the engine panicked")));
    result.unwrap_or_else(|error| {
        if !env.exception_check().unwrap_or(true) {
            // If this fails too, the JVM has an exception of its own pending.
            let _ = env.throw_new("java/lang/IllegalStateException", format!("{error:#}"));
        }
        T::default()
    })
}

fn open(
    env: &mut JNIEnv,
    cache: &JString,
    load: impl FnOnce(&LlamaBackend, &LlamaModelParams) -> Result<LlamaModel>,
) -> Result<()> {
    ensure!(ENGINE.get().is_none(), "the engine is open already");
    let engine = Engine::open(load, String::from(env.get_string(cache)?).as_ref())?;
    ENGINE.get_or_init(|| engine);
    Ok(())
}

/// Lifecycle calls can come before the model is open, when there is nothing to give back.
fn notify(env: &mut JNIEnv, call: impl FnOnce(&Engine)) {
    guard(env, |_| Ok(ENGINE.get().map(call)));
}

#[unsafe(no_mangle)]
extern "system" fn Java_org_example_paging_Engine_open(mut env: JNIEnv, _: JClass, model: JString, cache: JString) {
    guard(&mut env, |env| {
        let path = String::from(env.get_string(&model)?);
        ensure!(Path::new(&path).is_file(), "there is no model at {path}");
        open(env, &cache, |backend, params| {
            LlamaModel::load_from_file(backend, &path, params).with_context(|| format!("cannot load {path}"))
        })
    });
}

#[cfg(unix)]
#[unsafe(no_mangle)]
extern "system" fn Java_org_example_paging_Engine_openDescriptor(
    mut env: JNIEnv,
    _: JClass,
    descriptor: jint,
    offset: jlong,
    len: jlong,
    cache: JString,
) {
    guard(&mut env, |env| {
        ensure!(descriptor >= 0, "the descriptor is negative");
        // SAFETY: the app keeps the descriptor open during the call.
        let file = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into();
        let (offset, len) = (offset.try_into().context("the offset is negative")?, len.try_into().ok());
        open(env, &cache, |backend, params| Ok(llama_paging::load_from_open_file(backend, &file, offset, len, params)?))
    });
}

#[unsafe(no_mangle)]
extern "system" fn Java_org_example_paging_Engine_complete<'a>(
    mut env: JNIEnv<'a>,
    _: JClass,
    text: JString,
    tokens: jint,
) -> JString<'a> {
    guard(&mut env, |env| {
        let text = String::from(env.get_string(&text)?);
        let reply = engine()?.complete(&text, tokens.try_into().context("the number of tokens is negative")?)?;
        Ok(env.new_string(reply)?)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_org_example_paging_Engine_clear(mut env: JNIEnv, _: JClass) {
    guard(&mut env, |_| engine().map(Engine::clear));
}

#[unsafe(no_mangle)]
extern "system" fn Java_org_example_paging_Engine_residentBytes(mut env: JNIEnv, _: JClass) -> jlong {
    guard(&mut env, |_| Ok(engine()?.pager.stats().resident_bytes.try_into()?))
}

#[unsafe(no_mangle)]
extern "system" fn Java_org_example_paging_Engine_onTrimMemory(mut env: JNIEnv, _: JClass, level: jint) {
    notify(&mut env, |engine| engine.monitor.on_trim_memory(level));
}

#[unsafe(no_mangle)]
extern "system" fn Java_org_example_paging_Engine_onBackground(mut env: JNIEnv, _: JClass) {
    notify(&mut env, |engine| engine.monitor.on_background());
}

#[unsafe(no_mangle)]
extern "system" fn Java_org_example_paging_Engine_onForeground(mut env: JNIEnv, _: JClass) {
    notify(&mut env, |engine| engine.monitor.on_foreground());
}
