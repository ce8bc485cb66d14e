epflow_sources(arena.c blame.c config.c create.c faults.c mask.c reset.c membership.c)
