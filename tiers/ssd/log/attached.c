/* Attached segments, and the files that their rows are read from. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tiers/ssd/log/internal.h"

/* ---- Segments ---- */

embtier_status ssd_attach(struct ssd_table *table, struct tensor_map *map,
                          struct scratch_pool *pool)
{
    ssd_offer_tensor(table, map, pool);
    struct manifest manifest = {.tables = &(struct manifest_table){.segments = NULL},
                                .table_count = 1};
    struct manifest_table *stored = manifest.tables;
    embtier_status status = EMBTIER_OK;
    for (uint64_t row = 0; row < map->rows && status == EMBTIER_OK; row += MAX_PACKED_RECORDS) {
        struct manifest_segment *segment = ARRAY_ADD(stored->segments, stored->segment_count);
        if (!segment) {
            status = fail_memory();
            break;
        }
        segment->id = fs->random();
        segment->packed = packed_attached(row, map->rows);
        status = log_adopt(table, segment, NULL);
    }
    if (status == EMBTIER_OK) status = base_of_stored(table, stored, &table->loaded_base);
    if (status == EMBTIER_OK)
        log_install_base(table, stored);
    else
        log_drop_loaded_base(table);
    log_unpin_manifest(&manifest);
    free(stored->segments);
    return status;
}

void ssd_hide_attached(struct ssd_table *table, int64_t key)
{
    assert(!table->base->hashed_count && "B1");
    ssd_discard(table, &(struct ssd_record){.address = base_address(table, key, 0, NULL, NULL)}, 1);
}

uint64_t ssd_attached_records(const struct ssd_table *table)
{
    return table->attached_count;
}

/* ---- The files ---- */

struct tensor_map *ssd_hold_tensor(struct ssd_table *table)
{
    if (!table->is_attached) return NULL;
    pthread_mutex_lock(&table->tensor.lock);
    struct tensor_map *map = tensor_map_hold(table->tensor.map);
    pthread_mutex_unlock(&table->tensor.lock);
    return map;
}

/* Needs the tensor's lock. Closes its files, and keeps status and its message as the reason. */
static void close_files(struct attached_tensor *tensor, embtier_status status)
{
    tensor_files_release(tensor->files);
    tensor->files = NULL;
    tensor->failure.claimed = false;
    tensor->failure.status = EMBTIER_OK;
    failure_keep(&tensor->failure, status);
}

void ssd_set_tensor(struct ssd_table *table, struct tensor_map *map)
{
    struct attached_tensor *tensor = &table->tensor;
    pthread_mutex_lock(&tensor->lock);
    tensor_map_hold(map);
    tensor_map_release(tensor->map);
    tensor->map = map;
    close_files(tensor, EMBTIER_OK);
    pthread_mutex_unlock(&tensor->lock);
    if (map && !table->is_attached) table->is_attached = true;
}

void ssd_offer_tensor(struct ssd_table *table, struct tensor_map *map, struct scratch_pool *pool)
{
    struct tensor_map *own = ssd_hold_tensor(table);
    struct tensor_files *files = NULL;
    if (own && map && !tensor_map_same_files(own, map)) {
        struct tensor_io io = {table->log->io, .scratch = scratch_borrow(pool)};
        tensor_files_open(map, false, &io, &files);
        scratch_return(pool, io.scratch);
    }
    if (!own || files) ssd_set_tensor(table, map);
    tensor_files_release(files);
    tensor_map_release(own);
}

void ssd_close_tensor(struct ssd_table *table)
{
    pthread_mutex_lock(&table->tensor.lock);
    close_files(&table->tensor, EMBTIER_OK);
    pthread_mutex_unlock(&table->tensor.lock);
}

/* Gives the open files, which the caller must release, and the format of the rows that they give.
 */
static embtier_status hold_files(struct ssd_table *table, struct scratch *scratch,
                                 struct tensor_files **files_out, struct row_format *format_out)
{
    struct attached_tensor *tensor = &table->tensor;
    embtier_status status = EMBTIER_OK;
    pthread_mutex_lock(&tensor->lock);
    if (!tensor->files) {
        struct tensor_io io = {table->log->io, .scratch = scratch};
        struct tensor_files *files = NULL;
        /* A file that changes once it has been open is no mere copy. */
        bool may_be_copies = table->log->accepts_copies && !tensor->was_opened;
        status = tensor_files_open(tensor->map, may_be_copies, &io, &files);
        tensor->was_opened |= status == EMBTIER_OK;
        close_files(tensor, status);
        tensor->files = files;
        table->log->bytes_read += io.bytes;
    }
    if (status == EMBTIER_OK) *files_out = tensor_files_hold(tensor->files);
    *format_out = tensor->map->format;
    pthread_mutex_unlock(&tensor->lock);
    return status;
}

embtier_status ssd_open_tensor(struct ssd_table *table, struct scratch_pool *pool)
{
    if (!table->is_attached) return EMBTIER_OK;
    struct scratch *scratch = scratch_borrow(pool);
    struct tensor_files *files = NULL;
    embtier_status status = hold_files(table, scratch, &files, &(struct row_format){0});
    tensor_files_release(files);
    scratch_return(pool, scratch);
    return status;
}

embtier_status ssd_check_tensor(struct ssd_table *table)
{
    if (!table->is_attached) return EMBTIER_OK;
    pthread_mutex_lock(&table->tensor.lock);
    embtier_status status = failure_raise(&table->tensor.failure);
    pthread_mutex_unlock(&table->tensor.lock);
    return status;
}

/* ---- Reading ---- */

/* Reads rows into scratch. If a file has changed, the files are closed. */
static embtier_status try_read(struct ssd_table *table, struct tensor_io *io, const uint64_t *rows,
                               size_t count, struct row_format *format_out, uint8_t **stored_out)
{
    struct tensor_files *files = NULL;
    embtier_status status = hold_files(table, io->scratch, &files, format_out);
    if (status != EMBTIER_OK) return status;
    *stored_out = scratch_alloc(io->scratch, count * format_out->stored_bytes);
    status = *stored_out ? tensor_files_read(files, io, rows, count, *stored_out) : fail_memory();
    if (status == EMBTIER_CORRUPT) {
        pthread_mutex_lock(&table->tensor.lock);
        if (table->tensor.files == files) close_files(&table->tensor, status);
        pthread_mutex_unlock(&table->tensor.lock);
    }
    tensor_files_release(files);
    return status;
}

embtier_status attached_read(struct ssd_table *table, struct tensor_io *io,
                             struct ssd_record *const *records, size_t count)
{
    uint64_t *rows = scratch_alloc(io->scratch, count * sizeof *rows);
    if (!rows) return fail_memory();
    for (size_t i = 0; i < count; i++) rows[i] = (uint64_t)records[i]->head.key;
    struct row_format format;
    uint8_t *stored = NULL;
    embtier_status status = try_read(table, io, rows, count, &format, &stored);
    /* The path may lead to the same tensor again, as after a new download or a chmod of a
     * small one. */
    if (status == EMBTIER_CORRUPT && stored)
        status = try_read(table, io, rows, count, &format, &stored);
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++, stored += format.stored_bytes) {
        struct ssd_record *record = records[i];
        record->lost = LOST_NOT;
        if (record->as_stored) {
            memcpy(record->weights, stored, format.stored_bytes);
            continue;
        }
        table->log->kernels->gather(
            &(struct reading){format, &(const void *){stored}, 1, INFINITY, format.dim},
            record->weights);
        memcpy(record->state, table->fresh_state, table->layout.state_bytes);
    }
    return status;
}
