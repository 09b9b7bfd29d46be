/* The tests' calls on a simulated disk: making it, filling it, inspecting it, and copying it after
 * a crash. */
#include "disk.h"

#include <stdlib.h>
#include <string.h>

#include "disk_tree.h"
#include "harness.h"
#include "memory.h"

/* ---- Whole disks ---- */

struct disk *disk_create(uint64_t seed)
{
    struct disk *disk = fault_free_calloc(1, sizeof *disk);
    disk->alignment = SECTOR_BYTES;
    disk->capacity_bytes = UINT64_MAX;
    disk->rng.state = rng_next(&(struct rng){seed});
    tree_add_node(disk, true);
    disk_mount(disk);
    return disk;
}

struct disk *disk_after_exit(const struct disk *disk, uint64_t seed)
{
    struct disk *copy = disk_create(seed ^ disk->rng.state);
    copy->alignment = disk->alignment;
    copy->refuses_links = disk->refuses_links;
    for (size_t i = 0; i < disk->node_count; i++) {
        if (i > 0) tree_add_node(copy, false);
        struct node *node = copy->nodes[i];
        *node = *disk->nodes[i];
        node->visible = tree_copy_entries(&node->visible);
        node->durable = tree_copy_entries(&node->durable);
        node->pending = tree_copy_entries(&node->pending);
        if (node->content) node->content->users++;
    }
    return copy;
}

static void lose_names(struct node *directory, enum loss loss, struct rng *rng)
{
    free(directory->visible.at);
    directory->visible = tree_copy_entries(&directory->durable);
    for (size_t i = 0; i < directory->pending.count; i++) {
        bool kept = loss == LOSS_NONE || loss == LOSS_BYTES ||
                    (loss == LOSS_REORDERED && i + 1 == directory->pending.count) ||
                    (loss == LOSS_TORN && rng_one_in(rng, 2));
        if (kept) tree_apply(&directory->visible, &directory->pending.at[i]);
    }
}

static void lose_bytes(struct node *file, enum loss loss, struct rng *rng)
{
    size_t at_risk = file->size - file->synced_bytes;
    if (file->lost_to > file->lost_from)
        memset(tree_own_bytes(file, 0) + file->lost_from, 0, file->lost_to - file->lost_from);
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
            memset(tree_own_bytes(file, 0) + at, rng_one_in(rng, 2) ? 0 : (uint8_t)rng_next(rng),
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
        tree_make_durable(node);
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
        tree_drop_content(node->content);
        free(node);
    }
    if (mounted == disk) disk_mount(NULL);
    free(disk->nodes);
    free(disk->descriptors);
    free(disk);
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
    return tree_locate_present(path, &place) == 0;
}

static struct node *node_at(const char *path)
{
    struct place place;
    check(tree_locate_present(path, &place) == 0, "%s is missing", path);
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
    return tree_own_bytes(file, 0);
}

static struct node *put_node(const char *path, bool is_directory)
{
    struct place place;
    check(tree_locate(path, &place) == 0 && place.parent, "cannot make %s", path);
    int index = tree_add_node(mounted, is_directory);
    tree_change_name(NULL, &place, index);
    tree_make_durable(place.parent);
    return mounted->nodes[index];
}

void disk_put_directory(const char *path)
{
    put_node(path, true);
}

void disk_put(const char *path, const void *data, size_t bytes)
{
    struct node *file = put_node(path, false);
    memcpy(tree_own_bytes(file, bytes), data, bytes);
    file->size = file->synced_bytes = bytes;
}
