# The embtier program, and the libraries that it shares with tierbench. They reach the engine only
# through embtier.h. Each links only those that are defined above it here.
pkg_check_modules(LIBEVENT REQUIRED libevent_core libevent_extra libevent_openssl libevent_pthreads)
pkg_check_modules(OPENSSL REQUIRED IMPORTED_TARGET GLOBAL libssl>=1.1.1 libcrypto)
find_package(ZLIB REQUIRED)
find_library(CSV_LIBRARY csv)
if(NOT CSV_LIBRARY)
  message(FATAL_ERROR "The programs need libcsv (libcsv-dev); or build with -DEMBTIER_PROGRAMS=OFF")
endif()

file(GLOB COMMON_SOURCES CONFIGURE_DEPENDS common/*.c)
add_library(embtier_cli STATIC ${COMMON_SOURCES})
target_include_directories(embtier_cli PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(embtier_cli PUBLIC embtier embtier_tensors Threads::Threads m)

# The program embeds the script that reads Parquet, as a list of bytes, so that it needs no file.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS formats/parquet/parquet.py)
file(READ formats/parquet/parquet.py script HEX)
string(REGEX REPLACE "(..)" "0x\\1,\n" script "${script}")
file(GENERATE OUTPUT embedded/parquet_script.inc CONTENT "${script}")

file(GLOB_RECURSE FORMAT_SOURCES CONFIGURE_DEPENDS formats/*.c)
add_library(embtier_formats STATIC ${FORMAT_SOURCES})
target_include_directories(embtier_formats PUBLIC ${ZLIB_INCLUDE_DIRS}
  PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
target_link_libraries(embtier_formats PUBLIC embtier_cli ${ZLIB_LIBRARIES} ${CSV_LIBRARY})

file(GLOB_RECURSE WORKLOAD_SOURCES CONFIGURE_DEPENDS workload/*.c)
add_library(embtier_workload STATIC ${WORKLOAD_SOURCES})
target_link_libraries(embtier_workload PUBLIC embtier_formats)

file(GLOB_RECURSE SERVER_SOURCES CONFIGURE_DEPENDS server/*.c)
add_library(embtier_server STATIC ${SERVER_SOURCES})
# Name the four libraries: pkg-config's full list adds libevent.so, which duplicates two of them.
target_link_libraries(embtier_server PUBLIC embtier_cli PkgConfig::OPENSSL
  ${pkgcfg_lib_LIBEVENT_event_core} ${pkgcfg_lib_LIBEVENT_event_extra}
  ${pkgcfg_lib_LIBEVENT_event_openssl} ${pkgcfg_lib_LIBEVENT_event_pthreads})

# The target name embtier belongs to the library, so only the program's file has that name.
file(GLOB PROGRAM_SOURCES CONFIGURE_DEPENDS embtier/*.c)
add_executable(embtier_program ${PROGRAM_SOURCES})
set_target_properties(embtier_program PROPERTIES OUTPUT_NAME embtier)
target_link_libraries(embtier_program PRIVATE embtier_formats embtier_server)
