/* tierbench probe: measures this machine through the engine's own calls. */
#ifndef EMBTIER_PLANNER_PROBE_H
#define EMBTIER_PLANNER_PROBE_H

#include "profile.h"

#include <embtier.h>

struct probe_options {
    const char *directory; /* A directory on the disk to measure, or NULL for the current one. */
    embtier_io_path io_path;
    double seconds; /* The total time to spend on timed calls. */
};

/* Sets the profile's figures that this machine can measure. Returns CLI_OK, or CLI_FAILED after
 * printing the reason. */
int probe_machine(const struct probe_options *options, struct profile *profile);

int probe_main(int argc, char **argv);

#endif
