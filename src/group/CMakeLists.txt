epflow_sources(arena.c blame.c config.c create.c faults.c host.c mask.c reset.c roll_call.c
               CUDA cuda.c)
