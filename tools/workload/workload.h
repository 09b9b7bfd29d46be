/* A workload owns the ids of a run, which are drawn from Zipf distributions or spooled from a
 * trace. A function that returns false has printed the reason. */
#ifndef EMBTIER_WORKLOAD_WORKLOAD_H
#define EMBTIER_WORKLOAD_WORKLOAD_H

#include "run_options.h"
#include "zipf.h"

/* An id, and the form in which a spool holds it. */
struct __attribute__((packed)) workload_id {
    int64_t key;
    uint16_t table;
};

/* Returns a value that stands for a key of a table, so that one set can hold all tables' keys. */
static inline int64_t workload_mix(int64_t key, size_t table)
{
    return table ? zipf_key((uint64_t)key) ^ zipf_key(~(uint64_t)table) : key;
}

struct workload {
    const struct run_options *options;
    uint64_t id_count;
    FILE *spool;        /* A trace's ids, or NULL if they are drawn. */
    struct zipf *zipfs; /* One for each table. The tables take turns. */
    size_t next_table;
    /* The ids that workload_next has read, and where each table's keys go. */
    struct workload_id *ids;
    size_t *places, id_capacity;
};

/* Starts a workload of no ids. If directory is not NULL, an unlinked file there is its spool. Close
 * the workload even if this fails. */
bool workload_open(struct workload *workload, const struct run_options *options,
                   const char *directory);
void workload_close(struct workload *workload);
/* Counts the next id for its table, and writes it to the spool if there is one. */
bool workload_add(struct workload *workload, struct workload_id id);
/* Adds all ids of the options' trace. */
bool workload_read_trace(struct workload *workload);
/* Makes the spool's first id the next to be read. */
bool workload_rewind(struct workload *workload);

/* Draws the next id of a workload that has no trace. */
struct workload_id workload_draw(struct workload *workload);
/* Reads or draws count ids. keys_out gets each table's keys in turn, and counts_out their numbers.
 */
bool workload_next(struct workload *workload, size_t count, int64_t *keys_out, size_t *counts_out);

/* ---- loading.c ---- */

/* Stores a row for each id of the trace, and then others until each table has its rows.
 * distinct_ids_out gets, for each table, the number of ids that the workload can name. */
bool workload_store_rows(struct workload *workload, embtier_table *const *tables,
                         uint64_t *distinct_ids_out);
/* Stores a row for each key that a distribution over key_count keys can draw. */
bool workload_store_ranks(embtier_table *table, uint64_t key_count);

/* Fills in small random weights or gradients. Zeros would make a disk that compresses look
 * faster. */
void workload_fill_floats(float *values_out, size_t count);

#endif
