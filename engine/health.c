/* Whether a store is in good order. */
#include "engine/store.h"

embtier_status store_check_health(embtier_store *store)
{
    return store->options.readonly ? store_check_process(store) : store_check_writable(store);
}
