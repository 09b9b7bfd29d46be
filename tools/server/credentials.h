/* What a client must present, and what the server presents to it: the password and the TLS
 * certificates. Any thread may call these functions. */
#ifndef EMBTIER_SERVER_CREDENTIALS_H
#define EMBTIER_SERVER_CREDENTIALS_H

#include "resp.h"

#include <openssl/ssl.h>
#include <pthread.h>

enum { MAX_PASSWORD_BYTES = 512 };

struct credentials {
    /* These are set before other threads start. A file that was not given is NULL. */
    const char *password_file, *cert_file, *key_file, *ca_file;
    bool has_password;

    pthread_mutex_t lock; /* Guards the fields below, which a reload replaces. */
    char password[MAX_PASSWORD_BYTES + 1];
    SSL_CTX *tls;
};

/* Reads the files, or EMBTIER_PASSWORD if there is no password file. Returns false after printing
 * the reason. */
bool credentials_open(struct credentials *credentials);
/* Reads the files again, for the logins and connections that follow. If the password or the
 * certificates cannot be read, it prints why and keeps the old ones. */
void credentials_reload(struct credentials *credentials);
void credentials_close(struct credentials *credentials);

/* Every password is right if the server has none. */
bool credentials_password_is(struct credentials *credentials, struct word given);
/* Returns the TLS state for a new connection, or NULL if memory runs out. Needs a cert_file. */
SSL *credentials_new_tls(struct credentials *credentials);

/* Returns the cause of this thread's last OpenSSL failure, and forgets it. */
const char *tls_failure(void);

#endif
