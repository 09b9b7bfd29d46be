#include "disk_tree.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"
#include "memory.h"

struct disk *mounted;

/* ---- Names ---- */

static struct entry *find(const struct entries *entries, const char *name)
{
    for (size_t i = 0; i < entries->count; i++)
        if (strcmp(entries->at[i].name, name) == 0) return &entries->at[i];
    return NULL;
}

static void append(struct entries *entries, const struct entry *entry)
{
    entries->at = fault_free_realloc(entries->at, (entries->count + 1) * sizeof *entry);
    entries->at[entries->count++] = *entry;
}

void tree_apply(struct entries *entries, const struct entry *change)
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

struct entries tree_copy_entries(const struct entries *entries)
{
    struct entries copy = {0};
    for (size_t i = 0; i < entries->count; i++) append(&copy, &entries->at[i]);
    return copy;
}

int tree_locate(const char *path, struct place *place)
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

int tree_locate_present(const char *path, struct place *place)
{
    int error = tree_locate(path, place);
    return !error && place->node == NO_NODE ? -ENOENT : error;
}

int tree_locate_absent(const char *path, struct place *place)
{
    int error = tree_locate(path, place);
    return !error && place->node != NO_NODE ? -EEXIST : error;
}

void tree_change_name(const struct place *from, const struct place *to, int node)
{
    struct node *parent = to ? to->parent : from->parent;
    struct entry change = {.node = node};
    if (from) memcpy(change.from, from->name, NAME_BYTES);
    if (to) memcpy(change.name, to->name, NAME_BYTES);
    tree_apply(&parent->visible, &change);
    append(&parent->pending, &change);
}

/* ---- Nodes ---- */

int tree_add_node(struct disk *disk, bool is_directory)
{
    disk->nodes = fault_free_realloc(disk->nodes, (disk->node_count + 1) * sizeof(struct node *));
    disk->nodes[disk->node_count] = fault_free_calloc(1, sizeof(struct node));
    disk->nodes[disk->node_count]->is_directory = is_directory;
    return (int)disk->node_count++;
}

void tree_drop_content(struct content *content)
{
    if (content && --content->users == 0) free(content);
}

uint8_t *tree_own_bytes(struct node *file, size_t bytes)
{
    struct content *old = file->content;
    if (old && old->users == 1 && old->capacity >= bytes) return old->bytes;
    size_t capacity = bytes > file->size ? bytes + file->size : file->size;
    file->content = fault_free_realloc(NULL, sizeof *old + capacity);
    *file->content = (struct content){.users = 1, .capacity = capacity};
    if (old) memcpy(file->content->bytes, old->bytes, file->size);
    tree_drop_content(old);
    return file->content->bytes;
}

void tree_make_durable(struct node *node)
{
    free(node->durable.at);
    node->durable = tree_copy_entries(&node->visible);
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
    bool *held = fault_free_calloc(disk->node_count, sizeof *held);
    uint64_t bytes = 0;
    mark_reachable(disk, 0, held);
    for (size_t i = 0; i < disk->descriptor_count; i++)
        if (disk->descriptors[i].node != NO_NODE) held[disk->descriptors[i].node] = true;
    for (size_t i = 0; i < disk->node_count; i++) bytes += held[i] ? disk->nodes[i]->size : 0;
    free(held);
    return bytes;
}
