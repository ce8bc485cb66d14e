epflow_test(balancer_route SOURCES test_route.c rig.c ../gate/fixture.c BACKENDS cpu cuda)
epflow_test(balancer_steps SOURCES test_steps.c rig.c BACKENDS cpu cuda)
epflow_test(balancer_rules SOURCES test_rules.c rule_trial.c rig.c BACKENDS cpu cuda)
epflow_test(balancer_sharing SOURCES test_sharing.c rule_trial.c rig.c ../group/ranks.c
    BACKENDS cpu cuda)
epflow_test(balancer_ranks SOURCES test_ranks.c rig.c)
