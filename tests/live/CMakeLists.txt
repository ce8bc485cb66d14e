epflow_test(live_rounds SOURCES test_rounds.c)
foreach(part serving protocol commit)
    epflow_test(live_${part} SOURCES test_${part}.c rig.c ../group/ranks.c BACKENDS cpu cuda)
endforeach()

epflow_test(copier SOURCES test_copier.c ../group/ranks.c BACKENDS cpu cuda)

# The benchmark checks its own results, and fails on a wrong one.
epflow_add_test(live_bench epflow-bench live --steps 300 --shift 100 --hidden 64 --expert-kib 64)
epflow_add_test(copies_bench epflow-bench copies --copy-cost 100)
epflow_add_test(copier_calls_bench epflow-bench copies --work calls --tokens 64 --expert-kib 64)

if(TARGET epflow-mpi)
    epflow_test_program(live_mpi SOURCES test_mpi.c rig.c ../group/ranks.c LIBRARIES MPI::MPI_C)
endif()
epflow_mpi_test(live.mpi_tcp 3 tcp test_live_mpi)
