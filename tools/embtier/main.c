/* embtier: the list of its commands. */
#include "commands.h"

int main(int argc, char **argv)
{
    static const struct cli_command commands[] = {
        {"info", info_main, "show a store's last commit, tables and size"},
        {"verify", verify_main, "check every live row and all metadata against their checksums"},
        {"repair", repair_main, "rewrite damaged files, and name the keys that are lost"},
        {"compact", compact_main, "give back the disk space of dead rows"},
        {"pack", pack_main, "move every row into packed files, which need little memory"},
        {"snapshot", snapshot_main, "keep a store's last commit as a store of its own"},
        {"restore", restore_main, "make a new store from a snapshot"},
        {"versions", versions_main, "list a store's versions, and the disk that each holds"},
        {"tag", tag_main, "keep a store's last commit as a named version, or remove one"},
        {"publish", publish_main, "make the tables of a build a store's next commit"},
        {"rollback", rollback_main, "return a store, or some of its tables, to a version"},
        {"import", import_main, "bring a table in from another system's files"},
        {"attach", attach_main, "make a table of a tensor in a model's files, with no copy"},
        {"export", export_main, "write a table in another system's format"},
        {"serve", serve_main, "serve a store to Redis clients"},
        {"reshard", reshard_main, "spread the rows of some stores over another number of them"},
        {0}};
    static const struct cli_program program = {
        .name = "embtier",
        .summary = "Imports, serves, inspects and maintains embtier stores.",
        .examples = "  embtier import /data/model users users.safetensors\n"
                    "  embtier serve /data/model --dram 8GiB\n"
                    "  embtier info /data/model\n"
                    "  embtier verify /data/model --json\n"
                    "  embtier snapshot /data/model /data/model-monday\n",
        .commands = commands};
    return cli_dispatch(&program, argc, argv);
}
