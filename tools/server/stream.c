/* Reads and writes a client's socket. OpenSSL works directly on the client's buffers, so the limits
 * on their size hold with TLS too. */
#include "stream.h"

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

bool stream_open(struct stream *stream, int socket, struct credentials *credentials)
{
    *stream = (struct stream){.socket = socket, .is_established = !credentials};
    /* Keepalive probes free the connections of clients whose machines have gone. A Unix socket
     * refuses the TCP options, which does no harm. */
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){300}, sizeof(int));
    if (!credentials) return true;
    stream->tls = credentials_new_tls(credentials);
    return stream->tls && SSL_set_fd(stream->tls, socket) == 1;
}

static void send_close_notify(struct stream *stream)
{
    if (stream->tls && SSL_is_init_finished(stream->tls) &&
        !(SSL_get_shutdown(stream->tls) & SSL_SENT_SHUTDOWN))
        SSL_shutdown(stream->tls);
}

void stream_end_output(struct stream *stream)
{
    send_close_notify(stream);
    shutdown(stream->socket, SHUT_WR);
}

void stream_close(struct stream *stream)
{
    send_close_notify(stream);
    SSL_free(stream->tls);
    close(stream->socket);
}

static ssize_t zero_if_transient(ssize_t result)
{
    return result < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : result;
}

/* Returns whether a TLS call that failed only has to wait for the socket. */
static bool read_must_wait(struct stream *stream, int result)
{
    int error = SSL_get_error(stream->tls, result);
    stream->read_needs_room = error == SSL_ERROR_WANT_WRITE;
    return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
}

static ssize_t shake_hands(struct stream *stream)
{
    int result = SSL_do_handshake(stream->tls);
    stream->is_established = result == 1;
    if (stream->is_established || read_must_wait(stream, result)) return 0;
    /* A load balancer's probe connects and sends nothing, and is no failed login. */
    if (BIO_number_read(SSL_get_rbio(stream->tls)) == 0) return -1;
    long verdict = SSL_get_verify_result(stream->tls);
    stream->refusal = verdict == X509_V_OK ? tls_failure() : X509_verify_cert_error_string(verdict);
    return -1;
}

ssize_t stream_read(struct stream *stream, char *space, size_t capacity)
{
    if (!stream->tls) {
        ssize_t bytes = recv(stream->socket, space, capacity, 0);
        stream->input_ended = bytes == 0;
        return zero_if_transient(bytes);
    }
    ERR_clear_error();
    stream->read_needs_room = false;
    if (!stream->is_established) return shake_hands(stream);
    /* Read only whole records. The rest of one would wait inside OpenSSL, where no event on the
     * socket announces it. */
    size_t total = 0;
    for (size_t bytes; capacity - total >= STREAM_RECORD_BYTES; total += bytes) {
        if (SSL_read_ex(stream->tls, space + total, capacity - total, &bytes)) continue;
        stream->input_ended = !read_must_wait(stream, 0);
        break;
    }
    return (ssize_t)total;
}

ssize_t stream_write(struct stream *stream, const char *data, size_t bytes)
{
    if (!stream->tls) return zero_if_transient(send(stream->socket, data, bytes, MSG_NOSIGNAL));
    if (!stream->is_established) return -1;
    ERR_clear_error();
    size_t total = 0;
    for (size_t sent; total < bytes && total < TURN_BYTES; total += sent)
        if (!SSL_write_ex(stream->tls, data + total, bytes - total, &sent))
            return SSL_get_error(stream->tls, 0) == SSL_ERROR_WANT_WRITE ? (ssize_t)total : -1;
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
