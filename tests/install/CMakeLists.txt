foreach(case files exports dependencies pkg_config cmake_package)
    epflow_add_test(install.${case} sh ${CMAKE_CURRENT_SOURCE_DIR}/test_install.sh ${case})
    set_tests_properties(install.${case} PROPERTIES TIMEOUT 120 ENVIRONMENT
        "BUILD=${PROJECT_BINARY_DIR};LIBDIR=${CMAKE_INSTALL_LIBDIR};VERSION=${PROJECT_VERSION};CMAKE=${CMAKE_COMMAND};CMAKE_GENERATOR=${CMAKE_GENERATOR};CC=${CMAKE_C_COMPILER};CFLAGS=${CMAKE_C_FLAGS}")
endforeach()
