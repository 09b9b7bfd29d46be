/* Watching a sample of a column's ids for their return. */
#include "grouping.h"

#include "tools/workload/zipf.h"

void grouping_add(struct grouping *grouping, int64_t key)
{
    if (grouping->ids++ > 0 && key == grouping->last) {
        grouping->repeats++;
        return;
    }
    grouping->rises += grouping->ids > 1 && key > grouping->last;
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
    uint64_t changes = grouping->ids - grouping->repeats - 1;
    if (grouping->watches < LEAST_RUNS) return false;
    if (grouping->rises == 0 || grouping->rises == changes) return true;
    return grouping->repeats * IDS_PER_REPEAT >= grouping->ids &&
           grouping->returns * WATCHES_PER_RETURN <= grouping->watches;
}
