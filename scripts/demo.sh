#!/bin/sh
# Reads a long text, asks about it, evicts everything and asks again: demo.sh PATH_TO_CLI [CHAT FLAGS...]
set -eu

cli=${1:?usage: demo.sh PATH_TO_CLI [CHAT FLAGS...]}
shift
here=$(dirname "$0")
first="What is the name of the lighthouse keeper's dog?"
second="Where is the spare key to the lamp room kept?"

cat <<TEXT

The model reads $here/demo.txt ($(wc -w <"$here/demo.txt") words), and then gets these lines:

    > $first
    > /evict
    > $second

The line after each reply has its time to first token. The line between them has the memory before and after.

TEXT
printf '%s\n' "$first" /evict "$second" | "$cli" chat -f "$here/demo.txt" --temp 0 -n 40 "$@"
