# What a plug-in adds to its files in order to use src/device/gpu.h.
set(EPFLOW_PLUGIN_GPU_SOURCES device/cuda/context.c device/cuda/driver.c device/cuda/runtime.c
    core/status.c)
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
        install(TARGETS epflow-${name} LIBRARY DESTINATION epflow COMPONENT python EXCLUDE_FROM_ALL)
    endif()
    set_property(GLOBAL APPEND PROPERTY EPFLOW_PLUGINS epflow-${name})
endfunction()
