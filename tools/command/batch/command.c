/* `bulkhead batch`: reads its flags, opens its files and its server, and says how it went. */
#include <unistd.h>

#include "base/log.h"
#include "tools/command/batch/batch.h"
#include "tools/command/command.h"
#include "tools/command/outcome.h"

enum {
    USUAL_MOST_LINE_BYTES = 64 << 20
};

static const struct bh_flag flags[] = {
    {"-o --output", "FILE", BH_FLAG_TEXT, .target = "output", .initial = "-",
     .help = "Where the records go. The lines that this file has answers to are not sent again. "
             "`-` is stdout."},
    {"--overwrite", .target = "overwrite", .help = "Empties that file first."},
    {"--retry-errors", .target = "retry",
     .help = "Also sends the lines that failed before, and replaces their records."},
    {"--url", "ROUTE", BH_FLAG_TEXT, .target = "url",
     .help = "The route of the lines that name none. Without it, their fields decide."},
    {"--priority", "N", BH_INTEGER(INT32_MIN, INT32_MAX), .target = "priority", .initial = "-10",
     .help = "Of the lines that have none. Other clients have 0, and higher goes first."},
    {"--concurrency", "N", BH_INTEGER(0, BH_BATCH_MOST_OPEN), .target = "concurrency",
     .initial = "0", .help = "The most lines that are open at once. 0 keeps every worker busy."},
    {"--progress", "SECONDS", BH_NUMBER(0, 1e9), .target = "progress",
     .help = "How often to report on stderr; 0 for never. Without it, all the time on a terminal "
             "and otherwise every 10 s."},
    BH_SERVER_KEY_FLAG,
};

const struct bh_syntax bh_batch_syntax = {
    "batch",
    "[IN.jsonl] [-o OUT.jsonl] [FLAG]...",
    "Answers a file of requests, or what is piped in: OpenAI's batch lines, or bare request "
    "bodies. It asks the server on --port, --socket or --tcp at low priority; with -m or -hf alone "
    "it starts a pool of its own. If it is stopped, the same command goes on where it was.",
    {"Flags", flags, BH_COUNT(flags)},
    .serves = true,
    .takes_words = true,
};

static volatile sig_atomic_t interrupted;

static void note_signal(int number)
{
    interrupted = number;
}

/* Dying of these would lose nothing either, but would not say so. A second one kills. */
static void catch_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM};
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESETHAND};
    for (size_t at = 0; at < BH_COUNT(numbers); at++) {
        struct sigaction before;
        if (sigaction(numbers[at], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(numbers[at], &action, NULL);
    }
    signal(SIGXFSZ, SIG_IGN);
}

static bool open_input(struct bh_cutter *cutter, const struct bh_arguments *arguments,
                       struct bh_error *error)
{
    const char *path = json_string_value(json_array_get(arguments->words, 0));
    if (json_array_size(arguments->words) > 1)
        return bh_fail(error, BH_ERROR_INVALID,
                       "give one input, and name the output with -o; `cat` can join several");
    if (!path && isatty(STDIN_FILENO))
        return bh_fail(error, BH_ERROR_INVALID, "give a file of requests, or pipe them in");
    json_t *most = bh_arguments_given(arguments, "broker.max_request_bytes");
    cutter->most_bytes = most ? (size_t)json_integer_value(most) : USUAL_MOST_LINE_BYTES;
    cutter->layout = BH_LAYOUT_JSON;
    return bh_input_open(&cutter->input, path ? path : "-", error);
}

/* The output is tried before a model is loaded, but emptied only when nothing else can fail. */
static bool open_job(struct bh_batch_job *job, struct bh_arguments *arguments,
                     struct bh_error *error)
{
    const char *url = bh_arguments_text(arguments, "url");
    job->route = url ? bh_line_route(url, error) : NULL;
    job->priority = (int32_t)bh_member_integer(arguments->own, "priority");
    job->concurrency = (size_t)bh_member_integer(arguments->own, "concurrency");
    job->retries_errors = bh_arguments_on(arguments, "retry");
    if ((url && !job->route) || !open_input(&job->cutter, arguments, error))
        return false;
    bool overwrites = bh_arguments_on(arguments, "overwrite");
    return bh_ledger_open(&job->ledger, bh_arguments_text(arguments, "output"),
                          job->cutter.input.descriptor, error) &&
           (overwrites || bh_ledger_load(&job->ledger, error)) &&
           bh_target_open(&job->target, arguments, BH_TARGET_ANY_MODEL | BH_TARGET_OWN_POOL,
                          error) &&
           (!overwrites || bh_ledger_empty(&job->ledger, error));
}

static int run_job(struct bh_batch_job *job, const struct bh_arguments *arguments)
{
    const json_t *interval = bh_arguments_given(arguments, "progress");
    /* Records on the terminal would run into the line that is drawn there. */
    double usual = isatty(job->ledger.descriptor) ? 0 : -1;
    bh_batch_progress_start(&job->progress,
                            json_is_number(interval) ? json_number_value(interval) : usual);
    catch_signals();
    struct bh_error error;
    bool good = bh_batch_job_run(job, &error);
    bh_batch_progress_summarize(&job->progress);
    int status = !good                  ? bh_outcome_of(&error)
                 : interrupted          ? BH_OUTCOME_SIGNAL + interrupted
                 : job->progress.failed ? BH_OUTCOME_PARTIAL
                                        : BH_OUTCOME_DONE;
    if (status == BH_OUTCOME_PARTIAL)
        bh_log(BH_LOG_WARNING, "the records of the lines that failed have an `error`, in %s",
               job->ledger.name);
    else if (status != BH_OUTCOME_DONE && job->ledger.is_file)
        bh_log(BH_LOG_WARNING, "the batch is not complete; run it again%s to go on",
               bh_arguments_on(arguments, "overwrite") ? " without --overwrite" : "");
    return status;
}

int bh_command_batch(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    struct bh_batch_job job = {.interrupted = &interrupted};
    bool good = bh_arguments_parse(&arguments, &bh_batch_syntax, argc, argv, &error) &&
                open_job(&job, &arguments, &error);
    int status = good ? run_job(&job, &arguments) : bh_outcome_of(&error);
    bh_target_close(&job.target);
    bh_ledger_close(&job.ledger);
    bh_cutter_release(&job.cutter);
    bh_arguments_release(&arguments);
    return status;
}
