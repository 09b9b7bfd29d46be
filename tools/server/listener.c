/* Accepts connections, and pauses briefly whenever accept fails. */
#include "listener.h"

static void resume(int socket, short what, void *listener)
{
    (void)socket, (void)what;
    evconnlistener_enable(listener);
}

static void pause_accepting(struct evconnlistener *listener, void *context)
{
    (void)context;
    if (event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume, listener,
                        &(struct timeval){0, 100000}) == 0)
        evconnlistener_disable(listener);
}

struct evconnlistener *listener_new(struct event_base *base, int socket,
                                    evconnlistener_cb on_accept, void *context)
{
    struct evconnlistener *listener =
        evconnlistener_new(base, on_accept, context, LEV_OPT_CLOSE_ON_EXEC, 0, socket);
    if (listener) evconnlistener_set_error_cb(listener, pause_accepting);
    return listener;
}
