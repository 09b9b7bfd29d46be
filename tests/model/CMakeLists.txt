# The reference model that tests compare the engine with. It knows only the public header.
add_library(embtier_model STATIC compare.c driver.c initial.c mirror.c model.c optimizers.c
  row_types.c scan_check.c training.c versions.c)
target_include_directories(embtier_model PUBLIC ..)
target_link_libraries(embtier_model PUBLIC embtier_internal)
