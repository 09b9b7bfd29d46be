/* The tables of a run or a plan, and the files and stores that describe them.
 * docs/guide/planning.md has the rules. */
#ifndef EMBTIER_WORKLOAD_TABLES_H
#define EMBTIER_WORKLOAD_TABLES_H

#include "tools/common/description.h"
#include "tools/workload/trace/columns.h"

struct run_table {
    const char *name;
    struct description description;
    uint64_t rows; /* 0 means as many as the trace names. */
    /* run_table_count_id keeps these: the table's ids so far, and those in its latest batch. */
    uint64_t ids, batch, batch_ids;
};

/* Reads the values of --tables, each a JSON file or a store. What they leave out is taken from
 * defaults, and a later one overrides an earlier. Unless columns is NULL, it gets the tables'
 * columns. Returns an array that lasts as long as the program. Exits if they cannot be used. */
struct run_table *tables_read(const struct cli_texts *paths, const struct run_table *defaults,
                              struct columns *columns, size_t *count_out);

/* Notes an id of the table in that batch. The table's max_batch is the most that a batch has. */
static inline void run_table_count_id(struct run_table *table, uint64_t batch)
{
    table->ids++;
    table->batch_ids = batch == table->batch ? table->batch_ids + 1 : 1;
    table->batch = batch;
    if (table->batch_ids > table->description.max_batch)
        table->description.max_batch = table->batch_ids;
}

/* Returns whether an apply can change the table's rows. Training only looks the others up. */
bool run_table_is_trainable(const struct run_table *table);
/* Returns the bytes of a row in a lookup's output. */
size_t run_table_call_bytes(const struct run_table *table);

/* Returns the fields that run and plan both report for a table. */
json_t *run_table_json(const struct run_table *table, uint64_t ids, uint64_t distinct_ids,
                       uint64_t rows);
/* Writes a file for --tables that has no columns. Returns false after printing the reason. */
bool tables_write(const struct run_table *tables, size_t count, bool with_rows, const char *path);

#endif
