/* tierbench compare: times embtier against other stores and the hardware's limits. */
#ifndef EMBTIER_BENCH_COMPARE_COMPARE_H
#define EMBTIER_BENCH_COMPARE_COMPARE_H

int compare_main(int argc, char **argv);

#endif
