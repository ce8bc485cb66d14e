epflow_sources(convert.c count.c cpu/rows.c cpu/counts.c CUDA gpu/rows.cu gpu/counts.cu)
