/* The state that the server's threads share. */
#include "server.h"

#include "description.h"

#include <stdlib.h>
#include <string.h>

bool server_init(struct server *server)
{
    pthread_mutex_init(&server->changing, NULL);
    server->start_s = cli_seconds();
    server_measure_rows(server);
    server->cursors = cursors_new();
    if (server->options.writable) embtier_get_meta(server->store, NULL, 0, &server->meta_bytes);
    server->meta = malloc(server->meta_bytes + 1);
    if (!server->cursors || !server->meta) return false;
    size_t bytes = 0;
    return embtier_get_meta(server->store, server->meta, server->meta_bytes, &bytes) == EMBTIER_OK;
}

void server_destroy(struct server *server)
{
    cursors_free(server->cursors);
    free(server->meta);
}

size_t server_row_bytes(const embtier_table_info *info)
{
    return (size_t)info->dim * value_bytes(row_type_in_calls(info->row_type));
}

void server_measure_rows(struct server *server)
{
    embtier_table *tables[EMBTIER_MAX_TABLES];
    embtier_table_info info;
    size_t count = 0, widest = 0;
    embtier_table_list(server->store, tables, EMBTIER_MAX_TABLES, &count);
    for (size_t t = 0; t < count; t++)
        if (embtier_get_table_info(tables[t], &info, sizeof info) == EMBTIER_OK &&
            server_row_bytes(&info) > widest)
            widest = server_row_bytes(&info);
    server->widest_row_bytes = widest;
}

embtier_status server_commit(struct server *server)
{
    if (!server->unsaved) return EMBTIER_OK;
    embtier_status status = embtier_commit(server->store, server->meta, server->meta_bytes, NULL);
    server->unsaved = status != EMBTIER_OK;
    return status;
}

/* It takes the same time wherever the first difference is. */
bool server_password_is(const struct server *server, struct word given)
{
    if (!server->options.password) return true;
    if (given.bytes > MAX_PASSWORD_BYTES) return false;
    char right[MAX_PASSWORD_BYTES] = "", tried[MAX_PASSWORD_BYTES] = "";
    size_t bytes = strlen(server->options.password), differs = bytes ^ given.bytes;
    memcpy(right, server->options.password, bytes);
    memcpy(tried, given.text, given.bytes);
    for (size_t i = 0; i < MAX_PASSWORD_BYTES; i++) differs |= (unsigned char)(right[i] ^ tried[i]);
    return differs == 0;
}
