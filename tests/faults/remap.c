/* The log's index, once it is large, grows and shrinks by mremap. The sweep's tables are too small
 * for that, so here every mremap is refused. */
#include <stdlib.h>

#include "disk.h"
#include "harness.h"
#include "memory.h"
#include "model/driver.h"

enum { KEYS = 240000, CALL_KEYS = 20000 };

int main(void)
{
    struct disk *disk = disk_create(1);
    embtier_store_options options = small_store_options("/store");
    struct model_spec spec = model_spec("t", 1, EMBTIER_SGD);
    struct mirror mirror;
    mirror_init(&mirror, &options);
    check_ok(mirror_open(&mirror));
    check_ok(mirror_create(&mirror, &spec));
    int64_t *keys = model_allocate(KEYS, sizeof *keys);
    float *rows = model_allocate(KEYS, sizeof *rows);
    for (size_t i = 0; i < KEYS; i++) keys[i] = driver_key(i);
    rng_fill(&(struct rng){1}, rows, KEYS);

    int failures = 0;
    for (size_t at = 0; at < KEYS; at += CALL_KEYS) {
        memory.refuses_remaps = true;
        embtier_status status = mirror_upsert(&mirror, "t", keys + at, CALL_KEYS, rows + at, NULL);
        memory.refuses_remaps = false;
        if (status == EMBTIER_OK) continue;
        check(status == EMBTIER_NO_MEMORY, "status %d: %s", status, embtier_last_error());
        if (failures++ == 0) check_agrees(&mirror);
        check_ok(mirror_upsert(&mirror, "t", keys + at, CALL_KEYS, rows + at, NULL));
    }
    check(failures > 0, "the index never asked for an mremap");

    /* An index that cannot shrink stays as it is. */
    memory.refused = false;
    memory.refuses_remaps = true;
    check_ok(mirror_remove(&mirror, "t", keys, KEYS / 3, NULL));
    check(memory.refused, "the index never tried to shrink");
    check_agrees(&mirror);
    mirror_free(&mirror);
    disk_free(disk);
    free(keys);
    free(rows);
    check(memory.blocks == 0 && memory.mapped_bytes == 0, "memory leaked");
    return 0;
}
