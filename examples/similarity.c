/* Says how alike two texts are. The server needs a model that embeds.
 *
 *     ./similarity "a cat" "a kitten" [PORT or SOCKET] */
#include <stdio.h>

#include <bulkhead.h>

int main(int argc, char **argv)
{
    if (argc < 3) {
        fputs("Usage: similarity TEXT TEXT [PORT or SOCKET]\n", stderr);
        return 2;
    }
    struct bulkhead_error error;
    struct bulkhead_client *client = bulkhead_connect(argv[3], &error);
    struct bulkhead_request *request = bulkhead_embed((const char *[]){argv[1], argv[2]}, 2);
    struct bulkhead_value *reply = client ? bulkhead_call(client, request, &error) : NULL;
    bulkhead_request_free(request);
    bulkhead_close(client);
    if (!reply) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    /* Vectors are normalized, so their product is the cosine. */
    size_t width = 0;
    const float *first = bulkhead_floats(bulkhead_get(reply, "items[0].vector"), &width);
    const float *second = bulkhead_floats(bulkhead_get(reply, "items[1].vector"), NULL);
    double cosine = 0;
    for (size_t at = 0; at < width; at++)
        cosine += first[at] * second[at];
    printf("%.4f\n", cosine);
    bulkhead_value_free(reply);
    return 0;
}
