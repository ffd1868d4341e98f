/* `bulkhead status`: prints a broker's status as two tables, or as it came. */
#include <stdio.h>

#include "base/check.h"
#include "base/log.h"
#include "tools/command/command.h"
#include "tools/command/connection.h"

static const struct bh_flag flags[] = {
    BH_CONNECTION_FLAGS,
    {"--json", .target = "json", .help = "Prints all that the broker reports, as JSON."},
};

const struct bh_syntax bh_status_syntax = {
    "status",
    "[FLAG]...",
    "Shows a running server's models, workers, queues, cache use and restarts.",
    {"Flags", flags, BH_COUNT(flags)},
};

static const char *text_of(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "-";
}

static long long count_of(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

/* Prints lines whose cells are separated by tabs, in columns. */
static void print_columns(const struct bh_buffer *table)
{
    int widths[16] = {0};
    for (int pass = 0; pass < 2; pass++) {
        size_t column = 0;
        for (const char *cell = table->data; *cell; cell += strcspn(cell, "\t\n") + 1) {
            int size = (int)strcspn(cell, "\t\n");
            bool is_last = cell[size] == '\n';
            widths[column] = BH_MAX(widths[column], size);
            if (pass == 1)
                printf("%-*.*s%s", is_last ? 0 : widths[column], size, cell, is_last ? "\n" : "  ");
            column = is_last ? 0 : BH_MIN(column + 1, BH_COUNT(widths) - 1);
        }
    }
}

static void add_model(struct bh_buffer *table, const json_t *model)
{
    bh_buffer_format(table, "%s\t%s\t%lld\t%s\n", text_of(model, "name"), text_of(model, "state"),
                     count_of(model, "waiting"), text_of(model, "path"));
}

static void add_worker(struct bh_buffer *table, const json_t *worker)
{
    const json_t *metrics = json_object_get(worker, "metrics");
    if (count_of(worker, "pid"))
        bh_buffer_format(table, "%lld", count_of(worker, "pid"));
    else
        bh_buffer_append_byte(table, '-');
    bh_buffer_format(table, "\t%s\t%s\t%s\t%lld\t%lld\t%s\t%lld+%lld/%lld\t%lld\n",
                     text_of(worker, "model"), text_of(worker, "device"), text_of(worker, "state"),
                     count_of(metrics, "running"), count_of(metrics, "waiting"),
                     bh_size_text((size_t)count_of(metrics, "cache_bytes")).text,
                     count_of(metrics, "pages_in_use"), count_of(metrics, "pages_cached"),
                     count_of(metrics, "pages_total"), count_of(worker, "restarts"));
}

static void print_table(const json_t *rows, const char *heading,
                        void (*add_row)(struct bh_buffer *table, const json_t *row))
{
    struct bh_buffer table = {0};
    bh_buffer_format(&table, "\n%s\n", heading);
    for (size_t at = 0; at < json_array_size(rows); at++)
        add_row(&table, json_array_get(rows, at));
    if (json_array_size(rows))
        print_columns(&table);
    bh_buffer_release(&table);
}

/* The sentences that would not fit a column. */
static void print_troubles(const json_t *status)
{
    struct bh_buffer text = {0};
    const json_t *models = json_object_get(status, "models");
    for (size_t at = 0; at < json_array_size(models); at++) {
        const json_t *model = json_array_get(models, at);
        if (json_is_string(json_object_get(model, "error")))
            bh_buffer_format(&text, "%s: %s\n", text_of(model, "name"), text_of(model, "error"));
    }
    const json_t *workers = json_object_get(status, "workers");
    for (size_t at = 0; at < json_array_size(workers); at++) {
        const json_t *worker = json_array_get(workers, at);
        if (json_is_string(json_object_get(worker, "last_exit")))
            bh_buffer_format(&text, "last exit of a worker of %s: %s\n", text_of(worker, "model"),
                             text_of(worker, "last_exit"));
    }
    const json_t *gateway = json_object_get(status, "gateway");
    if (json_is_string(json_object_get(gateway, "last_exit")))
        bh_buffer_format(&text, "last exit of the gateway (restarts: %lld): %s\n",
                         count_of(gateway, "restarts"), text_of(gateway, "last_exit"));
    if (text.size)
        printf("\n%s", text.data);
    bh_buffer_release(&text);
}

static void print_status(const json_t *status)
{
    const char *health = json_is_true(json_object_get(status, "draining"))  ? "draining"
                         : json_is_true(json_object_get(status, "healthy")) ? "healthy"
                                                                            : "not ready";
    printf("bulkhead %s: %s, pid %lld, ", text_of(status, "version"), health,
           count_of(status, "pid"));
    if (count_of(status, "port") > 0)
        printf("port %lld, ", count_of(status, "port"));
    printf("socket %s\n", text_of(status, "socket"));
    print_table(json_object_get(status, "models"), "MODEL\tSTATE\tWAITING\tPATH", add_model);
    print_table(
        json_object_get(status, "workers"),
        "WORKER\tMODEL\tDEVICE\tSTATE\tRUNNING\tWAITING\tCACHE\tPAGES USED+KEPT/ALL\tRESTARTS",
        add_worker);
    print_troubles(status);
}

int bh_command_status(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    struct bh_connection connection = {0};
    bool connected = bh_arguments_parse(&arguments, &bh_status_syntax, argc, argv, &error) &&
                     bh_connection_open(&connection, &arguments, &error);
    json_t *status = connected ? bh_connection_status(&connection, &error) : NULL;
    int result = status ? EXIT_SUCCESS : bh_command_fail(&error);
    if (status && json_is_true(bh_arguments_given(&arguments, "json"))) {
        json_dumpf(status, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
        putchar('\n');
    } else if (status) {
        print_status(status);
    }
    json_decref(status);
    bh_connection_close(&connection);
    bh_arguments_release(&arguments);
    return result;
}
