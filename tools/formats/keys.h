/* The keys of imported rows. A function that returns false has printed the reason.
 *
 * A column of a CSV file does not say whether it holds integers or text, and a pipe cannot be read
 * twice. So such an import starts as an int64 table. At the first id that is not a plain integer,
 * the rows so far are set aside, and the load starts again with them in a text table. */
#ifndef EMBTIER_FORMATS_KEYS_H
#define EMBTIER_FORMATS_KEYS_H

#include "batch.h"
#include "input.h"

/* Sets the batch's keys from input->ids. If the input gave integers and the table is a text table,
 * their digits become the ids. needs_text_out is set if the table must first become one. */
bool keys_resolve(struct input *input, struct batch *batch, bool *needs_text_out);

/* Replaces the batch's table with an empty text table. If the table had rows, numbered_out receives
 * a scratch table that holds them. */
bool keys_become_text(embtier_store *store, struct batch *batch, embtier_table **numbered_out);
/* Adds that scratch table's rows to a load of the text table. */
bool keys_add_as_text(embtier_table *numbered, embtier_loader *loader);

#endif
