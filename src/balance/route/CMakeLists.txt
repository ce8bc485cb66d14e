epflow_sources(balancer.c cpu.c loads.c plans.c rule_table.c rules.c rules_cpu.c step.c
               CUDA gpu/backend.c gpu/end_step.cu gpu/fused.cu gpu/route.cu gpu/rules.cu
                    gpu/share.cu)

# These must give the bits that the CPU and gating alone give, so nothing is fused.
set_source_files_properties(gpu/end_step.cu gpu/fused.cu TARGET_DIRECTORY epflow_objects
                            PROPERTIES COMPILE_OPTIONS -fmad=false)
