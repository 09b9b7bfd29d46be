/* Reads the password and the TLS certificates, at the start and on each reload. */
#include "credentials.h"

#include "tools/common/cli.h"

#include <ctype.h>
#include <errno.h>
#include <openssl/err.h>
#include <stdlib.h>
#include <string.h>

/* ---- The password ---- */

static bool set_password(struct credentials *credentials, const char *password)
{
    if (strlen(password) > MAX_PASSWORD_BYTES)
        return REFUSE("the password is longer than the limit, %d bytes", MAX_PASSWORD_BYTES);
    pthread_mutex_lock(&credentials->lock);
    memset(credentials->password, 0, sizeof credentials->password);
    memcpy(credentials->password, password, strlen(password) + 1);
    pthread_mutex_unlock(&credentials->lock);
    return true;
}

/* Reads the file's single line, without the whitespace and byte order mark that an editor may
 * add. */
static bool read_password_file(struct credentials *credentials)
{
    const char *path = credentials->password_file;
    char text[8 * MAX_PASSWORD_BYTES + 1] = "";
    FILE *file = fopen(path, "re");
    size_t bytes = file ? fread(text, 1, sizeof text - 1, file) : 0;
    int error = !file || ferror(file) ? errno : 0;
    if (file) fclose(file);
    if (error) return REFUSE("cannot read the password file '%s': %s", path, strerror(error));
    if (strlen(text) != bytes)
        return REFUSE("the password file '%s' is not plain text; save it as UTF-8", path);
    char *start = text + (strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0), *end = text + bytes;
    while (isspace((unsigned char)*start)) start++;
    while (end > start && isspace((unsigned char)end[-1])) *--end = '\0';
    if (!*start || strpbrk(start, "\r\n"))
        return REFUSE("the password file '%s' %s; it must hold the password alone", path,
                      *start ? "has several lines" : "is empty");
    return set_password(credentials, start);
}

/* Compares in constant time, so that timing does not reveal where the first difference is. */
bool credentials_password_is(struct credentials *credentials, struct word given)
{
    if (!credentials->has_password) return true;
    if (given.bytes > MAX_PASSWORD_BYTES) return false;
    char tried[MAX_PASSWORD_BYTES] = "";
    memcpy(tried, given.text, given.bytes);
    pthread_mutex_lock(&credentials->lock);
    bool is_right = CRYPTO_memcmp(tried, credentials->password, sizeof tried) == 0 &&
                    strlen(credentials->password) == given.bytes;
    pthread_mutex_unlock(&credentials->lock);
    return is_right;
}

/* ---- Certificates ---- */

const char *tls_failure(void)
{
    unsigned long error = ERR_get_error();
    ERR_clear_error();
    const char *reason = ERR_GET_LIB(error) == ERR_LIB_SYS ? strerror(ERR_GET_REASON(error))
                                                           : ERR_reason_error_string(error);
    return reason ? reason : "the connection broke";
}

/* OpenSSL would otherwise ask for a key's passphrase on the terminal, even during a reload. */
static int refuse_passphrase(char *passphrase, int bytes, int writing, void *unused)
{
    (void)bytes, (void)writing, (void)unused;
    *passphrase = '\0';
    return -1;
}

static bool load_files(const struct credentials *credentials, SSL_CTX *tls)
{
    const char *cert = credentials->cert_file, *key = credentials->key_file;
    const char *ca = credentials->ca_file;
    if (SSL_CTX_use_certificate_chain_file(tls, cert) != 1)
        return REFUSE("cannot use the certificate '%s': %s; it must be a PEM file", cert,
                      tls_failure());
    if (SSL_CTX_use_PrivateKey_file(tls, key, SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(tls) != 1)
        return REFUSE("cannot use the key '%s': %s; it must be the key of '%s', in a PEM file "
                      "with no passphrase",
                      key, tls_failure(), cert);
    if (!ca) return true;
    if (SSL_CTX_load_verify_locations(tls, ca, NULL) != 1)
        return REFUSE("cannot use the CA certificates '%s': %s; it must be a PEM file", ca,
                      tls_failure());
    SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    return true;
}

static bool read_certificates(struct credentials *credentials)
{
    ERR_clear_error();
    SSL_CTX *tls = SSL_CTX_new(TLS_server_method());
    if (!tls) return REFUSE("cannot set up TLS: %s", tls_failure());
    if (SSL_CTX_get_min_proto_version(tls) < TLS1_2_VERSION)
        SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION);
    SSL_CTX_set_default_passwd_cb(tls, refuse_passphrase);
    /* Without renegotiation, a write never has to wait for input. Without resumption, every
     * connection is checked against the current certificates. */
    SSL_CTX_set_options(tls, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
    SSL_CTX_set_session_cache_mode(tls, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(tls, 0);
    /* A client's output may grow and move between two attempts to send it. */
    SSL_CTX_set_mode(tls, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                              SSL_MODE_RELEASE_BUFFERS);
    if (!load_files(credentials, tls)) {
        SSL_CTX_free(tls);
        return false;
    }
    pthread_mutex_lock(&credentials->lock);
    SSL_CTX_free(credentials->tls); /* Each open connection holds a reference of its own. */
    credentials->tls = tls;
    pthread_mutex_unlock(&credentials->lock);
    return true;
}

SSL *credentials_new_tls(struct credentials *credentials)
{
    pthread_mutex_lock(&credentials->lock);
    SSL *tls = SSL_new(credentials->tls);
    pthread_mutex_unlock(&credentials->lock);
    if (tls) SSL_set_accept_state(tls);
    return tls;
}

/* ---- Both ---- */

bool credentials_open(struct credentials *credentials)
{
    const char *variable = getenv("EMBTIER_PASSWORD");
    pthread_mutex_init(&credentials->lock, NULL);
    credentials->has_password = credentials->password_file || (variable && *variable);
    return (credentials->password_file ? read_password_file(credentials)
                                       : set_password(credentials, variable ? variable : "")) &&
           (!credentials->cert_file || read_certificates(credentials));
}

void credentials_reload(struct credentials *credentials)
{
    if (credentials->password_file)
        cli_note(read_password_file(credentials) ? "reloaded the password"
                                                 : "the old password stays in use");
    if (credentials->cert_file)
        cli_note(read_certificates(credentials) ? "reloaded the certificates"
                                                : "the old certificates stay in use");
}

void credentials_close(struct credentials *credentials)
{
    SSL_CTX_free(credentials->tls);
}
