/* What must hold after a crash. */
#ifndef FAULTS_RECOVERY_H
#define FAULTS_RECOVERY_H

#include "workload.h"

/* Crashes simulated so far. Each was followed by a reopen and a full comparison. */
extern uint64_t crash_count;
/* The rows that those reopens restored from PMEM. */
extern uint64_t restored_rows;

/* Each function below crashes a copy of the workload's disk, and leaves the workload as it was. The
 * store must then open at an allowed commit. */

/* Also checks that the snapshot, the delta and the replica are complete, or absent if they were not
 * promised. */
void check_power_loss(struct workload *workload, enum loss loss);

/* Also puts the store back to work, until a second loss of power at a random operation. */
void check_power_loss_and_work(struct workload *workload, enum loss loss);

/* Works like check_power_loss_and_work, but the first crash kills only the process, which leaves
 * unsynced data in place and at risk. */
void check_exit_and_work(struct workload *workload);

#endif
