embtier_test(ops bags.c exercise.c initializers.c lists.c optimizer_options.c optimizers.c
  row_types.c same_bits.c stochastic.c sum.c)
# neon.sh builds this itself. The target is here so that it is linted.
add_executable(print_bits EXCLUDE_FROM_ALL print_bits.c exercise.c)
target_link_libraries(print_bits PRIVATE embtier_internal)
