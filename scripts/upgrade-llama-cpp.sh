#!/bin/bash
# Keeps patches/ in step with llama.cpp, through a patched copy of its source in the target folder.
set -euo pipefail
shopt -s inherit_errexit nullglob
export LC_ALL=C
cd "$(dirname "$0")/.."

USAGE="usage: upgrade-llama-cpp.sh VERSION                move the patches to that release of llama-cpp-sys-2
       upgrade-llama-cpp.sh --edit                 make the patched copy from the release in Cargo.toml
       upgrade-llama-cpp.sh --write [DESCRIPTION]  write the patches from the copy; a new one needs a description"

work=$(realpath -m "${CARGO_TARGET_DIR:-target}/llama.cpp")
stock=$work/stock
patched=$work/patched
pinned=$(sed -n 's/^llama-cpp-sys-2 = .*"=\([^"]*\)".*/\1/p' Cargo.toml)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

fail() {
    echo "upgrade: $*" >&2
    exit 1
}

sha256() { sha256sum <"$1" | cut -d' ' -f1; }
target_of() { sed -n '/^+++ b\//{s///p;q}' "$1"; }
base_of() { sed -n '/^Base-SHA256: /{s///p;q}' "$1"; }
description_of() { sed '/^Base-SHA256: /,$d' "$1"; }
without_description() { sed -n '/^Base-SHA256: /,$p' "$1"; }
patch_to_scratch() { patch --silent --force --fuzz=0 --reject-file=- --output="$scratch/ours" "$2" "$1" >&2; }
is_made_for() { [[ -f $2 && $(base_of "$1") == "$(sha256 "$2")" ]]; }

# diff exits with 1 when it finds a difference, which is no error here.
differences() { diff "$@" || (($? == 1)); }

# Editors leave swap files and backups beside the files that they edit, so those are left out.
copy_differences() { (cd "$work" && differences -r -x '.*' -x '*~' "$@" stock patched); }

# Prints the folder of llama.cpp in a release. The lock file keeps cargo from fetching newer dependencies as well.
fetch() {
    local project=$scratch/fetch-$1 metadata crate
    mkdir -p "$project/src"
    touch "$project/src/lib.rs"
    cp Cargo.lock "$project"
    cat >"$project/Cargo.toml" <<TOML
[package]
name = "fetch"
edition = "2024"

[dependencies]
llama-cpp-sys-2 = { version = "=$1", default-features = false }

[workspace]
TOML
    metadata=$(cargo metadata --quiet --format-version 1 --manifest-path "$project/Cargo.toml" \
        --filter-platform "$(rustc --print host-tuple)") || fail "cargo cannot fetch llama-cpp-sys-2 $1"
    crate=$(grep -o "\"manifest_path\":\"[^\"]*/llama-cpp-sys-2[^/\"]*/" <<<"$metadata" | cut -d'"' -f4)
    echo "${crate}llama.cpp"
}

# Records the copy and the patches while they agree, so that a later run can tell which of them was edited.
record() {
    copy_differences >"$work/recorded.diff"
    rm -rf "$work/recorded-patches"
    cp -r patches "$work/recorded-patches"
}

# apply PATCH PINNED_SOURCE: puts one patch into the copy, and prints the outcome. Two lines of context can match in
# the wrong place of a file that has changed, so such a file gets a three-way merge with the one that was patched.
apply() {
    local patch=$1 target base result
    target=$(target_of "$patch")
    if [[ ! -f $stock/$target ]]; then
        echo "FAILED   $patch: this release has no $target; move the change, and delete the patch"
        return 1
    elif is_made_for "$patch" "$stock/$target"; then
        base=$stock/$target result="applied  $patch"
    elif is_made_for "$patch" "$2/$target"; then
        base=$2/$target result="merged   $patch: upstream changed $target"
    else
        echo "FAILED   $patch: its Base-SHA256 is not that of $target in this release or in $pinned"
        return 1
    fi
    if ! patch_to_scratch "$patch" "$base"; then
        echo "FAILED   $patch: its diff does not fit the file that it was made for"
        return 1
    fi
    if ! git merge-file --stdout --diff3 -L llama-paging -L "$pinned" -L upstream \
        "$scratch/ours" "$base" "$stock/$target" >"$patched/$target"; then
        echo "FAILED   $patch: it conflicts with upstream"
        grep -n '^<<<<<<< ' "$patched/$target" | cut -d: -f1 | while read -r line; do
            echo "         $patched/$target:$line"
        done
        return 1
    fi
    echo "$result"
}

