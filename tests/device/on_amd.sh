#!/usr/bin/env bash
# on_amd.sh PYTHON FOLDER [CMAKE_FLAG...]
# Builds the HIP back end in FOLDER, and runs every test and `epflow check` on this machine's GPUs.
# PYTHON has PyTorch for ROCm. A part that fails does not keep the others from running.
set -euo pipefail
python=$1 folder=$2
shift 2

# Without a GPU its tests would all be skipped, and the run would pass.
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count() if torch.version.hip else 0)') ||
    gpus=0
if ((gpus == 0)); then
    echo "$python has no PyTorch for ROCm that finds a GPU; set VENV to an environment that has." >&2
    exit 1
fi

cmake -S . -B "$folder" -DEPFLOW_HIP=ON "$@"
cmake --build "$folder" --parallel "$(nproc)"
EPFLOW_HIP=ON CMAKE_ARGS="$*" "$python" -m pip install --quiet '.[test]'
"$python" -m epflow info
"$python" -c 'import epflow; epflow._native.cuda_devices()'

# Ranks that are threads on one GPU wait for each other, so their streams need queues of their own.
export GPU_MAX_HW_QUEUES=${GPU_MAX_HW_QUEUES:-32}
failed=()
ctest --test-dir "$folder" --output-on-failure || failed+=("the C tests")
"$python" -m pytest || failed+=("the Python tests")
"$python" -m torch.distributed.run --standalone --nproc-per-node "$((gpus > 1 ? gpus : 2))" \
    -m epflow check --device cuda || failed+=("epflow check")

if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
echo "Passed"
