/* The part of a fixture with the kinds of table that format 1 lacks, other than text: a store of
 * its own and an attached file, on the mounted disk. */
#ifndef FAULTS_KINDS_FIXTURE_H
#define FAULTS_KINDS_FIXTURE_H

#define KINDS_STORE "/kinds"
#define KINDS_TENSOR "/tensor"

void kinds_fixture_make(void);
/* Checks what the library reads, and what the format page finds. */
void kinds_fixture_check(void);

#endif
