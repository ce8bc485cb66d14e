epflow_test(npy SOURCES test_npy.c)

epflow_test(bench SOURCES test_exchange.c command.c BACKENDS cpu cuda)
epflow_test(bench_recorded SOURCES test_recorded.c command.c BACKENDS cpu cuda)
epflow_test(bench_layer SOURCES test_layer.c command.c BACKENDS cpu cuda)
add_dependencies(test_bench epflow-bench)
add_dependencies(test_bench_layer epflow-bench)
add_dependencies(test_bench_recorded epflow-bench)

epflow_test_program(bench_balance SOURCES test_balance.c command.c)
add_dependencies(test_bench_balance epflow-bench)
epflow_add_test(bench_balance.cpu test_bench_balance cpu random_loads
                layers_are_timed_under_each_rule refusals)
epflow_add_test(bench_balance.cuda test_bench_balance cuda kernels)
epflow_add_test(bench_balance_recorded.cpu test_bench_balance cpu recorded_decode recorded_prefill)

# It exits with an error unless the library and the plain exchange agree.
set(command epflow-bench-mpi --tokens 50 --hidden 200 --experts 12 --milliseconds 1)
epflow_mpi_test(bench_mpi.ll 3 vader ${command} --mode ll --layout token)
epflow_mpi_test(bench_mpi.ht 3 vader ${command} --mode ht --layout packed)
