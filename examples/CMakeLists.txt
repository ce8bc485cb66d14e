# Examples see only what a user's program does: the public headers and the shared library.
add_executable(moe_layer moe_layer.c)
target_compile_definitions(moe_layer PRIVATE _DEFAULT_SOURCE WITH_CUDA=$<BOOL:${EPFLOW_WITH_CUDA}>)
target_compile_options(moe_layer PRIVATE -Wall -Wextra $<$<BOOL:${EPFLOW_WERROR}>:-Werror>)
target_link_libraries(moe_layer PRIVATE epflow::epflow Threads::Threads m
    $<$<BOOL:${EPFLOW_WITH_CUDA}>:CUDA::cudart_static>)

epflow_add_test(example.moe_layer moe_layer)
set_tests_properties(example.moe_layer PROPERTIES TIMEOUT 300)

add_executable(round_trip round_trip.c)
target_compile_definitions(round_trip PRIVATE _DEFAULT_SOURCE)
target_compile_options(round_trip PRIVATE -Wall -Wextra $<$<BOOL:${EPFLOW_WERROR}>:-Werror>)
target_link_libraries(round_trip PRIVATE epflow::epflow)

epflow_add_test(example.round_trip round_trip)
set_tests_properties(example.round_trip PROPERTIES TIMEOUT 300
    PASS_REGULAR_EXPRESSION "^rank [01]: 2\\.5 4\\.5 12\nrank [01]: 2\\.5 4\\.5 12\n$")
