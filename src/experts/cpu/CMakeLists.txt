epflow_sources(backend.c mxfp4.c portable.c AVX2 avx2.c AVX512 avx512.c)
