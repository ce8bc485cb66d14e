if(NOT EPFLOW_WITH_CUDA)
    return()
endif()
# NVSHMEM_ROOT may name pip's folder, site-packages/nvidia/nvshmem, which has only the versioned
# library. NVIDIA's Debian packages keep a folder for each major version of CUDA.
set(hints ${NVSHMEM_ROOT} $ENV{NVSHMEM_ROOT} $ENV{NVSHMEM_HOME} ${CUDAToolkit_BIN_DIR}/..)
set(major ${CUDAToolkit_VERSION_MAJOR})
find_path(NVSHMEM_INCLUDE_DIR non_abi/nvshmem_version.h
          HINTS ${hints} PATH_SUFFIXES include nvshmem_${major})
find_library(NVSHMEM_HOST_LIBRARY NAMES nvshmem_host libnvshmem_host.so.3
             HINTS ${hints} PATH_SUFFIXES lib lib64 nvshmem/${major})
find_library(NVSHMEM_DEVICE_LIBRARY libnvshmem_device.a
             HINTS ${hints} PATH_SUFFIXES lib lib64 nvshmem/${major})
if(NOT NVSHMEM_INCLUDE_DIR OR NOT NVSHMEM_HOST_LIBRARY OR NOT NVSHMEM_DEVICE_LIBRARY)
    message(STATUS "No NVSHMEM found (set NVSHMEM_ROOT): building without the NVSHMEM transport")
    return()
endif()
file(STRINGS ${NVSHMEM_INCLUDE_DIR}/non_abi/nvshmem_version.h lines REGEX "VENDOR_M...._VERSION ")
string(REGEX MATCHALL "[0-9]+" parts "${lines}")
list(JOIN parts "." found)
if(found VERSION_LESS 3.4)
    message(STATUS "NVSHMEM ${found} is older than 3.4: building without the NVSHMEM transport")
    return()
endif()
epflow_link_plugin(nvshmem nvshmem.c job.c runtime.cu net.cu)
target_include_directories(epflow-nvshmem SYSTEM PRIVATE ${NVSHMEM_INCLUDE_DIR})
target_link_libraries(epflow-nvshmem PRIVATE ${NVSHMEM_DEVICE_LIBRARY} ${NVSHMEM_HOST_LIBRARY})
