/* The simulated disk: files, directories and descriptors in memory, and the faults they suffer. */
#include "disk.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "base/fs.h"
#include "harness.h"
#include "memory.h"

enum { SECTOR_BYTES = 512, NAME_BYTES = 96, FIRST_FD = 1000000, NO_NODE = -1 };

/* An entry of a directory, or a change to one: drop from, then give name to node. Either name may
 * be empty, so this is a creation, a removal or a rename. */
struct entry {
    char name[NAME_BYTES], from[NAME_BYTES];
    int node;
};

struct entries {
    struct entry *at;
    size_t count;
};

/* The bytes of a file, shared among copies of a disk until one of them writes. */
struct content {
    size_t users, capacity;
    uint8_t bytes[];
};

struct node {
    bool is_directory;
    struct entries visible, durable, pending;
    struct content *content;
    size_t size, synced_bytes;
    size_t lost_from, lost_to; /* What a failed sync covered: readable until the power goes. */
};

struct descriptor {
    int node, flags, lock;
};

static struct disk *mounted;

/* ---- Names ---- */

static struct entry *find(const struct entries *entries, const char *name)
{
    for (size_t i = 0; i < entries->count; i++)
        if (strcmp(entries->at[i].name, name) == 0) return &entries->at[i];
    return NULL;
}

static void append(struct entries *entries, const struct entry *entry)
{
    entries->at = spared_realloc(entries->at, (entries->count + 1) * sizeof *entry);
    entries->at[entries->count++] = *entry;
}

static void apply(struct entries *entries, const struct entry *change)
{
    struct entry *entry = find(entries, change->from);
    if (entry) *entry = entries->at[--entries->count];
    if (!change->name[0]) return;
    entry = find(entries, change->name);
    if (entry)
        entry->node = change->node;
    else
        append(entries, change);
}

static struct entries copy_entries(const struct entries *entries)
{
    struct entries copy = {0};
    for (size_t i = 0; i < entries->count; i++) append(&copy, &entries->at[i]);
    return copy;
}

/* Where a path leads. node is NO_NODE if only its last part is missing. */
struct place {
    struct node *parent;
    char name[NAME_BYTES];
    int node;
};

static int locate(const char *path, struct place *place)
{
    check(path[0] == '/', "the path %s is not absolute", path);
    *place = (struct place){.node = 0};
    for (path += strspn(path, "/"); *path; path += strspn(path, "/")) {
        size_t length = strcspn(path, "/");
        if (length >= NAME_BYTES) return -ENAMETOOLONG;
        if (place->node == NO_NODE) return -ENOENT;
        place->parent = mounted->nodes[place->node];
        if (!place->parent->is_directory) return -ENOTDIR;
        memcpy(place->name, path, length);
        place->name[length] = 0;
        const struct entry *entry = find(&place->parent->visible, place->name);
        place->node = entry ? entry->node : NO_NODE;
        path += length;
    }
    return 0;
}

static int locate_present(const char *path, struct place *place)
{
    int error = locate(path, place);
    return !error && place->node == NO_NODE ? -ENOENT : error;
}

static int locate_absent(const char *path, struct place *place)
{
    int error = locate(path, place);
    return !error && place->node != NO_NODE ? -EEXIST : error;
}

static void change_name(const struct place *from, const struct place *to, int node)
{
    struct node *parent = to ? to->parent : from->parent;
    struct entry change = {.node = node};
    if (from) memcpy(change.from, from->name, NAME_BYTES);
    if (to) memcpy(change.name, to->name, NAME_BYTES);
    apply(&parent->visible, &change);
    append(&parent->pending, &change);
}

/* ---- Nodes ---- */

static int add_node(struct disk *disk, bool is_directory)
{
    disk->nodes = spared_realloc(disk->nodes, (disk->node_count + 1) * sizeof(struct node *));
    disk->nodes[disk->node_count] = spared_calloc(1, sizeof(struct node));
    disk->nodes[disk->node_count]->is_directory = is_directory;
    return (int)disk->node_count++;
}

static void drop_content(struct content *content)
{
    if (content && --content->users == 0) free(content);
}

/* The file's bytes, unshared and with room for that many. */
static uint8_t *own_bytes(struct node *file, size_t bytes)
{
    struct content *old = file->content;
    if (old && old->users == 1 && old->capacity >= bytes) return old->bytes;
    size_t capacity = bytes > file->size ? bytes + file->size : file->size;
    file->content = spared_realloc(NULL, sizeof *old + capacity);
    *file->content = (struct content){.users = 1, .capacity = capacity};
    if (old) memcpy(file->content->bytes, old->bytes, file->size);
    drop_content(old);
    return file->content->bytes;
}

