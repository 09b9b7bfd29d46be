/* Tracks a sample of a column's ids, to see whether they ever recur. */
#include "sortedness.h"

#include "tools/workload/zipf.h"

void sortedness_add(struct sortedness *sortedness, int64_t key)
{
    if (sortedness->ids++ > 0 && key == sortedness->last) {
        sortedness->repeats++;
        return;
    }
    sortedness->rises += sortedness->ids > 1 && key > sortedness->last;
    sortedness->last = key;
    uint64_t hash = (uint64_t)zipf_key((uint64_t)key);
    uint64_t *watched = &sortedness->watched[hash % WATCHED_IDS];
    if (hash < *watched) return;
    ++*(hash == *watched ? &sortedness->returns : &sortedness->watches);
    *watched = hash;
}

/* A column with few distinct ids, such as dates, has runs in any log, so it does not count as
 * sorted. */
bool sortedness_holds(const struct sortedness *sortedness)
{
    enum { MIN_RUNS = 32, IDS_PER_REPEAT = 20, WATCHES_PER_RETURN = 100 };
    uint64_t changes = sortedness->ids - sortedness->repeats - 1;
    if (sortedness->watches < MIN_RUNS) return false;
    if (sortedness->rises == 0 || sortedness->rises == changes) return true;
    return sortedness->repeats * IDS_PER_REPEAT >= sortedness->ids &&
           sortedness->returns * WATCHES_PER_RETURN <= sortedness->watches;
}
