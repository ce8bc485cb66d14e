epflow_sources(gate.c cpu/portable.c AVX2 cpu/avx2.c AVX512 cpu/avx512.c CUDA gpu/launch.cu)

# A row's bits must not depend on which kernel ran, so nothing is fused unless the source says so.
set_source_files_properties(gpu/launch.cu TARGET_DIRECTORY epflow_objects
                            PROPERTIES COMPILE_OPTIONS -fmad=false)
