/* Streams the answer to a question.
 *
 *     cc chat.c -o chat $(pkg-config --cflags --libs bulkhead-client)
 *     ./chat "Why is the sky blue?" [PORT or SOCKET] */
#include <stdio.h>

#include <bulkhead.h>

int main(int argc, char **argv)
{
    struct bulkhead_error error = {BULKHEAD_OK};
    struct bulkhead_client *client = bulkhead_connect(argc > 2 ? argv[2] : NULL, &error);

    struct bulkhead_request *request = bulkhead_chat(argc > 1 ? argv[1] : "Hello!");
    bulkhead_set_integer(request, "max_tokens", 200);
    uint64_t id = client ? bulkhead_send(client, request, NULL, &error) : 0;
    bulkhead_request_free(request);

    const struct bulkhead_event *event = NULL;
    while (id && (event = bulkhead_next(client, id, BULKHEAD_FOREVER))) {
        if (event->type == BULKHEAD_EVENT_TEXT)
            fwrite(event->text, 1, event->text_size, stdout);
        else if (event->type == BULKHEAD_EVENT_DONE)
            putchar('\n');
        else if (event->type == BULKHEAD_EVENT_ERROR)
            error = *event->error;
        fflush(stdout);
    }
    bulkhead_close(client);
    if (error.code)
        fprintf(stderr, "%s\n", error.message);
    return error.code != BULKHEAD_OK;
}
