/* Chooses the tensor that a user means, or the tensors that are the parts of one table. */
#include "internal.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int stem_bytes(const char *name)
{
    bool has_suffix = name_ends_with(name, "weight") && strcmp(name, "weight") != 0;
    return (int)(strlen(name) - (has_suffix ? strlen(".weight") : 0));
}

/* A tensor's place in a table. */
struct membership {
    char table[TENSOR_NAME_BYTES];
    bool is_part;
    uint64_t number;
};

/* Qwen's n-gram tables are split into X.shard_0.weight and so on, which transformers joins into
 * X.weight. Their MLX conversions have X.shards.0.weight. */
static struct membership membership_of(const char *name)
{
    static const char *const marks[] = {".shard_", ".shards."};
    struct membership member = {.is_part = false};
    snprintf(member.table, sizeof member.table, "%s", name);
    for (size_t i = 0; i < sizeof marks / sizeof *marks; i++) {
        const char *mark = strstr(name, marks[i]);
        if (!mark || !isdigit((unsigned char)mark[strlen(marks[i])])) continue;
        char *end;
        member.number = strtoull(mark + strlen(marks[i]), &end, 10);
        member.is_part = *end == '\0' || strcmp(end, ".weight") == 0;
        if (member.is_part)
            snprintf(member.table, sizeof member.table, "%.*s%s", (int)(mark - name), name, end);
        break;
    }
    return member;
}

/* Places a tensor in the table that a pattern such as "part_*.weight" describes. */
static struct membership membership_in(const char *pattern, const char *name)
{
    struct membership member = {.is_part = false};
    size_t before = strcspn(pattern, "*");
    if (strncmp(name, pattern, before) != 0 || !isdigit((unsigned char)name[before])) return member;
    char *end;
    member.number = strtoull(name + before, &end, 10);
    member.is_part = strcmp(end, pattern + before + 1) == 0;
    return member;
}

static bool is_matrix(const struct checkpoint *checkpoint, const struct tensor *tensor)
{
    return tensor->shape.dimensions == 2 && !is_scales_of_another(checkpoint, tensor);
}

/* The tables that a name may mean. A model has thousands of matrices, so this keeps the tallest. */
enum { SHOWN_CHOICES = 5 };
struct choices {
    size_t count;
    struct choice {
        char name[TENSOR_NAME_BYTES];
        uint64_t rows, dim;
    } tallest[SHOWN_CHOICES + 1];
};

static void add_choice(struct choices *choices, const struct choice *choice)
{
    size_t at = choices->count < SHOWN_CHOICES ? choices->count : SHOWN_CHOICES;
    for (; at > 0 && choices->tallest[at - 1].rows < choice->rows; at--)
        choices->tallest[at] = choices->tallest[at - 1];
    choices->tallest[at] = *choice;
    choices->count++;
}

/* Lists the matrices whose names end as wanted does, or all of them if that is NULL. Names are
 * sorted, so no other matrix comes between the parts of a table. */
static void list_choices(const struct checkpoint *checkpoint, const char *wanted,
                         struct choices *choices)
{
    char with_suffix[TENSOR_NAME_BYTES];
    snprintf(with_suffix, sizeof with_suffix, "%s.weight", wanted ? wanted : "");
    struct choice open = {.dim = 0};
    bool is_open = false;
    choices->count = 0;
    for (size_t i = 0; i < checkpoint->count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        struct membership member = membership_of(tensor->name);
        if ((wanted && !name_ends_with(member.table, wanted) &&
             !name_ends_with(member.table, with_suffix)) ||
            !is_matrix(checkpoint, tensor))
            continue;
        if (!is_open || strcmp(open.name, member.table) != 0) {
            if (is_open) add_choice(choices, &open);
            open = (struct choice){.dim = tensor->shape.width};
            memcpy(open.name, member.table, sizeof open.name);
            is_open = true;
        }
        open.rows += tensor->shape.rows;
    }
    if (is_open) add_choice(choices, &open);
}

/* Ends this thread's message with the choices. */
static embtier_status fail_with_choices(embtier_status status, const struct choices *choices)
{
    for (size_t i = 0; i < choices->count && i < SHOWN_CHOICES; i++) {
        const struct choice *choice = &choices->tallest[i];
        error_set("%s%s '%s' (%" PRIu64 " x %" PRIu64 ")", embtier_last_error(), i ? "," : "",
                  choice->name, choice->rows, choice->dim);
    }
    if (choices->count == 0) error_set("%s none", embtier_last_error());
    if (choices->count > SHOWN_CHOICES)
        error_set("%s and %zu with no more rows", embtier_last_error(),
                  choices->count - SHOWN_CHOICES);
    return status;
}

