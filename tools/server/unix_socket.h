/* The listening socket of --unixsocket, and its file. */
#ifndef EMBTIER_SERVER_UNIX_SOCKET_H
#define EMBTIER_SERVER_UNIX_SOCKET_H

#include <stdbool.h>
#include <sys/stat.h>

struct unix_socket {
    int listener;     /* -1 until it is open. */
    const char *path; /* NULL until the file is made. */
    struct stat file;
};

/* Listens at path. It replaces a socket that nothing listens on, as a killed server leaves, and no
 * other file. Returns false after printing the reason. Close the socket even then. */
bool unix_socket_open(struct unix_socket *local, const char *path, mode_t mode);
/* Also removes the file, unless another has taken its place. */
void unix_socket_close(const struct unix_socket *local);

#endif
