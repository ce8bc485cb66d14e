#!/bin/sh
# Fails if a file under the folder $1, but outside its device/, uses CUDA's runtime or driver.
cd "$1" || exit 1
headers='[<"](cuda[a-z_]*\.h|device/cuda/)'
names='\b(cuda[A-Z]|cu[A-Z][a-z]|CU[a-z]|CU_|CUDA(RT)?_[A-Z]+\b|EPF_CUDA\b|EPF_CUDA_TRY)|<<<'
! grep -rnE --include='*.c' --include='*.h' --include='*.cu' --include='*.cuh' \
    --exclude-dir=device "$headers|$names" .
