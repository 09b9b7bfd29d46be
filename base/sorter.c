/* An external distribution sort. It is quickest for keys that are spread evenly, as hashes are. */
#include "base/sorter.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/codec.h"
#include "base/fs.h"
#include "base/interrupt.h"
#include "base/memory.h"

/* A split takes FAN_BITS more bits of the key, which bounds the number of buckets that wait. */
enum { FAN_BITS = 6, FAN = 1 << FAN_BITS, MAX_BUCKETS = FAN * (64 / FAN_BITS + 1) };
#define STAGING_BYTES (256 * KIB)

/* A temporary file of entries, in the order in which they were added. */
struct bucket_file {
    int fd; /* Open while count is not 0. */
    uint32_t checksum, read_checksum;
    uint64_t count, read_count, first, last;
};

/* An entry in memory, by its key and its index. */
struct __attribute__((packed)) item {
    uint64_t key;
    uint32_t index;
};

struct sorter {
    struct path path;
    size_t entry_bytes, capacity, mapped_bytes;
    uint64_t first, last;
    uint8_t *entries, *staging;
    struct item *items;
    uint32_t *starts;
    size_t count, position; /* The entries in memory, and the next item to come out. */
    bool reading;
    enum sorter_keeps keeps;
    /* A stack, with the lowest keys on top. */
    struct bucket_file buckets[MAX_BUCKETS];
    size_t bucket_count;
};

struct sorter *sorter_create(const struct sorter_options *options)
{
    struct sorter *sorter = calloc(1, sizeof *sorter);
    if (!sorter) return NULL;
    size_t entry_bytes = sorter->entry_bytes = options->entry_bytes;
    size_t capacity = max_u64(options->memory_bytes / (entry_bytes + sizeof(struct item) + 2), 16);
    size_t starts_bytes = (capacity / 2 + FAN + 2) * sizeof *sorter->starts;
    size_t items_bytes = capacity * sizeof *sorter->items;
    sorter->path = path_format("%s", options->path);
    sorter->capacity = capacity;
    sorter->first = options->first;
    sorter->last = options->last;
    sorter->keeps = options->keeps;
    sorter->mapped_bytes =
        starts_bytes + items_bytes + (capacity + 1) * entry_bytes + STAGING_BYTES;
    sorter->starts = pages_map(sorter->mapped_bytes);
    if (!sorter->starts) {
        free(sorter);
        return NULL;
    }
    sorter->items = (struct item *)((uint8_t *)sorter->starts + starts_bytes);
    sorter->entries = (uint8_t *)sorter->items + items_bytes;
    sorter->staging = sorter->entries + capacity * entry_bytes;
    return sorter;
}

void sorter_free(struct sorter *sorter)
{
    if (!sorter) return;
    for (size_t b = 0; b < sorter->bucket_count; b++)
        if (sorter->buckets[b].count) fs->close(sorter->buckets[b].fd);
    pages_unmap(sorter->starts, sorter->mapped_bytes);
    free(sorter);
}

static uint8_t *entry_at(const struct sorter *sorter, size_t index)
{
    return sorter->entries + index * sorter->entry_bytes;
}

static uint64_t key_at(const struct sorter *sorter, size_t index)
{
    uint64_t key;
    memcpy(&key, entry_at(sorter, index), sizeof key);
    return key;
}

/* A stable counting sort of the entries in memory into items, by 2^bits equal parts of a range.
 * Afterwards part p ends at starts[p]. */
static void group_items(struct sorter *sorter, uint64_t first, uint64_t last, uint32_t bits)
{
    uint32_t shift = (uint32_t)(max_u64(log2_of(last - first) + 1, bits) - bits);
    uint32_t *starts = memset(sorter->starts, 0, (((size_t)1 << bits) + 1) * sizeof *starts);
    for (size_t i = 0; i < sorter->count; i++) starts[((key_at(sorter, i) - first) >> shift) + 1]++;
    for (size_t part = 0; part < (size_t)1 << bits; part++) starts[part + 1] += starts[part];
    for (uint32_t i = 0; i < sorter->count; i++) {
        uint64_t key = key_at(sorter, i);
        sorter->items[starts[(key - first) >> shift]++] = (struct item){key, i};
    }
}