static void make_durable(struct node *node)
{
    free(node->durable.at);
    node->durable = copy_entries(&node->visible);
    node->pending.count = 0;
    node->synced_bytes = node->size;
}

static void mark_reachable(const struct disk *disk, int index, bool *reachable)
{
    const struct entries *entries = &disk->nodes[index]->visible;
    reachable[index] = true;
    for (size_t i = 0; i < entries->count; i++)
        if (!reachable[entries->at[i].node]) mark_reachable(disk, entries->at[i].node, reachable);
}

uint64_t disk_used_bytes(const struct disk *disk)
{
    bool *held = spared_calloc(disk->node_count, sizeof *held);
    uint64_t bytes = 0;
    mark_reachable(disk, 0, held);
    for (size_t i = 0; i < disk->descriptor_count; i++)
        if (disk->descriptors[i].node != NO_NODE) held[disk->descriptors[i].node] = true;
    for (size_t i = 0; i < disk->node_count; i++) bytes += held[i] ? disk->nodes[i]->size : 0;
    free(held);
    return bytes;
}

/* ---- Faults ---- */

enum { ALTERS = 1, TAKES_SPACE = 2, TRANSFERS = 4, SYNCS = 8 };

static bool is_struck(enum fault fault, bool can_strike)
{
    if (!can_strike) return false;
    uint64_t chance = mounted->chances[fault]++;
    if (mounted->fault != fault || mounted->fault_at != chance) return false;
    mounted->struck = true;
    return true;
}

static bool has_struck(enum fault fault)
{
    return mounted->struck && mounted->fault == fault;
}

/* The fault that an operation with these traits suffers. A halt at an operation that alters nothing
 * would leave the same disk as a halt at the next one that does. */
static enum fault begin(int traits)
{
    mounted->changes += (traits & ALTERS) != 0;
    is_struck(FAULT_HALT, traits & (ALTERS | SYNCS));
    is_struck(FAULT_FULL, traits & TAKES_SPACE);
    if (has_struck(FAULT_HALT) && (traits & (ALTERS | SYNCS))) return FAULT_HALT;
    if (has_struck(FAULT_FULL) && (traits & TAKES_SPACE)) return FAULT_FULL;
    if (is_struck(FAULT_EIO, true)) return FAULT_EIO;
    if (is_struck(FAULT_SHORT, traits & TRANSFERS)) return FAULT_SHORT;
    return is_struck(FAULT_SYNC, traits & SYNCS) ? FAULT_SYNC : FAULT_NONE;
}

static int error_of(enum fault fault)
{
    mounted->refusals += fault == FAULT_FULL;
    if (fault == FAULT_NONE || fault == FAULT_SHORT) return 0;
    return fault == FAULT_FULL ? -ENOSPC : -EIO;
}

static uint64_t room_bytes(void)
{
    if (has_struck(FAULT_FULL)) return 0;
    if (mounted->capacity_bytes == UINT64_MAX) return (uint64_t)1 << 40;
    uint64_t used = disk_used_bytes(mounted);
    return used < mounted->capacity_bytes ? mounted->capacity_bytes - used : 0;
}

/* ---- The seam ---- */

static struct descriptor *descriptor_of(int fd)
{
    size_t index = (size_t)fd - FIRST_FD;
    check(index < mounted->descriptor_count && mounted->descriptors[index].node != NO_NODE,
          "descriptor %d is not open", fd);
    return &mounted->descriptors[index];
}

static struct node *node_of(int fd)
{
    return mounted->nodes[descriptor_of(fd)->node];
}

static uint32_t unit_of(int fd)
{
    return descriptor_of(fd)->flags & O_DIRECT ? mounted->alignment : 1;
}

static void check_aligned(int fd, const void *data, size_t bytes, uint64_t offset)
{
    check(((uintptr_t)data | bytes | offset) % unit_of(fd) == 0,
          "direct I/O of %zu B at %" PRIu64 ", buffer %p, is not aligned to %u", bytes, offset,
          data, unit_of(fd));
}

/* Some whole units, at least one, and fewer than all if there are several. */
static size_t part_of(size_t bytes, size_t unit)
{
    if (bytes < 2 * unit) return bytes;
    return (1 + rng_below(&mounted->rng, bytes / unit - 1)) * unit;
}

static void run_hook(void (**place)(void *))
{
    void (*hook)(void *) = *place;
    *place = NULL;
    if (hook) hook(mounted->context);
}

