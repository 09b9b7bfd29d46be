/* tierbench: the list of its commands. */
#include "bench/compare/compare.h"
#include "bench/costs/costs.h"
#include "bench/run/run.h"
#include "planner/plan.h"
#include "planner/probe.h"
#include "tools/common/cli.h"

int main(int argc, char **argv)
{
    static const struct cli_command commands[] = {
        {"run", run_main, "time a trace, or generated ids, on one memory budget"},
        {"plan", plan_main, "predict hit rate, speed and cost by size, and recommend a machine"},
        {"probe", probe_main, "measure this machine's memory and disk, as a profile for plan"},
        {"compare", compare_main, "time embtier against other stores and the hardware's limits"},
        {"costs", costs_main, "measure what a store costs in memory, disk and writes"},
        {0}};
    static const struct cli_program program = {
        .name = "tierbench",
        .summary = "Measures embtier on your workload and your hardware.",
        .examples = "  tierbench run --keys 10M --zipf 1.05 --dim 64 --batch 16384 --dram 256MiB\n"
                    "  tierbench run --trace clicks.csv --columns user,item --dim 64 --batch 4096 "
                    "--dram 1GiB\n"
                    "  tierbench plan --trace clicks.csv --columns user,item --dim 64 --batch 4096 "
                    "--target-hit-rate 0.9\n"
                    "  tierbench compare\n",
        .commands = commands};
    return cli_dispatch(&program, argc, argv);
}