static embtier_status fail_absent(const struct found_table *table, const char *wanted)
{
    if (checkpoint_find(&table->checkpoint, ""))
        return fail(EMBTIER_NOT_FOUND, "%s: its one array has no name; leave out the tensor '%s'",
                    table->path, wanted);
    struct choices choices;
    list_choices(&table->checkpoint, NULL, &choices);
    error_set("%s: it has no tensor '%s'; its matrices are", table->path, wanted);
    return fail_with_choices(EMBTIER_NOT_FOUND, &choices);
}

/* Sets the table's name to the full name of a tensor or a split table, or to a pattern. */
static embtier_status choose_name(struct found_table *table, const char *wanted)
{
    const struct checkpoint *checkpoint = &table->checkpoint;
    /* A lone part is not a table, since its first row need not be the table's. */
    if (!wanted && checkpoint->count == 1 && !membership_of(checkpoint->tensors->name).is_part)
        wanted = checkpoint->tensors->name;
    snprintf(table->name, sizeof table->name, "%s", wanted ? wanted : "");
    if (wanted && (checkpoint_find(checkpoint, wanted) || strchr(wanted, '*'))) return EMBTIER_OK;

    struct choices choices;
    list_choices(checkpoint, wanted, &choices);
    if (choices.count == 0)
        return wanted ? fail_absent(table, wanted)
                      : fail(EMBTIER_NOT_FOUND, "%s: it holds no matrix", table->path);
    memcpy(table->name, choices.tallest->name, sizeof table->name);
    if (choices.count == 1) return EMBTIER_OK;
    /* An output head has as many rows as the token embeddings, and may come first. */
    size_t token_tables = 0;
    for (size_t i = 0; !wanted && i < choices.count && i < SHOWN_CHOICES; i++) {
        const struct choice *choice = &choices.tallest[i];
        if (choice->rows < choices.tallest->rows || !is_token_table_name(choice->name)) continue;
        memcpy(table->name, choice->name, sizeof table->name);
        token_tables++;
    }
    if (token_tables == 1) return EMBTIER_OK;
    error_set("%s: %zu matrices could be the table; name the tensor, as one of", table->path,
              choices.count);
    return fail_with_choices(EMBTIER_INVALID, &choices);
}

static bool part_number(const struct found_table *table, const struct tensor *tensor,
                        uint64_t *number_out)
{
    bool is_pattern = strchr(table->name, '*');
    struct membership member =
        is_pattern ? membership_in(table->name, tensor->name) : membership_of(tensor->name);
    *number_out = member.number;
    return member.is_part && (is_pattern || strcmp(member.table, table->name) == 0);
}

static embtier_status gather_parts(struct found_table *table)
{
    const struct checkpoint *checkpoint = &table->checkpoint;
    uint64_t number;
    for (size_t i = 0; i < checkpoint->count; i++)
        table->part_count += part_number(table, &checkpoint->tensors[i], &number);
    if (table->part_count == 0) return fail_absent(table, table->name);
    if (checkpoint->is_partial)
        return fail(EMBTIER_INVALID,
                    "%s: '%s' is split, and more parts may be in the model's other files; give "
                    "the model's folder or index, with all of its files",
                    table->path, table->name);
    if (!(table->parts = calloc(table->part_count, sizeof *table->parts))) return fail_memory();
    for (size_t i = 0; i < checkpoint->count; i++)
        if (part_number(table, &checkpoint->tensors[i], &number) && number < table->part_count)
            table->parts[number] = &checkpoint->tensors[i];
    for (size_t i = 0; i < table->part_count; i++)
        if (!table->parts[i])
            return fail(EMBTIER_NOT_FOUND,
                        "%s: '%s' has %zu parts, but not part %zu; they must be numbered from 0, "
                        "with no gaps",
                        table->path, table->name, table->part_count, i);
    return EMBTIER_OK;
}

embtier_status choose_parts(struct found_table *table, const char *wanted)
{
    embtier_status status = choose_name(table, wanted);
    if (status != EMBTIER_OK) return status;
    const struct tensor *whole = checkpoint_find(&table->checkpoint, table->name);
    if (!whole) return gather_parts(table);
    if (!(table->parts = malloc(sizeof *table->parts))) return fail_memory();
    table->parts[table->part_count++] = whole;
    return EMBTIER_OK;
}
