/* Temporary directories, and looking at the files in them. */
#include "scratch.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_DIRECTORIES = 4, WALK_DESCRIPTORS = 4 };

static char directories[MAX_DIRECTORIES][PATH_MAX];
static size_t directory_count;
static struct tree walked; /* nftw passes no context. */

const char *scratch_make(const char *parent)
{
    if (directory_count == MAX_DIRECTORIES) return NULL;
    char *path = directories[directory_count];
    if (!parent) parent = getenv("EMBTIER_SCRATCH");
    (void)snprintf(path, PATH_MAX, "%s/embtier-test-XXXXXX", parent ? parent : SCRATCH_ROOT);
    if (!mkdtemp(path)) return NULL;
    directory_count++;
    return path;
}

void scratch_clear(void)
{
    while (directory_count) tree_remove(directories[--directory_count]);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *where)
{
    (void)status, (void)kind, (void)where;
    return remove(path);
}

void tree_remove(const char *path)
{
    nftw(path, remove_entry, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS);
}

static int count_entry(const char *path, const struct stat *status, int kind, struct FTW *where)
{
    if (kind != FTW_F) return 0;
    const uint64_t prime = 0x100000001b3U;
    const uint64_t facts[] = {(uint64_t)status->st_size, status->st_ino,
                              (uint64_t)status->st_mtim.tv_sec, (uint64_t)status->st_mtim.tv_nsec};
    uint64_t digest = 1;
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++) digest = (digest ^ facts[i]) * prime;
    for (path += where->base; *path; path++) digest = (digest ^ (uint8_t)*path) * prime;
    walked.digest += digest;
    walked.files++;
    walked.bytes += (uint64_t)status->st_size;
    return 0;
}

struct tree tree_of(const char *path)
{
    walked = (struct tree){0};
    nftw(path, count_entry, WALK_DESCRIPTORS, FTW_PHYS);
    return walked;
}

bool path_exists(const char *path)
{
    return access(path, F_OK) == 0;
}
