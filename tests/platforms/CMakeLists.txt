# What "make pmem-check" and "make arm64-check" run beside the usual tests. ctest runs none of it.
foreach(name nvdimm exchange)
  add_executable(test_${name} EXCLUDE_FROM_ALL ${name}.c)
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE embtier_rig embtier_test_main)
endforeach()
target_link_options(test_nvdimm PRIVATE LINKER:--wrap=dlsym)

add_library(emulated_exec OBJECT EXCLUDE_FROM_ALL emulated_exec.c)
find_program(QEMU_AARCH64 qemu-aarch64)
target_compile_definitions(emulated_exec PRIVATE EMULATOR="${QEMU_AARCH64}")
if(CMAKE_CROSSCOMPILING)
  target_link_libraries(embtier_test_main INTERFACE emulated_exec $<TARGET_OBJECTS:emulated_exec>)
endif()
