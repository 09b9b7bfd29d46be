/* Parses keys of the form "table:id", and groups them by table so that each table takes one engine
 * call.
 *
 * Both a table's name and an id may hold colons, so a key belongs to the longest name that it
 * begins with. That can hide an id: beside a table "a:b", the id "b:1" of table "a" cannot be
 * "a:b:1". So a tab, which no name holds, may stand in place of the colon. */
#include "tools/server/commands.h"

#include <string.h>

size_t keys_of(const struct request *request)
{
    unsigned traits = request->command->traits;
    if (traits & (PACKED | ONE_KEY)) return traits & PACKED ? 0 : 1;
    return (request->count - 1) / (traits & PAIRS ? 2 : 1);
}

bool keys_list_tables(struct context *context)
{
    struct table_list *list = &context->list;
    embtier_table *handles[EMBTIER_MAX_TABLES];
    size_t count = 0;
    embtier_table_list(context->server->store, handles, EMBTIER_MAX_TABLES, &count);
    /* A handle never leads to another table, so the same handles have the same names. */
    size_t bytes = count * sizeof(embtier_table *);
    if (count == list->count && memcmp(handles, list->handles, bytes) == 0) return false;
    memcpy(list->handles, handles, bytes);
    list->count = count;
    list->colon_name_count = 0;
    embtier_table_info info;
    for (size_t t = 0; t < count; t++)
        if (embtier_get_table_info(handles[t], &info, sizeof info) == EMBTIER_OK &&
            strchr(info.name, ':'))
            list->colon_names[list->colon_name_count++] =
                (struct word){info.name, strlen(info.name)};
    return true;
}

/* This runs for every key. Names are short, so a loop is faster than a call of memcmp. */
static bool has_name(struct word key, struct word name)
{
    if (key.bytes <= name.bytes || !is_key_separator(key.text[name.bytes])) return false;
    size_t at = 0;
    for (; at + 8 <= name.bytes; at += 8)
        if (memcmp(key.text + at, name.text + at, 8) != 0) return false;
    while (at < name.bytes && key.text[at] == name.text[at]) at++;
    return at == name.bytes;
}

size_t key_name_bytes(const struct context *context, struct word key)
{
    const struct table_list *list = &context->list;
    size_t bytes = 0;
    while (bytes < key.bytes && !is_key_separator(key.text[bytes])) bytes++;
    for (size_t i = 0; i < list->colon_name_count; i++)
        if (list->colon_names[i].bytes > bytes && has_name(key, list->colon_names[i]))
            bytes = list->colon_names[i].bytes;
    return bytes;
}

/* Returns whether every key that begins with this name belongs to its table. */
static bool is_longest_name(const struct table_list *list, struct word name)
{
    for (size_t i = 0; i < list->colon_name_count; i++)
        if (has_name(list->colon_names[i], name)) return false;
    return true;
}

/* Returns the key's table, or NULL. last is the previous key's table, which is tried first. */
static struct table *table_of(struct context *context, struct word key, struct table *last)
{
    if (last && last->has_longest_name &&
        has_name(key, (struct word){last->info.name, last->name_bytes}))
        return last;
    struct word name = {key.text, key_name_bytes(context, key)};
    if (name.bytes == key.bytes) {
        context_fail(context, "ERR the key '%.*s' names no table; write it as table:id",
                     WORD_SHOWN(key));
        return NULL;
    }
    struct table *table = context_table(context, name);
    if (table && table->key_count == 0)
        table->has_longest_name = is_longest_name(&context->list, name);
    return table;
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
    struct table *table = NULL;
    for (const struct request *request = requests; request < requests + count; request++) {
        size_t stride = request->command->traits & PAIRS ? 2 : 1, key_count = keys_of(request);
        for (size_t i = 0; i < key_count; i++, next++) {
            struct word key = request_word(request, 1 + i * stride);
            table = table_of(context, key, table);
            keys[next] = (struct key){table, table ? table->key_count++ : 0};
            if (!table) continue;
            struct word id = key_id(table, key);
            ids[next] = embtier_key_of_id(table->info.key_type, id.text, id.bytes);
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

/* Gives each key that the table lacks the hash of its id in its place, if that has a row. */
static bool try_hashes(struct context *context, const struct request *requests, size_t count,
                       const struct key *key, struct table *table, bool *changed_out)
{
    int64_t *hashes = context_alloc(context, table->key_count * (2 * sizeof(int64_t) + 1));
    if (!hashes) return false;
    size_t *positions = (size_t *)(hashes + table->key_count), hash_count = 0;
    uint8_t *found = (uint8_t *)(positions + table->key_count);
    for (const struct request *request = requests; request < requests + count; request++) {
        size_t stride = request->command->traits & PAIRS ? 2 : 1, key_count = keys_of(request);
        for (size_t i = 0; i < key_count; i++, key++) {
            if (key->table != table || table->found[key->position]) continue;
            struct word id = key_id(table, request_word(request, 1 + i * stride));
            hashes[hash_count] = embtier_hash_text(id.text, id.bytes);
            positions[hash_count] = key->position;
            hash_count += hashes[hash_count] != table->keys[key->position];
        }
    }
    if (hash_count == 0) return true;
    if (!context_ok(context, embtier_contains(table->handle, hashes, hash_count, found, NULL)))
        return false;
    for (size_t i = 0; i < hash_count; i++) {
        if (found[i]) table->keys[positions[i]] = hashes[i];
        *changed_out |= found[i];
    }
    return true;
}

bool keys_try_hashes(struct context *context, const struct request *requests, size_t count,
                     const struct key *keys, bool *changed_out)
{
    *changed_out = false;
    for (struct table *table = context->tables; table < context->tables + context->table_count;
         table++)
        if (table->info.key_type != EMBTIER_KEY_TEXT && table->key_count &&
            memchr(table->found, 0, table->key_count) &&
            !try_hashes(context, requests, count, keys, table, changed_out))
            return false;
    return true;
}

struct key *keys_gather_to_write(struct context *context, const struct request *requests,
                                 size_t count)
{
    struct key *keys = keys_gather(context, requests, count);
    if (!keys) return NULL;
    /* A write must reach a damaged row, so a key that cannot be tested stays as it is. */
    for (struct table *table = context->tables; table < context->tables + context->table_count;
         table++)
        if (table->info.key_type != EMBTIER_KEY_TEXT &&
            embtier_contains(table->handle, table->keys, table->key_count, table->found, NULL) !=
                EMBTIER_OK)
            memset(table->found, 1, table->key_count);
    return keys_try_hashes(context, requests, count, keys, &(bool){false}) ? keys : NULL;
}

bool keys_alloc_rows(struct context *context)
{
    for (struct table *table = context->tables; table < context->tables + context->table_count;
         table++)
        if (!(table->rows = context_alloc(context, table->key_count * table->row_bytes)))
            return false;
    return true;
}
