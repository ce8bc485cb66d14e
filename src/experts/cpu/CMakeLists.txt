epflow_sources(backend.c)
