/* Opens a store for the maintenance commands. */
#include "commands.h"

static embtier_store *open_store(const char *path, bool readonly, const char *version, bool creates)
{
    embtier_store *store = NULL;
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.readonly = readonly;
    options.version = version;
    options.create = creates;
    /* These commands do not train, so the tables' max_batch need not fit the DRAM budget. */
    options.max_batch = 0;

    cli_progress_wait("Opening");
    embtier_status status = embtier_open(&options, &store);
    cli_progress_end();
    if (status != EMBTIER_OK) cli_fail_engine();
    return store;
}

embtier_store *open_reader(const char *path, const char *version)
{
    return open_store(path, /*readonly=*/true, version, /*creates=*/false);
}

embtier_store *open_writer(const char *path)
{
    return open_store(path, /*readonly=*/false, NULL, /*creates=*/false);
}

embtier_store *open_new(const char *path)
{
    return open_store(path, /*readonly=*/false, NULL, /*creates=*/true);
}
