/* A stored commit, open for reading its records but with no index of its keys. */
#include "tiers/ssd/commit_reader.h"

#include <stdlib.h>

embtier_status archive_open(struct archive *archive, const char *directory, uint64_t number,
                            struct io *io)
{
    struct manifest *manifest = &archive->manifest;
    embtier_status status = manifest_load(directory, number, NULL, manifest);
    if (status == EMBTIER_OK)
        status = log_create(&(struct log_options){.directory = directory,
                                                  .commit = number,
                                                  .io = io,
                                                  .salvages_media = archive->salvages_media},
                            &archive->log);
    if (status != EMBTIER_OK) return status;
    archive->tables = calloc(manifest->table_count + 1, sizeof *archive->tables);
    if (!archive->tables) return fail_memory();
    for (size_t t = 0; t < manifest->table_count; t++) {
        struct manifest_table *table = &manifest->tables[t];
        log_table_init(&archive->tables[t], archive->log, &table->definition, NULL);
        for (size_t s = 0; s < table->segment_count && status == EMBTIER_OK; s++)
            status = log_adopt(&archive->tables[t], &table->segments[s], NULL);
    }
    return status;
}

embtier_status archive_open_newest(struct archive *archive, const char *directory, struct io *io)
{
    uint64_t number = 0;
    embtier_status status = directory_pin_newest(directory, &archive->lock, &number);
    if (status == EMBTIER_OK) status = archive_open(archive, directory, number, io);
    return status == EMBTIER_OK ? directory_check_unmixed(directory, NULL, &archive->manifest)
                                : status;
}

void archive_close(struct archive *archive)
{
    log_free(archive->log);
    free(archive->tables);
    manifest_free(&archive->manifest);
    file_lock_release(&archive->lock);
}
