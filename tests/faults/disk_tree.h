/* The simulated disk's files and directories, each as it is seen and as it is durable. */
#ifndef FAULTS_DISK_TREE_H
#define FAULTS_DISK_TREE_H

#include "disk.h"

enum { SECTOR_BYTES = 512, NAME_BYTES = 96, NO_NODE = -1 };

/* An entry of a directory, or a change to one: it removes the name "from", then binds "name" to
 * node. Either name may be empty, so a change is a creation, a removal or a rename. */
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
    /* The bytes that a failed sync covered. They stay readable until the power is lost. */
    size_t lost_from, lost_to;
};

struct descriptor {
    int node, flags, lock, host;
};

/* What a path resolves to. node is NO_NODE if only its last component is missing. */
struct place {
    struct node *parent;
    char name[NAME_BYTES];
    int node;
};

/* The disk on which paths are resolved. */
extern struct disk *mounted;

void tree_apply(struct entries *entries, const struct entry *change);
struct entries tree_copy_entries(const struct entries *entries);
int tree_locate(const char *path, struct place *place);
int tree_locate_present(const char *path, struct place *place);
int tree_locate_absent(const char *path, struct place *place);
void tree_change_name(const struct place *from, const struct place *to, int node);
int tree_add_node(struct disk *disk, bool is_directory);
void tree_drop_content(struct content *content);

/* Returns the file's content, unshared from other disks and with space for that many bytes. */
uint8_t *tree_own_bytes(struct node *file, size_t bytes);

void tree_make_durable(struct node *node);

#endif
