/* The handles that callers hold in place of tables. */
#include <stdlib.h>
#include <string.h>

#include "engine/core/locks.h"

/* A cell is aligned to its size, and a handle's offset in it encodes the handle's generation. A
 * cell that has used all its generations is never reused, so a dropped table costs HANDLE_BYTES
 * until the store is freed. */
enum {
    CELL_BYTES = 512,
    HANDLE_BYTES = _Alignof(embtier_table),
    GENERATIONS = CELL_BYTES / HANDLE_BYTES
};
#define ONE_GENERATION (UINT64_C(1) << 32)

struct handle_cell {
    /* The generation in the high 32 bits, and the number of holds in the low. They are one word, so
     * that a hold and a drop agree on which came first. */
    _Atomic uint64_t state;
    embtier_store *store;
    embtier_table *table;
    struct handle_cell *next, *next_free;
    _Atomic bool issued;   /* A caller has this generation's handle. */
    _Atomic bool interned; /* The three pointers below are set. */
    const char *name;
    const embtier_optimizer *optimizer;
    const embtier_initializer *initializer;
    const char *path; /* The latest from handle_intern_path, or NULL. Under STATE_LOCK. */
    char last_name[EMBTIER_MAX_NAME_BYTES + 1]; /* The previous generation's. Under STATE_LOCK. */
};
_Static_assert(sizeof(struct handle_cell) <= CELL_BYTES, "a cell fits its block");

/* A page of interned names and options. Callers have pointers into it, so it lasts as long as the
 * store. */
struct intern_page {
    struct intern_page *next;
    size_t used_bytes;
    _Alignas(uint64_t) char bytes[16 * KIB];
};

static size_t offset_of(const embtier_table *handle)
{
    return (uintptr_t)handle % CELL_BYTES;
}

static struct handle_cell *cell_of(const embtier_table *handle)
{
    return (struct handle_cell *)((const char *)handle - offset_of(handle));
}

embtier_store *handle_store(const embtier_table *handle)
{
    return cell_of(handle)->store;
}

embtier_table *handle_of(const embtier_table *table)
{
    struct handle_cell *cell = table->cell;
    if (!cell->issued) cell->issued = true;
    return (embtier_table *)((char *)cell + cell->state / ONE_GENERATION * HANDLE_BYTES);
}

/* It takes STATE_LOCK. Only the cell's most recently dropped table can still be named. */
static embtier_status fail_dropped(struct handle_cell *cell, uint64_t generation)
{
    mutex_lock(&cell->store->state_lock);
    if (cell->state / ONE_GENERATION == generation + 1)
        error_set("table '%s' was dropped", cell->last_name);
    else
        error_set("the table was dropped; open one that the store has now");
    mutex_unlock(&cell->store->state_lock);
    return EMBTIER_NOT_FOUND;
}

embtier_status handle_hold(embtier_table *handle, embtier_table **table_out)
{
    if (!handle) return fail(EMBTIER_INVALID, "table is NULL");
    struct handle_cell *cell = cell_of(handle);
    embtier_status status = store_check_process(cell->store);
    if (status != EMBTIER_OK) return status;
    uint64_t generation = offset_of(handle) / HANDLE_BYTES;
    if (atomic_fetch_add(&cell->state, 1) / ONE_GENERATION != generation) {
        cell->state--;
        return fail_dropped(cell, generation);
    }
    *table_out = cell->table;
    return EMBTIER_OK;
}

void table_hold(const embtier_table *table)
{
    table->cell->state++;
}

void table_release(const embtier_table *table)
{
    table->cell->state--;
}

bool table_is_held(const embtier_table *table)
{
    return table->cell->state % ONE_GENERATION != 0;
}

/* ---- Interning what a table's info points at ---- */

/* Needs STATE_LOCK. Returns a lasting copy of value, or NULL if memory is short. Equal values share
 * a copy, so dropping and recreating a table adds nothing. Only the newest page is searched, which
 * bounds the time. */
