/* The commands on whole tables and on versions. */
#include "tools/common/description.h"
#include "tools/server/commands.h"

#include <string.h>

/* Returns an argument as a C string, or NULL. The engine checks the rest of a name's rules. */
static const char *name_at(struct context *context, const struct request *request, size_t index)
{
    struct word word = request_word(request, index);
    if (memchr(word.text, '\0', word.bytes)) {
        context_fail(context, "ERR a name cannot hold a NUL");
        return NULL;
    }
    char *name = context_alloc(context, word.bytes + 1);
    if (name) *(char *)mempcpy(name, word.text, word.bytes) = '\0';
    return name;
}

static bool reply_tables_changed(struct context *context, const struct request *request)
{
    context->server->unsaved = true;
    server_measure_rows(context->server);
    keys_list_tables(context);
    return reply_ok(request);
}

bool run_create(struct context *context, const struct request *request)
{
    bool exist_ok = request->count == 4 && word_is(request_word(request, 3), "exist_ok");
    if (request->count > 3 && !exist_ok) return context_fail_syntax(context);
    struct word text = request_word(request, 2);
    json_t *json = json_loadb(text.text, text.bytes, 0, NULL);
    struct description description;
    bool is_valid = description_parse(json, &description);
    json_decref(json);
    if (!is_valid)
        return context_fail(context,
                            "ERR the table's options must be JSON as from EMB.INFO, with a dim "
                            "from 1 to %d",
                            EMBTIER_MAX_DIM);
    embtier_table_options options = description_options(&description);
    options.exist_ok = exist_ok;
    embtier_table *table;
    const char *name = name_at(context, request, 1);
    return name &&
           context_ok(context,
                      embtier_table_create(context->server->store, name, &options, &table)) &&
           reply_tables_changed(context, request);
}

bool run_drop(struct context *context, const struct request *request)
{
    const char *name = name_at(context, request, 1);
    return name && context_ok(context, embtier_table_drop(context->server->store, name)) &&
           reply_tables_changed(context, request);
}

bool run_tag(struct context *context, const struct request *request)
{
    embtier_tag_options options;
    embtier_tag_options_init(&options, sizeof options);
    for (size_t i = 2; i < request->count; i++) {
        unsigned choice;
        if (!context_choice(context, request_word(request, i), "uncommitted temporary", &choice))
            return false;
        options.commit &= choice != 0;
        options.temporary |= choice == 1;
    }
    const char *name = name_at(context, request, 1);
    if (!name || !context_ok(context, embtier_tag(context->server->store, name, &options)))
        return false;
    /* After a failed commit, server_commit must see a success of its own. */
    if (options.commit) context->server->unsaved = context->server->commit_failed;
    return reply_ok(request);
}

bool run_keep(struct context *context, const struct request *request)
{
    const char *name = name_at(context, request, 1);
    return name && context_ok(context, embtier_keep_version(context->server->store, name)) &&
           reply_ok(request);
}

bool run_untag(struct context *context, const struct request *request)
{
    const char *name = name_at(context, request, 1);
    return name && context_ok(context, embtier_untag(context->server->store, name)) &&
           reply_ok(request);
}

bool run_rollback(struct context *context, const struct request *request)
{
    struct server *server = context->server;
    size_t count = request->count - 2;
    const char **names = context_alloc(context, (count + 1) * sizeof *names);
    if (!names) return false;
    for (size_t i = 0; i <= count; i++)
        if (!(names[i] = name_at(context, request, i + 1))) return false;
    if (!context_ok(context,
                    embtier_rollback(server->store, names[0], count ? names + 1 : NULL, count)))
        return false;
    server_measure_rows(server);
    keys_list_tables(context);
    return server_read_meta(server)
               ? reply_ok(request)
               : context_fail(context, "OOM the tables were rolled back, but there is no memory "
                                       "for the version's meta; restart the server");
}

struct listing {
    struct buffer replies;
    int64_t count;
};

static void list_version(void *argument, const embtier_version_info *version)
{
    struct listing *listing = argument;
    const uint64_t numbers[] = {version->commit, version->time_ns, version->bytes_held,
                                version->temporary};
    listing->count++;
    resp_number(&listing->replies, '*', 1 + COUNT_OF(numbers));
    resp_text(&listing->replies, version->name);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        resp_number(&listing->replies, ':', (int64_t)numbers[i]);
}

bool run_versions(struct context *context, const struct request *request)
{
    struct listing listing = {0};
    struct buffer *reply = &request->job->reply;
    bool ok =
        context_ok(context, embtier_list_versions(context->server->store, list_version, &listing));
    if (ok) {
        resp_number(reply, '*', listing.count);
        buffer_move(reply, &listing.replies);
    }
    buffer_free(&listing.replies);
    return ok;
}
