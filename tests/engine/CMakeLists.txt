# The engine, through its public header alone.
add_library(embtier_scratch STATIC scratch.c)
target_include_directories(embtier_scratch PUBLIC .)
target_compile_definitions(embtier_scratch PRIVATE SCRATCH_ROOT="${CMAKE_CURRENT_BINARY_DIR}")

add_library(embtier_rig STATIC rig.c skew.c)
target_link_libraries(embtier_rig PUBLIC embtier_model embtier_scratch PkgConfig::CRITERION)
if(EMBTIER_SANITIZE)
  target_compile_definitions(embtier_rig PUBLIC SANITIZED)
endif()

embtier_test(engine_sequences sequences.c)
embtier_test(engine_calls arguments.c helpers.c interrupts.c refusals.c rows.c scans.c tables.c)
embtier_test(engine_training admission.c pruning.c training.c warm_starts.c)
embtier_test(engine_cache budget.c planning.c policies.c sharing.c traces.c)
embtier_test(engine_files commits.c damage.c deltas.c processes.c readers.c snapshots.c space.c)
embtier_test(engine_tiers pmem.c restarts.c)
foreach(name sequences calls training cache files tiers)
  target_link_libraries(test_engine_${name} PRIVATE embtier_rig)
endforeach()

# Long runs: their memory, and the work of the indexes, which orders.c counts from the inside.
embtier_test(engine_scale lifetimes.c orders.c)
target_link_libraries(test_engine_scale PRIVATE embtier_rig)

# Plain programs, since Criterion does not run under ThreadSanitizer.
foreach(name race race_load)
  add_executable(test_engine_${name} ${name}.c race_rig.c)
  set_target_properties(test_engine_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(test_engine_${name} PRIVATE embtier_model embtier_scratch)
  embtier_register(engine_${name} test_engine_${name})
  set_tests_properties(engine_${name} PROPERTIES LABELS race)
endforeach()
