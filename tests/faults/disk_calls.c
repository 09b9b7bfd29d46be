/* The calls of base/fs.h on the simulated disk, and the faults that strike them. */
#include "disk_tree.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>

#include "base/fs.h"
#include "harness.h"
#include "memory.h"

enum { FIRST_FD = 1000000 };

/* ---- Faults ---- */

enum { ALTERS = 1, TAKES_SPACE = 2, TRANSFERS = 4, SYNCS = 8, OPENS = 16 };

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

/* Counts an operation with these traits, and returns the fault that it suffers. A halt strikes only
 * operations that alter or sync the disk: at any other, it would leave the same disk as at the next
 * one that does. */
static enum fault begin(int traits)
{
    mounted->changes += (traits & ALTERS) != 0;
    is_struck(FAULT_HALT, traits & (ALTERS | SYNCS));
    is_struck(FAULT_FULL, traits & TAKES_SPACE);
    if (has_struck(FAULT_HALT) && (traits & (ALTERS | SYNCS))) return FAULT_HALT;
    if (has_struck(FAULT_FULL) && (traits & TAKES_SPACE)) return FAULT_FULL;
    if (is_struck(FAULT_EIO, true)) return FAULT_EIO;
    if (is_struck(FAULT_EMFILE, traits & OPENS)) return FAULT_EMFILE;
    if (is_struck(FAULT_ENOMEM, !(traits & SYNCS))) return FAULT_ENOMEM;
    if (is_struck(FAULT_ENOSPC, traits & TAKES_SPACE)) return FAULT_ENOSPC;
    if (is_struck(FAULT_SHORT, traits & TRANSFERS)) return FAULT_SHORT;
    return is_struck(FAULT_SYNC, traits & SYNCS) ? FAULT_SYNC : FAULT_NONE;
}

static int error_of(enum fault fault)
{
    mounted->refusals += fault == FAULT_FULL;
    if (fault == FAULT_NONE || fault == FAULT_SHORT) return 0;
    if (fault == FAULT_EMFILE) return -EMFILE;
    if (fault == FAULT_ENOMEM) return -ENOMEM;
    return fault == FAULT_FULL || fault == FAULT_ENOSPC ? -ENOSPC : -EIO;
}

static uint64_t room_bytes(void)
{
    if (has_struck(FAULT_FULL)) return 0;
    if (mounted->capacity_bytes == UINT64_MAX) return (uint64_t)1 << 40;
    uint64_t used = disk_used_bytes(mounted);
    return used < mounted->capacity_bytes ? mounted->capacity_bytes - used : 0;
}

/* ---- The calls of base/fs.h ---- */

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

/* Returns the size of a short transfer: at least one whole unit, and fewer than all if there are
 * several. */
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
    int error = error_of(begin(OPENS | (flags & O_CREAT ? ALTERS | TAKES_SPACE : 0)));
    if (mounted->is_read_only && (flags & O_ACCMODE) != O_RDONLY) error = -EROFS;
    if (!error)
        error =
            flags & O_CREAT ? tree_locate_absent(path, &place) : tree_locate_present(path, &place);
    if (error) return error;
    if (flags & O_CREAT) {
        place.node = tree_add_node(mounted, false);
        tree_change_name(NULL, &place, place.node);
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
        mounted->descriptors = fault_free_realloc(
            mounted->descriptors, ++mounted->descriptor_count * sizeof(struct descriptor));
    mounted->descriptors[index] = (struct descriptor){place.node, flags, LOCK_UN, mounted->host};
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
    /* A misaligned read is a bug, except one that continues from the end of a truncated file. */
    if (offset == file->size && offset % unit_of(fd)) return -EINVAL;
    check_aligned(fd, data, bytes, offset);
    if (error_of(fault)) return error_of(fault);
    struct place bad;
    if (mounted->bad_path && tree_locate_present(mounted->bad_path, &bad) == 0 &&
        bad.node == descriptor_of(fd)->node && mounted->bad_offset - offset < bytes)
        return -EIO;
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
    uint8_t *stored = tree_own_bytes(file, offset + bytes);
    if (offset > file->size) memset(stored + file->size, 0, offset - file->size);
    memcpy(stored + offset, data, bytes);
    if (offset + bytes > file->size) file->size = offset + bytes;
    return error_of(fault) ? error_of(fault) : (int64_t)bytes;
}

static int sim_sync(int fd)
{
    struct node *node = node_of(fd);
    enum fault fault = begin(SYNCS);
    if (fault == FAULT_SYNC) {
        node->lost_from = node->synced_bytes;
        node->lost_to = node->size;
    }
    if (fault == FAULT_NONE) tree_make_durable(node);
    mounted->failed_syncs += fault != FAULT_NONE;
    run_hook(&mounted->during_sync);
    return error_of(fault);
}

