epflow_test(planner SOURCES test_planner.c planning.c)
epflow_test(planner_random SOURCES test_random.c planning.c)
epflow_test(planner_recorded SOURCES test_recorded.c planning.c)
epflow_add_test(bench_plan.cpu epflow-bench plan --layers 4 --repeats 1 --max-moved 28)
