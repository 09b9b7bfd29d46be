/* The commands of the embtier program. Each owns its flags and its report, and returns an exit
 * status. */
#ifndef EMBTIER_EMBTIER_COMMANDS_H
#define EMBTIER_EMBTIER_COMMANDS_H

#include "tools/common/cli.h"

#include <embtier.h>

int info_main(int argc, char **argv);
int verify_main(int argc, char **argv);
int repair_main(int argc, char **argv);
int compact_main(int argc, char **argv);
int pack_main(int argc, char **argv);
int snapshot_main(int argc, char **argv);
int restore_main(int argc, char **argv);
int versions_main(int argc, char **argv);
int tag_main(int argc, char **argv);
int rollback_main(int argc, char **argv);
int publish_main(int argc, char **argv);
int import_main(int argc, char **argv);
int attach_main(int argc, char **argv);
int export_main(int argc, char **argv);
int serve_main(int argc, char **argv);
int reshard_main(int argc, char **argv);

/* The version in which a command that replaces tables keeps the store as it was. */
#define PREVIOUS_VERSION EMBTIER_PREVIOUS_VERSION

/* The flag of each such command that overrides embtier_check_replacement. */
#define FORCE_FLAG(force_out)                                                                      \
    {                                                                                              \
        "force", NULL,                                                                             \
            "accept a table that is empty, has NaN or infinity, or has\nanother dim, key type or " \
            "type of value than the old one",                                                      \
            .on = (force_out)                                                                      \
    }

/* The flag of each command that can read a version in place of the last commit. */
#define VERSION_FLAG(name_out)                                                                     \
    {                                                                                              \
        "version", "NAME", "read this version, not the last commit", .text = (name_out)            \
    }

/* Both open a store that must already exist, and return NULL after printing the reason. With a NULL
 * version, a reader opens the last commit. */
embtier_store *open_reader(const char *path, const char *version);
embtier_store *open_writer(const char *path);
/* Makes a new store. */
embtier_store *open_new(const char *path);

#endif
