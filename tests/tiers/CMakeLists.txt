embtier_test(tiers cache.c key_index.c packed_index.c)
target_include_directories(test_tiers PRIVATE ..)
