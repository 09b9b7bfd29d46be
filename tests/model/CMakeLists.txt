# The reference that tests hold the engine to. It knows the engine only by its public header.
add_library(embtier_model STATIC compare.c driver.c initial.c mirror.c model.c optimizers.c
  row_types.c scan_check.c training.c)
target_include_directories(embtier_model PUBLIC ..)
target_link_libraries(embtier_model PUBLIC embtier_internal)
