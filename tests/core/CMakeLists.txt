epflow_test(core SOURCES test_core.c)
epflow_test(thread_pool SOURCES test_thread_pool.c)
