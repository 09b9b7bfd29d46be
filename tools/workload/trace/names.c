/* Finds the picked columns among the names that a file has. */
#include "reader.h"

#include <strings.h>

/* Returns how many names equal the wanted one, and one's index in index_out. Case is ignored unless
 * there is an exact match. */
static size_t find(struct names names, const char *wanted, size_t *index_out)
{
    size_t matches = 0;
    for (int exact = 1; exact >= 0 && matches == 0; exact--) {
        for (size_t i = 0; i < names.count; i++) {
            /* NumPy and others begin a header with "# ". */
            const char *name = names.items[i];
            if (i == 0 && wanted[0] != '#') name += strspn(name, "# ");
            if ((exact ? strcmp(name, wanted) : strcasecmp(name, wanted)) != 0) continue;
            *index_out = i;
            matches++;
        }
    }
    return matches;
}

const char *names_lack(const struct columns *columns, struct names names)
{
    for (size_t i = 0, index; i < columns->count; i++)
        if (columns->picked[i].name && find(names, columns->picked[i].name, &index) == 0)
            return columns->picked[i].name;
    return NULL;
}

static struct cli_list listed(struct names names)
{
    struct cli_list list = {""};
    for (size_t i = 0, length = 0; i < names.count && length < sizeof list.text; i++)
        length += (size_t)snprintf(list.text + length, sizeof list.text - length, "%s%.40s",
                                   i ? ", " : "", names.items[i]);
    return list;
}

const char *names_remedy(const struct stream *stream)
{
    return stream->picked->is_implied
               ? "give the table of that name its \"columns\" in --tables, or [] if it has none"
               : "pick other names, or numbers from 1";
}

static bool match(const struct reader *reader, struct stream *stream, struct names names)
{
    const char *wanted = stream->picked->name;
    size_t index = stream->picked->index, found = 0;
    /* A column that was picked by number keeps its name in later files, wherever they put it. */
    size_t matches =
        wanted || *stream->name ? find(names, wanted ? wanted : stream->name, &found) : 0;
    if (matches == 1) index = found;
    if (wanted && matches == 0)
        return place_fail(reader->place, "no column is named '%s' (it has: %s); %s", wanted,
                          listed(names).text, names_remedy(stream));
    if (wanted && matches > 1)
        return place_fail(reader->place, "several columns are named '%s'; pick one by its number",
                          wanted);
    if (index >= names.count)
        return place_fail(reader->place, "there is no column %zu (it has: %s); pick another",
                          index + 1, listed(names).text);
    stream->index = index;
    if (!*stream->name)
        snprintf(stream->name, sizeof stream->name, "%s", wanted ? wanted : names.items[index]);
    return true;
}

bool names_match(struct reader *reader, struct names names)
{
    if (reader->options->columns->count == 0 && names.count > 1)
        return place_fail(reader->place, "it has several columns (%s); pick the ids with --columns",
                          listed(names).text);
    size_t last_table[MAX_COLUMNS] = {0};
    if (names.count > MAX_COLUMNS)
        return place_fail(reader->place, "it has %zu columns, and the limit is %d", names.count,
                          MAX_COLUMNS);
    for (struct stream *at = reader->streams; at < reader->streams + reader->stream_count; at++) {
        if (!match(reader, at, names)) return false;
        if (last_table[at->index] == at->picked->table + 1)
            return place_fail(reader->place, "a table picks column %zu twice", at->index + 1);
        last_table[at->index] = at->picked->table + 1;
    }
    return lists_configure(reader);
}
