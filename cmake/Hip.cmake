# With EPFLOW_HIP, the CUDA back end's files are compiled for AMD GPUs, on src/device/hip.
if(NOT EPFLOW_HIP)
    return()
endif()
if(EPFLOW_EMULATE OR (EPFLOW_CUDA AND NOT EPFLOW_CUDA STREQUAL "AUTO"))
    message(FATAL_ERROR "A build has one GPU back end: EPFLOW_HIP excludes EPFLOW_CUDA and EPFLOW_EMULATE")
endif()

# Tensor cores and cooperative launches are NVIDIA's. src/layer/hip takes the place of these.
set(EPFLOW_NOT_IN_HIP "^src/device/cuda/.*\\.c$" "^src/experts/gpu/" "^src/layer/gpu/(.*\\.cu|fused\\.c)$"
    "^src/exchange/gpu/ll/whole\\.cu$")
list(JOIN EPFLOW_NOT_IN_HIP "|" EPFLOW_NOT_IN_HIP)

set(CMAKE_HIP_ARCHITECTURES gfx942 CACHE STRING "AMD GPUs to compile for: gfx942, gfx950 or both")
if(NOT DEFINED CMAKE_HIP_COMPILER AND NOT DEFINED ENV{HIPCXX})
    find_program(CMAKE_HIP_COMPILER clang++ PATHS $ENV{ROCM_PATH} /opt/rocm
                 PATH_SUFFIXES llvm/bin lib/llvm/bin NO_DEFAULT_PATH)
    if(NOT CMAKE_HIP_COMPILER)
        message(FATAL_ERROR "EPFLOW_HIP is ON, but ROCm's clang++ was not found: set ROCM_PATH or HIPCXX")
    endif()
endif()
set(CMAKE_HIP_STANDARD 17)
set(CMAKE_HIP_VISIBILITY_PRESET hidden)
enable_language(HIP)

find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT}/include REQUIRED)
find_library(HIP_LIBRARY amdhip64 HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib REQUIRED)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
# That leaves out folders under the source tree, such as a virtual environment's.
cmake_path(GET HIP_LIBRARY PARENT_PATH hip_library_folder)
list(APPEND CMAKE_INSTALL_RPATH ${hip_library_folder})

add_library(epflow_hip_runtime INTERFACE)
target_compile_definitions(epflow_hip_runtime INTERFACE EPF_WITH_HIP=1 __HIP_PLATFORM_AMD__)
target_include_directories(epflow_hip_runtime INTERFACE ${PROJECT_SOURCE_DIR}/src/device/hip/include)
target_include_directories(epflow_hip_runtime SYSTEM INTERFACE ${HIP_INCLUDE_DIR})
target_link_libraries(epflow_hip_runtime INTERFACE ${HIP_LIBRARY})

# The kernels' host stubs use no C++ runtime, so C's compiler can link them.
set(EPFLOW_HIP_HOST_FLAGS -fno-exceptions -fno-rtti -fno-threadsafe-statics)
# HIP's __fmul_rn and __fadd_rn are plain operators, so only turning contraction off keeps them
# apart. The limit on users lets the compiler read a large argument in place: see builtins.cuh.
set(EPFLOW_HIP_FLAGS -include ${PROJECT_SOURCE_DIR}/src/device/hip/builtins.cuh
    -ffp-contract=off -fno-strict-aliasing ${EPFLOW_HIP_HOST_FLAGS}
    -mllvm -instcombine-max-copied-from-constant-users=10000
    -Wno-c++11-narrowing -Wno-c99-designator -Wno-pass-failed)

# epflow_target_hip_sources(TARGET files...)
# Adds the files, and has the .cu files among them compiled as HIP, without their options for nvcc.
function(epflow_target_hip_sources target)
    target_sources(${target} PRIVATE ${ARGN})
    list(FILTER ARGN INCLUDE REGEX "\\.cu$")
    set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target}
                                PROPERTIES LANGUAGE HIP COMPILE_OPTIONS "${EPFLOW_HIP_FLAGS}")
endfunction()

# Notes the CUDA files of epflow_sources, for epflow_add_hip_sources.
function(epflow_hip_sources)
    foreach(source ${ARGN})
        cmake_path(ABSOLUTE_PATH source NORMALIZE)
        file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
        if(NOT name MATCHES "${EPFLOW_NOT_IN_HIP}")
            set_property(GLOBAL APPEND PROPERTY EPFLOW_HIP_SOURCES ${source})
        endif()
    endforeach()
endfunction()

function(epflow_add_hip_sources)
    get_property(sources GLOBAL PROPERTY EPFLOW_HIP_SOURCES)
    epflow_target_hip_sources(epflow_objects ${sources}
        src/device/hip/runtime.c src/device/hip/shareable.c src/layer/hip/absent.c)
endfunction()

# epflow_rccl_plugin(files...)
# The transport nccl, on RCCL.
function(epflow_rccl_plugin)
    set(hints ${RCCL_ROOT} $ENV{RCCL_ROOT} ${CMAKE_HIP_COMPILER_ROCM_ROOT})
    find_path(RCCL_INCLUDE_DIR rccl/rccl.h HINTS ${hints} PATH_SUFFIXES include)
    find_library(RCCL_LIBRARY rccl HINTS ${hints} PATH_SUFFIXES lib)
    if(NOT RCCL_INCLUDE_DIR OR NOT RCCL_LIBRARY)
        message(STATUS "No RCCL found (set RCCL_ROOT): building without the NCCL transport")
        return()
    endif()
    epflow_plugin(nccl ${EPFLOW_PLUGIN_GPU_SOURCES})
    epflow_target_hip_sources(epflow-nccl ${ARGN})
    # RCCL's header brings more of HIP's, which builtins.cuh would disturb.
    list(FILTER ARGN INCLUDE REGEX "\\.cu$")
    set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS
                                "-include;hip/hip_runtime.h;${EPFLOW_HIP_HOST_FLAGS}")
    target_include_directories(epflow-nccl SYSTEM PRIVATE ${RCCL_INCLUDE_DIR})
    target_link_libraries(epflow-nccl PRIVATE ${RCCL_LIBRARY})
    set_target_properties(epflow-nccl PROPERTIES LINKER_LANGUAGE C)
endfunction()
