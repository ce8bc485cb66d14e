epflow_sources(backend.c cpu_isa.c overlap.c status.c)