static int sim_open(const char *path, int flags)
{
    struct place place;
    int error = error_of(begin(flags & O_CREAT ? ALTERS | TAKES_SPACE : 0));
    if (!error)
        error = flags & O_CREAT ? locate_absent(path, &place) : locate_present(path, &place);
    if (error) return error;
    if (flags & O_CREAT) {
        place.node = add_node(mounted, false);
        change_name(NULL, &place, place.node);
    }
    bool is_directory = mounted->nodes[place.node]->is_directory;
    if ((flags & O_DIRECTORY) && !is_directory) return -ENOTDIR;
    if ((flags & O_ACCMODE) != O_RDONLY && is_directory) return -EISDIR;
    /* Linux, too, makes the file before it refuses the flag. */
    if ((flags & O_DIRECT) && !mounted->alignment) return -EINVAL;
    mounted->direct_opens += (flags & O_DIRECT) != 0;

    size_t index = 0;
    while (index < mounted->descriptor_count && mounted->descriptors[index].node != NO_NODE)
        index++;
    if (index == mounted->descriptor_count)
        mounted->descriptors = spared_realloc(mounted->descriptors, ++mounted->descriptor_count *
                                                                        sizeof(struct descriptor));
    mounted->descriptors[index] = (struct descriptor){place.node, flags, LOCK_UN};
    return FIRST_FD + (int)index;
}

static void sim_close(int fd)
{
    descriptor_of(fd)->node = NO_NODE;
}

static int64_t sim_read(int fd, void *data, size_t bytes, uint64_t offset)
{
    const struct node *file = node_of(fd);
    enum fault fault = begin(TRANSFERS);
    /* The one misaligned read that is no bug goes on from the end of a file that was cut. */
    if (offset == file->size && offset % unit_of(fd)) return -EINVAL;
    check_aligned(fd, data, bytes, offset);
    if (error_of(fault)) return -EIO;
    if (file->is_directory) return -EISDIR;
    if (offset >= file->size) return 0;
    if (bytes > file->size - offset) bytes = file->size - offset;
    if (fault == FAULT_SHORT) bytes = part_of(bytes, unit_of(fd));
    memcpy(data, file->content->bytes + offset, bytes);
    if (descriptor_of(fd)->flags & O_DIRECT) run_hook(&mounted->during_read);
    return (int64_t)bytes;
}

static int64_t sim_write(int fd, const void *data, size_t bytes, uint64_t offset)
{
    struct node *file = node_of(fd);
    enum fault fault = begin(ALTERS | TAKES_SPACE | TRANSFERS);
    check_aligned(fd, data, bytes, offset);
    check((descriptor_of(fd)->flags & O_ACCMODE) == O_RDWR, "a write to a file opened to be read");
    check(offset >= file->synced_bytes, "a write at %" PRIu64 " over a file's %zu synced bytes",
          offset, file->synced_bytes);
    if (fault == FAULT_HALT || fault == FAULT_FULL) return error_of(fault);
    if (fault != FAULT_NONE) bytes = part_of(bytes, unit_of(fd));

    uint64_t limit = (file->size + room_bytes()) / unit_of(fd) * unit_of(fd);
    if (offset >= limit) return error_of(FAULT_FULL);
    if (bytes > limit - offset) bytes = limit - offset;
    uint8_t *stored = own_bytes(file, offset + bytes);
    if (offset > file->size) memset(stored + file->size, 0, offset - file->size);
    memcpy(stored + offset, data, bytes);
    if (offset + bytes > file->size) file->size = offset + bytes;
    return fault == FAULT_EIO ? -EIO : (int64_t)bytes;
}

static int sim_sync(int fd)
{
    struct node *node = node_of(fd);
    enum fault fault = begin(SYNCS);
    if (fault == FAULT_SYNC) {
        node->lost_from = node->synced_bytes;
        node->lost_to = node->size;
    }
    if (fault == FAULT_NONE) make_durable(node);
    run_hook(&mounted->during_sync);
    return error_of(fault);
}

static int64_t sim_size(int fd)
{
    int error = error_of(begin(0));
    return error ? error : (int64_t)node_of(fd)->size;
}

static int sim_lock(int fd, int operation)
{
    struct descriptor *mine = descriptor_of(fd);
    int wanted = operation & ~LOCK_NB;
    int error = error_of(begin(0));
    if (error) return error;
    /* As in Linux, a conversion gives up the old lock first. */
    mine->lock = LOCK_UN;
    for (size_t i = 0; i < mounted->descriptor_count && wanted != LOCK_UN; i++) {
        const struct descriptor *other = &mounted->descriptors[i];
        if (other->node != mine->node || other->lock == LOCK_UN) continue;
        if (wanted == LOCK_EX || other->lock == LOCK_EX) return -EWOULDBLOCK;
    }
    mine->lock = wanted;
    return 0;
}

