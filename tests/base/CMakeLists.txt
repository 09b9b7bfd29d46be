embtier_test(base pool.c selection.c)
