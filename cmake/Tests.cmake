# Adding CTest entries. An entry's name and folder give it its labels:
#
#   area       the folder, such as exchange
#   back end   cuda if the name says so, otherwise cpu
#   transport  mpi, nccl or nvshmem if the name says so
#   speed      slow if the name matches one of the patterns below, otherwise quick
#
# `make check` runs those that are both cpu and quick, and must stay under a minute on 2 cores.
set(EPFLOW_SLOW_TESTS
    "^model\\." "^abi\\.breaks" "^bench(_recorded|_layer|_balance_recorded)?\\."
    "^exchange_soak\\." "^rank_failures\\." "^live_(serving|protocol)\\."
    "^exchange\\.(avx|cpu\\.padded|cuda|mpi)" "^nccl_starts\\." "^emulated\\.")

# epflow_add_test(NAME command...)
# The command exits with 77 if it cannot run, which shows as a skip.
function(epflow_add_test name)
    cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME area)
    string(REGEX MATCH "mpi|nccl|nvshmem" transport ${name})
    list(JOIN EPFLOW_SLOW_TESTS "|" slow)
    set(backend cpu)
    set(speed quick)
    if(name MATCHES "\\.cuda")
        set(backend cuda)
    endif()
    if(name MATCHES "${slow}")
        set(speed slow)
    endif()
    set(labels ${area} ${backend} ${transport} ${speed})
    add_test(NAME ${name} COMMAND ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS "${labels}" SKIP_RETURN_CODE 77 TIMEOUT 600)
    # Their sizes are for a real GPU. tests/emulated has entries of its own.
    if(EPFLOW_EMULATE AND backend STREQUAL "cuda")
        set_tests_properties(${name} PROPERTIES DISABLED ON)
    endif()
endfunction()

# epflow_skipped_test(NAME REASON)
# Stands in for an entry that this build lacks, so that its absence shows.
function(epflow_skipped_test name reason)
    epflow_add_test(${name} sh -c "echo 'SKIPPED: ${reason}' && exit 77")
endfunction()

# epflow_mpi_test(NAME RANKS BTL TARGET arguments...)
# Open MPI is told to allow root and more ranks than cores, and to carry bytes through BTL.
function(epflow_mpi_test name ranks btl target)
    if(NOT TARGET epflow-mpi)
        epflow_skipped_test(${name} "the build found no MPI")
        return()
    endif()
    epflow_add_test(${name} ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
                    $<TARGET_FILE:${target}> ${ARGN})
    set(settings OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
        OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
        OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,${btl} OMPI_MCA_btl_tcp_if_include=lo
        OMPI_MCA_oob_tcp_if_include=lo)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${settings}")
endfunction()
