# What a plug-in adds to its files in order to use src/device/gpu.h.
set(EPFLOW_PLUGIN_GPU_SOURCES device/cuda/context.c device/cuda/driver.c device/cuda/runtime.c
    core/status.c)
if(EPFLOW_HIP)
    set(EPFLOW_PLUGIN_GPU_SOURCES device/hip/runtime.c core/status.c)
endif()
list(TRANSFORM EPFLOW_PLUGIN_GPU_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/)

# epflow_plugin(NAME files...)
# Builds and installs libepflow-NAME.so, a transport that the library loads when asked for it.
include(GNUInstallDirs)
function(epflow_plugin name)
    add_library(epflow-${name} MODULE ${ARGN})
    target_link_libraries(epflow-${name} PRIVATE epflow_options)
    # Hidden visibility does not reach the symbols that a device link adds.
    target_link_options(epflow-${name} PRIVATE LINKER:--as-needed
        LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/plugin.map)
    set_target_properties(epflow-${name} PROPERTIES
        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS epflow-${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
    if(EPFLOW_PYTHON)
        # Where pip puts NVIDIA's libraries, seen from the installed package.
        set_target_properties(epflow-${name} PROPERTIES
            INSTALL_RPATH "$ORIGIN/../nvidia/nccl/lib;$ORIGIN/../nvidia/nvshmem/lib")
        install(TARGETS epflow-${name} LIBRARY DESTINATION epflow COMPONENT python EXCLUDE_FROM_ALL)
    endif()
    set_property(GLOBAL APPEND PROPERTY EPFLOW_PLUGINS epflow-${name})
endfunction()

# For device code that a plug-in links. A kernel of 512 threads leaves each 128 registers, also in
# the functions that it calls.
function(epflow_compile_for_link target)
    set_target_properties(${target} PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-maxrregcount=128>)
endfunction()

# epflow_link_plugin(NAME files...)
# A transport whose files define src/exchange/gpu_initiated/net.cuh for the exchange's kernels.
function(epflow_link_plugin name)
    epflow_plugin(${name} ${ARGN} $<TARGET_OBJECTS:epflow_put_steps> ${EPFLOW_PLUGIN_GPU_SOURCES}
                  ${PROJECT_SOURCE_DIR}/src/exchange/gpu/launch.c
                  ${PROJECT_SOURCE_DIR}/src/comm/system.c)
    epflow_compile_for_link(epflow-${name})
    set_target_properties(epflow-${name} PROPERTIES CUDA_RESOLVE_DEVICE_SYMBOLS ON LINKER_LANGUAGE C)
endfunction()
