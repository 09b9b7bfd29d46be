/* The simulated disk's files and directories, each as it is seen and as it is durable. */
#ifndef FAULTS_DISK_TREE_H
#define FAULTS_DISK_TREE_H

#include "disk.h"

enum { SECTOR_BYTES = 512, NAME_BYTES = 96, NO_NODE = -1 };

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
    int node, flags, lock, host;
};

/* Where a path leads. node is NO_NODE if only its last part is missing. */
struct place {
    struct node *parent;
    char name[NAME_BYTES];
    int node;
};

/* The disk that paths lead into. */
extern struct disk *mounted;

void tree_apply(struct entries *entries, const struct entry *change);
struct entries tree_copy_entries(const struct entries *entries);
int tree_locate(const char *path, struct place *place);
int tree_locate_present(const char *path, struct place *place);
int tree_locate_absent(const char *path, struct place *place);
void tree_change_name(const struct place *from, const struct place *to, int node);
int tree_add_node(struct disk *disk, bool is_directory);
void tree_drop_content(struct content *content);

/* The file's bytes, unshared and with room for that many. */
uint8_t *tree_own_bytes(struct node *file, size_t bytes);

void tree_make_durable(struct node *node);

#endif
