/* embtier compact and pack: rewrite a store's files, to reclaim disk space or memory. */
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

static int report(const char *path, const embtier_stats *stats, uint64_t bytes_before, bool packs)
{
    uint64_t bytes = disk_bytes(path);
    if (cli_json) {
        struct cli_field fields[7] = {
            {"store", cli_json_text(path)},
            {"commit", cli_json_count(stats->commit)},
            {"disk_bytes_before", cli_json_count(bytes_before)},
            {"disk_bytes", cli_json_count(bytes)},
            {packs ? "packed_rows" : "rows_moved",
             cli_json_count(packs ? stats->packed_rows : stats->compacted_rows)}};
        if (packs)
            fields[5] =
                (struct cli_field){"ssd_index_bytes", cli_json_count(stats->ssd_index_bytes)};
        return cli_print_json(cli_json_object(fields));
    }
    printf("The store went from %s to %s. ", cli_bytes(bytes_before).text, cli_bytes(bytes).text);
    if (packs)
        printf("Rows packed: %s of %s. The index takes %s of RAM.\n",
               cli_count(stats->packed_rows).text, cli_count(stats->rows).text,
               cli_bytes(stats->ssd_index_bytes).text);
    else
        printf("Rows moved: %s\n", cli_count(stats->compacted_rows).text);
    return CLI_OK;
}

static int rewrite(const char *path, bool packs)
{
    uint64_t bytes_before = disk_bytes(path);
    embtier_store *store = open_writer(path);
    if (!store) return CLI_FAILED;
    embtier_stats stats;
    cli_progress_wait(packs ? "Packing" : "Compacting");
    bool ok = cli_engine_ok(packs ? embtier_pack(store) : embtier_compact(store)) &&
              cli_engine_ok(embtier_get_stats(store, &stats, sizeof stats));
    cli_progress_end();
    int status = ok ? report(path, &stats, bytes_before, packs) : CLI_FAILED;
    embtier_abandon(store); /* Both calls have committed. */
    return status;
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
    return rewrite(cli_parse(&usage, argc, argv)[0], /*packs=*/false);
}

int pack_main(int argc, char **argv)
{
    static const struct cli_usage usage = {
        .synopsis = "STORE",
        .about =
            "Moves every row into packed files, and commits. The store then opens at once, and a\n"
            "key takes about 1.5 bytes of RAM. It is the store's one writer while it runs. If it\n"
            "is interrupted, no row is lost, and it can be run again.",
        .examples = "  embtier pack /data/model\n",
        .operand_count = 1};
    return rewrite(cli_parse(&usage, argc, argv)[0], /*packs=*/true);
}