/* Appends the entries of some items to a bucket, through the staging buffer. */
static embtier_status append(struct sorter *sorter, struct bucket_file *bucket, size_t begin,
                             size_t end)
{
    enum { AHEAD = 8 };
    const char *path = sorter->path.text;
    uint64_t offset = bucket->count * sorter->entry_bytes;
    if (bucket->count == 0) {
        bucket->fd = fs->open(path, O_RDWR | O_CREAT | O_EXCL);
        if (bucket->fd < 0) return fail_io(bucket->fd, "create", path);
        bucket->first = UINT64_MAX;
    }
    bucket->count += end - begin;
    int64_t result = offset ? 0 : fs->remove(path);
    for (size_t i = begin, bytes = 0; i < end && result >= 0; i++) {
        if (i + AHEAD < end) prefetch(entry_at(sorter, sorter->items[i + AHEAD].index));
        bucket->first = min_u64(bucket->first, sorter->items[i].key);
        bucket->last = max_u64(bucket->last, sorter->items[i].key);
        memcpy(sorter->staging + bytes, entry_at(sorter, sorter->items[i].index),
               sorter->entry_bytes);
        bytes += sorter->entry_bytes;
        if (bytes < STAGING_BYTES && i + 1 < end) continue;
        bucket->checksum = crc32c(bucket->checksum, sorter->staging, bytes);
        result = file_write(bucket->fd, sorter->staging, bytes, offset);
        offset += bytes;
        bytes = 0;
    }
    return result < 0 ? fail_io(result, "write", path) : interrupt_poll();
}

static void push_buckets(struct sorter *sorter)
{
    memset(sorter->buckets + sorter->bucket_count, 0, FAN * sizeof *sorter->buckets);
    sorter->bucket_count += FAN;
}

/* Moves the entries in memory to the top FAN buckets, which divide that range. */
static embtier_status distribute(struct sorter *sorter, uint64_t first, uint64_t last)
{
    embtier_status status = EMBTIER_OK;
    group_items(sorter, first, last, FAN_BITS);
    for (size_t part = 0, begin = 0; part < FAN && status == EMBTIER_OK;
         begin = sorter->starts[part++])
        if (sorter->starts[part] > begin)
            status = append(sorter, &sorter->buckets[sorter->bucket_count - 1 - part], begin,
                            sorter->starts[part]);
    sorter->count = 0;
    return status;
}

size_t sorter_room(const struct sorter *sorter)
{
    return sorter->capacity - sorter->count;
}

embtier_status sorter_add(struct sorter *sorter, uint64_t key, uint8_t **entry_out)
{
    if (sorter->count == sorter->capacity) {
        if (sorter->bucket_count == 0) push_buckets(sorter);
        embtier_status status = distribute(sorter, sorter->first, sorter->last);
        if (status != EMBTIER_OK) return status;
    }
    *entry_out = memcpy(entry_at(sorter, sorter->count++), &key, sizeof key);
    return EMBTIER_OK;
}