# Makes the patched copy of a release, and fails after the last patch if any did not go in.
make_copy() {
    local version=$1 source pinned_source patch failures=0
    if [[ -f $work/recorded.diff ]] && ! copy_differences | cmp -s - "$work/recorded.diff"; then
        fail "$patched has edits that are in no patch; keep them with --write, or delete $work"
    fi
    source=$(fetch "$version")
    pinned_source=$(fetch "$pinned")
    rm -rf "$work"
    mkdir -p "$work"
    cp -r "$source" "$stock"
    cp -r "$source" "$patched"
    echo "$version" >"$work/version"
    [[ $version == "$pinned" ]] || differences -ru "$pinned_source" "$source" >"$work/upstream.diff"
    for patch in patches/*.patch; do
        apply "$patch" "$pinned_source" || failures=$((failures + 1))
    done
    record
    ((failures == 0)) || fail "$failures of the patches failed, and none was written. Mend $patched, then run --write"
}

# render FILE DESCRIPTION: prints the patch for one file of the copy.
render() {
    ! grep -qE '^(<<<<<<<|>>>>>>>) ' "$patched/$1" || fail "$patched/$1 still has a conflict"
    [[ $1 == *.c || $1 == *.cpp ]] || fail "$1 is not a C or C++ source file, so the build could not replace it"
    printf '%s\n\nBase-SHA256: %s\n\n' "$2" "$(sha256 "$stock/$1")"
    differences -U2 --label "a/$1" --label "b/$1" "$stock/$1" "$patched/$1"
}

# One change can be written as several diffs, so a patch that still gives the copy's file keeps its text.
is_current() {
    is_made_for "$1" "$stock/$2" && patch_to_scratch "$1" "$stock/$2" && cmp -s "$scratch/ours" "$patched/$2"
}

# Every patch is rendered before any is replaced, so a refusal leaves patches/ as it was.
write_patches() {
    local description=$1 next=$scratch/patches listing patch recorded target name
    [[ -f $work/recorded.diff ]] || fail "there is no patched copy; make one with --edit"
    mkdir "$next"
    listing=$(copy_differences --brief)
    ! grep '^Only in ' <<<"$listing" >&2 || fail "a patch cannot add or remove a file; undo that in $patched"
    sed -n 's/^Files stock\/\(.*\) and patched\/.* differ$/\1/p' <<<"$listing" >"$scratch/changed"

    : >"$scratch/covered"
    for patch in patches/*.patch; do
        target=$(target_of "$patch") recorded=$work/recorded-patches/${patch##*/}
        [[ -f $recorded && $(without_description "$patch") == "$(without_description "$recorded")" ]] ||
            fail "$patch has changed since the copy was made; delete $work, and start again"
        grep -qxF "$target" "$scratch/changed" ||
            fail "the copy has no change to $target; make it there, or delete $patch"
        is_current "$patch" "$target" || render "$target" "$(description_of "$patch")" >"$next/${patch##*/}"
        echo "$target" >>"$scratch/covered"
    done
    while read -r target; do
        [[ -n $description ]] || fail "$target has no patch; describe one new patch at a time with --write DESCRIPTION"
        name=$(basename "${target%.*}").patch
        [[ ! -e patches/$name ]] || fail "the patch for $target would be patches/$name, which is taken"
        render "$target" "$description" >"$next/$name"
        description=
    done < <(grep -vxFf "$scratch/covered" "$scratch/changed")

    for patch in "$next"/*; do
        cp "$patch" patches
        echo "wrote    patches/${patch##*/}"
    done
    record
}

print_remaining_steps() {
    local version
    version=$(<"$work/version")
    [[ $version != "$pinned" ]] || return 0
    echo
    echo "The patches are now for $version. What remains:"
    echo "1. Change $pinned to $version in these lines:"
    grep -rnF "$pinned" Cargo.toml README.md docs | sed 's/^/   /'
    echo "2. Read upstream's changes in $work/upstream.diff, then build and test as docs/migration.md says."
}

[[ -n $pinned ]] || fail "Cargo.toml does not pin llama-cpp-sys-2 with \"=VERSION\""
case $#:${1:-} in
1:--edit)
    make_copy "$pinned"
    echo "Edit the files in $patched, then run --write."
    ;;
[12]:--write)
    write_patches "${2:-}"
    print_remaining_steps
    ;;
1:[0-9]*.[0-9]*.[0-9]*)
    make_copy "$1"
    write_patches ""
    print_remaining_steps
    ;;
1:--help | 1:-h) echo "$USAGE" ;;
*)
    echo "$USAGE" >&2
    exit 2
    ;;
esac
