# A wrong peer, under the name of a real one, for the checks to catch.
add_library(faulty_peer MODULE compare_faulty_peer.c)
target_include_directories(faulty_peer PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(faulty_peer PROPERTIES PREFIX "" OUTPUT_NAME libcuckoo
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/faulty)

embtier_test(compare compare.c)
target_compile_definitions(test_compare PRIVATE FAULTY_PEER_DIR="${CMAKE_CURRENT_BINARY_DIR}/faulty")
target_link_libraries(test_compare PRIVATE test_program)
add_dependencies(test_compare tierbench faulty_peer)
