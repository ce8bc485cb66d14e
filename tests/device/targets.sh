#!/bin/sh
# Compiles targets.cu with the nvcc $1, or else $EPFLOW_OLDEST_NVCC, for the GPUs that a build
# leaves out by default. Fails also if the machine code calls into the driver.
set -eu
nvcc=${1:-${EPFLOW_OLDEST_NVCC:-}}
[ -n "$nvcc" ] || { echo "SKIPPED: EPFLOW_OLDEST_NVCC does not name CUDA 12.0's nvcc"; exit 77; }
root=$(dirname "$0")/../..
cubin=$(mktemp)
trap 'rm -f "$cubin"' EXIT

compile() {
    "$nvcc" -std=c++17 -DEPF_WITH_CUDA=1 -I"$root/src" -I"$root/include" -cubin -o "$cubin" \
        -gencode "arch=compute_$1,code=sm_$2" "$root/tests/device/targets.cu"
    if grep -q __cuda_syscall "$cubin"; then
        echo "compute_$1 for sm_$2 calls into the driver"
        exit 1
    fi
}

compile 89 89
if "$nvcc" --list-gpu-code | grep -qx sm_120; then
    compile 120 120
    compile 90 120 # as the driver does with the default build's PTX
fi
