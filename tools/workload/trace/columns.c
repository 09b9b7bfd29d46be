/* Parses the lists of columns that a user gives. */
#include "columns.h"

#include "tools/formats/text/text.h"

#include <stdlib.h>
#include <string.h>

static void add(struct columns *columns, struct picked_column column)
{
    if (columns->count == MAX_COLUMNS)
        cli_usage_error("at most %d columns can be picked", MAX_COLUMNS);
    for (size_t i = 0; i < columns->count; i++) {
        const struct picked_column *other = &columns->picked[i];
        if (other->table != column.table) continue;
        if (column.name && other->name && strcmp(column.name, other->name) == 0)
            cli_usage_error("the columns of a table have '%s' twice", column.name);
        if (!column.name && !other->name && column.index == other->index)
            cli_usage_error("the columns of a table have column %zu twice", column.index + 1);
    }
    columns->picked[columns->count++] = column;
    if (column.name) columns->has_names = true;
}

/* Adds the columns that item stands for. Unless they share like's space, each gets its own. */
static void add_item(struct columns *columns, struct text item, struct picked_column like,
                     bool shares_space)
{
    item = text_trim(item);
    if (text_bytes(item) == 0) cli_usage_error("a list of columns has an empty entry");
    if (text_bytes(item) >= sizeof columns->names - columns->name_bytes)
        cli_usage_error("the columns' names take over %d bytes; use ranges", MAX_COLUMN_LIST_BYTES);
    char *name = memcpy(columns->names + columns->name_bytes, item.start, text_bytes(item)), *end;
    columns->name_bytes += text_bytes(item) + 1;
    if (name[strspn(name, "0123456789-")] != '\0') {
        like.name = name;
        add(columns, like);
        return;
    }
    unsigned long first = strtoul(name, &end, 10), last = first;
    if (*end == '-') last = strtoul(end + 1, &end, 10);
    if (*end != '\0' || first < 1 || last < first || last > MAX_COLUMNS)
        cli_usage_error("'%s' is not a column from 1 to %d, or a range such as 15-40", name,
                        MAX_COLUMNS);
    for (like.index = first - 1; like.index < last; like.index++, like.space += !shares_space)
        add(columns, like);
}

void columns_add(struct columns *columns, const char *item, size_t table, embtier_key_type key_type)
{
    add_item(columns, (struct text){item, item + strlen(item)},
             (struct picked_column){.table = table, .key_type = key_type}, true);
}

void columns_parse(struct columns *columns, const char *list)
{
    struct picked_column like = {0};
    for (bool follows_plus = false;;) {
        const char *end = list + strcspn(list, ",+");
        if (!follows_plus) like.space = columns->count;
        add_item(columns, (struct text){list, end}, like, follows_plus || *end == '+');
        if (*end == '\0') return;
        follows_plus = *end == '+';
        list = end + 1;
    }
}