static int64_t sim_size(int fd)
{
    int error = error_of(begin(0));
    return error ? error : (int64_t)node_of(fd)->size;
}

static int sim_stamp(int fd, struct file_stamp *stamp_out)
{
    int error = (int)error_of(begin(0));
    *stamp_out = (struct file_stamp){.bytes = node_of(fd)->size};
    for (size_t n = 0; n < mounted->node_count; n++)
        for (size_t i = 0; i < mounted->nodes[n]->visible.count; i++)
            stamp_out->links += mounted->nodes[n]->visible.at[i].node == descriptor_of(fd)->node;
    return error;
}

static int sim_resize(int fd, uint64_t bytes)
{
    struct node *file = node_of(fd);
    int error = error_of(begin(ALTERS | (bytes > file->size ? TAKES_SPACE : 0)));
    check((descriptor_of(fd)->flags & O_ACCMODE) == O_RDWR, "a file opened to be read is resized");
    if (!error && bytes > file->size + room_bytes()) error = error_of(FAULT_FULL);
    if (error) return error;
    if (bytes > file->size) memset(tree_own_bytes(file, bytes) + file->size, 0, bytes - file->size);
    file->size = bytes;
    if (file->synced_bytes > bytes) file->synced_bytes = bytes;
    return 0;
}

static int sim_lock(int fd, int operation)
{
    struct descriptor *mine = descriptor_of(fd);
    int wanted = operation & ~LOCK_NB;
    int error = error_of(begin(0));
    if (error) return error;
    bool is_directory = mounted->nodes[mine->node]->is_directory;
    if (mounted->is_nfs && !is_directory && wanted == LOCK_EX &&
        (mine->flags & O_ACCMODE) == O_RDONLY)
        return -EBADF;
    /* As in Linux, a conversion gives up the old lock first. */
    mine->lock = LOCK_UN;
    for (size_t i = 0; i < mounted->descriptor_count && wanted != LOCK_UN; i++) {
        const struct descriptor *other = &mounted->descriptors[i];
        if (other->node != mine->node || other->lock == LOCK_UN) continue;
        if (is_directory && other->host != mine->host) continue;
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
    if (!error) error = tree_locate_present(from_path, &from);
    if (!error) error = tree_locate(to_path, &to);
    if (error) return error;
    check(from.parent == to.parent, "%s and %s are in different directories", from_path, to_path);
    if (to.node != NO_NODE) {
        const struct node *old = mounted->nodes[to.node];
        if (old->is_directory != mounted->nodes[from.node]->is_directory)
            return old->is_directory ? -EISDIR : -ENOTDIR;
        if (old->visible.count) return -ENOTEMPTY;
    }
    tree_change_name(&from, &to, from.node);
    return 0;
}

static int sim_link(const char *from_path, const char *to_path)
{
    struct place from, to;
    int error = error_of(begin(ALTERS | TAKES_SPACE));
    if (!error) error = tree_locate_present(from_path, &from);
    if (!error) error = tree_locate_absent(to_path, &to);
    if (!error && mounted->refuses_links) error = -EXDEV;
    if (!error) tree_change_name(NULL, &to, from.node);
    return error;
}

static int sim_remove(const char *path)
{
    struct place place;
    int error = error_of(begin(ALTERS));
    if (!error) error = tree_locate_present(path, &place);
    if (!error && mounted->nodes[place.node]->visible.count) error = -ENOTEMPTY;
    if (!error) tree_change_name(&place, NULL, NO_NODE);
    return error;
}

static int sim_mkdir(const char *path)
{
    struct place place;
    /* A name that is taken needs no space, so a full disk gives EEXIST too. */
    int taken = tree_locate_absent(path, &place);
    int error = error_of(begin(taken ? 0 : ALTERS | TAKES_SPACE));
    if (!error) error = taken;
    if (!error) tree_change_name(NULL, &place, tree_add_node(mounted, true));
    return error;
}

static int sim_list(const char *path, void (*visit)(void *context, const char *name), void *context)
{
    struct place place;
    int error = error_of(begin(OPENS));
    if (!error) error = tree_locate_present(path, &place);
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
    if (!error) error = tree_locate_present(path, &place);
    return error ? error : (int64_t)room_bytes();
}

/* No test moves the directory of an open store on this disk. */
static bool sim_is_at(int fd, const char *path)
{
    struct place place;
    return tree_locate_present(path, &place) == 0 && place.node == descriptor_of(fd)->node;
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
    .stamp = sim_stamp,
    .resize = sim_resize,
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

void disk_mount(struct disk *disk)
{
    mounted = disk;
    fs = disk ? &simulated : &fs_posix;
}

void disk_arm(struct disk *disk, enum fault fault, uint64_t at)
{
    disk->fault = fault;
    disk->fault_at = at;
    disk->struck = false;
    memset(disk->chances, 0, sizeof disk->chances);
}
