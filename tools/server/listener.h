/* Accepts connections for the event loop and for the HTTP thread. */
#ifndef EMBTIER_SERVER_LISTENER_H
#define EMBTIER_SERVER_LISTENER_H

#include <event2/listener.h>

/* Returns a listener on a socket that the caller still owns. When descriptors run out, it pauses
 * rather than spins. */
struct evconnlistener *listener_new(struct event_base *base, int socket,
                                    evconnlistener_cb on_accept, void *context);

#endif
