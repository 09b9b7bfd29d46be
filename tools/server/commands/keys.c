/* Parses keys of the form "table:id", and groups them by table so that each table takes one engine
 * call. */
#include "tools/server/commands.h"

#include <string.h>

size_t keys_of(const struct request *request)
{
    unsigned traits = request->command->traits;
    if (traits & (PACKED | ONE_KEY)) return traits & PACKED ? 0 : 1;
    return (request->count - 1) / (traits & PAIRS ? 2 : 1);
}

/* Detects an id that fits uint64 but not int64. An import keeps such a key's bits, so hashing its
 * digits as text would silently miss the row. */
static bool is_past_int64(struct word id)
{
    char text[21] = "";
    if (id.bytes < 19 || id.bytes > 20) return false;
    memcpy(text, id.text, id.bytes);
    return strspn(text, "0123456789") == id.bytes && *text != '0' &&
           (id.bytes == 19 ? strcmp(text, "9223372036854775807") > 0
                           : strcmp(text, "18446744073709551615") <= 0);
}

/* Returns the key's table, or NULL. last is the previous key's table, which is tried first. */
static struct table *read_key(struct context *context, struct word key, struct table *last,
                              int64_t *id_out, bool *refused_out)
{
    size_t name_bytes = last ? last->name_bytes : 0;
    if (last && key.bytes > name_bytes && key.text[name_bytes] == ':' &&
        memcmp(key.text, last->info.name, name_bytes) == 0 &&
        word_integer((struct word){key.text + name_bytes + 1, key.bytes - name_bytes - 1}, id_out))
        return last;

    const char *colon = memrchr(key.text, ':', key.bytes);
    if (!colon) {
        context_fail(context, "ERR the key '%.*s' names no table; write it as table:id",
                     WORD_SHOWN(key));
        return NULL;
    }
    struct word name = {key.text, (size_t)(colon - key.text)};
    struct word id = {colon + 1, key.bytes - name.bytes - 1};
    if (!word_integer(id, id_out)) *id_out = embtier_hash_text(id.text, id.bytes);
    if (is_past_int64(id)) {
        *refused_out = !context_fail(
            context, "ERR the id %.*s is past int64; for a uint64, subtract 2^64", WORD_SHOWN(id));
        return NULL;
    }
    return context_table(context, name);
}

struct key *keys_gather(struct context *context, const struct request *requests, size_t count)
{
    size_t total = 0;
    for (size_t r = 0; r < count; r++) total += keys_of(&requests[r]);
    struct key *keys = context_alloc(context, total * (sizeof *keys + 2 * sizeof(int64_t) + 1));
    if (!keys) return NULL;
    int64_t *ids = (int64_t *)(keys + total), *sorted = ids + total;
    uint8_t *found = (uint8_t *)(sorted + total);

    size_t next = 0;
    bool refused = false;
    struct table *table = NULL;
    for (const struct request *request = requests; request < requests + count; request++) {
        size_t stride = request->command->traits & PAIRS ? 2 : 1, key_count = keys_of(request);
        for (size_t i = 0; i < key_count; i++, next++) {
            table = read_key(context, request_word(request, 1 + i * stride), table, &ids[next],
                             &refused);
            if (refused) return NULL;
            keys[next] = (struct key){table, table ? table->key_count++ : 0};
            /* The next commit may create that table. */
            if (!table) request->job->many_calls = true;
        }
    }
    for (table = context->tables; table < context->tables + context->table_count; table++) {
        table->keys = sorted;
        table->found = found;
        sorted += table->key_count;
        found += table->key_count;
    }
    for (size_t i = 0; i < next; i++)
        if (keys[i].table) keys[i].table->keys[keys[i].position] = ids[i];
    return keys;
}

bool keys_alloc_rows(struct context *context)
{
    for (struct table *table = context->tables; table < context->tables + context->table_count;
         table++)
        if (!(table->rows = context_alloc(context, table->key_count * table->row_bytes)))
            return false;
    return true;
}
