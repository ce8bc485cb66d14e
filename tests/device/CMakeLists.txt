if(EPFLOW_WITH_CUDA)
    epflow_add_test(targets.nvcc ${CMAKE_CURRENT_SOURCE_DIR}/targets.sh ${CMAKE_CUDA_COMPILER})
else()
    epflow_skipped_test(targets.nvcc "the build has no CUDA")
endif()
epflow_add_test(targets.oldest_nvcc ${CMAKE_CURRENT_SOURCE_DIR}/targets.sh)

if(NOT EPFLOW_HIP)
    epflow_skipped_test(hip.machine_code "the build has no EPFLOW_HIP")
    return()
endif()

# These need no GPU, and none of the other tests' code.
add_executable(test_fake_hip test_fake_hip.c ../check.c ${PROJECT_SOURCE_DIR}/tools/support/device.c)
target_include_directories(test_fake_hip PRIVATE .. ${PROJECT_SOURCE_DIR}/tools)
target_compile_definitions(test_fake_hip PRIVATE $<TARGET_PROPERTY:epflow_check,COMPILE_DEFINITIONS>)
target_link_libraries(test_fake_hip PRIVATE epflow_static)
epflow_add_test(hip.fake_runtime test_fake_hip)

add_executable(test_no_amd_gpu test_no_amd_gpu.c)
target_compile_definitions(test_no_amd_gpu PRIVATE _DEFAULT_SOURCE)
target_link_libraries(test_no_amd_gpu PRIVATE epflow::epflow)
epflow_add_test(hip.no_gpu test_no_amd_gpu)
set_tests_properties(hip.no_gpu PROPERTIES ENVIRONMENT HIP_VISIBLE_DEVICES=-1)

add_library(hip_probes OBJECT)
epflow_target_hip_sources(hip_probes ordering.cu)
target_link_libraries(hip_probes PRIVATE epflow_options)
cmake_path(GET CMAKE_HIP_COMPILER PARENT_PATH llvm)
if(CMAKE_HIP_ARCHITECTURES MATCHES gfx942)
    epflow_add_test(hip.machine_code python3 ${CMAKE_CURRENT_SOURCE_DIR}/amd_code.py ${llvm}
                    $<TARGET_FILE:epflow> $<TARGET_OBJECTS:hip_probes>)
else()
    epflow_skipped_test(hip.machine_code "the build has no code for gfx942")
endif()

add_custom_target(hip_tests DEPENDS test_fake_hip test_no_amd_gpu hip_probes)
