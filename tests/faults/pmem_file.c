/* A real libpmem file for a store on the simulated disk, and what a crash leaves of it. */
#include "pmem_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "harness.h"

static struct path path_of(const struct pmem_file *file)
{
    return path_format("%s/embtier.pmem", file->directory);
}

void pmem_file_make(struct pmem_file *file)
{
    *file = (struct pmem_file){"pmem-XXXXXX"};
    check(mkdtemp(file->directory), "cannot make a directory here");
}

void pmem_file_copy_torn(struct pmem_file *file, const struct pmem_file *from, struct rng *rng)
{
    enum { SECTOR_BYTES = 512, LOST_SECTORS = 16 };
    static uint8_t bytes[EMBTIER_MIN_PMEM_BYTES];
    FILE *source = fopen(path_of(from).text, "rb");
    if (!source) return;
    size_t count = fread(bytes, 1, sizeof bytes, source);
    fclose(source);
    for (int i = 0; i < LOST_SECTORS; i++)
        memset(bytes + rng_below(rng, sizeof bytes / SECTOR_BYTES) * SECTOR_BYTES, 0, SECTOR_BYTES);
    FILE *copy = fopen(path_of(file).text, "wb");
    check(copy && fwrite(bytes, 1, count, copy) == count && fclose(copy) == 0, "cannot copy PMEM");
}

void pmem_file_remove(struct pmem_file *file)
{
    if (!file->directory[0]) return;
    unlink(path_of(file).text);
    rmdir(file->directory);
}
