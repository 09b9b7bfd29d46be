/* A stored commit, open for reading its records but with no index of its keys. */
#include "tiers/ssd/commit_reader.h"

#include <stdlib.h>

#include "tiers/ssd/log/internal.h"

embtier_status commit_reader_open(struct commit_reader *reader, const char *directory,
                                  uint64_t number, struct io *io)
{
    struct manifest *manifest = &reader->manifest;
    reader->directory = directory;
    embtier_status status = reader->version_id
                                ? manifest_load_version(directory, reader->version_id, manifest)
                                : manifest_load(directory, number, NULL, manifest);
    if (status == EMBTIER_OK)
        status = log_create(&(struct log_options){.directory = directory,
                                                  .commit = number,
                                                  .version_id = reader->version_id,
                                                  .io = io,
                                                  .salvages_media = reader->salvages_media},
                            &reader->log);
    if (status != EMBTIER_OK) return status;
    reader->tables = calloc(manifest->table_count + 1, sizeof(struct ssd_table *));
    if (!reader->tables) return fail_memory();
    for (size_t t = 0; t < manifest->table_count; t++) {
        struct manifest_table *table = &manifest->tables[t];
        reader->tables[t] =
            ssd_table_create(reader->log, &table->definition, table->hash_seed, NULL);
        if (!reader->tables[t]) return fail_memory();
        ssd_set_tensor(reader->tables[t], table->tensor);
        for (size_t s = 0; s < table->segment_count && status == EMBTIER_OK; s++)
            status = log_adopt(reader->tables[t], &table->segments[s], NULL);
    }
    return status;
}

embtier_status commit_reader_open_newest(struct commit_reader *reader, const char *directory,
                                         struct io *io)
{
    uint64_t number = 0;
    embtier_status status = directory_pin_newest(directory, &reader->lock, &number);
    if (status == EMBTIER_OK) status = commit_reader_open(reader, directory, number, io);
    return status == EMBTIER_OK ? directory_check_unmixed(directory, NULL, &reader->manifest)
                                : status;
}

void commit_reader_close(struct commit_reader *reader)
{
    log_free(reader->log);
    for (size_t t = 0; reader->tables && t < reader->manifest.table_count; t++)
        ssd_table_free(reader->tables[t]);
    free(reader->tables);
    manifest_free(&reader->manifest);
    file_lock_release(&reader->lock);
}
