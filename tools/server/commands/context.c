/* A command's context: scratch memory, tables by name, and the error message. */
#include "tools/server/commands.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { LINE_BYTES = 64 };

struct block {
    struct block *next;
};

struct context *context_new(struct server *server, bool may_wait)
{
    struct context *context = calloc(1, sizeof *context);
    if (!context) return NULL;
    context->server = server;
    context->may_wait = may_wait;
    return context;
}

void context_clear(struct context *context)
{
    for (struct block *block; (block = context->blocks); free(block)) context->blocks = block->next;
    context->table_count = 0;
}

bool context_fail(struct context *context, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->error, sizeof context->error, format, arguments);
    va_end(arguments);
    return false;
}

bool context_fail_syntax(struct context *context)
{
    return context_fail(context, "ERR syntax error");
}

bool context_fail_integer(struct context *context)
{
    return context_fail(context, "ERR value is not an integer or out of range");
}

bool context_fail_arity(struct context *context, const char *name)
{
    return context_fail(context, "ERR wrong number of arguments for '%s' command", name);
}

bool context_ok(struct context *context, embtier_status status)
{
    return context_ok_or(context, status, "");
}

bool context_ok_or(struct context *context, embtier_status status, const char *consequence)
{
    static const char alone[] = "feature 0, of ";
    if (status == EMBTIER_OK) return true;
    const char *message = embtier_last_error();
    if (strncmp(message, alone, strlen(alone)) == 0) message += strlen(alone);
    const char *code = status == EMBTIER_NOT_FOUND   ? "NOTFOUND"
                       : status == EMBTIER_EXISTS    ? "COLLISION"
                       : status == EMBTIER_CORRUPT   ? "CORRUPT"
                       : status == EMBTIER_IO        ? "IOERR"
                       : status == EMBTIER_FULL      ? "FULL"
                       : status == EMBTIER_NO_MEMORY ? "OOM"
                                                     : "ERR";
    return context_fail(context, "%s %s%s", code, consequence, message);
}

bool context_choice(struct context *context, struct word word, const char *names,
                    unsigned *index_out)
{
    char list[32], *rest = list;
    snprintf(list, sizeof list, "%s", names);
    for (*index_out = 0; rest; ++*index_out)
        if (word_is(word, strsep(&rest, " "))) return true;
    return context_fail(context, "ERR '%.*s' is not one of: %s", WORD_SHOWN(word), names);
}

void *context_alloc(struct context *context, size_t bytes)
{
    struct block *block = malloc(bytes + LINE_BYTES + sizeof *block);
    if (!block) {
        context_fail(context, "OOM there is no memory for %s; split the request",
                     cli_bytes(bytes).text);
        return NULL;
    }
    block->next = context->blocks;
    context->blocks = block;
    char *first = (char *)(block + 1);
    return first + -(uintptr_t)first % LINE_BYTES;
}

bool context_may_reply(struct context *context, const struct request *request, size_t bytes)
{
    size_t limit = context->server->options.max_request_bytes;
    if (request->job->transaction) bytes += buffer_size(&request->job->reply);
    return bytes <= limit ||
           context_fail(
               context,
               "ERR the reply would have %zu bytes, but the limit is %zu; split the request, "
               "or raise --max-request",
               bytes, limit);
}

bool context_may_list(struct context *context, size_t count)
{
    return count <= MAX_LISTED_NAMES ||
           context_fail(context, "ERR the request has %zu names, but the limit is %d; split it",
                        count, MAX_LISTED_NAMES);
}

struct table *context_table(struct context *context, struct word name)
{
    struct table *table = context->tables;
    for (; table < context->tables + context->table_count; table++)
        if (table->name_bytes == name.bytes && memcmp(table->info.name, name.text, name.bytes) == 0)
            return table;

    char text[EMBTIER_MAX_NAME_BYTES + 1] = "";
    if (name.bytes >= sizeof text || memchr(name.text, '\0', name.bytes) ||
        context->table_count == EMBTIER_MAX_TABLES) {
        context_fail(context, "NOTFOUND there is no table '%.*s'", WORD_SHOWN(name));
        return NULL;
    }
    memcpy(text, name.text, name.bytes);
    *table = (struct table){.name_bytes = name.bytes};
    if (!context_ok(context, embtier_table_open(context->server->store, text, &table->handle)) ||
        !context_ok(context,
                    embtier_get_table_info(table->handle, &table->info, sizeof table->info)))
        return NULL;
    table->row_bytes = server_row_bytes(&table->info);
    context->table_count++;
    return table;
}
