if(NOT EMBTIER_PROGRAMS)
  return()
endif()

add_library(test_program STATIC program.c)
target_include_directories(test_program PUBLIC .)
target_compile_definitions(test_program PRIVATE PROGRAM_DIRECTORY="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}"
  SANDBOX_PARENT="${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(test_program PUBLIC embtier_scratch PkgConfig::JANSSON PkgConfig::CRITERION)

embtier_test(cli embtier/commands.c)
target_link_libraries(test_cli PRIVATE test_program)
add_dependencies(test_cli embtier_program)

add_subdirectory(formats)
add_subdirectory(server)
