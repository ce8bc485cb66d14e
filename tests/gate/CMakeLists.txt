set(backends portable avx2 avx512 cuda)
epflow_test(gate_rules SOURCES test_rules.c fixture.c BACKENDS ${backends})
epflow_test(gate_shapes SOURCES test_shapes.c fixture.c BACKENDS ${backends})

# The benchmark checks its own results, and fails on a wrong one.
foreach(work gate fused route count end-step)
    epflow_add_test(gate_bench.${work}
                    epflow-bench gate --work ${work} --tokens 200 --layers 2)
endforeach()
