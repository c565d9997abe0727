//! The attention kernel and the codecs, as the pager uses them.

mod attention;
mod compact;
mod lossy;
mod panics;