static uint32_t sim_alignment(int fd)
{
    descriptor_of(fd);
    return mounted->alignment ? mounted->alignment : SECTOR_BYTES;
}

static int sim_rename(const char *from_path, const char *to_path)
{
    struct place from, to;
    int error = error_of(begin(ALTERS | TAKES_SPACE));
    if (!error) error = locate_present(from_path, &from);
    if (!error) error = locate(to_path, &to);
    if (error) return error;
    check(from.parent == to.parent, "%s and %s are in different directories", from_path, to_path);
    if (to.node != NO_NODE) {
        const struct node *old = mounted->nodes[to.node];
        if (old->is_directory != mounted->nodes[from.node]->is_directory)
            return old->is_directory ? -EISDIR : -ENOTDIR;
        if (old->visible.count) return -ENOTEMPTY;
    }
    change_name(&from, &to, from.node);
    return 0;
}

static int sim_link(const char *from_path, const char *to_path)
{
    struct place from, to;
    int error = error_of(begin(ALTERS | TAKES_SPACE));
    if (!error) error = locate_present(from_path, &from);
    if (!error) error = locate_absent(to_path, &to);
    if (!error && mounted->refuses_links) error = -EXDEV;
    if (!error) change_name(NULL, &to, from.node);
    return error;
}

static int sim_remove(const char *path)
{
    struct place place;
    int error = error_of(begin(ALTERS));
    if (!error) error = locate_present(path, &place);
    if (!error && mounted->nodes[place.node]->visible.count) error = -ENOTEMPTY;
    if (!error) change_name(&place, NULL, NO_NODE);
    return error;
}

static int sim_mkdir(const char *path)
{
    struct place place;
    /* A name that is taken needs no space, so a full disk gives EEXIST too. */
    int taken = locate_absent(path, &place);
    int error = error_of(begin(taken ? 0 : ALTERS | TAKES_SPACE));
    if (!error) error = taken;
    if (!error) change_name(NULL, &place, add_node(mounted, true));
    return error;
}

static int sim_list(const char *path, void (*visit)(void *context, const char *name), void *context)
{
    struct place place;
    int error = error_of(begin(0));
    if (!error) error = locate_present(path, &place);
    if (error) return error;
    const struct node *directory = mounted->nodes[place.node];
    if (!directory->is_directory) return -ENOTDIR;
    for (size_t i = 0; i < directory->visible.count; i++)
        visit(context, directory->visible.at[i].name);
    return 0;
}

static int64_t sim_free_bytes(const char *path)
{
    struct place place;
    int error = error_of(begin(0));
    if (!error) error = locate_present(path, &place);
    return error ? error : (int64_t)room_bytes();
}

/* No test moves the directory of an open store on this disk. */
static bool sim_is_at(int fd, const char *path)
{
    (void)fd, (void)path;
    return true;
}

static uint64_t sim_random(void)
{
    return rng_next(&mounted->rng);
}

static const struct fs_ops simulated = {
    .open = sim_open,
    .close = sim_close,
    .read = sim_read,
    .write = sim_write,
    .sync = sim_sync,
    .size = sim_size,
    .lock = sim_lock,
    .is_at = sim_is_at,
    .alignment = sim_alignment,
    .rename = sim_rename,
    .link = sim_link,
    .remove = sim_remove,
    .mkdir = sim_mkdir,
    .list = sim_list,
    .free_bytes = sim_free_bytes,
    .random = sim_random,
};

/* ---- Whole disks ---- */

void disk_mount(struct disk *disk)
{
    mounted = disk;
    fs = disk ? &simulated : &fs_posix;
}

struct disk *disk_create(uint64_t seed)
{
    struct disk *disk = spared_calloc(1, sizeof *disk);
    disk->alignment = SECTOR_BYTES;
    disk->capacity_bytes = UINT64_MAX;
    disk->rng.state = rng_next(&(struct rng){seed});
    add_node(disk, true);
    disk_mount(disk);
    return disk;
}

struct disk *disk_after_exit(const struct disk *disk, uint64_t seed)
{
    struct disk *copy = disk_create(seed ^ disk->rng.state);
    copy->alignment = disk->alignment;
    copy->refuses_links = disk->refuses_links;
    for (size_t i = 0; i < disk->node_count; i++) {
        if (i > 0) add_node(copy, false);
        struct node *node = copy->nodes[i];
        *node = *disk->nodes[i];
        node->visible = copy_entries(&node->visible);
        node->durable = copy_entries(&node->durable);
        node->pending = copy_entries(&node->pending);
        if (node->content) node->content->users++;
    }
    return copy;
}