static int compare_items(const void *left, const void *right)
{
    const struct item *a = left, *b = right;
    if (a->key != b->key) return a->key < b->key ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

/* Sorts the entries in memory into items, and drops those that are not kept. */
static void sort_memory(struct sorter *sorter)
{
    enum { FEW = 32 };
    struct item *items = sorter->items;
    uint64_t first = UINT64_MAX, last = 0;
    for (size_t i = 0; i < sorter->count; i++) {
        first = min_u64(first, key_at(sorter, i));
        last = max_u64(last, key_at(sorter, i));
    }
    uint32_t bits = (uint32_t)max_u64(log2_of(sorter->count / 2), 1);
    group_items(sorter, first, last, bits);
    for (size_t part = 0, begin = 0; part < (size_t)1 << bits; begin = sorter->starts[part++])
        if (sorter->starts[part] - begin > FEW)
            qsort(items + begin, sorter->starts[part] - begin, sizeof *items, compare_items);
    /* No item is now more than FEW places from its own, so an insertion sort takes linear time. */
    for (size_t i = 1; i < sorter->count; i++) {
        struct item item = items[i];
        size_t place = i;
        for (; place > 0 && items[place - 1].key > item.key; place--)
            items[place] = items[place - 1];
        items[place] = item;
    }
    size_t kept = 0;
    for (size_t i = 0; i < sorter->count; i++) {
        if (kept == 0 || items[i].key != items[kept - 1].key || sorter->keeps == SORTER_KEEPS_ALL)
            items[kept++] = items[i];
        else if (sorter->keeps == SORTER_KEEPS_LAST)
            items[kept - 1] = items[i];
    }
    sorter->count = kept;
}

/* Takes the top bucket, and either sorts it in memory or splits it. If all its keys are equal, only
 * its first entry and its last piece matter, unless all are kept: it then stays on the stack, and
 * comes out a piece at a time. */
static embtier_status read_bucket(struct sorter *sorter)
{
    struct bucket_file bucket = sorter->buckets[--sorter->bucket_count];
    sorter->count = sorter->position = 0;
    if (bucket.count == 0) return EMBTIER_OK;
    bool splits = bucket.count > sorter->capacity && bucket.first < bucket.last, sound = true;
    if (splits) push_buckets(sorter);
    embtier_status status = EMBTIER_OK;
    bool in_pieces = !splits && sorter->keeps == SORTER_KEEPS_ALL;
    do {
        uint64_t done = bucket.read_count;
        size_t kept = done > 0 && !splits && !in_pieces;
        size_t count = min_u64(bucket.count - done, sorter->capacity - kept);
        bucket.read_count += count;
        sorter->count = kept + count;
        size_t bytes = count * sorter->entry_bytes;
        int64_t result =
            file_read(bucket.fd, entry_at(sorter, kept), bytes, done * sorter->entry_bytes);
        if (result < 0) status = fail_io(result, "read", sorter->path.text);
        bucket.read_checksum = crc32c(bucket.read_checksum, entry_at(sorter, kept), bytes);
        for (size_t i = 0; i < sorter->count; i++)
            sound &= key_at(sorter, i) - bucket.first <= bucket.last - bucket.first;
        if (splits && sound && status == EMBTIER_OK)
            status = distribute(sorter, bucket.first, bucket.last);
    } while (bucket.read_count < bucket.count && !in_pieces && sound && status == EMBTIER_OK);
    bool stays = in_pieces && bucket.read_count < bucket.count;
    if (stays)
        sorter->buckets[sorter->bucket_count++] = bucket;
    else
        fs->close(bucket.fd);
    if (status != EMBTIER_OK) return status;
    if (!sound || (!stays && bucket.read_checksum != bucket.checksum))
        return fail(EMBTIER_IO, "the temporary file '%s' reads back differently; check the disk",
                    sorter->path.text);
    if (!splits) sort_memory(sorter);
    return EMBTIER_OK;
}

embtier_status sorter_peek(struct sorter *sorter, const uint8_t **entry_out)
{
    enum { AHEAD = 8 };
    embtier_status status = EMBTIER_OK;
    if (!sorter->reading && sorter->bucket_count)
        status = distribute(sorter, sorter->first, sorter->last);
    else if (!sorter->reading)
        sort_memory(sorter);
    sorter->reading = true;
    while (status == EMBTIER_OK && sorter->position == sorter->count && sorter->bucket_count)
        status = read_bucket(sorter);
    size_t position = sorter->position;
    if (position + AHEAD < sorter->count && status == EMBTIER_OK)
        prefetch(entry_at(sorter, sorter->items[position + AHEAD].index));
    *entry_out = status == EMBTIER_OK && position < sorter->count
                     ? entry_at(sorter, sorter->items[position].index)
                     : NULL;
    return status;
}

void sorter_pop(struct sorter *sorter)
{
    sorter->position++;
}