static const void *intern(struct handles *handles, const void *value, size_t bytes,
                          size_t alignment)
{
    struct intern_page *page = handles->intern_pages;
    for (size_t at = 0; page && at < page->used_bytes;) {
        const char *found = memmem(page->bytes + at, page->used_bytes - at, value, bytes);
        if (!found) break;
        if ((uintptr_t)found % alignment == 0) return found;
        at = (size_t)(found - page->bytes) + 1;
    }
    if (!page || round_up(page->used_bytes, alignment) + bytes > sizeof page->bytes) {
        page = calloc(1, sizeof *page);
        if (!page) return NULL;
        page->next = handles->intern_pages;
        handles->intern_pages = page;
    }
    page->used_bytes = round_up(page->used_bytes, alignment) + bytes;
    return memcpy(page->bytes + page->used_bytes - bytes, value, bytes);
}

/* Needs STATE_LOCK. If memory is too short for the copies, the table itself is held until the store
 * is freed. */
static void intern_definition(struct handle_cell *cell, const embtier_table *table)
{
    struct handles *handles = &cell->store->handles;
    const struct table_definition *own = &table->definition;
    cell->name = intern(handles, own->name, strlen(own->name) + 1, 1);
    cell->optimizer =
        intern(handles, &own->optimizer, sizeof own->optimizer, _Alignof(embtier_optimizer));
    cell->initializer =
        intern(handles, &own->initializer, sizeof own->initializer, _Alignof(embtier_initializer));
    if (!cell->name || !cell->optimizer || !cell->initializer) {
        table_hold(table);
        cell->name = own->name;
        cell->optimizer = &own->optimizer;
        cell->initializer = &own->initializer;
    }
    cell->interned = true;
}

void handle_intern_info(const embtier_table *table, embtier_table_info *info)
{
    struct handle_cell *cell = table->cell;
    if (!cell->interned) {
        mutex_lock(&cell->store->state_lock);
        if (!cell->interned) intern_definition(cell, table);
        mutex_unlock(&cell->store->state_lock);
    }
    info->name = cell->name;
    info->optimizer = cell->optimizer;
    info->initializer = cell->initializer;
}

const char *handle_intern_path(const embtier_table *table, const char *path)
{
    mutex_lock(&table->store->state_lock);
    struct handle_cell *cell = table->cell;
    if (!cell->path || strcmp(cell->path, path) != 0)
        cell->path = intern(&table->store->handles, path, strlen(path) + 1, 1);
    const char *copy = cell->path;
    mutex_unlock(&table->store->state_lock);
    return copy;
}

/* ---- Cells ---- */

embtier_status handle_create(embtier_table *table)
{
    struct handles *handles = &table->store->handles;
    struct handle_cell *cell = handles->free_cells;
    if (cell) {
        handles->free_cells = cell->next_free;
    } else {
        cell = aligned_alloc(CELL_BYTES, CELL_BYTES);
        if (!cell) return fail_memory();
        *cell = (struct handle_cell){.store = table->store, .next = handles->cells};
        handles->cells = cell;
    }
    cell->table = table;
    cell->interned = false;
    table->cell = cell;
    return EMBTIER_OK;
}

/* If no caller got the handle, the next table can use the same generation. */
void handle_revoke(const embtier_table *table)
{
    struct handle_cell *cell = table->cell;
    if (!atomic_exchange(&cell->issued, false)) return;
    mutex_lock(&cell->store->state_lock);
    memcpy(cell->last_name, table->definition.name, sizeof cell->last_name);
    cell->state += ONE_GENERATION;
    mutex_unlock(&cell->store->state_lock);
}

void handle_recycle(const embtier_table *table)
{
    struct handle_cell *cell = table->cell;
    if (cell->state / ONE_GENERATION == GENERATIONS) return;
    cell->next_free = cell->store->handles.free_cells;
    cell->store->handles.free_cells = cell;
}

void handles_free(struct handles *handles)
{
    while (handles->cells) {
        struct handle_cell *cell = handles->cells;
        handles->cells = cell->next;
        free(cell);
    }
    while (handles->intern_pages) {
        struct intern_page *page = handles->intern_pages;
        handles->intern_pages = page->next;
        free(page);
    }
}
