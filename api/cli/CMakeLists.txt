pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)
find_package(ZLIB REQUIRED)

file(GLOB CLI_SOURCES CONFIGURE_DEPENDS *.c)
add_library(embtier_cli STATIC ${CLI_SOURCES})
target_include_directories(embtier_cli PUBLIC .)
target_link_libraries(embtier_cli PUBLIC embtier PkgConfig::JANSSON Threads::Threads m)

file(GLOB FORMAT_SOURCES CONFIGURE_DEPENDS formats/*.c)
add_library(embtier_formats STATIC ${FORMAT_SOURCES})
target_include_directories(embtier_formats PUBLIC formats ${ZLIB_INCLUDE_DIRS})
target_link_libraries(embtier_formats PUBLIC embtier_cli ${ZLIB_LIBRARIES})

# The library has the target name, so only the file is called embtier.
file(GLOB PROGRAM_SOURCES CONFIGURE_DEPENDS embtier/*.c)
add_executable(embtier_program ${PROGRAM_SOURCES})
set_target_properties(embtier_program PROPERTIES OUTPUT_NAME embtier)
target_link_libraries(embtier_program PRIVATE embtier_formats)
