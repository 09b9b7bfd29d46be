/* How much of the machine this process may use, within its container's limits. */
#ifndef BASE_MACHINE_H
#define BASE_MACHINE_H

#include <stdbool.h>
#include <stdint.h>

/* Returns the machine's RAM, or the cgroup's limit if that is lower, and optionally the swap too.
 */
uint64_t machine_memory_bytes(bool with_swap);

/* Returns the CPUs that the process may run on, or the whole CPUs of its cgroup's quota if those
 * are fewer. It is at least 1. */
uint32_t machine_cpus(void);

#endif
