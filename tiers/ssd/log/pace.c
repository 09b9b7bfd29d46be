/* Paces syncs and deletions while callers wait for reads. A disk holds reads back during one large
 * sync or a run of deletions, so those are then done in small pieces. */
#include <time.h>

#include "base/interrupt.h"
#include "tiers/ssd/log/internal.h"

#define SYNC_BYTES (4 * MIB)

enum {
    READING_NS = 250000000, /* How long after a read more are expected. */
    REST_FACTOR = 3,        /* Deleting gets at most a quarter of the disk's time, */
    MAX_REST_NS = 100000000 /* unless that would hold up a commit for long. */
};

void log_note_waited_read(struct log *log)
{
    log->waited_read_ns = now_ns();
}

/* On a simulated disk no time passes, so that a run makes the same calls whenever it is replayed.
 */
static bool has_readers(const struct log *log)
{
    return log->waited_read_ns && (!fs->native || now_ns() - log->waited_read_ns < READING_NS);
}

embtier_status segment_pace_sync(struct segment *segment, uint32_t written_bytes)
{
    struct log *log = segment->table->log;
    if (written_bytes < segment->paced_bytes + SYNC_BYTES || !has_readers(log)) return EMBTIER_OK;
    segment->paced_bytes = written_bytes;
    return log_refuse_writes(log, file_sync(segment->fd, segment_path(segment).text));
}

int log_remove_paced(void *log, const char *path)
{
    int64_t start_ns = now_ns();
    int result = fs->remove(path);
    long rest_ns = (long)min_u64((uint64_t)(now_ns() - start_ns) * REST_FACTOR, MAX_REST_NS);
    if (has_readers(log)) nanosleep(&(struct timespec){.tv_nsec = rest_ns}, NULL);
    return result;
}
