/* embtier snapshot and embtier restore: each makes a new store from another's last commit. */
#include "commands.h"

static int report(const char *from, const char *to)
{
    cli_progress_end();
    if (cli_json)
        return cli_print_json(
            json_pack("{s:o,s:o}", "from", cli_json_text(from), "store", cli_json_text(to)));
    printf("Made ");
    cli_print_text(stdout, to);
    putchar('\n');
    return CLI_OK;
}

int snapshot_main(int argc, char **argv)
{
    const char *version = NULL;
    const struct cli_flag flags[] = {VERSION_FLAG(&version), {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE DIR",
        .about = "Makes DIR, which must be new or empty, a store that holds STORE's last commit.\n"
                 "Files are hard-linked, or copied across file systems. It may run beside the "
                 "writer.",
        .examples = "  embtier snapshot /data/model /data/model-monday\n"
                    "  embtier snapshot /data/model /backup/best --version best\n",
        .flags = flags,
        .operand_count = 2};
    char **paths = cli_parse(&usage, argc, argv);
    embtier_store *store = open_reader(paths[0], version);
    if (!store) return CLI_FAILED;
    cli_progress_wait("Taking the snapshot");
    int status = embtier_snapshot(store, paths[1]) == EMBTIER_OK ? report(paths[0], paths[1])
                                                                 : cli_fail_engine();
    embtier_abandon(store);
    return status;
}

int restore_main(int argc, char **argv)
{
    static const struct cli_usage usage = {
        .synopsis = "SNAPSHOT DIR",
        .about = "Makes a store in DIR, which must be new or empty. The snapshot stays as it is.",
        .examples = "  embtier restore /data/model-monday /data/model-retry\n",
        .operand_count = 2};
    char **paths = cli_parse(&usage, argc, argv);
    cli_progress_wait("Restoring");
    return embtier_restore(paths[0], paths[1]) == EMBTIER_OK ? report(paths[0], paths[1])
                                                             : cli_fail_engine();
}
