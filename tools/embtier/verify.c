/* embtier verify and embtier repair: both name each damaged file and the keys affected. */
#include "commands.h"

#include <inttypes.h>

enum { KEYS_SHOWN = 20 };

struct findings {
    json_t *list; /* Collects findings for --json. Otherwise they are printed as they arrive. */
    bool shows_all_keys;
    bool is_incomplete;
    uint64_t count, rows, lost_rows;
};

static void add_json(struct findings *findings, const embtier_damage *damage)
{
    json_t *keys = json_array();
    for (size_t i = 0; i < damage->key_count; i++)
        findings->is_incomplete |= json_array_append_new(keys, json_integer(damage->keys[i])) != 0;
    const struct cli_field fields[] = {{"file", cli_json_text(damage->file)},
                                       {"table", cli_json_text(damage->table)},
                                       {"cause", cli_json_text(damage->cause)},
                                       {"keys", keys},
                                       {"unnamed_rows", cli_json_count(damage->unnamed_rows)},
                                       {0}};
    findings->is_incomplete |= json_array_append_new(findings->list, cli_json_object(fields)) != 0;
}

static void print_damage(const embtier_damage *damage, bool shows_all_keys)
{
    cli_progress_end();
    cli_print_text(stdout, damage->file);
    if (damage->table) {
        printf(" (table '");
        cli_print_text(stdout, damage->table);
        printf("')");
    }
    printf(": ");
    cli_print_text(stdout, damage->cause);
    putchar('\n');

    size_t shown =
        shows_all_keys || damage->key_count < KEYS_SHOWN ? damage->key_count : KEYS_SHOWN;
    for (size_t i = 0; i < shown; i++) printf("%s %" PRId64, i ? "" : "  keys:", damage->keys[i]);
    if (shown < damage->key_count)
        printf(" and %s more (--all-keys lists them)", cli_count(damage->key_count - shown).text);
    if (shown > 0) putchar('\n');
    if (damage->unnamed_rows > 0)
        printf("  rows whose keys are lost too: %s\n", cli_count(damage->unnamed_rows).text);
    fflush(stdout); /* Print the keys before a repair removes them. */
}

static void on_damage(void *context, const embtier_damage *damage)
{
    struct findings *findings = context;
    findings->count++;
    findings->lost_rows += damage->key_count + damage->unnamed_rows;
    if (cli_json)
        add_json(findings, damage);
    else
        print_damage(damage, findings->shows_all_keys);
}

static void on_progress(void *context, uint64_t rows_done, uint64_t rows_total)
{
    ((struct findings *)context)->rows = rows_total;
    cli_progress("Verifying", rows_done, rows_total);
}

static int report(const char *path, const struct findings *findings, bool is_sound)
{
    cli_progress_end();
    if (cli_json) {
        const struct cli_field fields[] = {
            {"store", cli_json_text(path)},
            {"ok", json_boolean(is_sound)},
            {"rows", cli_json_count(findings->rows)},
            {"lost_rows", cli_json_count(findings->lost_rows)},
            {"damage", findings->is_incomplete ? NULL : json_incref(findings->list)},
            {0}};
        return cli_print_json(cli_json_object(fields));
    }
    if (is_sound && findings->count == 0)
        printf("No damage. Rows checked: %s\n", cli_count(findings->rows).text);
    return CLI_OK;
}

int verify_main(int argc, char **argv)
{
    struct findings findings = {0};
    const char *version = NULL;
    const struct cli_flag flags[] = {
        {"all-keys", NULL, "list every lost key, as --json does, not only each finding's first 20",
         .on = &findings.shows_all_keys},
        VERSION_FLAG(&version),
        {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE",
        .about = "Reads every live row and all metadata of the last commit against their "
                 "checksums.\nIt names each damaged file and the keys affected, and then exits "
                 "with 1. It\nchanges nothing, and may run beside the writer.",
        .examples = "  embtier verify /data/model\n"
                    "  embtier verify /data/model --json > damage.json\n",
        .flags = flags,
        .operand_count = 1};
    const char *path = cli_parse(&usage, argc, argv)[0];

    embtier_verify_options options;
    embtier_verify_options_init(&options, sizeof options);
    options.version = version;
    options.context = &findings;
    options.on_damage = on_damage;
    options.on_progress = on_progress;
    findings.list = json_array();
    embtier_status verdict = embtier_verify(path, &options);

    int status = CLI_OK;
    if (verdict == EMBTIER_OK || findings.count > 0)
        status = report(path, &findings, verdict == EMBTIER_OK);
    if (verdict != EMBTIER_OK) status = cli_fail_engine();
    json_decref(findings.list);
    return status;
}

static void print_repair(const struct findings *findings, uint64_t to_commit)
{
    if (to_commit != EMBTIER_NEWEST_COMMIT)
        printf("The store now holds commit %s, under a new number.\n", cli_count(to_commit).text);
    if (findings->count > 0)
        printf("Repaired. Damaged files: %s. Rows lost, which now read as absent: %s\n",
               cli_count(findings->count).text, cli_count(findings->lost_rows).text);
}

int repair_main(int argc, char **argv)
{
    /* List every key, because nothing can list them after they are removed. */
    struct findings findings = {.shows_all_keys = true};
    embtier_repair_options options;
    embtier_repair_options_init(&options, sizeof options);
    const struct cli_flag flags[] = {
        {"to-commit", "N",
         "keep this commit, and remove the files of all others. Repair\nlists the choices if the "
         "newest is lost, or two stores are mixed",
         .count = &options.to_commit, .max = 1e16},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE [--to-commit N]",
        .about =
            "Verifies the store, rewrites its damaged files and commits. It names each key whose\n"
            "row is lost, and removes it. It never goes back to an older commit unasked. No\n"
            "writer may have the store open.",
        .examples = "  embtier repair /data/model\n"
                    "  embtier repair /data/model --json > lost.json\n",
        .flags = flags,
        .operand_count = 1};
    const char *path = cli_parse(&usage, argc, argv)[0];

    options.context = &findings;
    options.on_damage = on_damage;
    options.on_progress = on_progress;
    findings.list = json_array();
    bool is_sound = embtier_repair(path, &options) == EMBTIER_OK;

    int status = CLI_OK;
    if (is_sound || findings.count > 0) status = report(path, &findings, is_sound);
    if (is_sound && !cli_json) print_repair(&findings, options.to_commit);
    if (!is_sound) status = cli_fail_engine();
    json_decref(findings.list);
    return status;
}
