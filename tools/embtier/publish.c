/* embtier publish: makes a build's tables a store's next commit. A new store is staged beside its
 * path, and renamed into place. */
#include "commands.h"

#include <signal.h>
#include <stdlib.h>

/* Returns a JSON object with each table's rows by its name. */
static json_t *rows_by_table(embtier_store *store)
{
    embtier_table **tables = cli_allocate(EMBTIER_MAX_TABLES, sizeof(embtier_table *));
    embtier_table_info info;
    json_t *rows = json_object();
    size_t count = 0;
    embtier_table_list(store, tables, EMBTIER_MAX_TABLES, &count);
    for (size_t i = 0; i < count; i++)
        if (embtier_get_table_info(tables[i], &info, sizeof info) == EMBTIER_OK)
            json_object_set_new_nocheck(rows, info.name, cli_json_count(info.rows));
    free(tables);
    return rows;
}

/* A build that lacks most of its rows, or that has a misspelt table, shows in these lines. */
static void print_changes(json_t *before, json_t *after)
{
    const char *name;
    json_t *rows;
    json_object_foreach (after, name, rows) {
        json_t *old = json_object_get(before, name);
        if (json_equal(old, rows)) continue;
        printf("  Table '");
        cli_print_text(stdout, name);
        uint64_t count = (uint64_t)json_integer_value(rows);
        printf("' has %s row%s, and ", cli_count(count).text, count == 1 ? "" : "s");
        if (old)
            printf("had %s.\n", cli_count((uint64_t)json_integer_value(old)).text);
        else
            printf("is new.\n");
    }
}

static int report(const char *build, const char *path, const embtier_stats *stats, bool has_kept,
                  json_t *rows_before, json_t *rows_after)
{
    cli_progress_end();
    if (cli_json) {
        const struct cli_field fields[] = {
            {"build", cli_json_text(build)},
            {"store", cli_json_text(path)},
            {"commit", cli_json_count(stats->commit)},
            {"rows", cli_json_count(stats->rows)},
            {"kept_version", cli_json_text(has_kept ? PREVIOUS_VERSION : NULL)},
            {0}};
        return cli_print_json(cli_json_object(fields));
    }
    printf("Published. The store is at commit %s, with %s row%s.\n", cli_count(stats->commit).text,
           cli_count(stats->rows).text, stats->rows == 1 ? "" : "s");
    print_changes(rows_before, rows_after);
    if (has_kept)
        printf("What this build replaced is kept in the version '" PREVIOUS_VERSION "'.\n"
               "  To bring it back:   embtier rollback STORE\n"
               "  To free its space:  embtier tag STORE " PREVIOUS_VERSION " --delete\n");
    return CLI_OK;
}

int publish_main(int argc, char **argv)
{
    embtier_publish_options options;
    embtier_publish_options_init(&options, sizeof options);
    bool never_packs = false;
    const struct cli_flag flags[] = {
        FORCE_FLAG(&options.force),
        {"no-pack", NULL,
         "link the build's files even if many keys are in its log,\nwhich costs servers memory",
         .on = &never_packs},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "BUILD STORE [--force]",
        .about =
            "Makes the tables of the store BUILD the next commit of STORE, all or none. STORE's\n"
            "other tables stay, and its last commit is kept for 'embtier rollback'. STORE is made\n"
            "if it is absent. BUILD is not changed, and may be deleted afterwards. No writer may\n"
            "have STORE open. A server with --follow moves over with no pause.",
        .examples = "  embtier import /data/build users users.parquet\n"
                    "  embtier publish /data/build /data/live\n"
                    "  embtier rollback /data/live\n",
        .flags = flags,
        .operand_count = 2};
    char **operands = cli_parse(&usage, argc, argv);
    const char *build = operands[0], *path = operands[1];
    if (never_packs) options.pack_above_rows = UINT64_MAX;
    signal(SIGXFSZ, SIG_IGN); /* A file size limit then fails the write, as a full disk does. */

    const char *staged = NULL;
    if (cli_is_absent_or_empty(path) && !(staged = cli_stage(path))) return CLI_FAILED;
    embtier_store *store = staged ? open_new(staged) : open_writer(path);
    if (!store) return CLI_FAILED;
    embtier_stats before, after;
    json_t *rows_before = rows_by_table(store);
    cli_progress_wait("Publishing");
    embtier_status published = embtier_get_stats(store, &before, sizeof before);
    if (published == EMBTIER_OK) published = embtier_publish(store, build, &options);
    bool ok =
        cli_engine_ok(published) && cli_engine_ok(embtier_get_stats(store, &after, sizeof after));
    if (published == EMBTIER_EXISTS)
        cli_note("BUILD must be a store: make one from files with 'embtier import'");
    json_t *rows_after = rows_by_table(store);
    embtier_abandon(store); /* A publish commits. */
    int status = ok && (!staged || cli_publish(/*replaces=*/false, NULL))
                     ? report(build, path, &after, before.commit > 0, rows_before, rows_after)
                     : CLI_FAILED;
    json_decref(rows_before);
    json_decref(rows_after);
    return status;
}
