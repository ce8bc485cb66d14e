epflow_test(recovery SOURCES test_recovery.c layer.c ../group/ranks.c BACKENDS cpu cuda)
epflow_test(rank_failures SOURCES test_rank_failures.c layer.c ../group/ranks.c BACKENDS cpu cuda)
