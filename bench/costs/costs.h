/* tierbench costs: measures what a store costs in memory, disk and writes. */
#ifndef EMBTIER_BENCH_COSTS_COSTS_H
#define EMBTIER_BENCH_COSTS_COSTS_H

int costs_main(int argc, char **argv);

#endif
