/* TensorFlow's servers listen on every interface, and have no password. Preloaded into them, this
 * turns a bind to every address into one to the loopback address. */
#include <arpa/inet.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int descriptor, const struct sockaddr *address, socklen_t size)
{
    struct sockaddr_in four;
    struct sockaddr_in6 six;
    if (address->sa_family == AF_INET && size >= sizeof four) {
        memcpy(&four, address, sizeof four);
        if (four.sin_addr.s_addr == INADDR_ANY) four.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return (int)syscall(SYS_bind, descriptor, &four, sizeof four);
    }
    if (address->sa_family == AF_INET6 && size >= sizeof six) {
        memcpy(&six, address, sizeof six);
        if (IN6_IS_ADDR_UNSPECIFIED(&six.sin6_addr))
            inet_pton(AF_INET6, "::ffff:127.0.0.1", &six.sin6_addr);
        return (int)syscall(SYS_bind, descriptor, &six, sizeof six);
    }
    return (int)syscall(SYS_bind, descriptor, address, size);
}
