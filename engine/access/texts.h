/* The texts of a text table. They are the rows of a hidden table (tiers/ssd/format/text_pages.h),
 * so they are cached, committed, packed and exported as other rows are.
 *
 *   X1  A text is stored before its key's row, and removed after it. So a failure leaves at worst a
 *       text with no row. That is harmless: it gives way to any other text of its key.
 *
 * Each call takes the visible table, and does nothing for an int64 one. Those that change texts
 * need it locked by store_lock_writing. */
#ifndef ENGINE_ACCESS_TEXTS_H
#define ENGINE_ACCESS_TEXTS_H

#include "engine/core/table.h"
#include "tiers/ssd/format/text_pages.h"

/* Gives text i of a call's options, hashed with that seed. Fails if it is too long. */
embtier_status text_of_call(const embtier_table *table, const embtier_call_options *options,
                            size_t i, uint64_t seed, struct text *text_out);
/* Returns EMBTIER_EXISTS if two texts of one hash differ. */
embtier_status texts_check_same(const embtier_table *table, const struct text *a,
                                const struct text *b);

/* Stores the texts in the options of one table's features. */
embtier_status texts_store_features(const struct feature *features, size_t count);
/* Stores those that texts_read gave, from any table. */
embtier_status texts_store(embtier_table *table, const struct text *texts, size_t count);

/* Texts are removed after their rows, and a failure does not undo that removal (X1). texts_remove
 * takes the keys, and texts_remove_unused reads all texts to find those with no row. */
void texts_remove(embtier_table *table, const int64_t *keys, size_t count);
void texts_remove_unused(embtier_table *table);

/* Points *texts_out at each key's text, in scratch. Its bytes are NULL if it has none. It takes the
 * table's TABLE_WRITE_LOCK and CATALOG_LOCK. */
embtier_status texts_read(embtier_table *table, const int64_t *keys, size_t count,
                          struct scratch *scratch, struct text **texts_out);
/* Does so for keys that a scan has read, and sets kept_out to 0 for each that must be left out: one
 * that has since been removed, and so has lost its text. If damaged is not NULL, so is a key whose
 * text is damaged, and it is counted there. */
embtier_status texts_read_scanned(embtier_table *table, const int64_t *keys, size_t count,
                                  struct scratch *scratch, struct text **texts_out,
                                  uint8_t *kept_out, uint64_t *damaged);

/* Lays out the keys' texts as embtier_get_texts does, and returns how many of them have none. */
size_t texts_lay_out(const struct text *texts, const int64_t *keys, size_t count, char *bytes_out,
                     size_t capacity, int64_t *offsets_out);

#endif
