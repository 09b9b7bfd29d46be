embtier_test(base mapping.c pool.c selection.c sorter.c)
target_include_directories(test_base PRIVATE ..)
target_link_libraries(test_base PRIVATE embtier_scratch)
