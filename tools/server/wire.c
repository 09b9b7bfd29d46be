/* Reads and writes a client's socket. OpenSSL works directly on the client's buffers, so the limits
 * on their size hold with TLS too. */
#include "wire.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* One turn encrypts at most about this much, so that a large reply does not hold up other
 * clients. */
enum { TURN_BYTES = 1 << 20 };

bool wire_open(struct wire *wire, int socket, struct credentials *credentials)
{
    *wire = (struct wire){.socket = socket, .is_established = !credentials};
    /* Keepalive probes free the connections of clients whose machines have gone. A Unix socket
     * refuses the TCP options, which does no harm. */
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){300}, sizeof(int));
    if (!credentials) return true;
    wire->tls = credentials_new_tls(credentials);
    return wire->tls && SSL_set_fd(wire->tls, socket) == 1;
}

static void send_close_notify(struct wire *wire)
{
    if (wire->tls && SSL_is_init_finished(wire->tls) &&
        !(SSL_get_shutdown(wire->tls) & SSL_SENT_SHUTDOWN))
        SSL_shutdown(wire->tls);
}

void wire_end_output(struct wire *wire)
{
    send_close_notify(wire);
    shutdown(wire->socket, SHUT_WR);
}

void wire_close(struct wire *wire)
{
    send_close_notify(wire);
    SSL_free(wire->tls);
    close(wire->socket);
}

static ssize_t zero_if_transient(ssize_t result)
{
    return result < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : result;
}

/* Returns whether a TLS call that failed only has to wait for the socket. */
static bool read_must_wait(struct wire *wire, int result)
{
    int error = SSL_get_error(wire->tls, result);
    wire->read_needs_room = error == SSL_ERROR_WANT_WRITE;
    return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
}

static ssize_t shake_hands(struct wire *wire)
{
    int result = SSL_do_handshake(wire->tls);
    wire->is_established = result == 1;
    if (wire->is_established || read_must_wait(wire, result)) return 0;
    /* A load balancer's probe connects and sends nothing, and is no failed login. */
    if (BIO_number_read(SSL_get_rbio(wire->tls)) == 0) return -1;
    long verdict = SSL_get_verify_result(wire->tls);
    wire->refusal = verdict == X509_V_OK ? tls_failure() : X509_verify_cert_error_string(verdict);
    return -1;
}

ssize_t wire_read(struct wire *wire, char *space, size_t capacity)
{
    if (!wire->tls) {
        ssize_t bytes = recv(wire->socket, space, capacity, 0);
        wire->input_ended = bytes == 0;
        return zero_if_transient(bytes);
    }
    ERR_clear_error();
    wire->read_needs_room = false;
    if (!wire->is_established) return shake_hands(wire);
    /* Read only whole records. The rest of one would wait inside OpenSSL, where no event on the
     * socket announces it. */
    size_t total = 0;
    for (size_t bytes; capacity - total >= WIRE_RECORD_BYTES; total += bytes) {
        if (SSL_read_ex(wire->tls, space + total, capacity - total, &bytes)) continue;
        wire->input_ended = !read_must_wait(wire, 0);
        break;
    }
    return (ssize_t)total;
}

ssize_t wire_write(struct wire *wire, const char *data, size_t bytes)
{
    if (!wire->tls) return zero_if_transient(send(wire->socket, data, bytes, MSG_NOSIGNAL));
    if (!wire->is_established) return -1;
    ERR_clear_error();
    size_t total = 0;
    for (size_t sent; total < bytes && total < TURN_BYTES; total += sent)
        if (!SSL_write_ex(wire->tls, data + total, bytes - total, &sent))
            return SSL_get_error(wire->tls, 0) == SSL_ERROR_WANT_WRITE ? (ssize_t)total : -1;
    return (ssize_t)total;
}

struct address socket_address(int socket, bool of_peer)
{
    struct address address = {.text = "?:0"};
    union {
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_storage room;
    } name = {.room = {0}};
    socklen_t bytes = sizeof name;
    if (getsockname(socket, &name.any, &bytes) != 0) return address;
    /* The other end of a Unix socket has no name. */
    address.is_unix = name.any.sa_family == AF_UNIX;
    if (address.is_unix) {
        snprintf(address.text, sizeof address.text, "%.108s:0", name.local.sun_path);
        return address;
    }
    char host[64], port[8];
    if ((!of_peer || getpeername(socket, &name.any, &bytes) == 0) &&
        getnameinfo(&name.any, bytes, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) == 0)
        snprintf(address.text, sizeof address.text,
                 name.any.sa_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    return address;
}
