/* What a command runs with: scratch memory, tables by name, and its error. */
#include "tools/server/commands.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { LINE_BYTES = 64 };

struct block {
    struct block *next;
};

struct work *work_new(struct server *server, bool may_wait)
{
    struct work *work = calloc(1, sizeof *work);
    if (!work) return NULL;
    work->server = server;
    work->may_wait = may_wait;
    return work;
}

void work_clear(struct work *work)
{
    for (struct block *block; (block = work->blocks); free(block)) work->blocks = block->next;
    work->table_count = 0;
}

bool work_fail(struct work *work, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(work->error, sizeof work->error, format, arguments);
    va_end(arguments);
    return false;
}

bool work_fail_syntax(struct work *work)
{
    return work_fail(work, "ERR syntax error");
}

bool work_fail_integer(struct work *work)
{
    return work_fail(work, "ERR value is not an integer or out of range");
}

bool work_fail_arity(struct work *work, const char *name)
{
    return work_fail(work, "ERR wrong number of arguments for '%s' command", name);
}

bool work_ok(struct work *work, embtier_status status)
{
    return work_ok_or(work, status, "");
}

bool work_ok_or(struct work *work, embtier_status status, const char *consequence)
{
    static const char alone[] = "feature 0, of ";
    if (status == EMBTIER_OK) return true;
    const char *message = embtier_last_error();
    if (strncmp(message, alone, strlen(alone)) == 0) message += strlen(alone);
    const char *code = status == EMBTIER_NOT_FOUND   ? "NOTFOUND"
                       : status == EMBTIER_CORRUPT   ? "CORRUPT"
                       : status == EMBTIER_IO        ? "IOERR"
                       : status == EMBTIER_FULL      ? "FULL"
                       : status == EMBTIER_NO_MEMORY ? "OOM"
                                                     : "ERR";
    return work_fail(work, "%s %s%s", code, consequence, message);
}

bool work_choice(struct work *work, struct word word, const char *names, unsigned *index_out)
{
    char list[32], *rest = list;
    snprintf(list, sizeof list, "%s", names);
    for (*index_out = 0; rest; ++*index_out)
        if (word_is(word, strsep(&rest, " "))) return true;
    return work_fail(work, "ERR '%.*s' is not one of: %s", WORD_SHOWN(word), names);
}

void *work_take(struct work *work, size_t bytes)
{
    struct block *block = malloc(bytes + LINE_BYTES + sizeof *block);
    if (!block) {
        work_fail(work, "OOM there is no memory for %s; split the request", cli_bytes(bytes).text);
        return NULL;
    }
    block->next = work->blocks;
    work->blocks = block;
    char *first = (char *)(block + 1);
    return first + -(uintptr_t)first % LINE_BYTES;
}

bool work_may_reply(struct work *work, const struct request *request, size_t bytes)
{
    size_t limit = work->server->options.max_request_bytes;
    if (request->job->transaction) bytes += buffer_size(&request->job->reply);
    return bytes <= limit ||
           work_fail(work,
                     "ERR the reply would have %zu bytes, but the limit is %zu; split the request, "
                     "or raise --max-request",
                     bytes, limit);
}

struct table *work_table(struct work *work, struct word name)
{
    struct table *table = work->tables;
    for (; table < work->tables + work->table_count; table++)
        if (table->name_bytes == name.bytes && memcmp(table->info.name, name.text, name.bytes) == 0)
            return table;

    char text[EMBTIER_MAX_NAME_BYTES + 1] = "";
    if (name.bytes >= sizeof text || memchr(name.text, '\0', name.bytes) ||
        work->table_count == EMBTIER_MAX_TABLES) {
        work_fail(work, "NOTFOUND there is no table '%.*s'", WORD_SHOWN(name));
        return NULL;
    }
    memcpy(text, name.text, name.bytes);
    *table = (struct table){.name_bytes = name.bytes};
    if (!work_ok(work, embtier_table_open(work->server->store, text, &table->handle)) ||
        !work_ok(work, embtier_get_table_info(table->handle, &table->info, sizeof table->info)))
        return NULL;
    table->row_bytes = server_row_bytes(&table->info);
    work->table_count++;
    return table;
}