static void lose_names(struct node *directory, enum loss loss, struct rng *rng)
{
    free(directory->visible.at);
    directory->visible = copy_entries(&directory->durable);
    for (size_t i = 0; i < directory->pending.count; i++) {
        bool kept = loss == LOSS_NONE || loss == LOSS_BYTES ||
                    (loss == LOSS_REORDERED && i + 1 == directory->pending.count) ||
                    (loss == LOSS_TORN && rng_one_in(rng, 2));
        if (kept) apply(&directory->visible, &directory->pending.at[i]);
    }
}

static void lose_bytes(struct node *file, enum loss loss, struct rng *rng)
{
    size_t at_risk = file->size - file->synced_bytes;
    if (file->lost_to > file->lost_from)
        memset(own_bytes(file, 0) + file->lost_from, 0, file->lost_to - file->lost_from);
    file->lost_from = file->lost_to = 0;

    if (loss == LOSS_ALL || loss == LOSS_BYTES) file->size = file->synced_bytes;
    if (loss != LOSS_TORN || !at_risk) return;
    if (rng_one_in(rng, 2)) file->size -= rng_below(rng, at_risk + 1);
    uint64_t odds = rng_one_in(rng, 2) ? 2 : 32;
    for (size_t at = file->synced_bytes, end; at < file->size; at = end) {
        end = (at / SECTOR_BYTES + 1) * SECTOR_BYTES;
        if (end > file->size) end = file->size;
        /* A sector that was never written holds zeros, or whatever was there before. */
        if (rng_one_in(rng, odds))
            memset(own_bytes(file, 0) + at, rng_one_in(rng, 2) ? 0 : (uint8_t)rng_next(rng),
                   end - at);
    }
}

struct disk *disk_after_power_loss(const struct disk *disk, enum loss loss, uint64_t seed)
{
    struct disk *copy = disk_after_exit(disk, seed);
    for (size_t i = 0; i < copy->node_count; i++) {
        struct node *node = copy->nodes[i];
        if (node->is_directory)
            lose_names(node, loss, &copy->rng);
        else
            lose_bytes(node, loss, &copy->rng);
        make_durable(node);
    }
    return copy;
}

void disk_free(struct disk *disk)
{
    for (size_t i = 0; i < disk->node_count; i++) {
        struct node *node = disk->nodes[i];
        free(node->visible.at);
        free(node->durable.at);
        free(node->pending.at);
        drop_content(node->content);
        free(node);
    }
    if (mounted == disk) disk_mount(NULL);
    free(disk->nodes);
    free(disk->descriptors);
    free(disk);
}

void disk_arm(struct disk *disk, enum fault fault, uint64_t at)
{
    disk->fault = fault;
    disk->fault_at = at;
    disk->struck = false;
    memset(disk->chances, 0, sizeof disk->chances);
}

size_t disk_open_descriptors(const struct disk *disk)
{
    size_t count = 0;
    for (size_t i = 0; i < disk->descriptor_count; i++)
        count += disk->descriptors[i].node != NO_NODE;
    return count;
}

/* ---- The tests' own access ---- */

bool disk_exists(const char *path)
{
    struct place place;
    return locate_present(path, &place) == 0;
}

static struct node *node_at(const char *path)
{
    struct place place;
    check(locate_present(path, &place) == 0, "%s is missing", path);
    return mounted->nodes[place.node];
}

const char *disk_entry(const char *directory, size_t index)
{
    const struct entries *entries = &node_at(directory)->visible;
    return index < entries->count ? entries->at[index].name : NULL;
}

uint8_t *disk_bytes(const char *path, size_t *bytes_out)
{
    struct node *file = node_at(path);
    *bytes_out = file->size;
    return own_bytes(file, 0);
}

static struct node *put_node(const char *path, bool is_directory)
{
    struct place place;
    check(locate(path, &place) == 0 && place.parent, "cannot make %s", path);
    int index = add_node(mounted, is_directory);
    change_name(NULL, &place, index);
    make_durable(place.parent);
    return mounted->nodes[index];
}

void disk_put_directory(const char *path)
{
    put_node(path, true);
}

void disk_put(const char *path, const void *data, size_t bytes)
{
    struct node *file = put_node(path, false);
    memcpy(own_bytes(file, bytes), data, bytes);
    file->size = file->synced_bytes = bytes;
}
