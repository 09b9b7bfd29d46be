/* Makes and removes the socket of --unixsocket. */
#include "unix_socket.h"

#include "tools/common/cli.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int new_socket(void)
{
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool remove_if_stale(const struct sockaddr_un *address)
{
    const char *path = address->sun_path;
    struct stat file;
    if (lstat(path, &file) != 0) return true;
    if (!S_ISSOCK(file.st_mode))
        return REFUSE("'%s' exists and is not a socket; choose another --unixsocket", path);
    int probe = new_socket();
    int error = probe >= 0 && connect(probe, (const struct sockaddr *)address, sizeof *address) == 0
                    ? 0
                    : errno;
    if (probe >= 0) close(probe);
    /* EAGAIN means that the listener's backlog is full. */
    if (error == 0 || error == EAGAIN)
        return REFUSE("another server listens on '%s'; stop it, or choose another --unixsocket",
                      path);
    if (error == ECONNREFUSED) error = unlink(path) == 0 ? 0 : errno;
    return error == 0 || REFUSE("cannot replace the socket '%s': %s", path, strerror(error));
}

bool unix_socket_open(struct unix_socket *local, const char *path, mode_t mode)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!*path || strlen(path) >= sizeof address.sun_path)
        return REFUSE("the path of --unixsocket has %zu bytes, but must have 1 to %zu",
                      strlen(path), sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, strlen(path) + 1);
    if (!remove_if_stale(&address)) return false;
    local->listener = new_socket();
    if (local->listener >= 0 &&
        bind(local->listener, (struct sockaddr *)&address, sizeof address) == 0 &&
        lstat(path, &local->file) == 0)
        local->path = path;
    /* No client can connect before the call of listen, so none gets in under the umask's mode. */
    return (local->path && chmod(path, mode) == 0 && listen(local->listener, SOMAXCONN) == 0) ||
           REFUSE("cannot listen on '%s': %s", path, strerror(errno));
}

void unix_socket_close(const struct unix_socket *local)
{
    struct stat now;
    if (local->path && lstat(local->path, &now) == 0 && now.st_dev == local->file.st_dev &&
        now.st_ino == local->file.st_ino)
        unlink(local->path);
    if (local->listener >= 0) close(local->listener);
}
