epflow_sources(CUDA backend.c memory.c reset.c)

# The kernels are compiled once. Each plug-in links them with its own net.cuh.
if(EPFLOW_WITH_CUDA)
    foreach(part steps rounds)
        add_library(epflow_put_${part} OBJECT EXCLUDE_FROM_ALL ${part}.cu)
        target_link_libraries(epflow_put_${part} PRIVATE epflow_options)
        epflow_compile_for_link(epflow_put_${part})
    endforeach()
endif()
