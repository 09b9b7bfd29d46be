/* embtier versions, tag and rollback: listing a store's named states, and going back to one. */
#include "commands.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

/* ---- embtier versions ---- */

struct listing {
    json_t *list; /* Collects the versions for --json. Otherwise they are printed as they arrive. */
    bool is_incomplete;
    size_t count;
};

static void on_version(void *context, const embtier_version_info *version)
{
    struct listing *listing = context;
    char utc[32] = "";
    time_t seconds = (time_t)(version->time_ns / 1000000000);
    struct tm parts;
    if (gmtime_r(&seconds, &parts)) strftime(utc, sizeof utc, "%Y-%m-%dT%H:%M:%SZ", &parts);
    if (cli_json) {
        const struct cli_field fields[] = {{"name", cli_json_text(version->name)},
                                           {"commit", cli_json_count(version->commit)},
                                           {"time", json_string(utc)},
                                           {"bytes_held", cli_json_count(version->bytes_held)},
                                           {"temporary", json_boolean(version->temporary)},
                                           {0}};
        listing->is_incomplete |=
            json_array_append_new(listing->list, cli_json_object(fields)) != 0;
        return;
    }
    /* The name comes last, because its width on a terminal is unknown. */
    if (listing->count++ == 0)
        printf("%10s  %-20s%12s  %-11s%s\n", "Commit", "Time", "Holds", "Kind", "Version");
    printf("%10s  %-20s%12s  %-11s", cli_count(version->commit).text, utc,
           cli_bytes(version->bytes_held).text, version->temporary ? "temporary" : "permanent");
    cli_print_text(stdout, version->name);
    putchar('\n');
}

int versions_main(int argc, char **argv)
{
    static const struct cli_usage usage = {
        .synopsis = "STORE",
        .about =
            "Lists a store's versions, oldest first, with the disk that each holds beyond the\n"
            "last commit. It changes nothing, and may run beside the writer.",
        .examples = "  embtier versions /data/model\n"
                    "  embtier versions /data/model --json | jq -r '.versions[].name'\n",
        .operand_count = 1};
    const char *path = cli_parse(&usage, argc, argv)[0];
    embtier_store *store = open_reader(path, NULL);
    if (!store) return CLI_FAILED;

    struct listing listing = {.list = json_array()};
    int status = CLI_OK;
    if (embtier_list_versions(store, on_version, &listing) != EMBTIER_OK) {
        status = cli_fail_engine();
    } else if (cli_json) {
        const struct cli_field fields[] = {
            {"store", cli_json_text(path)},
            {"versions", listing.is_incomplete ? NULL : json_incref(listing.list)},
            {0}};
        status = cli_print_json(cli_json_object(fields));
    } else if (listing.count == 0) {
        printf("The store has no versions.\n");
    }
    json_decref(listing.list);
    embtier_abandon(store);
    return status;
}

/* ---- embtier tag and embtier rollback ---- */

/* Prints what was done, as a sentence that ends in the version's name or as JSON. It takes
 * ownership of the extra field's value. */
static int report(embtier_store *store, const char *path, const char *name, const char *done,
                  struct cli_field extra)
{
    embtier_stats stats;
    cli_progress_end();
    int status =
        embtier_get_stats(store, &stats, sizeof stats) == EMBTIER_OK ? CLI_OK : cli_fail_engine();
    if (status == CLI_OK && cli_json) {
        const struct cli_field fields[] = {{"store", cli_json_text(path)},
                                           {"version", cli_json_text(name)},
                                           {"commit", cli_json_count(stats.commit)},
                                           {extra.name, json_incref(extra.value)},
                                           {0}};
        status = cli_print_json(cli_json_object(fields));
    } else if (status == CLI_OK) {
        printf("%s version '", done);
        cli_print_text(stdout, name);
        printf("'. The store is at commit %s.\n", cli_count(stats.commit).text);
    }
    json_decref(extra.value);
    return status;
}

int tag_main(int argc, char **argv)
{
    bool deletes = false;
    const struct cli_flag flags[] = {{"delete", NULL,
                                      "remove the version, and free the disk that only it holds",
                                      .on = &deletes},
                                     {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE NAME [--delete]",
        .about = "Keeps the store's last commit as the version NAME, in place of any version of\n"
                 "that name. No row is copied. No writer may have the store open.",
        .examples = "  embtier tag /data/model monday\n"
                    "  embtier tag /data/model monday --delete\n",
        .flags = flags,
        .operand_count = 2};
    char **operands = cli_parse(&usage, argc, argv);
    const char *path = operands[0], *name = operands[1];
    embtier_store *store = open_writer(path);
    if (!store) return CLI_FAILED;
    int status =
        (deletes ? embtier_untag(store, name) : embtier_tag(store, name, NULL)) == EMBTIER_OK
            ? report(store, path, name, deletes ? "Removed" : "Tagged",
                     (struct cli_field){"deleted", json_boolean(deletes)})
            : cli_fail_engine();
    embtier_abandon(store); /* Both calls are durable. */
    return status;
}

static json_t *tables_json(const struct cli_texts *tables)
{
    json_t *list = tables->count ? json_array() : json_null();
    for (size_t t = 0; t < tables->count; t++) {
        if (json_array_append_new(list, cli_json_text(tables->items[t])) == 0) continue;
        json_decref(list);
        return NULL;
    }
    return list;
}

static void find_previous(void *found, const embtier_version_info *version)
{
    *(bool *)found |= strcmp(version->name, PREVIOUS_VERSION) == 0;
}

static bool check_has_previous(embtier_store *store, const char *path)
{
    bool found = false;
    return cli_engine_ok(embtier_list_versions(store, find_previous, &found)) &&
           (found || REFUSE("'%s' has no version '" PREVIOUS_VERSION
                            "', which 'publish' and 'import --replace' "
                            "leave; give the NAME of a version, which 'embtier versions' lists",
                            path));
}

int rollback_main(int argc, char **argv)
{
    struct cli_texts tables = {0};
    const struct cli_flag flags[] = {
        {"table", "T", "roll back only this table; give it once for each", .texts = &tables}, {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE [NAME] [--table T]...",
        .about =
            "Makes a new commit with a version's contents. What has changed since is lost, and\n"
            "so are newer tables, unless a version holds them: every version stays. NAME\n"
            "defaults to '" PREVIOUS_VERSION "', the store before the last 'publish' or\n"
            "'import --replace'. No writer may have the store open. Readers follow it.",
        .examples = "  embtier rollback /data/model monday\n"
                    "  embtier rollback /data/model --table users\n",
        .flags = flags,
        .operand_count = 2,
        .optional_operands = 1};
    char **operands = cli_parse(&usage, argc, argv);
    const char *path = operands[0], *name = operands[1] ? operands[1] : PREVIOUS_VERSION;
    embtier_store *store = open_writer(path);
    int status = CLI_FAILED;
    if (store && (operands[1] || check_has_previous(store, path))) {
        cli_progress_wait("Rolling back");
        status = embtier_rollback(store, name, tables.items, tables.count) == EMBTIER_OK
                     ? report(store, path, name,
                              tables.count ? "Rolled the named tables back to" : "Rolled back to",
                              (struct cli_field){"tables", tables_json(&tables)})
                     : cli_fail_engine();
    }
    embtier_abandon(store); /* A rollback commits. */
    free(tables.items);
    return status;
}
