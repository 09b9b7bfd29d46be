if(NOT EMBTIER_PROGRAMS)
  return()
endif()

embtier_test(bench run.c traces.c plans.c statistics.c ${PROJECT_SOURCE_DIR}/bench/zipf.c
  ${PROJECT_SOURCE_DIR}/bench/latency.c)
target_link_libraries(test_bench PRIVATE test_program)
target_compile_definitions(test_bench PRIVATE SIMULATED_LIBRARIES="${PROJECT_BINARY_DIR}/simulated/lib")
add_dependencies(test_bench tierbench embtier_program embtier_simulated)

include(compare.cmake)
