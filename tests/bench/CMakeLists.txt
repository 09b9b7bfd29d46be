if(NOT EMBTIER_PROGRAMS)
  return()
endif()

# One program tests tierbench with the planner and the trace readers that it links.
embtier_test(bench run.c statistics.c ../planner/plans.c ../planner/tables.c ../tools/workload/traces.c
  ${PROJECT_SOURCE_DIR}/tools/workload/zipf.c ${PROJECT_SOURCE_DIR}/bench/latency.c)
target_link_libraries(test_bench PRIVATE test_program)
target_compile_definitions(test_bench PRIVATE SIMULATED_LIBRARIES="${PROJECT_BINARY_DIR}/simulated/lib")
add_dependencies(test_bench tierbench embtier_program embtier_simulated)

include(compare.cmake)
