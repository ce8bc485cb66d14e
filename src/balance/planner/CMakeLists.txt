epflow_sources(fresh.c groups.c inputs.c measure.c placement.c plan.c repair.c)
