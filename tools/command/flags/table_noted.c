/* The flags of llama-server, old and new, and of llama-box that have nothing to change here.
 * Leaving one out alters no reply. */
#include <stdint.h>

#include "base/check.h"
#include "tools/command/flags/convert.h"
#include "tools/command/flags/tables.h"

#define NOTE(text) .effect = BH_FLAG_NOTED, .help = (text)
#define COUNT "N", BH_INTEGER(-1, INT32_MAX)
#define FRACTION "X", BH_NUMBER(-1, 1e9)

#define SAME_ON_GPU NOTE("A GPU back end chooses its own buffers and kernels.")
#define ONE_POOL NOTE("Prompts and replies share one pool of threads, which -t and -C govern.")
#define SELF_TUNED NOTE("Threads spin briefly, then sleep, and the kernel places them.")
#define PAGED NOTE("All requests share one paged cache, which finds any prefix by itself.")
#define MAPPED NOTE("A model's files are always mapped; see --no-repack and --mlock.")
#define PLAIN_LOG NOTE("The log's form is chosen with --log-format.")
#define DRAFT_POOL NOTE("The draft model computes on the model's threads.")
#define ONE_LOOKUP NOTE("Lookup takes the longest match in the request's text; see --draft-max.")

static const struct bh_flag noted[] = {
    {"--no-host", .variables = "LLAMA_ARG_NO_HOST", SAME_ON_GPU},
    {"-bs --backend-sampling", .variables = "LLAMA_ARG_BACKEND_SAMPLING", SAME_ON_GPU},
    {"-nommq --no-mul-mat-q -lvram --low-vram", SAME_ON_GPU},
    {"-fitc --fit-ctx", COUNT, .variables = "LLAMA_ARG_FIT_CTX",
     NOTE("The context that has to fit beside the weights is set with -c.")},

    {"-fa --flash-attn", .kind = BH_FLAG_TRISTATE, .variables = "LLAMA_ARG_FLASH_ATTN",
     NOTE("Attention is always computed in tiles.")},
    {"-cb --cont-batching", .negations = "-nocb --no-cont-batching",
     .variables = "LLAMA_ARG_CONT_BATCHING", NOTE("Requests are always batched continuously.")},
    {"--jinja", .negations = "--no-jinja", .variables = "LLAMA_ARG_JINJA",
     NOTE("Chat templates are always read as Jinja.")},
    {"--perf", .negations = "--no-perf", .variables = "LLAMA_ARG_PERF",
     NOTE("Replies always carry their timings.")},

    {"-tb --threads-batch", COUNT, ONE_POOL},
    {"-Cb --cpu-mask-batch", "HEX", BH_FLAG_TEXT, ONE_POOL},
    {"-Crb --cpu-range-batch", "FIRST-LAST", BH_FLAG_TEXT, ONE_POOL},
    {"--poll --poll-batch", COUNT, SELF_TUNED},
    {"--cpu-strict --cpu-strict-batch", COUNT, SELF_TUNED},
    {"--prio --prio-batch", COUNT, NOTE("The server keeps the priority that it starts with.")},
    {"--numa", "distribute|isolate|numactl", BH_FLAG_CHOICE, .variables = "LLAMA_ARG_NUMA",
     NOTE("--workers N gives each worker a NUMA node; otherwise, steer the server with numactl.")},
    {"--threads-http", COUNT, .variables = "LLAMA_ARG_THREADS_HTTP",
     NOTE("One event loop serves all connections.")},

    {"-kvu --kv-unified", .negations = "-no-kvu --no-kv-unified",
     .variables = "LLAMA_ARG_KV_UNIFIED", PAGED},
    {"--swa-full", .variables = "LLAMA_ARG_SWA_FULL", PAGED},
    {"-dt --defrag-thold", FRACTION, .variables = "LLAMA_ARG_DEFRAG_THOLD", PAGED},
    {"--cache-reuse", COUNT, .variables = "LLAMA_ARG_CACHE_REUSE", PAGED},
    {"-sps --slot-prompt-similarity", FRACTION, PAGED},
    {"--cache-idle-slots --clear-idle", .negations = "--no-cache-idle-slots --no-clear-idle",
     .variables = "LLAMA_ARG_CACHE_IDLE_SLOTS", PAGED},
    {"-ctxcp --ctx-checkpoints --swa-checkpoints", COUNT, .variables = "LLAMA_ARG_CTX_CHECKPOINTS",
     PAGED},
    {"-cpent --checkpoint-every-n-tokens", COUNT, .variables = "LLAMA_ARG_CHECKPOINT_EVERY_NT",
     PAGED},

    {"--mmap", .negations = "--no-mmap", .variables = "LLAMA_ARG_MMAP", MAPPED},
    {"-dio --direct-io", .negations = "-ndio --no-direct-io", .variables = "LLAMA_ARG_DIO", MAPPED},

    {"--log-colors", .kind = BH_FLAG_TRISTATE, .variables = "LLAMA_LOG_COLORS LLAMA_ARG_LOG_COLORS",
     PLAIN_LOG},
    {"--log-prefix", .negations = "--no-log-prefix",
     .variables = "LLAMA_LOG_PREFIX LLAMA_ARG_LOG_PREFIX", PLAIN_LOG},
    {"--log-enable --log-append --verbose-prompt", PLAIN_LOG},

    {"--visual-max-image-cache", COUNT, NOTE("Recent pictures' encodings are always kept.")},

    {"--spec-draft-p-split --draft-p-split", FRACTION,
     .variables = "LLAMA_ARG_SPEC_DRAFT_P_SPLIT LLAMA_ARG_DRAFT_P_SPLIT",
     NOTE("A draft never branches.")},
    {"--spec-draft-threads -td --threads-draft --spec-draft-threads-batch -tbd "
     "--threads-batch-draft",
     COUNT, DRAFT_POOL},
    {"--spec-draft-cpu-mask -Cd --cpu-mask-draft --spec-draft-cpu-mask-batch -Cbd "
     "--cpu-mask-batch-draft",
     "HEX", BH_FLAG_TEXT, DRAFT_POOL},
    {"--spec-draft-cpu-range -Crd --cpu-range-draft -Crbd --cpu-range-batch-draft", "FIRST-LAST",
     BH_FLAG_TEXT, DRAFT_POOL},
    {"--spec-draft-cpu-strict --cpu-strict-draft --spec-draft-cpu-strict-batch "
     "--cpu-strict-batch-draft",
     COUNT, DRAFT_POOL},
    {"--spec-draft-prio --prio-draft --spec-draft-prio-batch --prio-batch-draft", COUNT,
     DRAFT_POOL},
    {"--spec-draft-poll --poll-draft --spec-draft-poll-batch --poll-batch-draft", COUNT,
     DRAFT_POOL},
    {"--spec-replace", "FROM TO", BH_FLAG_PAIR,
     NOTE("A draft model has the model's own vocabulary.")},
    {"--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits", COUNT, ONE_LOOKUP},
    {"--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match", COUNT, ONE_LOOKUP},
    {"--spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits", COUNT,
     ONE_LOOKUP},
    {"--spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits", COUNT,
     ONE_LOOKUP},
    {"--spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits", COUNT,
     ONE_LOOKUP},
    {"-lcs --lookup-cache-static -lcd --lookup-cache-dynamic", "FILE", BH_FLAG_TEXT, ONE_LOOKUP},

    {"--tags", "TAG,...", BH_FLAG_TEXT, .variables = "LLAMA_ARG_TAGS",
     NOTE("Models have names and aliases, but no tags.")},
    {"--stop-timeout", COUNT, NOTE("A model is unloaded only once it has no request.")},
    {"--lora-init-without-apply", NOTE("This build loads no adapters.")},
    {"--control-vector-layer-range", "FIRST LAST", BH_FLAG_PAIR,
     NOTE("This build loads no control vectors.")},
    {"--tts-use-guide-tokens", NOTE("Bulkhead makes no speech.")},
    {"--adaptive-decay", FRACTION, NOTE("There is no adaptive-p sampler to tune.")},
    {"-gaw --grp-attn-w", COUNT, NOTE("There is no self-extend to tune.")},
    {"--penalize-nl", NOTE("A newline is penalized like any other token.")},
};
const struct bh_flag_table bh_noted_flags = {"Accepted with a note, and without effect", noted,
                                             BH_COUNT(noted)};
