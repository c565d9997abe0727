#!/bin/sh
# Runs the JNI example under a desktop JVM, and freezes it over and over as Android's freezer would.
# Usage: examples/android/run.sh [MODEL.gguf]   (default: $LLAMA_PAGING_TEST_MODEL)
set -eu

model=${1:-${LLAMA_PAGING_TEST_MODEL:-}}
if [ ! -f "$model" ]; then
    echo "usage: $0 MODEL.gguf (\`llama-paging fetch\` prints the path of one)" >&2
    exit 2
fi
model=$(realpath "$model")
cd "$(dirname "$0")/../.."

# The same selection as the Makefile's, so that nothing is built twice.
cargo build --release --workspace
release=${CARGO_TARGET_DIR:-target}/release
work=$(mktemp -d "$release/android.XXXXXX")
trap 'rm -rf "$work"' EXIT

javac -d "$work" examples/android/java/org/example/paging/*.java
java -Xcheck:jni -Djava.library.path="$(realpath "$release")" -cp "$work" \
    org.example.paging.Desktop "$model" "$work/cache" <"$model" &
jvm=$!
trap 'kill -KILL "$jvm"; exit 130' INT TERM

(
    while kill -STOP "$jvm" 2>/dev/null; do
        sleep 0.01
        kill -CONT "$jvm"
        sleep 0.03
    done
) &
status=0
wait "$jvm" || status=$?
wait
exit "$status"
