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
int snapshot_main(int argc, char **argv);
int restore_main(int argc, char **argv);
int import_main(int argc, char **argv);
int export_main(int argc, char **argv);
int serve_main(int argc, char **argv);
int reshard_main(int argc, char **argv);

/* Opens a store that must already exist. Returns NULL after printing the reason. */
embtier_store *open_existing(const char *path, bool readonly);

#endif
