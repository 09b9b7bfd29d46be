# Crashes, failing disks and damaged files. docs/internals/testing.md says what each test proves.
option(EMBTIER_FUZZ "Build the libFuzzer targets (needs clang)" OFF)

# The model is built again here, so that its memory is never refused along with the library's.
add_library(embtier_faults OBJECT disk.c disk_calls.c disk_tree.c harness.c memory.c pmem_file.c
  recovery.c sample.c workload.c ../model/model.c)
set_source_files_properties(../model/model.c PROPERTIES
  COMPILE_DEFINITIONS "calloc=fault_free_calloc;realloc=fault_free_realloc")
target_link_libraries(embtier_faults PUBLIC embtier_model)
foreach(call malloc calloc realloc aligned_alloc strdup free mmap mremap munmap)
  target_link_options(embtier_faults INTERFACE LINKER:--wrap=${call})
endforeach()

function(fault_program name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(${name} PRIVATE embtier_faults)
endfunction()

foreach(name sweep read_write_races full_disk file_systems remap kills damage)
  fault_program(test_${name} ${name}.c)
endforeach()
enable_language(CXX) # The simulated GPU is C++.
target_link_libraries(test_sweep PRIVATE embtier_shim)
target_link_libraries(test_kills PRIVATE embtier_scratch)
fault_program(test_fixture fixture.c kinds_fixture.c text_fixture.c decoder.c)
fault_program(test_attached attached.c decoder.c)

# Registers a test that tries one fault in ${every}. A sanitizer build is several times slower, so
# it tries a third as many.
function(fault_share name every)
  if(EMBTIER_SANITIZE)
    math(EXPR every "3 * ${every}")
  endif()
  embtier_register(faults_${name} ${ARGN} every=${every})
endfunction()

fault_share(crash 5 test_sweep fault=crash seed=1)
# That seed picks LFU, the one policy with bulk loads.
fault_share(crash_lfu 13 test_sweep fault=crash seed=6 loads=1)
fault_share(crash_pmem 11 test_sweep fault=crash seed=1 seeds=2 pmem=1)
fault_share(memory_pmem 97 test_sweep fault=memory seed=4 pmem=1)
fault_share(sync 2 test_sweep fault=sync seed=3)
fault_share(eio 17 test_sweep fault=eio seed=4)
fault_share(emfile 5 test_sweep fault=emfile seed=1)
fault_share(enomem 19 test_sweep fault=enomem seed=2)
fault_share(enospc 5 test_sweep fault=enospc seed=6)
fault_share(short 17 test_sweep fault=short seed=5)
fault_share(full 5 test_sweep fault=full seed=6)
fault_share(capacity 2 test_sweep fault=capacity seed=1)
fault_share(memory 41 test_sweep fault=memory seed=2)
fault_share(crash_versions 3 test_sweep fault=crash seed=1 versions=1)
fault_share(crash_versions_pmem 11 test_sweep fault=crash seed=1 seeds=2 pmem=1 versions=1)
fault_share(sync_versions 1 test_sweep fault=sync seed=3 versions=1)
fault_share(eio_versions 19 test_sweep fault=eio seed=4 versions=1)
fault_share(full_versions 3 test_sweep fault=full seed=2 versions=1)
fault_share(emfile_versions 7 test_sweep fault=emfile seed=1 versions=1)
fault_share(memory_versions 41 test_sweep fault=memory seed=2 versions=1)
fault_share(crash_packing 17 test_sweep fault=crash seed=1 packing=1)
fault_share(crash_packing_pmem 61 test_sweep fault=crash seed=1 pmem=1 packing=1)
fault_share(sync_packing 5 test_sweep fault=sync seed=3 packing=1)
fault_share(eio_packing 53 test_sweep fault=eio seed=4 packing=1)
fault_share(full_packing 11 test_sweep fault=full seed=2 packing=1)
fault_share(emfile_packing 13 test_sweep fault=emfile seed=1 packing=1)
fault_share(memory_packing 97 test_sweep fault=memory seed=2 packing=1)
fault_share(crash_gpu 67 test_sweep fault=crash seed=1 gpu=1)
fault_share(crash_gpu_versions 23 test_sweep fault=crash seed=1 gpu=1 versions=1)
fault_share(crash_gpu_packing 211 test_sweep fault=crash seed=1 gpu=1 packing=1)
fault_share(attached 7 test_attached)
fault_share(damage 32 test_damage)
fault_share(damage_packing 48 test_damage packing=1)
embtier_register(faults_read_write_races test_read_write_races)
embtier_register(faults_full_disk test_full_disk)
embtier_register(faults_file_systems test_file_systems)
embtier_register(faults_remap test_remap)
embtier_register(faults_kills test_kills kills=30)
embtier_register(faults_kills_pmem test_kills kills=15 pmem=1)
foreach(format 1 2)
  embtier_register(faults_fixture_${format} test_fixture
    from=${CMAKE_CURRENT_SOURCE_DIR}/fixtures/format-${format})
endforeach()

# Objects come before archives in a link, so these copies take the place of the library's own. If a
# sync appears in a file that is not copied, mutation.sh reports it as missed.
set(mutants mutant.c)
foreach(name base/file.c base/stream.c engine/durability/compact.c engine/access/batch.c engine/offline/reshard_targets.c
    engine/durability/snapshot.c engine/durability/files.c engine/durability/commit.c
    tiers/ssd/log/capture.c)
  string(REPLACE / _ copy mutant/${name})
  add_custom_command(OUTPUT ${copy} DEPENDS mutate.awk ${PROJECT_SOURCE_DIR}/${name} VERBATIM
    COMMAND awk -v name=${name} -f ${CMAKE_CURRENT_SOURCE_DIR}/mutate.awk
      ${PROJECT_SOURCE_DIR}/${name} > ${copy})
  list(APPEND mutants ${copy})
endforeach()
add_library(embtier_mutants OBJECT ${mutants})
target_link_libraries(embtier_mutants PUBLIC embtier_internal)
foreach(name sweep read_write_races)
  fault_program(mutant_${name} ${name}.c)
  target_link_libraries(mutant_${name} PRIVATE embtier_mutants)
endforeach()
# The mutation test checks the other tests, not the library, so a sanitizer would only slow it.
if(NOT EMBTIER_SANITIZE)
  embtier_register(faults_mutation sh ${CMAKE_CURRENT_SOURCE_DIR}/mutation.sh ${PROJECT_SOURCE_DIR}
    $<TARGET_FILE:mutant_sweep> $<TARGET_FILE:mutant_read_write_races>)
endif()

add_custom_target(soak USES_TERMINAL
  DEPENDS test_sweep test_kills test_server_kills test_damage test_full_disk
  COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/soak.sh WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

if(EMBTIER_FUZZ)
  # The library is built again, so that no other program needs the fuzzer's runtime.
  add_library(embtier_fuzzed OBJECT ${SOURCES})
  target_compile_options(embtier_fuzzed PUBLIC -fsanitize=fuzzer-no-link,address,undefined)
  # The row kernels parse nothing, and take minutes to compile with more than ASan.
  set_source_files_properties(${KERNELS} PROPERTIES
    COMPILE_OPTIONS "-g1;-fno-sanitize=fuzzer-no-link,undefined")
  target_link_libraries(embtier_fuzzed PUBLIC embtier_internal)
  foreach(name manifest footer delta)
    string(TOUPPER ${name} target)
    fault_program(fuzz_${name} fuzz.c)
    target_compile_definitions(fuzz_${name} PRIVATE FUZZ_TARGET=${target})
    target_link_libraries(fuzz_${name} PRIVATE embtier_fuzzed)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer,address,undefined
      LINKER:--wrap=crc32_iscsi LINKER:--wrap=LZ4_compress_default)
    embtier_register(fuzz_${name} fuzz_${name} -seed=1 -runs=1500 -malloc_limit_mb=16 -timeout=20
      corpus_${name})
    set_tests_properties(fuzz_${name} PROPERTIES LABELS fuzz)
  endforeach()
endif()
