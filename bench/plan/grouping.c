/* Watching a sample of a column's ids for their return. */
#include "grouping.h"

#include "zipf.h"

void grouping_add(struct grouping *grouping, int64_t key)
{
    if (grouping->ids++ > 0 && key == grouping->last) {
        grouping->repeats++;
        return;
    }
    grouping->last = key;
    uint64_t hash = (uint64_t)zipf_key((uint64_t)key);
    uint64_t *watched = &grouping->watched[hash % WATCHED_IDS];
    if (hash < *watched) return;
    ++*(hash == *watched ? &grouping->returns : &grouping->watches);
    *watched = hash;
}

/* A few ids, as in a column of dates, come in runs in any log. */
bool grouping_is_sorted(const struct grouping *grouping)
{
    enum { LEAST_RUNS = 32, IDS_PER_REPEAT = 20, WATCHES_PER_RETURN = 100 };
    return grouping->watches >= LEAST_RUNS && grouping->repeats * IDS_PER_REPEAT >= grouping->ids &&
           grouping->returns * WATCHES_PER_RETURN <= grouping->watches;
}
