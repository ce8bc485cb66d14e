epflow_test(solve SOURCES test_solve.c trial.c)
epflow_test(solve_random SOURCES test_random.c trial.c)
