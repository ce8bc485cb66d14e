#!/usr/bin/env bash
# sanitize.sh address|thread|emulated FOLDER [CMAKE_FLAG...]
# Builds the CPU back end in FOLDER under a sanitizer, and runs its suites there. "address" includes
# undefined behaviour. The benchmarks and MPI are left out, and the exchange's suite is cut short.
# "emulated" is "address" for the GPU's kernels, on the emulator. BUILD_ONLY=1 runs nothing.
set -euo pipefail
kind=$1 folder=$2 jobs=$(nproc)
shift 2
emulate=OFF
case $kind in
address)
    sanitizers=address,undefined
    suites=(-E 'cuda|mpi|nvshmem|bench|soak|^(abi|install|model|exchange)\.')
    ways=(threads processes loopback)
    targets=(all)
    ;;
thread)
    # A process maps each block of shared memory once, so races between thread ranks are seen.
    sanitizers=thread
    suites=(-R '^(bootstrap|group_faults|recovery|balancer_(steps|ranks)|live_(protocol|commit))\.cpu')
    suites[1]+='|^thread_pool\.cpu|^feed_forward\.avx2'
    ways=(threads)
    targets=(test_{exchange,bootstrap,group_faults,recovery,balancer_{steps,ranks},live_{protocol,commit}}
        test_{thread_pool,feed_forward})
    ;;
emulated)
    sanitizers=address,undefined
    suites=(-L '^emulated$')
    ways=()
    targets=(emulated_tests)
    emulate=ON
    ;;
*)
    echo "the kind is '$kind'; it must be address, thread or emulated" >&2
    exit 2
    ;;
esac

cmake -S "$(dirname "$0")/.." -B "$folder" "$@" -DEPFLOW_CUDA=OFF -DEPFLOW_EMULATE=$emulate \
    -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_C_FLAGS="-O1 -g1 -fsanitize=$sanitizers -fno-sanitize-recover=all"
cmake --build "$folder" --parallel "$jobs" --target "${targets[@]}"
[[ -z ${BUILD_ONLY:-} ]] || exit 0

# Older run times fail at their start where the kernel randomises many bits of an address.
run=()
if setarch -R true 2>/dev/null; then
    run=(setarch -R)
fi
export TSAN_OPTIONS="halt_on_error=1 suppressions=$(realpath "$(dirname "$0")/expected_races.txt")"
"${run[@]}" ctest --test-dir "$folder" --parallel "$jobs" --output-on-failure --no-tests=error \
    "${suites[@]}"
if ((${#ways[@]})); then
    "${run[@]}" "$folder/tests/test_exchange" cpu "${ways[@]}" ranks=3 effort=0.1 patience=10
fi
