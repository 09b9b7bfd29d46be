/* The reserve file, which holds disk space back for a full disk. */
#include "tiers/ssd/format/reserve.h"

#include <errno.h>
#include <fcntl.h>

static bool is_full(int result)
{
    return result == -ENOSPC || result == -EDQUOT;
}

/* Returns the file's new size, or -errno. A file system may grant all of a request or none, so on a
 * full disk the file is grown in steps that halve. */
static int64_t resize(int fd, uint64_t bytes)
{
    int64_t size = fs->size(fd);
    if (size < 0 || reserve_suffices((uint64_t)size, bytes)) return size;
    int result = fs->resize(fd, bytes);
    if (!is_full(result)) return result < 0 ? result : (int64_t)bytes;
    for (uint64_t step = bytes / 2; step >= BLOCK_ALIGNMENT && (size = fs->size(fd)) >= 0;
         step /= 2)
        fs->resize(fd, min_u64(round_up((uint64_t)size + step, BLOCK_ALIGNMENT), bytes));
    return fs->size(fd);
}

embtier_status reserve_resize(const char *directory, uint64_t store_id, uint64_t bytes,
                              _Atomic uint64_t *held_out)
{
    struct path path = stored_path(directory, FILE_STORE, store_id);
    int fd = fs->open(path.text, O_RDWR);
    if (fd == -ENOENT) fd = fs->open(path.text, O_RDWR | O_CREAT | O_EXCL);
    if (fd < 0) return fail_io(fd, "create", path.text);
    int64_t size = resize(fd, bytes);
    fs->close(fd);
    if (size < 0) return fail_io(size, "resize", path.text);
    if (held_out) *held_out = (uint64_t)size;
    return EMBTIER_OK;
}
