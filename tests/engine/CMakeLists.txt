# Tests of the engine. Nearly all of them use only its public header.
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
embtier_test(engine_training admission.c bounds.c pruning.c training.c warm_starts.c)
embtier_test(engine_cache budget.c planning.c policies.c sharing.c traces.c)
embtier_test(engine_files commits.c damage.c deltas.c identity.c processes.c readers.c snapshots.c space.c
  versions.c)
embtier_test(engine_tiers pmem.c restarts.c)
embtier_test(engine_packed packed.c packed_damage.c packed_sequences.c)
embtier_test(engine_texts texts.c)
embtier_test(engine_attached attached.c attached_sequences.c tensors.c)
foreach(name sequences calls training cache files tiers packed texts attached)
  target_link_libraries(test_engine_${name} PRIVATE embtier_rig)
endforeach()

# Long runs: their memory use, and the probes of the indexes, which orders.c counts from the inside.
embtier_test(engine_scale lifetimes.c orders.c)
target_link_libraries(test_engine_scale PRIVATE embtier_rig)

# Plain programs, since Criterion does not run under ThreadSanitizer.
foreach(name race race_load race_maintenance race_reload race_texts race_versions)
  add_executable(test_engine_${name} ${name}.c race_rig.c)
  set_target_properties(test_engine_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(test_engine_${name} PRIVATE embtier_model embtier_scratch)
  embtier_register(engine_${name} test_engine_${name})
  set_tests_properties(engine_${name} PROPERTIES LABELS race)
endforeach()

# Steps that overflow, and a machine that runs short of rings, PMEM or memory.
add_library(mock_memkind MODULE mock_memkind.c)
set_target_properties(mock_memkind PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
embtier_test(engine_limits capacity.c failed_calls.c overflow.c pacing.c rings.c)
add_dependencies(test_engine_limits embtier mock_memkind)
target_link_libraries(test_engine_limits PRIVATE embtier_rig)
target_compile_definitions(test_engine_limits PRIVATE MOCK_MEMKIND="$<TARGET_FILE:mock_memkind>"
  SHARED_LIBRARY="$<TARGET_FILE:embtier>")
foreach(call dlopen file_read fopen fstatfs io_uring_queue_init io_uring_submit
    io_uring_submit_and_wait sched_getaffinity sysinfo)
  target_link_options(test_engine_limits PRIVATE LINKER:--wrap=${call})
endforeach()
# A sanitizer's own allocator does not survive RLIMIT_AS, and qemu-user ignores that limit.
if(NOT EMBTIER_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  target_sources(test_engine_limits PRIVATE no_memory.c)
endif()
if(NOT EMBTIER_SANITIZE)
  # base/local.h says why the library has no thread-local variable.
  add_test(NAME engine_no_thread_locals COMMAND ${CMAKE_READELF} -sW $<TARGET_FILE:embtier_internal>)
  set_tests_properties(engine_no_thread_locals PROPERTIES FAIL_REGULAR_EXPRESSION " TLS ")
endif()
