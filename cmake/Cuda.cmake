# Finds the CUDA toolkit, and sets EPFLOW_WITH_CUDA.
set(EPFLOW_WITH_CUDA OFF)
if(NOT EPFLOW_CUDA OR EPFLOW_HIP OR EPFLOW_EMULATE)
    return()
endif()

find_package(CUDAToolkit 12.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    if(NOT EPFLOW_CUDA STREQUAL "AUTO")
        message(FATAL_ERROR "EPFLOW_CUDA is ${EPFLOW_CUDA}, but no CUDA toolkit (12 or later) was found")
    endif()
    message(STATUS "No CUDA toolkit found: building the CPU back end only")
    return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(architectures 80-real 90-real 90-virtual)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
        list(APPEND architectures 100-real)
    endif()
    set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "GPU generations to compile for")
endif()
if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
set(EPFLOW_WITH_CUDA ON)

# The runtime is linked in and opens the driver when first used, and the kernels' host stubs use no
# C++ runtime, so the library loads with libc alone.
add_library(epflow_cuda_runtime INTERFACE)
target_link_libraries(epflow_cuda_runtime INTERFACE CUDA::cudart_static)
target_compile_options(epflow_cuda_runtime INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>"
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${EPFLOW_WERROR}>>:-Werror=all-warnings>")
