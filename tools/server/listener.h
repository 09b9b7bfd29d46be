/* Accepting connections, for the loop and for the HTTP routes. */
#ifndef EMBTIER_SERVER_LISTENER_H
#define EMBTIER_SERVER_LISTENER_H

#include <event2/listener.h>

/* A listener over a socket that it does not own. While descriptors run out, it rests rather than
 * spins. */
struct evconnlistener *listener_new(struct event_base *base, int socket,
                                    evconnlistener_cb on_accept, void *context);

#endif
