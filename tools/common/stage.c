/* Builds a result in the scratch directory, on its target's file system, and renames it into place.
 */
#include "cli.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char target[PATH_MAX], staged[PATH_MAX + 8];
static bool target_is_directory; /* If so, it may be a mount point, which rename cannot replace. */

static int is_entry(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

/* Returns -1 with errno set if path is not a directory. */
static int count_entries(const char *path)
{
    DIR *directory = opendir(path);
    if (!directory) return -1;
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(directory));) count += is_entry(entry);
    closedir(directory);
    return count;
}

bool cli_is_absent_or_empty(const char *path)
{
    int count = count_entries(path);
    return count == 0 || (count < 0 && errno == ENOENT);
}

static bool fail(void)
{
    return REFUSE("cannot write '%s': %s", target, strerror(errno));
}

const char *cli_stage(const char *path)
{
    char copy[PATH_MAX];
    struct stat status;
    /* If the target is a symbolic link, keep the link and replace the file that it points to. */
    if (!realpath(path, target)) snprintf(target, sizeof target, "%s", path);
    target_is_directory = stat(target, &status) == 0 && S_ISDIR(status.st_mode);
    errno = *path ? ENAMETOOLONG : ENOENT;
    if ((!*path || strlen(path) >= sizeof target) && !fail()) return NULL;
    char *parent = memcpy(copy, target, sizeof copy);
    if (!target_is_directory) parent = dirname(parent);
    while (strlen(parent) > 1 && access(parent, F_OK) != 0 && errno == ENOENT)
        parent = dirname(parent);
    const char *scratch = cli_scratch_named(parent, "embtier-partial");
    if (!scratch && !fail()) return NULL;
    snprintf(staged, sizeof staged, "%s/new", scratch);
    return staged;
}

static bool sync_path(const char *path)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    bool ok = file >= 0 && fsync(file) == 0;
    if (file >= 0) close(file);
    return ok;
}

static bool move(const char *from, const char *to)
{
    struct stat old;
    if (stat(to, &old) == 0 && S_ISREG(old.st_mode)) chmod(from, old.st_mode & 0777);
    return rename(from, to) == 0;
}

static bool move_entry(const char *name)
{
    char from[2 * PATH_MAX], to[2 * PATH_MAX];
    snprintf(from, sizeof from, "%s/%s", staged, name);
    snprintf(to, sizeof to, "%s/%s", target, name);
    return move(from, to);
}

/* Durably removes one file from the target directory, and copies its mode to the staged file. */
static bool remove_from_target(const char *name)
{
    char path[2 * PATH_MAX];
    struct stat old;
    snprintf(path, sizeof path, "%s/%s", target, name);
    bool is_file = stat(path, &old) == 0 && S_ISREG(old.st_mode);
    if (unlink(path) != 0) return errno == ENOENT;
    snprintf(path, sizeof path, "%s/%s", staged, name);
    if (is_file) chmod(path, old.st_mode & 0777);
    return sync_path(target);
}

static bool move_entries(const char *required)
{
    struct dirent **entries = NULL;
    int count = scandir(staged, &entries, is_entry, alphasort);
    bool ok = count >= 0 && (!required || remove_from_target(required));
    /* Move in reverse order: a store's manifest sorts first, and must arrive last. */
    while (count-- > 0) {
        const char *name = entries[count]->d_name;
        ok = ok && ((required && strcmp(name, required) == 0) || move_entry(name));
        free(entries[count]);
    }
    free(entries);
    return ok && sync_path(target) && (!required || (move_entry(required) && sync_path(target)));
}

/* Creates the parent directory of path, and its ancestors. */
static bool make_parent(const char *path, char parent_out[PATH_MAX])
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    snprintf(parent_out, PATH_MAX, "%s", dirname(copy));
    return access(parent_out, F_OK) == 0 ||
           (strcmp(parent_out, path) != 0 && make_parent(parent_out, copy) &&
            mkdir(parent_out, 0777) == 0 && sync_path(copy));
}

bool cli_publish(bool replaces, const char *required)
{
    char parent[PATH_MAX];
    errno = EEXIST;
    if (!replaces &&
        !(target_is_directory ? count_entries(target) == 1 : cli_is_absent_or_empty(target)))
        return fail();
    if (!sync_path(staged)) return fail();
    cli_scratch_hold(true);
    bool ok = target_is_directory
                  ? move_entries(required)
                  : make_parent(target, parent) && move(staged, target) && sync_path(parent);
    if (!ok) fail();
    cli_scratch_hold(false);
    return ok;
}
