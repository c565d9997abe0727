#!/bin/bash
# Builds one of llama.cpp's own GPU back ends, unpatched, as a plug-in for `ggml_backend_load`, and prints its path.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")/.."

USAGE="usage: build-backend.sh vulkan|cuda [CMAKE FLAGS...]

Vulkan's C++ is not optimised, since tests need a quick build. To measure speed, add -DCMAKE_BUILD_TYPE=Release."

# llama.cpp uses VK_EXT_layer_settings, which came with this revision of Vulkan's headers.
OLDEST_HEADERS=272
FETCHED_HEADERS=1.4.341.0

fail() {
    echo "build-backend: $*" >&2
    exit 1
}

has_vulkan_headers() {
    printf '#include <vulkan/vulkan_core.h>\nstatic_assert(VK_HEADER_VERSION >= %d);\n' $OLDEST_HEADERS |
        c++ -std=c++17 -fsyntax-only -x c++ - 2>/dev/null
}

fetch_vulkan_headers() {
    [[ ! -f $1/include/vulkan/vulkan.hpp ]] || return 0
    command -v micromamba >/dev/null ||
        fail "Vulkan's headers are missing or older than 1.3.$OLDEST_HEADERS; install newer ones, or micromamba"
    echo "build-backend: installing Vulkan's headers into $1, as the system's are older than 1.3.$OLDEST_HEADERS" >&2
    micromamba create -q -y --no-deps -p "$1" -c conda-forge "libvulkan-headers=$FETCHED_HEADERS" >&2
}

backend=${1:-}
case $backend in
vulkan) flags=(-DCMAKE_BUILD_TYPE=None "-DCMAKE_"{C,CXX}"_FLAGS=-DNDEBUG") ;;
cuda) flags=(-DCMAKE_BUILD_TYPE=Release -DCMAKE_CUDA_ARCHITECTURES=native -DGGML_CUDA_NCCL=OFF) ;;
--help | -h)
    echo "$USAGE"
    exit
    ;;
*)
    echo "$USAGE" >&2
    exit 2
    ;;
esac
shift

# The plug-in brings its own libggml-base, which it finds beside itself wherever the folder is copied to.
flags+=("-DGGML_${backend^^}=ON" -DGGML_BACKEND_DL=ON -DBUILD_SHARED_LIBS=ON -DGGML_CPU=OFF -DGGML_NATIVE=OFF
    -DGGML_CCACHE=ON -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON "-DLLAMA_BUILD_"{APP,COMMON,EXAMPLES,SERVER,TESTS,TOOLS}=OFF)

work=$(realpath -m "${CARGO_TARGET_DIR:-target}/backends")
folder=$work/$backend
plugin=$folder/libggml-$backend.so
build=$work/$backend-build
crate=$(cargo metadata --quiet --format-version 1 --filter-platform "$(rustc --print host-tuple)" |
    grep -o '"manifest_path":"[^"]*/llama-cpp-sys-2[^/"]*/' | cut -d'"' -f4) || fail "cargo cannot find llama-cpp-sys-2"

# The recipe is written last, so a build that was cut short, or made from another llama.cpp, does not count.
recipe="$(basename "$crate") ${flags[*]} $*"
if [[ -f $plugin && -f $folder/recipe && $(<"$folder/recipe") == "$recipe" ]]; then
    echo "$plugin"
    exit
fi

if [[ $backend == cuda ]]; then
    command -v "${CUDACXX:-nvcc}" >/dev/null || fail "nvcc was not found; install the CUDA toolkit, or set CUDACXX"
else
    scripts/setup.sh vulkan >&2
    if ! has_vulkan_headers; then
        fetch_vulkan_headers "$work/vulkan-headers"
        flags+=("-DVulkan_INCLUDE_DIR=$work/vulkan-headers/include")
    fi
fi

echo "build-backend: building $plugin, which takes minutes; the log is $build/log" >&2
rm -rf "$build" "$folder"
mkdir -p "$build" "$folder"
if ! {
    cmake -S "${crate}llama.cpp" -B "$build" "${flags[@]}" "$@" &&
        cmake --build "$build" --target "ggml-$backend" --parallel "$(nproc)"
} >"$build/log" 2>&1; then
    tail -n 40 "$build/log" >&2
    fail "the build failed"
fi
cp -P "$build"/bin/libggml-{base,"$backend"}.so* "$folder"
rm -rf "$build"
echo "$recipe" >"$folder/recipe"
echo "$plugin"
