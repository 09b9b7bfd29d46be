cmake_minimum_required(VERSION 3.16)
if(SKBUILD)
  # Under pip, this says what to install where project() would only say what failed.
  execute_process(COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/cmake/packages.sh check compiler
    RESULT_VARIABLE FAILED ERROR_VARIABLE REMEDY)
  if(FAILED)
    message(FATAL_ERROR "${REMEDY}")
  endif()
endif()
project(embtier VERSION 0.2.0 LANGUAGES C)

option(EMBTIER_TESTS "Build the tests (needs Criterion), and keep assertions" OFF)
option(EMBTIER_PROGRAMS "Build embtier and tierbench" ON)
option(EMBTIER_CUDA "Build the GPU tier, if nvcc is found" ON)
option(EMBTIER_MEMKIND "Build volatile PMEM, which loads memkind at run time" ON)
option(EMBTIER_LIBPMEM "Build persistent PMEM, which loads libpmem at run time" ON)
option(EMBTIER_WERROR "Treat warnings as errors" OFF)
set(EMBTIER_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# With ccache, the release build and the test build share each object that has no assertion. Sources
# are named by absolute paths, so the build directory need not be part of the cache's key.
find_program(CCACHE ccache)
foreach(language C CXX)
  if(CCACHE AND NOT SKBUILD AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER env CCACHE_NOHASHDIR=1 ${CCACHE})
  endif()
endforeach()

add_compile_definitions(_GNU_SOURCE)
# Rows must have the same bits on every CPU, so a multiply and an add are never fused.
add_compile_options(-g -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
# The library that users get never aborts, so only test and debug builds keep their assertions.
if(EMBTIER_TESTS OR CMAKE_BUILD_TYPE STREQUAL Debug)
  add_compile_options(-UNDEBUG)
else()
  add_compile_options(-DNDEBUG)
endif()
if(EMBTIER_WERROR)
  add_compile_options(-Werror)
endif()
if(EMBTIER_SANITIZE)
  # A sanitizer's report needs only line numbers, and those compile faster.
  add_compile_options(-fsanitize=${EMBTIER_SANITIZE} -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${EMBTIER_SANITIZE})
endif()

if(SKBUILD)
  include(cmake/unpack.cmake)
endif()
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBS REQUIRED IMPORTED_TARGET liburing libisal liblz4 libxxhash)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

# The parsers of other systems' headers. The library attaches with them, and the programs import.
file(GLOB TENSOR_SOURCES CONFIGURE_DEPENDS tensors/*.c)
add_library(embtier_tensors STATIC ${TENSOR_SOURCES})
set_target_properties(embtier_tensors PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_link_libraries(embtier_tensors PUBLIC PkgConfig::JANSSON)

# Tests link this archive to reach inside. Everything else links the shared library.
file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS api/c/*.c engine/*.c tiers/*.c policy/*.c ops/*.c base/*.c)
add_library(embtier_objects OBJECT ${SOURCES})
set_target_properties(embtier_objects PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(embtier_objects PUBLIC . api/c)
target_compile_definitions(embtier_objects PUBLIC
  WITH_MEMKIND=$<BOOL:${EMBTIER_MEMKIND}> WITH_LIBPMEM=$<BOOL:${EMBTIER_LIBPMEM}>)
target_link_libraries(embtier_objects PUBLIC embtier_tensors PkgConfig::LIBS Threads::Threads m ${CMAKE_DL_LIBS})
# Tracking the variables of the unrolled row kernels would take a third of their compile time.
file(GLOB KERNELS CONFIGURE_DEPENDS ops/kernels_*.c)
set_source_files_properties(${KERNELS} PROPERTIES COMPILE_OPTIONS -g1)
add_library(embtier_internal STATIC)
target_link_libraries(embtier_internal PUBLIC embtier_objects)

add_library(embtier SHARED)
target_link_libraries(embtier PRIVATE embtier_objects)
target_include_directories(embtier INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/api/c>)
add_library(embtier::embtier ALIAS embtier)
# The Python package makes its bindings from the header that it finds beside the library.
configure_file(api/c/embtier.h include/embtier.h COPYONLY)
# Its extension is beside the library too. Building that needs no Python.
add_library(embtier_python MODULE api/python/extension/lookups.c)
set_target_properties(embtier_python PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden)
target_include_directories(embtier_python PRIVATE api/c)
add_dependencies(embtier embtier_python)

if(EMBTIER_TESTS)
  install(CODE [[message(FATAL_ERROR "A build with EMBTIER_TESTS has assertions, which can abort a \
program. Install from a build without it.")]])
endif()

include(cmake/cuda.cmake)
if(EMBTIER_PROGRAMS)
  add_subdirectory(tools)
  add_subdirectory(planner)
  add_subdirectory(bench)
endif()
if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  # Not in a wheel, where each link to the library would become a copy.
  set_target_properties(embtier PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
  add_subdirectory(examples)
  include(cmake/install.cmake)
endif()
if(EMBTIER_TESTS)
  enable_testing()
  add_subdirectory(tests)
  include(tests/install/left_out.cmake)
endif()
