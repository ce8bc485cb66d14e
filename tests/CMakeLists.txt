add_library(epflow_check STATIC check.c)
target_include_directories(epflow_check PUBLIC .)
target_compile_definitions(epflow_check PRIVATE
    DEFAULT_TEST_DATA="${PROJECT_SOURCE_DIR}/../shared/data" BUILD_FOLDER="${PROJECT_BINARY_DIR}")
target_link_libraries(epflow_check PUBLIC epflow_support)

# epflow_test_program(NAME SOURCES files... [LIBRARIES targets...])
# Builds tests/test_NAME.
function(epflow_test_program name)
    cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
    add_executable(test_${name} ${ARG_SOURCES})
    target_link_libraries(test_${name} PRIVATE ${ARG_LIBRARIES} epflow_check)
    set_target_properties(test_${name} PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

# epflow_test(NAME SOURCES files... [BACKENDS names...] [LIBRARIES targets...])
# The same, and adds the CTest entry NAME.BACKEND for each back end (default: cpu).
function(epflow_test name)
    cmake_parse_arguments(ARG "" "" "SOURCES;BACKENDS;LIBRARIES" ${ARGN})
    epflow_test_program(${name} SOURCES ${ARG_SOURCES} LIBRARIES ${ARG_LIBRARIES})
    if(NOT ARG_BACKENDS)
        set(ARG_BACKENDS cpu)
    endif()
    foreach(backend ${ARG_BACKENDS})
        epflow_add_test(${name}.${backend} test_${name} ${backend})
    endforeach()
endfunction()

epflow_subfolders(.)
