/* While calls read from the disk, new segments are synced in pieces, ahead of the commit. */
#include "base/fs.h"
#include "rig.h"

#include <errno.h>

RIG_SUITE(pacing);

enum { KEYS = 4000, DIM = 1024, BATCH = 200 };

static int syncs, sync_result;

static int count_sync(int fd)
{
    syncs++;
    return sync_result ? sync_result : fs_posix.sync(fd);
}

static void start(void)
{
    static struct fs_ops counting;
    counting = fs_posix;
    counting.sync = count_sync;
    counting.native = false; /* So a read stays recent, on the slowest machine too. */
    fs = &counting;
    embtier_store_options options = rig_options();
    options.background = false;
    options.threads = 1;
    options.segment_bytes = 64 * MIB;
    rig_start(&options);
    rig_create("t", DIM, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, BATCH));
    rig_reopen();
    syncs = 0;
}

/* Writes 16 MiB of new rows, and returns the first failure. */
static embtier_status write_from(size_t first)
{
    const float *rows = rig_random_floats((size_t)BATCH * DIM);
    embtier_status status = EMBTIER_OK;
    for (size_t at = first; at < first + KEYS && status == EMBTIER_OK; at += BATCH)
        status = embtier_upsert(rig_table("t"), keys_run(at, BATCH).at, BATCH, rows, NULL);
    return status;
}

Test(pacing, writes_are_synced_early_only_beside_reads)
{
    start();
    OK(write_from(BATCH));
    COMPARE(syncs, ==, 0);
    COMPARE(rows_read_by_lookup(rig.store, "t", keys_run(0, BATCH)), >, 0);
    OK(write_from(BATCH + KEYS));
    REQUIRE(syncs >= 2 && syncs <= 5);
    mirror_abandon(&rig);
}

Test(pacing, an_early_sync_that_fails_is_not_forgotten_by_the_commit)
{
    start();
    COMPARE(rows_read_by_lookup(rig.store, "t", keys_run(0, BATCH)), >, 0);
    sync_result = -EIO;
    write_from(BATCH);
    sync_result = 0;
    COMPARE(syncs, ==, 1);
    REFUSED(embtier_commit(rig.store, NULL, 0, NULL), EMBTIER_IO, "reopened");
    mirror_abandon(&rig);
    OK(mirror_open(&rig));
    rig_check();
}
