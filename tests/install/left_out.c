/* Asks for a tier that the build has switched off. The argument is the flag that would bring it
 * back, which the refusal must name. No file may be left. */
#include <embtier.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    char directory[] = "left-out-XXXXXX";
    if (argc != 2 || !mkdtemp(directory)) return 2;
    const char *remedy = argv[1];
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = directory;
    if (strstr(remedy, "CUDA")) {
        options.gpu_bytes = 16 << 20;
    } else {
        options.pmem_bytes = 16 << 20;
        options.pmem_path = directory;
        options.pmem_kind = strstr(remedy, "LIBPMEM") ? EMBTIER_PMEM_LIBPMEM : EMBTIER_PMEM_MEMKIND;
    }
    embtier_store *store;
    embtier_status status = embtier_open(&options, &store);
    embtier_abandon(store);
    bool is_empty = rmdir(directory) == 0;
    printf("status %d, %s left: %s\n", status, is_empty ? "nothing" : "files",
           embtier_last_error());
    return status != EMBTIER_UNSUPPORTED || !strstr(embtier_last_error(), remedy) || !is_empty;
}
