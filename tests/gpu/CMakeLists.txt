# The GPU tier: on a simulated GPU in every run, and on a real one by "make gpu-check".
enable_language(CXX)
add_library(embtier_shim OBJECT shim/driver.cc shim/runtime.cc shim/threads.cc)
set_target_properties(embtier_shim PROPERTIES CXX_STANDARD 17 POSITION_INDEPENDENT_CODE ON)
target_include_directories(embtier_shim PRIVATE shim ../.. ../../api/c)
target_compile_options(embtier_shim PRIVATE -O1 -fno-strict-aliasing -Wno-missing-field-initializers
  -Wno-unknown-pragmas -Wno-shadow)

add_library(embtier_gpu_tests OBJECT budget.c device_arrays.c model.c sequences.c
  ../engine/failed_calls.c ../engine/overflow.c ../engine/attached_sequences.c ../engine/tensors.c)
target_compile_definitions(embtier_gpu_tests PRIVATE WITH_GPU_TIER)
target_link_libraries(embtier_gpu_tests PUBLIC embtier_rig)
foreach(call lookup apply prefetch lookup_pooled apply_pooled weight_gradients upsert insert remove
    contains lookup_many apply_many prefetch_many gradient_norm)
  target_link_options(embtier_gpu_tests INTERFACE LINKER:--wrap=embtier_${call})
endforeach()

embtier_test(gpu simulated.c)
target_link_libraries(test_gpu PRIVATE embtier_gpu_tests embtier_shim)

# The library over the simulated GPU, for the programs and for Python.
add_library(embtier_simulated SHARED)
target_link_libraries(embtier_simulated PRIVATE embtier_objects embtier_shim)
set_target_properties(embtier_simulated PROPERTIES OUTPUT_NAME embtier SOVERSION 0
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated/lib)
configure_file(../../api/c/embtier.h ${PROJECT_BINARY_DIR}/simulated/include/embtier.h COPYONLY)
add_dependencies(embtier_simulated embtier_python)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/simulated/lib)
file(CREATE_LINK ../../lib/embtier_python.so ${PROJECT_BINARY_DIR}/simulated/lib/embtier_python.so SYMBOLIC)

# The benchmark, at a size that only shows it to work.
add_executable(gpu_targets_simulated shim/targets.cc ../../tools/workload/zipf.c)
target_include_directories(gpu_targets_simulated PRIVATE shim ../..)
target_link_libraries(gpu_targets_simulated PRIVATE embtier_internal embtier_shim)
embtier_register(gpu_targets gpu_targets_simulated 3000 300)

embtier_register(gpu_check_verdicts sh ${CMAKE_CURRENT_SOURCE_DIR}/check_verdicts.sh)

if(TARGET embtier_cuda)
  embtier_register(gpu_machine_code sh ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.sh
    ${PROJECT_SOURCE_DIR} ${NVCC})
  add_executable(test_gpu_card EXCLUDE_FROM_ALL)
  target_link_libraries(test_gpu_card PRIVATE embtier_gpu_tests embtier_cuda embtier_test_main)
  set_target_properties(test_gpu_card PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()
