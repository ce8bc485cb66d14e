epflow_sources(backend.c ht.c choices.c ll.c fp8_sums.c gather.c gradients.c kernels.c
               kernels_portable.c link.c placement.c scatter.c sends.c step_ctx.c wait.c
               AVX2 kernels_avx2.c AVX512 kernels_avx512.c)
