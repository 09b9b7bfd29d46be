# The GPU tier's driver. It is one file, so nvcc is run by hand: CMake's CUDA language would need a
# newer CMake for each new toolkit, and would link the library as C++.
find_program(NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(NOT EMBTIER_CUDA OR NOT NVCC OR EMBTIER_SANITIZE)
  return()
endif()
execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE NVCC_VERSION)
get_filename_component(CUDA_BIN ${NVCC} REALPATH)
get_filename_component(CUDA_BIN ${CUDA_BIN} DIRECTORY)
find_library(CUDART cudart_static HINTS ${CUDA_BIN}/../lib64 ${CUDA_BIN}/../lib)
string(REGEX MATCH "release ([0-9.]+)" NVCC_VERSION "${NVCC_VERSION}")
if(NOT CUDART OR NOT CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.8)
  message(WARNING "The GPU tier is left out: it needs CUDA 12.8 or later, with libcudart_static.")
  return()
endif()

# As on the CPU, nothing is fused or approximated, and denormals are kept. Test builds run the same
# device code as a release; the driver's assertions run on the simulated GPU.
set(NVCC_FLAGS -std=c++17 -O2 -fmad=false -prec-div=true -prec-sqrt=true -ftz=false --threads 2
  -gencode=arch=compute_80,code=sm_80 "-gencode=arch=compute_90,code=[sm_90,compute_90]"
  -Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics,-ffp-contract=off
  -Xptxas=--warn-on-spills -DNDEBUG -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/api/c)
if(EMBTIER_WERROR)
  list(APPEND NVCC_FLAGS --Werror=all-warnings)
endif()
file(GLOB_RECURSE DRIVER_INPUTS CONFIGURE_DEPENDS tiers/gpu/*.cuh tiers/gpu/*.h ops/*.h ops/*.def
  policy/*.h policy/*.def)
set(DRIVER ${PROJECT_BINARY_DIR}/driver.cu.o)
add_custom_command(OUTPUT ${DRIVER} COMMENT "Building CUDA object driver.cu.o" VERBATIM
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${NVCC} ${NVCC_FLAGS}
    -c ${PROJECT_SOURCE_DIR}/tiers/gpu/driver.cu -o ${DRIVER}
  DEPENDS tiers/gpu/driver.cu api/c/embtier.h base/error.h ${DRIVER_INPUTS})
add_custom_target(embtier_driver DEPENDS ${DRIVER})

# An object, not an archive: the engine's reference to the driver is weak, and would not fetch it.
add_library(embtier_cuda INTERFACE)
add_dependencies(embtier_cuda embtier_driver)
# CUB starts C++'s streams. A private copy of them cannot clash with the one that PyTorch loads.
target_link_libraries(embtier_cuda INTERFACE ${DRIVER} ${CUDART} -l:libstdc++.a rt Threads::Threads
  ${CMAKE_DL_LIBS})
target_link_options(embtier_cuda INTERFACE -static-libgcc LINKER:--exclude-libs,ALL,-z,defs)
# Only the library is trimmed. In a test program, this would drop the sections that list the tests.
target_link_options(embtier PRIVATE LINKER:--gc-sections)
target_link_libraries(embtier PRIVATE embtier_cuda)

# The benchmark of "make gpu-check". It has no kernels of its own, so it compiles as C++.
if(NOT SKBUILD)
  enable_language(CXX)
  add_executable(gpu_targets EXCLUDE_FROM_ALL bench/gpu_targets.cu tools/workload/zipf.c)
  set_source_files_properties(bench/gpu_targets.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
  target_include_directories(gpu_targets PRIVATE .)
  target_include_directories(gpu_targets SYSTEM PRIVATE ${CUDA_BIN}/../include)
  target_link_libraries(gpu_targets PRIVATE embtier ${CUDART} rt m Threads::Threads ${CMAKE_DL_LIBS})
endif()
