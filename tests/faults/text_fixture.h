/* The part of a fixture that has a text table: a store of its own, on the mounted disk. */
#ifndef FAULTS_TEXT_FIXTURE_H
#define FAULTS_TEXT_FIXTURE_H

#define TEXT_STORE "/texts"

void text_fixture_make(void);
/* Checks the texts that the library reads, and those that the format page finds. */
void text_fixture_check(void);

#endif
