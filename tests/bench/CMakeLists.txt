if(NOT EMBTIER_PROGRAMS)
  return()
endif()

embtier_test(bench run.c traces.c statistics.c ${PROJECT_SOURCE_DIR}/bench/zipf.c
  ${PROJECT_SOURCE_DIR}/bench/latency.c)
target_link_libraries(test_bench PRIVATE test_program)
add_dependencies(test_bench tierbench embtier_program)

include(compare.cmake)
