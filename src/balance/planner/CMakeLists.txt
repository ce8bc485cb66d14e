epflow_sources(decode.c fresh.c groups.c inputs.c measure.c placement.c plan.c repair.c simulate.c)
