/* The commands that concern the connection itself. They run on the loop thread. Their replies match
 * Redis's, because client libraries parse them. */
#include "tools/server/session.h"

#include <string.h>

#define REPLY (&request->job->reply)

bool run_ping(struct context *context, const struct request *request)
{
    if (request->count > 2) return context_fail_arity(context, "ping");
    if (request->count == 2) return run_echo(context, request);
    resp_status(REPLY, "PONG");
    return true;
}

bool run_echo(struct context *context, const struct request *request)
{
    (void)context;
    resp_bytes(REPLY, request_word(request, 1).text, request_word(request, 1).bytes);
    return true;
}

bool run_select(struct context *context, const struct request *request)
{
    int64_t database;
    if (!word_integer(request_word(request, 1), &database)) return context_fail_integer(context);
    return database == 0 ? reply_ok(request)
                         : context_fail(context, "ERR DB index is out of range");
}

/* Answers for "save" and "appendonly", which redis-benchmark asks for. */
static bool run_config_get(struct context *context, const struct request *request)
{
    (void)context;
    struct word name = request_word(request, 2);
    const char *value = word_is(name, "save") ? "" : word_is(name, "appendonly") ? "no" : NULL;
    resp_map(REPLY, request->job->protocol, value != NULL);
    if (!value) return true;
    resp_bytes(REPLY, name.text, name.bytes);
    resp_text(REPLY, value);
    return true;
}

bool run_config(struct context *context, const struct request *request)
{
    static const struct subcommand all[] = {{"config|get", 3, run_config_get}, {0}};
    return subcommand_of(context, request, all) && all->run(context, request);
}

static bool log_in(struct context *context, struct session *session, struct word user,
                   struct word password)
{
    bool is_default =
        user.bytes == strlen("default") && memcmp(user.text, "default", user.bytes) == 0;
    if (is_default && credentials_password_is(context->server->options.credentials, password)) {
        session->authenticated = true;
        return true;
    }
    server_record_failed_login(context->server, session->peer.text,
                               is_default ? "wrong password" : "the user is not 'default'");
    return context_fail(context, "WRONGPASS invalid username-password pair or user is disabled.");
}

bool run_auth(struct context *context, const struct request *request)
{
    size_t count = request->count;
    if (count > 3) return context_fail_syntax(context);
    if (count == 2 && !context->server->options.credentials->has_password)
        return context_fail(context,
                            "ERR AUTH <password> called without any password configured for the "
                            "default user. Are you sure your configuration is correct?");
    struct word user = count == 3 ? request_word(request, 1) : (struct word){"default", 7};
    return log_in(context, request->job->session, user, request_word(request, count - 1)) &&
           reply_ok(request);
}

static void reply_hello(struct buffer *reply, const struct session *session)
{
    resp_map(reply, session->protocol, 7);
    resp_text(reply, "server");
    resp_text(reply, "redis");
    resp_text(reply, "version");
    resp_text(reply, REDIS_VERSION);
    resp_text(reply, "proto");
    resp_number(reply, ':', session->protocol);
    resp_text(reply, "id");
    resp_number(reply, ':', (int64_t)session->id);
    resp_text(reply, "mode");
    resp_text(reply, "standalone");
    resp_text(reply, "role");
    resp_text(reply, "master");
    resp_text(reply, "modules");
    resp_number(reply, '*', 0);
}

bool run_hello(struct context *context, const struct request *request)
{
    struct session *session = request->job->session;
    int64_t protocol = session->protocol;
    size_t count = request->count;
    if (count > 1 && !word_integer(request_word(request, 1), &protocol))
        return context_fail(context, "ERR Protocol version is not an integer or out of range");
    if (protocol != 2 && protocol != 3)
        return context_fail(context, "NOPROTO unsupported protocol version");
    for (size_t i = 2; i < count; i += 2) {
        struct word option = request_word(request, i);
        if (word_is(option, "auth") && i + 2 < count) {
            if (!log_in(context, session, request_word(request, i + 1),
                        request_word(request, i + 2)))
                return false;
            i++;
        } else if (!word_is(option, "setname") || i + 1 == count) {
            return context_fail(context, "ERR Syntax error in HELLO option '%.*s'",
                                WORD_SHOWN(option));
        } else if (!client_set_name(context, session, request_word(request, i + 1))) {
            return false;
        }
    }
    if (!session->authenticated)
        return context_fail(context,
                            "NOAUTH HELLO must be called with the client already authenticated, "
                            "otherwise the HELLO AUTH <user> <pass> option can be used to "
                            "authenticate the client and select the RESP protocol version at "
                            "the same time");
    session->protocol = (int)protocol;
    reply_hello(REPLY, session);
    return true;
}

bool run_quit(struct context *context, const struct request *request)
{
    (void)context;
    request->job->session->closing = true;
    return reply_ok(request);
}

bool run_multi(struct context *context, const struct request *request)
{
    struct session *session = request->job->session;
    if (session->multi_job) return context_fail(context, "ERR MULTI calls can not be nested");
    session->multi_job = job_new(session, session->protocol);
    if (!session->multi_job)
        return context_fail(context, "OOM there is no memory for a transaction");
    session->multi_job->transaction = true;
    session->multi_failed = false;
    return reply_ok(request);
}

static void discard_multi(struct session *session)
{
    job_free(session->multi_job);
    session->multi_job = NULL;
}

/* EXEC writes no reply of its own: the session then runs multi_job, whose reply is the array. */
bool run_exec(struct context *context, const struct request *request)
{
    struct session *session = request->job->session;
    if (!session->multi_job) return context_fail(context, "ERR EXEC without MULTI");
    session->exec_pending = !session->multi_failed;
    if (session->exec_pending) return true;
    discard_multi(session);
    return context_fail(context, "EXECABORT Transaction discarded because of previous errors.");
}

bool run_discard(struct context *context, const struct request *request)
{
    if (!request->job->session->multi_job)
        return context_fail(context, "ERR DISCARD without MULTI");
    discard_multi(request->job->session);
    return reply_ok(request);
}
