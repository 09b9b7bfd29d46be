/* What must hold after a crash. */
#ifndef FAULTS_RECOVERY_H
#define FAULTS_RECOVERY_H

#include "workload.h"

/* Crashes simulated so far. Each was followed by a reopen and a full comparison. */
extern uint64_t crash_count;
/* That reopens after them found in PMEM. */
extern uint64_t restored_rows;

/* Each of these crashes a copy of the workload's disk, and leaves the workload as it was. The store
 * must open at an allowed commit. */

/* The snapshot, the delta and the replica must be whole, too, or absent if none was promised. */
void check_power_loss(struct workload *workload, enum loss loss);

/* Then the store goes back to work, until a second loss of power at a random operation. */
void check_power_loss_and_work(struct workload *workload, enum loss loss);

/* The same after the death of the process alone, which leaves what was not synced at risk. */
void check_exit_and_work(struct workload *workload);

#endif
