/* CLIENT: a connection's names, and the list of connections. It runs on the loop thread. */
#include "tools/server/session.h"

#include <inttypes.h>

static bool set_label(struct context *context, const char *what, struct word value, char *label,
                      size_t capacity)
{
    for (size_t i = 0; i < value.bytes; i++)
        if (value.text[i] < '!' || value.text[i] > '~')
            return context_fail(
                context, "ERR %s cannot contain spaces, newlines or special characters.", what);
    snprintf(label, capacity, "%.*s", WORD_SHOWN(value));
    return true;
}

bool client_set_name(struct context *context, struct session *session, struct word name)
{
    return set_label(context, "Client names", name, session->name, sizeof session->name);
}

static bool run_setname(struct context *context, const struct request *request)
{
    return client_set_name(context, request->job->session, request_word(request, 2)) &&
           reply_ok(request);
}

static bool run_getname(struct context *context, const struct request *request)
{
    (void)context;
    const struct session *session = request->job->session;
    if (session->name[0])
        resp_text(&request->job->reply, session->name);
    else
        resp_nil(&request->job->reply, session->protocol);
    return true;
}

static bool run_setinfo(struct context *context, const struct request *request)
{
    struct session *session = request->job->session;
    struct word field = request_word(request, 2), value = request_word(request, 3);
    if (word_is(field, "lib-name"))
        return set_label(context, "lib-name", value, session->library_name,
                         sizeof session->library_name) &&
               reply_ok(request);
    if (word_is(field, "lib-ver"))
        return set_label(context, "lib-ver", value, session->library_version,
                         sizeof session->library_version) &&
               reply_ok(request);
    return context_fail(context, "ERR Unrecognized option '%.*s'", WORD_SHOWN(field));
}

static bool run_id(struct context *context, const struct request *request)
{
    (void)context;
    return reply_count(request, request->job->session->id);
}

/* Client libraries expect all of Redis's fields, so those that mean nothing here are constant. */
static void describe(const struct session *session, struct buffer *text)
{
    double now_s = cli_seconds();
    const struct job *multi = session->multi_job;
    bool is_local = session->local.is_unix;
    size_t unsent = buffer_size(&session->output);
    buffer_print(
        text,
        "id=%" PRIu64 " addr=%s laddr=%s fd=%d name=%s age=%ld idle=%ld flags=%s%s db=0 "
        "sub=0 psub=0 ssub=0 multi=%ld qbuf=%zu qbuf-free=%zu argv-mem=0 multi-mem=%zu "
        "rbs=0 rbp=0 obl=%zu oll=0 omem=%zu tot-mem=%zu events=%s cmd=%s user=default "
        "redir=-1 resp=%d lib-name=%s lib-ver=%s\n",
        session->id, session->peer.text, session->local.text, session->socket, session->name,
        (long)(now_s - session->start_s), (long)(now_s - session->last_input_s),
        multi      ? "x"
        : is_local ? ""
                   : "N",
        is_local ? "U" : "", multi ? (long)multi->count : -1, buffer_size(&session->input),
        session->input.capacity - session->input.end, job_bytes(multi), unsent, unsent,
        sizeof *session + session_bytes(session), unsent ? "rw" : "r", session->last_command,
        session->protocol, session->library_name, session->library_version);
}

static bool run_own_info(struct context *context, const struct request *request)
{
    (void)context;
    struct buffer text = {0};
    describe(request->job->session, &text);
    return reply_verbatim(request, &text);
}

static bool is_listed(const int64_t *ids, size_t count, uint64_t id)
{
    for (size_t i = 0; i < count; i++)
        if ((uint64_t)ids[i] == id) return true;
    return false;
}

static bool run_list(struct context *context, const struct request *request)
{
    int64_t ids[MAX_LISTED_NAMES];
    size_t count = request->count, id_count = 0;
    bool wants_all = count == 2;
    if (count == 4 && word_is(request_word(request, 2), "type")) {
        struct word type = request_word(request, 3);
        wants_all = word_is(type, "normal");
        if (!wants_all && !word_is(type, "master") && !word_is(type, "replica") &&
            !word_is(type, "slave") && !word_is(type, "pubsub"))
            return context_fail(context, "ERR Unknown client type '%.*s'", WORD_SHOWN(type));
    } else if (count > 3 && word_is(request_word(request, 2), "id")) {
        if (!context_may_list(context, count - 3)) return false;
        for (; id_count < count - 3; id_count++)
            if (!word_integer(request_word(request, 3 + id_count), &ids[id_count]))
                return context_fail(context, "ERR Invalid client ID");
    } else if (count != 2) {
        return context_fail_syntax(context);
    }
    struct buffer text = {0};
    for (const struct session *session = TAILQ_FIRST(&context->server->sessions); session;
         session = TAILQ_NEXT(session, link))
        if (wants_all || is_listed(ids, id_count, session->id)) describe(session, &text);
    return reply_verbatim(request, &text);
}

bool run_client(struct context *context, const struct request *request)
{
    static const struct subcommand all[] = {{"client|id", 2, run_id},
                                            {"client|getname", 2, run_getname},
                                            {"client|setname", 3, run_setname},
                                            {"client|setinfo", 4, run_setinfo},
                                            {"client|info", 2, run_own_info},
                                            {"client|list", -2, run_list},
                                            {0}};
    const struct subcommand *chosen = subcommand_of(context, request, all);
    if (!chosen) return false;
    request->job->session->last_command = chosen->name;
    return chosen->run(context, request);
}
