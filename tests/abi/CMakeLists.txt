set(here ${CMAKE_CURRENT_SOURCE_DIR})
epflow_add_test(abi.record sh ${here}/check.sh ${PROJECT_SOURCE_DIR}/include $<TARGET_FILE:epflow>)
epflow_add_test(abi.device_layer sh ${here}/device_layer.sh ${PROJECT_SOURCE_DIR}/src)
epflow_add_test(abi.breaks sh ${here}/test_breaks.sh)
set_tests_properties(abi.record abi.breaks PROPERTIES TIMEOUT 120 ENVIRONMENT CC=${CMAKE_C_COMPILER})

get_property(plugins GLOBAL PROPERTY EPFLOW_PLUGINS)
foreach(plugin ${plugins})
    epflow_add_test(abi.${plugin}
                    sh ${here}/sole_export.sh $<TARGET_FILE:${plugin}> epf_transport_plugin)
endforeach()
if(TARGET epflow_python)
    epflow_add_test(abi.python
                    sh ${here}/sole_export.sh $<TARGET_FILE:epflow_python> PyInit__native)
endif()
