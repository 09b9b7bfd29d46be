/* Spools or draws a run's ids, and yields them batch by batch. */
#include "workload.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool fail_reading(void)
{
    return REFUSE("cannot read the trace's keys back: %s", strerror(errno));
}

static bool fail_writing(void)
{
    return REFUSE("cannot write the trace's keys (10 B an id): %s; name another place with --dir",
                  strerror(errno));
}

bool workload_open(struct workload *workload, const struct run_options *options,
                   const char *directory)
{
    *workload =
        (struct workload){.options = options,
                          .id_count = options->batch_count * options->batch_ids,
                          .zipfs = cli_allocate(options->table_count, sizeof *workload->zipfs),
                          .places = cli_allocate(options->table_count, sizeof *workload->places)};
    for (size_t t = 0; t < options->table_count && !options->trace.path; t++)
        zipf_init(&workload->zipfs[t], options->tables[t].rows, options->exponent,
                  options->seed ^ (t ? (uint64_t)zipf_key(t) : 0));
    if (!directory) return true;

    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/keys-XXXXXX", directory);
    int descriptor = mkstemp(path);
    if (descriptor >= 0) unlink(path);
    workload->spool = descriptor >= 0 ? fdopen(descriptor, "w+") : NULL;
    return workload->spool ||
           REFUSE("cannot make a file in '%s': %s; name another place with --dir", directory,
                  strerror(errno));
}

void workload_close(struct workload *workload)
{
    if (workload->spool) fclose(workload->spool);
    free(workload->zipfs);
    free(workload->places);
    free(workload->ids);
}

bool workload_add(struct workload *workload, struct workload_id id)
{
    const struct run_options *options = workload->options;
    run_table_count_id(&options->tables[id.table], workload->id_count++ / options->batch_ids);
    return !workload->spool || fwrite_unlocked(&id, sizeof id, 1, workload->spool) == 1 ||
           fail_writing();
}

static bool consume(void *context, const struct trace_id *id)
{
    return workload_add(context, (struct workload_id){id->key, (uint16_t)id->table});
}

bool workload_read_trace(struct workload *workload)
{
    const struct run_options *options = workload->options;
    if (!options->reads_spool) return trace_read(&options->trace, consume, workload);
    struct workload_id id = {0};
    while (fread_unlocked(&id, sizeof id, 1, stdin) == 1 && id.table < options->table_count)
        if (!workload_add(workload, id)) return false;
    return (feof(stdin) && workload->id_count > 0) ||
           REFUSE("standard input is not the spool of a plan; leave out --spool");
}

bool workload_rewind(struct workload *workload)
{
    return (fflush(workload->spool) == 0 || fail_writing()) &&
           (fseek(workload->spool, 0, SEEK_SET) == 0 || fail_reading());
}

struct workload_id workload_draw(struct workload *workload)
{
    size_t table = workload->next_table++;
    if (workload->next_table == workload->options->table_count) workload->next_table = 0;
    return (struct workload_id){zipf_key(zipf_next_rank(&workload->zipfs[table])), (uint16_t)table};
}

bool workload_next(struct workload *workload, size_t count, int64_t *keys_out, size_t *counts_out)
{
    size_t table_count = workload->options->table_count, *places = workload->places;
    if (count > workload->id_capacity) {
        free(workload->ids);
        workload->ids = cli_allocate(workload->id_capacity = count, sizeof *workload->ids);
    }
    struct workload_id *ids = workload->ids;
    if (workload->spool && fread(ids, sizeof *ids, count, workload->spool) != count)
        return fail_reading();
    for (size_t i = 0; i < count && !workload->spool; i++) ids[i] = workload_draw(workload);

    memset(counts_out, 0, table_count * sizeof *counts_out);
    for (size_t i = 0; i < count; i++) counts_out[ids[i].table]++;
    for (size_t t = 0, place = 0; t < table_count; place += counts_out[t++]) places[t] = place;
    for (size_t i = 0; i < count; i++) keys_out[places[ids[i].table]++] = ids[i].key;
    return true;
}
