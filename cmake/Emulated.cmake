# With EPFLOW_EMULATE, the CUDA back end runs on the CPU, on the emulator in tests/emulated.
if(NOT EPFLOW_EMULATE)
    return()
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    message(FATAL_ERROR "EPFLOW_EMULATE needs x86-64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()
enable_language(CXX)
set(EPFLOW_EMULATOR ${PROJECT_SOURCE_DIR}/tests/emulated)
# The emulator has its own in place of these.
set(EPFLOW_NOT_EMULATED "^src/device/cuda/(context|driver|shareable)\\.c$|^src/experts/gpu/mma\\.cu$")

target_include_directories(epflow_options INTERFACE ${EPFLOW_EMULATOR}/include)

add_library(epflow_kernel_options INTERFACE)
target_compile_options(epflow_kernel_options INTERFACE
    -std=c++17 -Og -g1 -w -fvisibility=hidden -fno-exceptions -fno-rtti -fno-threadsafe-statics
    -fno-strict-aliasing -fwrapv -ffp-contract=off -Wno-narrowing)
# The kernels get the C files' sanitizers. Of undefined behaviour, only these two kinds are faults on
# a GPU too; the first covers static shared memory, which the address sanitizer does not.
string(REGEX MATCH "-fsanitize=[a-z,]*address" EPFLOW_EMULATED_ASAN "${CMAKE_C_FLAGS}")
if(EPFLOW_EMULATED_ASAN)
    target_compile_options(epflow_kernel_options INTERFACE
        -fsanitize=address -fno-sanitize-address-use-after-scope
        $<IF:$<CXX_COMPILER_ID:GNU>,--param=asan-use-after-return=0,-fsanitize-address-use-after-return=never>)
endif()
if(CMAKE_C_FLAGS MATCHES "-fsanitize=[a-z,]*undefined")
    target_compile_options(epflow_kernel_options INTERFACE
        -fsanitize=bounds,alignment -fno-sanitize-recover=all)
endif()

add_library(epflow_emulator OBJECT)
foreach(name block device experts fiber graph memory report stream)
    target_sources(epflow_emulator PRIVATE ${EPFLOW_EMULATOR}/${name}.c)
endforeach()
target_include_directories(epflow_emulator PRIVATE ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(epflow_emulator PRIVATE epflow_options)
# A kernel spends most of its time here, passing from thread to thread.
target_compile_options(epflow_emulator PRIVATE -O2 -g1 -fno-sanitize=all)

# epflow_emulate_kernels(TARGET LANES files...)
# Compiles .cu files as C++, for a target of the calling folder. Paths are relative to the build
# folder, so that a compiler cache serves every checkout.
function(epflow_emulate_kernels target lanes)
    file(RELATIVE_PATH root ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR})
    set(folders tests/emulated/include include src tools)
    list(TRANSFORM folders PREPEND -I${root}/)
    foreach(source ${ARGN})
        cmake_path(ABSOLUTE_PATH source)
        file(RELATIVE_PATH source ${PROJECT_SOURCE_DIR} ${source})
        set(output ${PROJECT_BINARY_DIR}/lanes${lanes}/${source}.cpp)
        cmake_path(GET output PARENT_PATH folder)
        file(MAKE_DIRECTORY ${folder})
        add_custom_command(OUTPUT ${output}
            COMMAND ${CMAKE_CXX_COMPILER} -E -x c++ -std=c++17 -DEPF_WITH_CUDA=1 -DEPF_WARP=${lanes}
                    ${folders} -include ${root}/tests/emulated/builtins.cuh ${root}/${source}
                    -MD -MF ${output}.d -MT ${output} -o ${output}.ii
            COMMAND sed -E -f ${EPFLOW_EMULATOR}/rewrite.sed ${output}.ii > ${output}
            COMMAND sed -i "s| ${root}/| ${PROJECT_SOURCE_DIR}/|g" ${output}.d
            DEPENDS ${PROJECT_SOURCE_DIR}/${source} ${EPFLOW_EMULATOR}/rewrite.sed
            DEPFILE ${output}.d WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
            COMMENT "Preprocessing ${source} for ${lanes} lanes" VERBATIM)
        target_sources(${target} PRIVATE ${output})
    endforeach()
    target_link_libraries(${target} PRIVATE epflow_kernel_options)
endfunction()

# Adds the CUDA files of epflow_sources. The kernels wait for epflow_add_emulated_kernels.
function(epflow_emulate_sources)
    foreach(source ${ARGN})
        cmake_path(ABSOLUTE_PATH source NORMALIZE)
        file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
        if(name MATCHES ${EPFLOW_NOT_EMULATED})
            continue()
        elseif(name MATCHES "\\.cu$")
            set_property(GLOBAL APPEND PROPERTY EPFLOW_KERNEL_SOURCES ${source})
        else()
            target_sources(epflow_objects PRIVATE ${source})
        endif()
    endforeach()
endfunction()

# The library has the kernels for 32 lanes. A program gets the others by linking them itself.
function(epflow_add_emulated_kernels)
    get_property(sources GLOBAL PROPERTY EPFLOW_KERNEL_SOURCES)
    foreach(lanes 32 64)
        add_library(epflow_kernels_${lanes} OBJECT)
        epflow_emulate_kernels(epflow_kernels_${lanes} ${lanes} ${sources})
    endforeach()
endfunction()
