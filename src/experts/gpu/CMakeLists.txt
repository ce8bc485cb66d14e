epflow_sources(CUDA backend.c mma.cu plan.cu)

# wgmma exists only in sm_90a, which no list of generations selects, so this file has its own target.
if(EPFLOW_WITH_CUDA)
    add_library(epflow_hopper_objects OBJECT wgmma.cu)
    target_link_libraries(epflow_hopper_objects PRIVATE epflow_options)
    target_compile_options(epflow_hopper_objects PRIVATE -gencode=arch=compute_90a,code=sm_90a)
    set_target_properties(epflow_hopper_objects PROPERTIES CUDA_ARCHITECTURES OFF)
endif()
