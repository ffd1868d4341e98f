/* Continues several prompts at once on one connection, from the program's own poll() loop.
 *
 *     ./event_loop PORT_or_SOCKET "Once upon a time" "def main():" */
#include <poll.h>
#include <stdio.h>

#include <bulkhead.h>

/* Returns the number of requests that have ended. */
static int take_events(struct bulkhead_client *client, bool *has_failed)
{
    int ended = 0;
    const struct bulkhead_event *event = NULL;
    while ((event = bulkhead_next(client, BULKHEAD_ANY, 0))) {
        const char *prompt = event->context;
        if (event->type == BULKHEAD_EVENT_TEXT)
            printf("%s: %s\n", prompt, event->text);
        if (event->type == BULKHEAD_EVENT_ERROR) {
            fprintf(stderr, "%s: %s\n", prompt, event->error->message);
            *has_failed = true;
        }
        ended += event->type == BULKHEAD_EVENT_DONE || event->type == BULKHEAD_EVENT_ERROR;
    }
    return ended;
}

int main(int argc, char **argv)
{
    struct bulkhead_error error;
    struct bulkhead_client *client = bulkhead_connect(argv[1], &error);
    bool has_failed = !client;
    int open = 0;
    for (int at = 2; at < argc && !has_failed; at++) {
        struct bulkhead_request *request = bulkhead_complete(argv[at]);
        bulkhead_set_integer(request, "max_tokens", 20);
        has_failed = !bulkhead_send(client, request, argv[at], &error);
        open += !has_failed;
        bulkhead_request_free(request);
    }
    if (has_failed)
        fprintf(stderr, "%s\n", error.message);

    struct pollfd sources[] = {
        {.fd = bulkhead_descriptor(client), .events = POLLIN}}; /* and yours */
    while (open > 0 && poll(sources, 1, -1) >= 0)
        if (sources[0].revents)
            open -= take_events(client, &has_failed);
    bulkhead_close(client);
    return has_failed;
}
