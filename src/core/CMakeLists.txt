epflow_sources(cpu_isa.c overlap.c status.c thread_pool.c)
