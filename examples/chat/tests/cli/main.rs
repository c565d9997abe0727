//! The `llama-paging` binary, run as people and scripts run it.

mod chat;
mod conversation;
mod errors;
mod fetch;
mod gpu;
mod mock_hub;
mod terminal;
mod user;
