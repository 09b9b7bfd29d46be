# The other tests of import and export need NumPy and gensim, and are in tests/python.

# So that it meets the warnings and the linter in every build.
add_library(formats_fuzz OBJECT checkpoints.c importers.c)
target_link_libraries(formats_fuzz PRIVATE embtier_formats)
if(NOT EMBTIER_FUZZ)
  return()
endif()

# The readers are built again, so that no other program needs the fuzzer's runtime.
file(GLOB_RECURSE readers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tools/formats/*.c
  ${PROJECT_SOURCE_DIR}/tools/common/description.c ${PROJECT_SOURCE_DIR}/tensors/*.c)
add_executable(fuzz_import importers.c ${readers})
set_target_properties(fuzz_import PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(fuzz_import PRIVATE ${PROJECT_BINARY_DIR}/tools/embedded)
target_compile_options(fuzz_import PRIVATE -fsanitize=fuzzer,address,undefined)
target_link_options(fuzz_import PRIVATE -fsanitize=fuzzer,address,undefined)
find_package(ZLIB REQUIRED)
target_link_libraries(fuzz_import PRIVATE embtier_cli ZLIB::ZLIB ${CSV_LIBRARY})
embtier_register(fuzz_import fuzz_import -seed=1 -runs=2000 -malloc_limit_mb=16 -timeout=20
  -close_fd_mask=2 corpus_import)
set_tests_properties(fuzz_import PROPERTIES LABELS fuzz)

file(GLOB parsers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tensors/*.c
  ${PROJECT_SOURCE_DIR}/engine/attach/*.c ${PROJECT_SOURCE_DIR}/base/error.c
  ${PROJECT_SOURCE_DIR}/base/local.c)
add_executable(fuzz_attach checkpoints.c ${parsers})
set_target_properties(fuzz_attach PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(fuzz_attach PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/api/c)
target_compile_options(fuzz_attach PRIVATE -fsanitize=fuzzer,address,undefined)
target_link_options(fuzz_attach PRIVATE -fsanitize=fuzzer,address,undefined)
target_link_libraries(fuzz_attach PRIVATE PkgConfig::JANSSON)
embtier_register(fuzz_attach fuzz_attach -seed=1 -runs=30000 -malloc_limit_mb=16 -timeout=20
  corpus_attach)
set_tests_properties(fuzz_attach PROPERTIES LABELS fuzz)
