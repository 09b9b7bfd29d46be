/* The routes /metrics and /ready, on a port and a thread of their own. The port speaks TLS if the
 * Redis port does, because /metrics takes the same password. */
#include "http.h"
#include "listener.h"
#include "wire.h"

#include <event2/buffer.h>
#include <event2/bufferevent_ssl.h>
#include <event2/http.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_HEADER_BYTES = 8192, TIMEOUT_S = 10, HTTP_UNAUTHORIZED = 401, HTTP_FORBIDDEN = 403 };

struct http {
    struct event_base *base;
    struct evhttp *routes;
    pthread_t thread;
    bool started;
};

static void reply(struct evhttp_request *request, int code, const char *text, size_t bytes)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                      "text/plain; version=0.0.4; charset=utf-8");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), text, bytes);
    evhttp_send_reply(request, code, NULL, NULL);
}

static void reply_line(struct evhttp_request *request, int code, const char *line)
{
    reply(request, code, line, strlen(line));
}

static struct bufferevent *on_tls_connection(struct event_base *base, void *credentials)
{
    SSL *tls = credentials_new_tls(credentials);
    if (!tls) return NULL;
    /* A probe of /ready has no client certificate, so only /metrics insists on one. */
    SSL_set_verify(tls, SSL_get_verify_mode(tls) & SSL_VERIFY_PEER, NULL);
    return bufferevent_openssl_socket_new(base, -1, tls, BUFFEREVENT_SSL_ACCEPTING,
                                          BEV_OPT_CLOSE_ON_FREE);
}

/* If on_tls_connection fails, libevent goes on without TLS, so this checks for that too. */
static bool is_trusted(const struct credentials *credentials, struct bufferevent *connection)
{
    if (!credentials->cert_file) return true;
    const SSL *tls = bufferevent_openssl_get_ssl(connection);
    X509 *certificate = tls ? SSL_get_peer_certificate(tls) : NULL;
    bool trusted = tls && (certificate || !credentials->ca_file);
    X509_free(certificate);
    return trusted;
}

static void on_metrics(struct evhttp_request *request, void *argument)
{
    struct server *server = argument;
    struct bufferevent *connection =
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    static const char scheme[] = "Bearer ";
    const char *header =
        evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization");
    const char *token =
        header && strncasecmp(header, scheme, strlen(scheme)) == 0 ? header + strlen(scheme) : "";
    struct buffer text = {0};
    if (!is_trusted(server->options.credentials, connection)) {
        reply_line(request, HTTP_FORBIDDEN, "present a client certificate\n");
    } else if (!credentials_password_is(server->options.credentials,
                                        (struct word){token, strlen(token)})) {
        if (header)
            server_record_failed_login(server,
                                       socket_address(bufferevent_getfd(connection), true).text,
                                       "wrong password for /metrics");
        evhttp_add_header(evhttp_request_get_output_headers(request), "WWW-Authenticate", "Bearer");
        reply_line(request, HTTP_UNAUTHORIZED, "send the server's password as a bearer token\n");
    } else if (metrics_print(server, &text)) {
        reply(request, HTTP_OK, buffer_front(&text), buffer_size(&text));
    } else {
        reply_line(request, HTTP_INTERNAL, "out of memory\n");
    }
    buffer_free(&text);
}

static void on_ready(struct evhttp_request *request, void *server)
{
    char cause[TASK_ERROR_BYTES], line[TASK_ERROR_BYTES + 1];
    bool ready = server_is_ready(server, cause);
    snprintf(line, sizeof line, "%s\n", ready ? "ready" : cause);
    reply_line(request, ready ? HTTP_OK : HTTP_SERVUNAVAIL, line);
}

static void on_other(struct evhttp_request *request, void *unused)
{
    (void)unused;
    reply_line(request, HTTP_NOTFOUND, "the routes are /metrics and /ready\n");
}

static void *run(void *base)
{
    event_base_loop(base, EVLOOP_NO_EXIT_ON_EMPTY);
    return NULL;
}

static bool add_routes(struct http *http, struct server *server)
{
    evhttp_set_allowed_methods(http->routes, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(http->routes, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(http->routes, 0);
    evhttp_set_timeout(http->routes, TIMEOUT_S);
    evhttp_set_gencb(http->routes, on_other, NULL);
    if (server->options.credentials->cert_file)
        evhttp_set_bevcb(http->routes, on_tls_connection, server->options.credentials);
    struct evconnlistener *listener =
        listener_new(http->base, server->options.metrics_listener, NULL, NULL);
    return listener && evhttp_bind_listener(http->routes, listener) &&
           evhttp_set_cb(http->routes, "/metrics", on_metrics, server) == 0 &&
           evhttp_set_cb(http->routes, "/ready", on_ready, server) == 0;
}

struct http *http_start(struct server *server)
{
    struct http *http = calloc(1, sizeof *http);
    if (!http) return NULL;
    http->base = event_base_new();
    if (http->base) http->routes = evhttp_new(http->base);
    http->started = http->routes && add_routes(http, server) &&
                    pthread_create(&http->thread, NULL, run, http->base) == 0;
    if (http->started) return http;
    http_stop(http);
    return NULL;
}

void http_stop(struct http *http)
{
    if (!http) return;
    if (http->started) {
        event_base_loopexit(http->base, NULL);
        pthread_join(http->thread, NULL);
    }
    if (http->routes) evhttp_free(http->routes);
    if (http->base) event_base_free(http->base);
    free(http);
}
