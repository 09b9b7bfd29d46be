/* tierbench probe: measuring this machine through the engine's own calls. */
#ifndef EMBTIER_PLANNER_PROBE_H
#define EMBTIER_PLANNER_PROBE_H

#include "profile.h"

#include <embtier.h>

struct probe_options {
    const char *directory; /* On the disk to measure. NULL is the current one. */
    embtier_io_path io_path;
    double seconds; /* Of timed calls, in all. */
};

/* Set the figures that can be measured here. Gives CLI_OK, or CLI_FAILED after saying why. */
int probe_machine(const struct probe_options *options, struct profile *profile);

int probe_main(int argc, char **argv);

#endif
