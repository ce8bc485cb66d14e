epflow_test(bootstrap SOURCES test_bootstrap.c ranks.c)
epflow_test(group SOURCES test_group.c ranks.c BACKENDS cpu cuda)
epflow_test(group_faults SOURCES test_faults.c ranks.c BACKENDS cpu cuda)
epflow_test(transports SOURCES test_transports.c ranks.c)

if(TARGET epflow-nccl)
    epflow_test(nccl_starts SOURCES test_nccl_starts.c ranks.c ../recovery/layer.c
        BACKENDS cuda LIBRARIES ${NCCL_LIBRARY})
    target_include_directories(test_nccl_starts SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    target_link_options(test_nccl_starts PRIVATE LINKER:--wrap=epf_segment_enable_access)
else()
    epflow_skipped_test(nccl_starts.cuda "the build found no NCCL")
endif()
