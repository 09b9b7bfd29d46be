pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
set(EMBTIER_DATA "$ENV{EMBTIER_DATA}" CACHE PATH "Real data files; tests that need them skip without")

# Every Criterion program links this main function, which fails a run of no tests.
add_library(embtier_test_main OBJECT main.c)
target_link_libraries(embtier_test_main PUBLIC PkgConfig::CRITERION)

# Register a test command. Sanitizer reports fail it.
function(embtier_register name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600
    ENVIRONMENT "ASAN_OPTIONS=abort_on_error=1;UBSAN_OPTIONS=halt_on_error=1;TSAN_OPTIONS=halt_on_error=1;EMBTIER_DATA=${EMBTIER_DATA}")
endfunction()

# A Criterion program, test_<name>, built from the given sources.
function(embtier_test name)
  add_executable(test_${name} ${ARGN})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE embtier_internal embtier_test_main)
  embtier_register(${name} test_${name} -j1)
endfunction()

embtier_register(runners sh ${CMAKE_CURRENT_SOURCE_DIR}/runners.sh $<TARGET_FILE:test_ops>)

find_program(PYTHON3 python3)
embtier_register(layers ${PYTHON3} ${CMAKE_CURRENT_SOURCE_DIR}/layers.py ${PROJECT_BINARY_DIR})

foreach(folder model base ops tiers engine gpu faults tools bench examples platforms)
  add_subdirectory(${folder})
endforeach()
