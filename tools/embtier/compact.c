/* embtier compact: reclaims the disk space of dead rows. */
#include "commands.h"

#include <dirent.h>
#include <sys/stat.h>

/* Sums the directory's files rather than asking the engine, to include files that a reader still
 * pins. */
static uint64_t disk_bytes(const char *path)
{
    uint64_t bytes = 0;
    DIR *directory = opendir(path);
    if (!directory) return 0;
    struct stat file;
    for (const struct dirent *entry; (entry = readdir(directory));)
        if (fstatat(dirfd(directory), entry->d_name, &file, 0) == 0 && S_ISREG(file.st_mode))
            bytes += (uint64_t)file.st_size;
    closedir(directory);
    return bytes;
}

static int compact(embtier_store *store, const char *path, uint64_t bytes_before)
{
    embtier_stats stats;
    cli_progress_wait("Compacting");
    if (embtier_compact(store) != EMBTIER_OK ||
        embtier_get_stats(store, &stats, sizeof stats) != EMBTIER_OK)
        return cli_fail_engine();
    cli_progress_end();

    uint64_t bytes = disk_bytes(path);
    if (cli_json) {
        const struct cli_field fields[] = {{"store", cli_json_text(path)},
                                           {"commit", cli_json_count(stats.commit)},
                                           {"disk_bytes_before", cli_json_count(bytes_before)},
                                           {"disk_bytes", cli_json_count(bytes)},
                                           {"rows_moved", cli_json_count(stats.compacted_rows)},
                                           {0}};
        return cli_print_json(cli_json_object(fields));
    }
    printf("The store went from %s to %s. Rows moved: %s\n", cli_bytes(bytes_before).text,
           cli_bytes(bytes).text, cli_count(stats.compacted_rows).text);
    return CLI_OK;
}

int compact_main(int argc, char **argv)
{
    static const struct cli_usage usage = {
        .synopsis = "STORE",
        .about =
            "Rewrites the log files that hold dead rows, and commits. It is the store's one\n"
            "writer while it runs. Space that a reader, a snapshot or a version holds returns\n"
            "after them.",
        .examples = "  embtier compact /data/model\n",
        .operand_count = 1};
    const char *path = cli_parse(&usage, argc, argv)[0];
    uint64_t bytes_before = disk_bytes(path);
    embtier_store *store = open_writer(path);
    if (!store) return CLI_FAILED;
    int status = compact(store, path, bytes_before);
    embtier_abandon(store); /* embtier_compact has committed. */
    return status;
}
