epflow_sources(activation.c cpu.c portable.c AVX2 avx2.c AVX512 avx512.c CUDA gpu.cu)
