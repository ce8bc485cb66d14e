epflow_test(feed_forward SOURCES test_feed_forward.c trial.c BACKENDS portable avx2 avx512 cuda)
epflow_test(layer SOURCES test_layer.c layer_rig.c ../group/ranks.c BACKENDS cpu cuda)
epflow_test(cpu_kernels SOURCES test_cpu_kernels.c BACKENDS portable avx2 avx512)
epflow_test(activation SOURCES test_activation.c BACKENDS portable avx2 avx512 cuda)
