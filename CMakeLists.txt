cmake_minimum_required(VERSION 3.24)

file(STRINGS include/epflow/core.h version_lines REGEX "#define EPF_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." version)
project(epflow VERSION ${version} LANGUAGES C
        DESCRIPTION "Expert parallelism for Mixture-of-Experts models")

set(EPFLOW_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO")
option(EPFLOW_HIP "Experimental: build the GPU back end for AMD GPUs, in CUDA's place" OFF)
option(EPFLOW_BUILD_TOOLS "Build the benchmark, examples and tests" ${PROJECT_IS_TOP_LEVEL})
option(EPFLOW_PYTHON "Build the Python package" OFF)
option(EPFLOW_EMULATE "For tests: run the CUDA back end's kernels on the CPU" OFF)
option(EPFLOW_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
include(cmake/Cuda.cmake)
include(cmake/Hip.cmake)
include(cmake/Plugin.cmake)

# What all of the project's own code compiles with. Contraction is off because results must not
# depend on where a compiler chose to fuse a multiply and an add.
add_library(epflow_options INTERFACE)
target_include_directories(epflow_options INTERFACE include src)
target_compile_definitions(epflow_options INTERFACE
    _GNU_SOURCE EPF_VERSION_TEXT="${PROJECT_VERSION}"
    EPF_WITH_CUDA=$<OR:$<BOOL:${EPFLOW_WITH_CUDA}>,$<BOOL:${EPFLOW_HIP}>,$<BOOL:${EPFLOW_EMULATE}>>)
target_compile_options(epflow_options INTERFACE
    "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wstrict-prototypes;-ffp-contract=off>"
    "$<$<AND:$<COMPILE_LANGUAGE:C>,$<BOOL:${EPFLOW_WERROR}>>:-Werror>")
target_link_libraries(epflow_options INTERFACE Threads::Threads m ${CMAKE_DL_LIBS})
if(EPFLOW_WITH_CUDA)
    target_link_libraries(epflow_options INTERFACE epflow_cuda_runtime)
elseif(EPFLOW_HIP)
    target_link_libraries(epflow_options INTERFACE epflow_hip_runtime)
endif()

include(cmake/Emulated.cmake)

add_library(epflow_objects OBJECT)
target_link_libraries(epflow_objects PRIVATE epflow_options)

# Adds an area's files to the library. Those after AVX2, AVX512 and CUDA are built only where the
# target has them, and the first two get that instruction set's flags.
function(epflow_sources)
    cmake_parse_arguments(ARG "" "" "AVX2;AVX512;CUDA" ${ARGN})
    target_sources(epflow_objects PRIVATE ${ARG_UNPARSED_ARGUMENTS})
    if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
        set(AVX2_flags -mavx2 -mfma -mf16c)
        set(AVX512_flags ${AVX2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
        foreach(isa AVX2 AVX512)
            foreach(source ${ARG_${isa}})
                target_sources(epflow_objects PRIVATE ${source})
                set_source_files_properties(${source} TARGET_DIRECTORY epflow_objects
                                            PROPERTIES COMPILE_OPTIONS "${${isa}_flags}")
            endforeach()
        endforeach()
    endif()
    if(EPFLOW_WITH_CUDA)
        target_sources(epflow_objects PRIVATE ${ARG_CUDA})
    elseif(EPFLOW_HIP)
        epflow_hip_sources(${ARG_CUDA})
    elseif(EPFLOW_EMULATE)
        epflow_emulate_sources(${ARG_CUDA})
    endif()
endfunction()

# Adds each folder of `parent` that has its own list of files.
function(epflow_subfolders parent)
    file(GLOB lists CONFIGURE_DEPENDS ${parent}/*/CMakeLists.txt)
    foreach(list ${lists})
        cmake_path(GET list PARENT_PATH folder)
        add_subdirectory(${folder})
    endforeach()
endfunction()

epflow_subfolders(src)

set(objects $<TARGET_OBJECTS:epflow_objects>)
if(EPFLOW_WITH_CUDA)
    list(APPEND objects $<TARGET_OBJECTS:epflow_hopper_objects>)
elseif(EPFLOW_HIP)
    epflow_add_hip_sources()
elseif(EPFLOW_EMULATE)
    epflow_add_emulated_kernels()
    list(APPEND objects $<TARGET_OBJECTS:epflow_emulator> $<TARGET_OBJECTS:epflow_kernels_32>)
endif()

add_library(epflow SHARED ${objects})
add_library(epflow::epflow ALIAS epflow)
target_link_libraries(epflow PRIVATE epflow_options)
target_include_directories(epflow PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_options(epflow PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
if(EPFLOW_HIP)
    target_link_options(epflow PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/hip.map)
endif()
# The soname does not follow the version: every release runs the programs of earlier ones.
set_target_properties(epflow PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 LINKER_LANGUAGE C)

# The same objects with their internal symbols in reach, for tests and the benchmark.
add_library(epflow_static STATIC ${objects})
target_link_libraries(epflow_static PUBLIC epflow_options)
set_target_properties(epflow_static PROPERTIES LINKER_LANGUAGE C)

# Programs in the build tree link the library statically, and find its plug-ins by their run path.
get_property(plugins GLOBAL PROPERTY EPFLOW_PLUGINS)
if(plugins)
    add_dependencies(epflow ${plugins})
    add_dependencies(epflow_static ${plugins})
    set(CMAKE_BUILD_RPATH ${PROJECT_BINARY_DIR})
endif()

include(cmake/Install.cmake)

if(EPFLOW_PYTHON)
    add_subdirectory(python)
endif()

if(EPFLOW_BUILD_TOOLS)
    enable_testing()
    include(cmake/Tests.cmake)
    add_subdirectory(tools)
    add_subdirectory(examples)
    add_subdirectory(tests)
endif()
