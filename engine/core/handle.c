/* The handles that callers hold in place of tables. */
#include <stdlib.h>
#include <string.h>

#include "engine/core/store.h"

/* A seat is aligned to its size, so a handle's offset in it is the handle's turn. A seat whose
 * turns are used up stays empty, which makes a dropped table cost HANDLE_BYTES. */
enum {
    SEAT_BYTES = 512,
    HANDLE_BYTES = _Alignof(embtier_table),
    TURNS = SEAT_BYTES / HANDLE_BYTES
};
#define ONE_TURN (UINT64_C(1) << 32)

struct seat {
    /* The turn, above the number of holds. They are one word, so that a hold and a drop agree on
     * which came first. */
    _Atomic uint64_t state;
    embtier_store *store;
    embtier_table *table;
    struct seat *next, *next_free;
    _Atomic bool given; /* A caller has this turn's handle. */
    _Atomic bool kept;  /* The three pointers are set. */
    const char *name;
    const embtier_optimizer *optimizer;
    const embtier_initializer *initializer;
    char last_name[EMBTIER_MAX_NAME_BYTES + 1]; /* Of the turn before. Under state_lock. */
};
_Static_assert(sizeof(struct seat) <= SEAT_BYTES, "a seat fits its block");

/* A page of the names and options that callers have pointers to. */
struct kept_page {
    struct kept_page *next;
    size_t used_bytes;
    _Alignas(uint64_t) char bytes[16 * KIB];
};

static size_t offset_of(const embtier_table *handle)
{
    return (uintptr_t)handle % SEAT_BYTES;
}

static struct seat *seat_of(const embtier_table *handle)
{
    return (struct seat *)((const char *)handle - offset_of(handle));
}

embtier_store *handle_store(const embtier_table *handle)
{
    return seat_of(handle)->store;
}

embtier_table *handle_of(const embtier_table *table)
{
    struct seat *seat = table->seat;
    if (!seat->given) seat->given = true;
    return (embtier_table *)((char *)seat + seat->state / ONE_TURN * HANDLE_BYTES);
}

static embtier_status fail_dropped(struct seat *seat, uint64_t turn)
{
    pthread_mutex_lock(&seat->store->state_lock);
    if (seat->state / ONE_TURN == turn + 1)
        error_set("table '%s' was dropped", seat->last_name);
    else
        error_set("the table was dropped; open one that the store has now");
    pthread_mutex_unlock(&seat->store->state_lock);
    return EMBTIER_NOT_FOUND;
}

embtier_status handle_hold(embtier_table *handle, embtier_table **table_out)
{
    if (!handle) return fail(EMBTIER_INVALID, "table is NULL");
    struct seat *seat = seat_of(handle);
    embtier_status status = store_check_process(seat->store);
    if (status != EMBTIER_OK) return status;
    uint64_t turn = offset_of(handle) / HANDLE_BYTES;
    if (atomic_fetch_add(&seat->state, 1) / ONE_TURN != turn) {
        seat->state--;
        return fail_dropped(seat, turn);
    }
    *table_out = seat->table;
    return EMBTIER_OK;
}

void table_hold(const embtier_table *table)
{
    table->seat->state++;
}

void table_release(const embtier_table *table)
{
    table->seat->state--;
}

bool table_is_held(const embtier_table *table)
{
    return table->seat->state % ONE_TURN != 0;
}

/* ---- What a table's info points at ---- */

/* Equal values share a copy, so a table that is replaced by its like adds nothing. Only the newest
 * page is searched, which bounds the time. NULL if there is no memory. */
static const void *keep(struct handles *handles, const void *value, size_t bytes, size_t alignment)
{
    struct kept_page *page = handles->kept_pages;
    for (size_t at = 0; page && at < page->used_bytes;) {
        const char *found = memmem(page->bytes + at, page->used_bytes - at, value, bytes);
        if (!found) break;
        if ((uintptr_t)found % alignment == 0) return found;
        at = (size_t)(found - page->bytes) + 1;
    }
    if (!page || round_up(page->used_bytes, alignment) + bytes > sizeof page->bytes) {
        page = calloc(1, sizeof *page);
        if (!page) return NULL;
        page->next = handles->kept_pages;
        handles->kept_pages = page;
    }
    page->used_bytes = round_up(page->used_bytes, alignment) + bytes;
    return memcpy(page->bytes + page->used_bytes - bytes, value, bytes);
}

/* Needs state_lock. Without memory for the copies, the table itself is held for good. */
static void keep_definition(struct seat *seat, const embtier_table *table)
{
    struct handles *handles = &seat->store->handles;
    const struct table_definition *own = &table->definition;
    seat->name = keep(handles, own->name, strlen(own->name) + 1, 1);
    seat->optimizer =
        keep(handles, &own->optimizer, sizeof own->optimizer, _Alignof(embtier_optimizer));
    seat->initializer =
        keep(handles, &own->initializer, sizeof own->initializer, _Alignof(embtier_initializer));
    if (!seat->name || !seat->optimizer || !seat->initializer) {
        table_hold(table);
        seat->name = own->name;
        seat->optimizer = &own->optimizer;
        seat->initializer = &own->initializer;
    }
    seat->kept = true;
}

void handle_keep_info(const embtier_table *table, embtier_table_info *info)
{
    struct seat *seat = table->seat;
    if (!seat->kept) {
        pthread_mutex_lock(&seat->store->state_lock);
        if (!seat->kept) keep_definition(seat, table);
        pthread_mutex_unlock(&seat->store->state_lock);
    }
    info->name = seat->name;
    info->optimizer = seat->optimizer;
    info->initializer = seat->initializer;
}

/* ---- Seats ---- */

embtier_status seat_take(embtier_table *table)
{
    struct handles *handles = &table->store->handles;
    struct seat *seat = handles->free_seats;
    if (seat) {
        handles->free_seats = seat->next_free;
    } else {
        seat = aligned_alloc(SEAT_BYTES, SEAT_BYTES);
        if (!seat) return fail_memory();
        *seat = (struct seat){.store = table->store, .next = handles->seats};
        handles->seats = seat;
    }
    seat->table = table;
    seat->kept = false;
    table->seat = seat;
    return EMBTIER_OK;
}

/* A table whose handle no one got uses up no turn. */
void seat_revoke(const embtier_table *table)
{
    struct seat *seat = table->seat;
    if (!atomic_exchange(&seat->given, false)) return;
    pthread_mutex_lock(&seat->store->state_lock);
    memcpy(seat->last_name, table->definition.name, sizeof seat->last_name);
    seat->state += ONE_TURN;
    pthread_mutex_unlock(&seat->store->state_lock);
}

void seat_leave(const embtier_table *table)
{
    struct seat *seat = table->seat;
    if (seat->state / ONE_TURN == TURNS) return;
    seat->next_free = seat->store->handles.free_seats;
    seat->store->handles.free_seats = seat;
}

void handles_free(struct handles *handles)
{
    while (handles->seats) {
        struct seat *seat = handles->seats;
        handles->seats = seat->next;
        free(seat);
    }
    while (handles->kept_pages) {
        struct kept_page *page = handles->kept_pages;
        handles->kept_pages = page->next;
        free(page);
    }
}
