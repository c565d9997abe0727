#!/bin/bash
# Installs Mesa's software Vulkan driver into the target folder, and prints the path for VK_ICD_FILENAMES.
# Debian 12's Mesa 22.3 will not do: it follows descriptors that a shader does not use, into buffers that are freed.
set -euo pipefail
cd "$(dirname "$0")/.."

VERSION=26.2.3

prefix=$(realpath -m "${CARGO_TARGET_DIR:-target}/backends/lavapipe-$VERSION")
driver=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json
if [[ ! -f $driver ]]; then
    command -v micromamba >/dev/null || {
        echo "lavapipe: micromamba was not found; install it, or set VK_ICD_FILENAMES to a Vulkan driver" >&2
        exit 1
    }
    echo "lavapipe: installing Mesa $VERSION into $prefix, to run Vulkan on the CPU" >&2
    micromamba create -q -y -p "$prefix" -c conda-forge "mesa-lavapipe=$VERSION" >&2
fi
echo "$driver"
