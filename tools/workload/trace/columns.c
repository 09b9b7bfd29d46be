/* Parses --columns. */
#include "columns.h"

#include "tools/common/cli.h"

#include <stdlib.h>
#include <string.h>

static void add(struct columns *columns, const char *name, size_t index)
{
    if (columns->count == MAX_COLUMNS)
        cli_usage_error("--columns takes at most %d columns", MAX_COLUMNS);
    for (size_t i = 0; i < columns->count; i++) {
        const struct picked_column *other = &columns->picked[i];
        if (name && other->name && strcmp(name, other->name) == 0)
            cli_usage_error("--columns has '%s' twice", name);
        if (!name && !other->name && index == other->index)
            cli_usage_error("--columns has column %zu twice", index + 1);
    }
    columns->picked[columns->count++] = (struct picked_column){name, index};
    if (name) columns->has_names = true;
}

static void add_range(struct columns *columns, const char *item)
{
    char *end;
    unsigned long first = strtoul(item, &end, 10), last = first;
    if (*end == '-') last = strtoul(end + 1, &end, 10);
    if (*end != '\0' || first < 1 || last < first || last > MAX_COLUMNS)
        cli_usage_error("--columns: '%s' is not a column from 1 to %d, or a range such as 15-40",
                        item, MAX_COLUMNS);
    for (size_t number = first; number <= last; number++) add(columns, NULL, number - 1);
}

void columns_parse(struct columns *columns, const char *list)
{
    if (snprintf(columns->list, sizeof columns->list, "%s", list) >= MAX_COLUMN_LIST_BYTES)
        cli_usage_error("--columns is longer than %d bytes; use ranges", MAX_COLUMN_LIST_BYTES);
    for (char *rest = columns->list, *item; (item = strsep(&rest, ","));) {
        item += strspn(item, " ");
        for (size_t length = strlen(item); length && item[length - 1] == ' ';)
            item[--length] = '\0';
        if (*item == '\0') cli_usage_error("--columns '%s' has an empty entry", list);
        if (item[strspn(item, "0123456789-")] == '\0')
            add_range(columns, item);
        else
            add(columns, item, 0);
    }
}
