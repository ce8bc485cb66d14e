epflow_sources(arena.c blame.c config.c create.c faults.c host.c mask.c reset.c membership.c
               CUDA cuda.c)
