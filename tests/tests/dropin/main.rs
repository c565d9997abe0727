//! Every llama-cpp-2 call and every model family gives stock's results, whenever and however much is evicted.

mod generated;
