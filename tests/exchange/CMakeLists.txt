file(GLOB cases CONFIGURE_DEPENDS cases_*.c)
add_library(exchange_suite OBJECT
    main.c member.c team.c arrays.c values.c shapes.c trial.c trial_routing.c trial_dispatch.c
    trial_combine.c trial_backward.c recording.c ${cases})
target_link_libraries(exchange_suite PUBLIC epflow_check)
epflow_test_program(exchange SOURCES ways.c LIBRARIES exchange_suite)

# An entry for each way, so that one whose transport is missing shows as skipped. The entry
# exchange_ways.BACKEND fails if these lists differ from ways.c.
set(cpu_ways threads lockstep processes loopback padded)
set(cuda_ways lockstep concurrent processes loopback nccl nccl_gin nccl_gin_threads nvshmem)
foreach(backend cpu cuda)
    list(JOIN ${backend}_ways "\nway " listed)
    epflow_add_test(exchange_ways.${backend} test_exchange ${backend} list)
    set_tests_properties(exchange_ways.${backend} PROPERTIES
        PASS_REGULAR_EXPRESSION "^way ${listed}\ncase ")
    list(REMOVE_ITEM ${backend}_ways threads)
    foreach(way ${${backend}_ways})
        epflow_add_test(exchange.${backend}.${way} test_exchange ${backend} ${way})
    endforeach()
endforeach()
# An instruction set changes only the row kernels, which all ways share, so one way tries each.
foreach(isa portable avx2 avx512)
    epflow_add_test(exchange.${isa}.threads test_exchange ${isa} threads)
endforeach()

epflow_test(exchange_killed SOURCES test_killed.c ../group/ranks.c BACKENDS cpu cuda)

# The long soak, with both regimes mixed.
epflow_add_test(exchange_soak.cpu test_exchange cpu threads soak ht)
epflow_add_test(exchange_soak.cuda test_exchange cuda concurrent soak ht)
set_tests_properties(exchange_soak.cpu exchange_soak.cuda PROPERTIES
    ENVIRONMENT EPFLOW_SOAK_STEPS=100000)

# The same suite under mpirun: through its shared memory, and through TCP on the loopback device.
if(TARGET epflow-mpi)
    epflow_test_program(exchange_mpi SOURCES ways_mpi.c LIBRARIES exchange_suite MPI::MPI_C)
endif()
epflow_mpi_test(exchange.mpi 8 vader test_exchange_mpi)
epflow_mpi_test(exchange.mpi_tcp 4 tcp test_exchange_mpi effort=0.3)
