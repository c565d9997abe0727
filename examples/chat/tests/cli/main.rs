//! The `llama-paging` binary, run as people and scripts run it.

mod chat;
mod conversation;
mod errors;
mod fetch;
#[cfg(unix)]
mod gpu;
mod mock_hub;
#[cfg(unix)]
mod terminal;
mod user;
