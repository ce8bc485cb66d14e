epflow_test(bootstrap SOURCES test_bootstrap.c ranks.c)
epflow_test(group SOURCES test_group.c ranks.c BACKENDS cpu cuda)
epflow_test(group_faults SOURCES test_faults.c ranks.c BACKENDS cpu cuda)
epflow_test(transports SOURCES test_transports.c ranks.c)
epflow_test(peer_access SOURCES test_peer_access.c ranks.c)

if(TARGET epflow-mpi)
    epflow_test(other_mpi SOURCES test_other_mpi.c ranks.c)
    target_link_options(test_other_mpi PRIVATE LINKER:--export-dynamic)
else()
    epflow_skipped_test(other_mpi.cpu "the build found no MPI")
endif()

if(EPFLOW_WITH_CUDA)
    epflow_test(fake_driver SOURCES test_fake_driver.c)
    target_link_options(test_fake_driver PRIVATE
        LINKER:--wrap=epf_load_driver,--wrap=cudaGetDevice,--wrap=cudaSetDevice
        LINKER:--wrap=cudaGetDeviceCount)
else()
    epflow_skipped_test(fake_driver.cpu "the build has no CUDA")
endif()

if(TARGET epflow-nccl AND EPFLOW_WITH_CUDA)
    epflow_test(nccl_starts SOURCES test_nccl_starts.c ranks.c ../recovery/layer.c
        BACKENDS cuda LIBRARIES ${NCCL_LIBRARY})
    target_include_directories(test_nccl_starts SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    target_link_options(test_nccl_starts PRIVATE
        LINKER:--wrap=epf_segment_enable_access,--wrap=epf_cuda_copy_words,--wrap=epf_identify_host)

    set(plugin ${PROJECT_SOURCE_DIR}/src/comm/nccl)
    epflow_test(fake_nccl SOURCES test_fake_nccl.c fake_nccl.c ${plugin}/nccl.c ${plugin}/watchdog.c)
    target_include_directories(test_fake_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    foreach(name enter allocate free create_stream synchronize is_busy is_capturing create_event
                 record_event wait_event relax_capture_mode restore_capture_mode)
        target_link_options(test_fake_nccl PRIVATE LINKER:--wrap=epf_gpu_${name})
    endforeach()
else()
    epflow_skipped_test(fake_nccl.cpu "the build found no NCCL")
    epflow_skipped_test(nccl_starts.cuda "the build found no NCCL")
endif()
