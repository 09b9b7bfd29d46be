pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
set(EMBTIER_DATA "$ENV{EMBTIER_DATA}" CACHE PATH "Real data files; tests that need them skip without")

# Register a test command. Sanitizer reports fail it, and so does a Criterion run of no tests.
function(embtier_register name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 FAIL_REGULAR_EXPRESSION "Tested: 0 "
    ENVIRONMENT "ASAN_OPTIONS=abort_on_error=1;UBSAN_OPTIONS=halt_on_error=1;TSAN_OPTIONS=halt_on_error=1;EMBTIER_DATA=${EMBTIER_DATA}")
endfunction()

# A Criterion program, test_<name>, built from the given sources.
function(embtier_test name)
  add_executable(test_${name} ${ARGN})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE embtier_internal PkgConfig::CRITERION)
  embtier_register(${name} test_${name} -j1)
endfunction()

foreach(room model ops engine gpu faults cli formats server bench examples)
  add_subdirectory(${room})
endforeach()
