# tierbench compare. Each rival is a module that compare loads when it needs it, so tierbench
# itself depends on none of them, nor on C++.
file(GLOB COMPARE_SOURCES CONFIGURE_DEPENDS compare/*.c)
target_sources(tierbench PRIVATE ${COMPARE_SOURCES} peers/fio.c peers/resp_client.c)
# The cases that serve run that program.
add_dependencies(tierbench embtier_program)
target_link_libraries(tierbench PRIVATE ${CMAKE_DL_LIBS})

# Debian's redis-tools holds the server, which acts as one when it is called redis-server. The package
# of that name adds only such a link, and a service on the port that ours would take.
find_program(REDIS_CHECK_RDB redis-check-rdb)
if(REDIS_CHECK_RDB)
  file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  file(CREATE_LINK ${REDIS_CHECK_RDB} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/redis-server SYMBOLIC)
endif()

option(EMBTIER_PEERS "Build the rivals for tierbench compare, where their packages are found" ON)
include(CheckLanguage)
if(EMBTIER_PEERS)
  check_language(CXX)
endif()
if(NOT EMBTIER_PEERS OR NOT CMAKE_CXX_COMPILER)
  return()
endif()
enable_language(CXX)

# A rival gets every instruction of the machine that builds it.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native HAVE_MARCH_NATIVE)

# tierbench looks for the modules in ../lib/tierbench, from its own directory.
function(tierbench_peer name)
  add_library(peer_${name} MODULE peers/${name}.cc)
  set_target_properties(peer_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name} CXX_STANDARD 17
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tierbench)
  # A rival is timed without its assertions in every build, which also lets ccache share it.
  target_compile_options(peer_${name} PRIVATE -O3 -g1 -DNDEBUG -fno-semantic-interposition
    -fvisibility-inlines-hidden $<$<BOOL:${HAVE_MARCH_NATIVE}>:-march=native>)
  target_link_libraries(peer_${name} PRIVATE Threads::Threads ${ARGN})
  add_dependencies(tierbench peer_${name})
  install(TARGETS peer_${name} LIBRARY DESTINATION lib/tierbench)
endfunction()

tierbench_peer(gather)
tierbench_peer(mmap)

find_path(LIBCUCKOO_INCLUDE_DIR libcuckoo/cuckoohash_map.hh)
if(LIBCUCKOO_INCLUDE_DIR)
  tierbench_peer(libcuckoo)
  target_include_directories(peer_libcuckoo SYSTEM PRIVATE ${LIBCUCKOO_INCLUDE_DIR})
endif()

find_path(ROCKSDB_INCLUDE_DIR rocksdb/db.h)
find_library(ROCKSDB_LIBRARY rocksdb)
if(ROCKSDB_INCLUDE_DIR AND ROCKSDB_LIBRARY)
  tierbench_peer(rocksdb ${ROCKSDB_LIBRARY})
  target_include_directories(peer_rocksdb SYSTEM PRIVATE ${ROCKSDB_INCLUDE_DIR})
endif()
