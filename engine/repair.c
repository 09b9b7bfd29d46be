/* Repairing a store. */
#include "engine/store.h"

embtier_status store_repair(const char *path, const embtier_repair_options *options)
{
    (void)options;
    return fail(EMBTIER_UNSUPPORTED, "this build cannot repair '%s'", path);
}
