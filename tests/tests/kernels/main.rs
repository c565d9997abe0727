//! The attention kernel and the codecs, as the pager uses them.

mod attention;
mod lossy;
mod panics;
