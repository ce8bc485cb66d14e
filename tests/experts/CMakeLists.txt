epflow_test(feed_forward SOURCES test_feed_forward.c trial.c BACKENDS portable avx2 avx512 cuda)
