epflow_test(feed_forward SOURCES test_feed_forward.c trial.c BACKENDS portable avx2 avx512 cuda)
epflow_test(layer SOURCES test_layer.c layer_rig.c ../group/ranks.c BACKENDS cpu cuda)
epflow_add_test(layer.cuda.early_sends test_layer cuda early_sends)
epflow_add_test(layer.cuda.nccl_gin test_layer cuda nccl_gin invariant_mode_gives_the_same_bits
                a_graph_replays a_refusal_fails_the_peers_and_keeps_the_step)
epflow_test(cpu_kernels SOURCES test_cpu_kernels.c BACKENDS portable avx2 avx512)
epflow_test(activation SOURCES test_activation.c BACKENDS portable avx2 avx512 cuda)
