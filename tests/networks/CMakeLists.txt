# Networks for the GPU-initiated kernels that need no network card.
if(TARGET epflow-nccl_gin)
    # Beside the plug-ins, where the tests find it.
    add_library(epflow-test-rma MODULE rma_plugin.c ${PROJECT_SOURCE_DIR}/tools/support/delayed.c
                ${PROJECT_SOURCE_DIR}/src/comm/system.c ${EPFLOW_PLUGIN_GPU_SOURCES})
    target_include_directories(epflow-test-rma PRIVATE ${PROJECT_SOURCE_DIR}/tools)
    target_link_libraries(epflow-test-rma PRIVATE epflow_options)
    # NCCL unloads a plug-in with its last communicator, and this one keeps its stream.
    target_link_options(epflow-test-rma PRIVATE LINKER:-z,nodelete LINKER:--exclude-libs,ALL)
    set_target_properties(epflow-test-rma PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
    add_dependencies(epflow_check epflow-test-rma)

    epflow_test(old_nccl SOURCES test_old_nccl.c)
    set_target_properties(test_old_nccl PROPERTIES ENABLE_EXPORTS ON)
else()
    epflow_skipped_test(old_nccl.cpu "the build found no NCCL 2.32 or later")
endif()

set(layer ../recovery/layer.c ../group/ranks.c)
if(NOT EPFLOW_EMULATE)
    foreach(name masks late_signals)
        epflow_test(nccl_gin_${name} SOURCES test_${name}.c ${layer} BACKENDS cuda)
    endforeach()
    epflow_test(nccl_gin_choice SOURCES test_choice_nccl.c ${layer} BACKENDS cuda)
    target_link_options(test_nccl_gin_choice PRIVATE LINKER:--wrap=epf_identify_host)
    # Never built. It gives clang-tidy the files' flags.
    add_library(networks_for_lint OBJECT EXCLUDE_FROM_ALL
                delayed_link.c rma_plugin.c test_choice.c test_old_nccl.c ways_delayed.c)
    target_link_libraries(networks_for_lint PRIVATE epflow_check)
else()
    set(kernels ${PROJECT_SOURCE_DIR}/src/exchange/gpu_initiated)
    add_library(delayed_net OBJECT)
    epflow_emulate_kernels(delayed_net 32 delayed_net.cu ${kernels}/steps.cu ${kernels}/rounds.cu)
    epflow_test_program(exchange_delayed SOURCES ways_delayed.c delayed_link.c
                        LIBRARIES exchange_suite delayed_net)
    foreach(name masks late_signals)
        epflow_test_program(${name}_delayed SOURCES test_${name}.c ${layer} delayed_link.c
                            LIBRARIES delayed_net)
        target_compile_definitions(test_${name}_delayed PRIVATE EMULATED)
    endforeach()
    epflow_test_program(choice SOURCES test_choice.c ${layer} delayed_link.c LIBRARIES delayed_net)
    target_link_options(test_choice PRIVATE LINKER:--wrap=epf_identify_host)
endif()
