embtier_test(tiers cache.c key_index.c)
