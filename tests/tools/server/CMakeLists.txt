# The server's other tests drive it from Python, with real clients: tests/python/serve.

# Those tests compile this themselves. Here it meets the warnings and the linter.
add_library(stall MODULE stall.c)

fault_program(test_server_kills kills.c)
target_link_libraries(test_server_kills PRIVATE embtier_scratch)
target_compile_definitions(test_server_kills PRIVATE EMBTIER_PROGRAM="$<TARGET_FILE:embtier_program>")
add_dependencies(test_server_kills embtier_program)
add_dependencies(soak test_server_kills)
embtier_register(server_kills test_server_kills)

add_library(server_fuzz OBJECT protocol.c)
target_link_libraries(server_fuzz PRIVATE embtier_server)
if(EMBTIER_FUZZ)
  get_target_property(sources embtier_server SOURCES)
  get_target_property(shared embtier_cli SOURCES)
  add_executable(fuzz_protocol protocol.c ${sources} ${shared})
  target_link_libraries(fuzz_protocol PRIVATE embtier_fuzzed embtier_server)
  target_link_options(fuzz_protocol PRIVATE -fsanitize=fuzzer,address,undefined)
  execute_process(COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/seeds.sh ${CMAKE_CURRENT_BINARY_DIR}/corpus)
  embtier_register(fuzz_protocol fuzz_protocol -seed=1 -runs=5000 -malloc_limit_mb=16 -timeout=20 corpus)
  set_tests_properties(fuzz_protocol PROPERTIES LABELS fuzz)
endif()
