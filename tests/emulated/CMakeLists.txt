if(NOT EPFLOW_EMULATE)
    epflow_skipped_test(emulated.suites "the build has no EPFLOW_EMULATE")
    # Never built. It gives clang-tidy the files' flags.
    file(GLOB sources CONFIGURE_DEPENDS *.c)
    add_library(emulator_for_lint OBJECT EXCLUDE_FROM_ALL ${sources})
    target_include_directories(emulator_for_lint PRIVATE include)
    target_link_libraries(emulator_for_lint PRIVATE epflow_check)
    return()
endif()

# What the label `emulated` needs.
add_custom_target(emulated_tests)

foreach(lanes 32 64)
    add_library(planted_${lanes} OBJECT)
    epflow_emulate_kernels(planted_${lanes} ${lanes} planted.cu)
    epflow_test_program(planted_${lanes} SOURCES test_planted.c LIBRARIES planted_${lanes})
    epflow_add_test(emulated.${lanes}.planted test_planted_${lanes} cuda)
    add_dependencies(emulated_tests test_planted_${lanes})
endforeach()

# emulated_suite(ENTRY PROGRAM arguments...)
# Adds the entries emulated.LANES.ENTRY, which run test_PROGRAM's back end `cuda`. test_PROGRAM_64
# is linked from the same objects, with kernels that come before the library's.
function(emulated_suite entry name)
    if(NOT TARGET test_${name}_64)
        set(libraries epflow_kernels_64)
        if(name STREQUAL "exchange")
            list(APPEND libraries exchange_suite)
        endif()
        epflow_test_program(${name}_64 SOURCES $<TARGET_OBJECTS:test_${name}> LIBRARIES ${libraries})
        set_target_properties(test_${name}_64 PROPERTIES LINKER_LANGUAGE C)
        add_dependencies(emulated_tests test_${name} test_${name}_64)
    endif()
    epflow_add_test(emulated.32.${entry} test_${name} cuda ${ARGN})
    epflow_add_test(emulated.64.${entry} test_${name}_64 cuda ${ARGN})
endfunction()

# A block costs about a millisecond, so the largest cases are left out. All other cases of the
# exchange run concurrently, and each other way runs those that try what it has of its own.
function(emulated_exchange entry)
    emulated_suite(exchange.${entry} exchange ${ARGN} effort=0.02 patience=10)
endfunction()

set(largest -model_shapes -twenty_windows -one_deadline_for_all_layers)
emulated_exchange(concurrent.3 concurrent ranks=3 ${largest})
emulated_exchange(concurrent.2 concurrent ranks=2 ${largest})
emulated_exchange(loopback loopback ranks=3 every_format clusters backward_modes
                  capacity_overflow silent_rank)
emulated_exchange(lockstep lockstep random_shapes two_micro_batches graph_replay)
emulated_exchange(processes processes ranks=2 random_shapes)

emulated_suite(balancer_route balancer_route)
emulated_suite(gate_shapes gate_shapes)
foreach(name gate_rules count balancer_steps balancer_rules balancer_sharing)
    emulated_suite(${name} ${name})
endforeach()
emulated_suite(convert convert there_and_back a_range_has_its_own_columns
               bad_choices_are_dropped_and_reported random_shapes_match_the_reference
               rows_may_lie_far_apart graphs_replay_on_new_inputs)
emulated_suite(activation activation every_function random_shapes)

# The GPU-initiated kernels, on the network of tests/networks. Their phases are those of the other
# ways, so these run the cases that try the link.
add_dependencies(emulated_tests test_exchange_delayed test_masks_delayed test_late_signals_delayed
                 test_choice)
set(cases rolling_sends steps_wrap_around silent_rank one_rank_refuses calls_out_of_order
    fewest_launches_and_puts sends_wait_for_no_rows send_buffers_are_used_again
    effort=0.1 patience=10)
epflow_add_test(emulated.32.link.strong test_exchange_delayed cuda strong ${cases} every_format
                graphs_take_any_tokens ranks_disagree capacity_overflow no_partial_result)
epflow_add_test(emulated.32.link.weak test_exchange_delayed cuda weak ${cases})
epflow_add_test(emulated.32.link.masks test_masks_delayed cuda)
epflow_add_test(emulated.32.link.late_signals test_late_signals_delayed cuda)
epflow_add_test(emulated.32.link.choice test_choice cuda)
