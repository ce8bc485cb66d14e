epflow_sources(balancer.c cpu.c loads.c plans.c step.c
               CUDA gpu/backend.c gpu/end_step.cu gpu/fused.cu gpu/route.cu)

# These must give the bits that the CPU and gating alone give, so nothing is fused.
set_source_files_properties(gpu/end_step.cu gpu/fused.cu TARGET_DIRECTORY epflow_objects
                            PROPERTIES COMPILE_OPTIONS -fmad=false)
