/* EMB.ONCE, which lets a client send a write again after a lost connection.
 *
 * A client holds a ticket, numbers its writes, and has one under way at a time. The server keeps
 * each ticket's last number and reply. Tickets live only in memory, and only the latest are kept.
 * A write with any other ticket does not run, so neither a restart nor many clients can make a
 * write run twice. The write worker runs all of this. */
#include "tools/server/commands.h"

#include <stdlib.h>
#include <string.h>

/* An error fits. Only the FOUND of a large EMB.INSERT makes a longer reply. */
enum { TICKET_COUNT = 16384, MAX_KEPT_BYTES = 1100 };

struct ticket {
    int64_t id, number;
    char *reply; /* NULL if it was not kept. */
    size_t reply_bytes;
};

struct tickets {
    int64_t issued;
    struct ticket each[TICKET_COUNT];
};

void tickets_free(struct tickets *tickets)
{
    for (size_t i = 0; tickets && i < TICKET_COUNT; i++) free(tickets->each[i].reply);
    free(tickets);
}

int64_t ticket_issue(struct context *context)
{
    struct server *server = context->server;
    if (!server->tickets && !(server->tickets = calloc(1, sizeof *server->tickets)))
        return context_fail(context, "OOM there is no memory for tickets");
    int64_t id = server->run_id + server->tickets->issued++;
    struct ticket *ticket = &server->tickets->each[id % TICKET_COUNT];
    free(ticket->reply);
    *ticket = (struct ticket){.id = id};
    return id;
}

/* Runs the write, and keeps its reply. An error is kept too, since a copy of the request that
 * arrives late must not succeed after the client was told of a failure. */
static void run_and_keep(struct context *context, const struct request *write,
                         struct ticket *ticket)
{
    const struct command *command = write->command;
    struct buffer *reply = &write->job->reply;
    size_t start = buffer_size(reply);
    bool ok = context->refusal[0] && !(command->traits & ADDS_NO_ROWS)
                  ? context_fail(context, "%s", context->refusal)
                  : command->run(context, write);
    if (!ok) {
        context->server->counters.errors++;
        resp_error(reply, context->error);
    }
    free(ticket->reply);
    ticket->reply_bytes = buffer_size(reply) - start;
    bool keeps = !reply->failed && ticket->reply_bytes <= MAX_KEPT_BYTES;
    ticket->reply = keeps ? malloc(ticket->reply_bytes) : NULL;
    if (ticket->reply)
        memcpy(ticket->reply, (char *)buffer_front(reply) + start, ticket->reply_bytes);
}

bool run_once(struct context *context, const struct request *request)
{
    int64_t id, number;
    if (!word_integer(request_word(request, 1), &id) || id < 1 ||
        !word_integer(request_word(request, 2), &number) || number < 1)
        return context_fail_integer(context);
    const struct command *command = command_named(request_word(request, 3));
    if (!command || command->lane != LANE_WRITE || strncmp(command->name, "emb.", 4) != 0 ||
        command->run == run_once || command->run == run_join)
        return context_fail(context, "ERR EMB.ONCE takes an EMB command that writes, not '%.*s'",
                            WORD_SHOWN(request_word(request, 3)));
    const struct request write = {request->text, request->spans + 3, request->count - 3, command,
                                  request->job};
    if (!arity_allows(command->arity, write.count))
        return context_fail_arity(context, command->name);

    struct tickets *tickets = context->server->tickets;
    struct ticket *ticket = tickets ? &tickets->each[id % TICKET_COUNT] : NULL;
    if (!ticket || ticket->id != id)
        return context_fail(context, "NOTICKET the ticket has expired, or the server has "
                                     "restarted; get another from EMB.JOIN");
    if (number < ticket->number)
        return context_fail(context, "ERR the ticket has been used for a later write");
    if (number > ticket->number) {
        ticket->number = number;
        run_and_keep(context, &write, ticket);
    } else if (ticket->reply) {
        buffer_add(&request->job->reply, ticket->reply, ticket->reply_bytes);
    } else {
        return context_fail(context, "NOREPLY the write has run, but its reply was lost");
    }
    return true;
}
