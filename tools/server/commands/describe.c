/* COMMAND: describes the commands as Redis 7 does. Client libraries learn from it where a command's
 * keys are, and redis-cli builds its hints and its help from it. */
#include "tools/server/commands.h"

#include <stdarg.h>
#include <string.h>

/* The replies nest deeply, so they are written from a template. Its items are separated by spaces:
 * "*N", "~N" and "%N" open an array, a set and a map, ":N" is an integer, "+text" is a status, and
 * anything else is a bulk string. */
static void write_items(const struct request *request, const char *items)
{
    struct job *job = request->job;
    for (size_t bytes; *(items += strspn(items, " ")); items += bytes) {
        bytes = strcspn(items, " ");
        int64_t number = 0;
        word_integer((struct word){items + 1, bytes - 1}, &number);
        if (*items == '%')
            resp_map(&job->reply, job->protocol, number);
        else if (*items == '+')
            buffer_print(&job->reply, "%.*s\r\n", (int)bytes, items);
        else if (strchr("*~:", *items))
            resp_number(&job->reply, (char)(*items == '~' && job->protocol == 2 ? '*' : *items),
                        number);
        else
            resp_bytes(&job->reply, items, bytes);
    }
}

CLI_PRINTF(2) static void reply_items(const struct request *request, const char *format, ...)
{
    char items[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(items, sizeof items, format, arguments);
    va_end(arguments);
    write_items(request, items);
}

/* Writes a set of the names whose conditions hold. */
struct member {
    const char *name;
    bool holds;
};

static void reply_set(const struct request *request, const struct member *members, size_t count)
{
    int held = 0;
    for (size_t i = 0; i < count; i++) held += members[i].holds;
    reply_items(request, "~%d", held);
    for (size_t i = 0; i < count; i++)
        if (members[i].holds) resp_status(&request->job->reply, members[i].name);
}

/* The positions of a command's keys among its words. A last of -1 means the last word. */
struct key_range {
    int first, last, step;
};

static struct key_range key_range_of(const struct command *command)
{
    if (!(command->traits & (ONE_KEY | ALL_KEYS | PAIRS))) return (struct key_range){0};
    return (struct key_range){1, command->traits & ONE_KEY ? 1 : -1,
                              command->traits & PAIRS ? 2 : 1};
}

static bool is_in(const struct command *command, const char *group)
{
    return strcmp(command->group, group) == 0;
}

static void reply_info(const struct request *request, const struct command *command)
{
    unsigned traits = command->traits;
    bool has_rows = command->lane != LANE_LOOP && !is_in(command, "server");
    bool writes = has_rows && command->lane == LANE_WRITE, reads = has_rows && !writes;
    const struct member flags[] = {{"write", writes},
                                   {"readonly", reads},
                                   {"denyoom", writes && !(traits & ADDS_NO_ROWS)},
                                   {"fast", traits & FAST},
                                   {"no_auth", traits & NO_AUTH}};
    const struct member categories[] = {{"@keyspace", is_in(command, "generic")},
                                        {"@read", reads},
                                        {"@write", writes},
                                        {"@string", is_in(command, "string")},
                                        {traits & FAST ? "@fast" : "@slow", true},
                                        {"@connection", is_in(command, "connection")},
                                        {"@transaction", is_in(command, "transactions")}};
    struct key_range keys = key_range_of(command);
    reply_items(request, "*10 %s :%d", command->name, command->arity);
    reply_set(request, flags, COUNT_OF(flags));
    reply_items(request, ":%d :%d :%d", keys.first, keys.last, keys.step);
    reply_set(request, categories, COUNT_OF(categories));
    reply_items(request, "~0 ~%d", keys.first > 0); /* The tips, and the key specifications. */
    if (keys.first > 0)
        reply_items(request,
                    "%%3 flags ~1 +%s begin_search %%2 type index spec %%1 index :1 "
                    "find_keys %%2 type range spec %%3 lastkey :%d keystep :%d limit :0",
                    reads                   ? "RO"
                    : traits & ADDS_NO_ROWS ? "RM"
                                            : "OW",
                    keys.last < 0 ? -1 : 0, keys.step);
    reply_items(request, "~0"); /* The subcommands. */
}

/* Writes one item of a command's usage, such as "key..." or "[COUNT count]". */
static void reply_argument(const struct request *request, struct word name)
{
    bool optional = *name.text == '[';
    if (optional) name = (struct word){name.text + 1, name.bytes - 2};
    bool multiple = name.text[name.bytes - 1] == '.';
    if (multiple) name.bytes -= strlen("...");
    reply_items(request, "%%3 name");
    resp_bytes(&request->job->reply, name.text, name.bytes);
    reply_items(request, "type %s flags ~%d %s %s", word_is(name, "key") ? "key" : "string",
                optional + multiple, optional ? "+optional" : "", multiple ? "+multiple" : "");
}

static void reply_docs(const struct request *request, const struct command *command)
{
    const char *usage = command->usage;
    int count = *usage != '\0';
    for (const char *at = usage; (at = strchr(at, ',')); at++) count++;
    reply_items(request, "%s %%%d summary", command->name, 3 + (count > 0));
    resp_text(&request->job->reply, command->summary);
    reply_items(request, "since %s group %s", embtier_version(), command->group);
    if (count > 0) reply_items(request, "arguments *%d", count);
    for (size_t bytes; *(usage += strspn(usage, ", ")); usage += bytes) {
        bytes = strcspn(usage, ",");
        reply_argument(request, (struct word){usage, bytes});
    }
}

/* A request that names no command after its subcommand asks about all of them. */
static size_t count_asked(const struct request *request)
{
    return request->count > 2 ? request->count - 2 : command_count;
}

static const struct command *asked(const struct request *request, size_t index)
{
    return request->count > 2 ? command_named(request_word(request, 2 + index)) : &commands[index];
}

static bool run_infos(struct context *context, const struct request *request)
{
    if (!context_may_list(context, count_asked(request))) return false;
    reply_items(request, "*%zu", count_asked(request));
    for (size_t i = 0; i < count_asked(request); i++) {
        if (asked(request, i))
            reply_info(request, asked(request, i));
        else
            resp_nil(&request->job->reply, request->job->protocol);
    }
    return true;
}

static bool run_docs(struct context *context, const struct request *request)
{
    if (!context_may_list(context, count_asked(request))) return false;
    int known = 0;
    for (size_t i = 0; i < count_asked(request); i++) known += asked(request, i) != NULL;
    reply_items(request, "%%%d", known);
    for (size_t i = 0; i < count_asked(request); i++)
        if (asked(request, i)) reply_docs(request, asked(request, i));
    return true;
}

static bool run_count(struct context *context, const struct request *request)
{
    (void)context;
    return reply_count(request, command_count);
}

static bool run_names(struct context *context, const struct request *request)
{
    (void)context;
    reply_items(request, "*%zu", command_count);
    for (size_t i = 0; i < command_count; i++) resp_text(&request->job->reply, commands[i].name);
    return true;
}

static bool run_getkeys(struct context *context, const struct request *request)
{
    struct request inner = {request->text, request->spans + 2, request->count - 2,
                            .command = command_named(request_word(request, 2))};
    if (!inner.command) return context_fail(context, "ERR Invalid command specified");
    struct key_range keys = key_range_of(inner.command);
    if (keys.first == 0) return context_fail(context, "ERR The command has no key arguments");
    if (!arity_allows(inner.command->arity, inner.count))
        return context_fail(context, "ERR Invalid number of arguments specified for command");
    reply_items(request, "*%zu", keys_of(&inner));
    for (size_t i = 0; i < keys_of(&inner); i++) {
        struct word key = request_word(&inner, 1 + i * (size_t)keys.step);
        resp_bytes(&request->job->reply, key.text, key.bytes);
    }
    return true;
}

bool run_command(struct context *context, const struct request *request)
{
    static const struct subcommand all[] = {
        {"command|count", 2, run_count}, {"command|docs", -2, run_docs},
        {"command|info", -2, run_infos}, {"command|getkeys", -4, run_getkeys},
        {"command|list", 2, run_names},  {0}};
    if (request->count == 1) return run_infos(context, request);
    const struct subcommand *chosen = subcommand_of(context, request, all);
    return chosen && chosen->run(context, request);
}
