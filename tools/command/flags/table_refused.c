/* The flags of llama-server, old and new, whose effect Bulkhead lacks. To accept one would give
 * other replies, or another server, than the user asked for. */
#include <stdint.h>

#include "base/check.h"
#include "tools/command/flags/tables.h"

#define BECAUSE(text) .effect = BH_FLAG_REFUSED, .help = (text)

#define NO_ADAPTERS BECAUSE("This build loads no adapters; merge them into the model's file.")
#define ONLY_HUB BECAUSE("Only -hf downloads; otherwise fetch the file and name it with -m.")
#define NO_SPEECH BECAUSE("Bulkhead makes no speech.")

static const struct bh_flag refused[] = {
    {"--memory-f32", BECAUSE("The cache is F16 at most; leave the flag out.")},
    {"--slot-save-path", "FOLDER", BH_FLAG_TEXT,
     BECAUSE("Slots are not saved one by one; --cache-file keeps the whole cache.")},

    {"-mmu --mmproj-url", "URL", BH_FLAG_TEXT, .variables = "LLAMA_ARG_MMPROJ_URL",
     BECAUSE("Only -hf downloads; otherwise fetch the file and name it with --mmproj.")},
    {"--media-path", "FOLDER", BH_FLAG_TEXT,
     BECAUSE("The server reads no file that a request names; send pictures as data URLs.")},
    {"-mv --model-vocoder -hffv --hf-file-v", "FILE", BH_FLAG_TEXT,
     .variables = "LLAMA_ARG_HF_FILE_V", NO_SPEECH},
    {"-hfv -hfrv --hf-repo-v", "OWNER/NAME", BH_FLAG_TEXT, .variables = "LLAMA_ARG_HF_REPO_V",
     NO_SPEECH},

    {"--lora --lora-base", "FILE", BH_FLAG_TEXT, NO_ADAPTERS},
    {"--lora-scaled", "FILE:SCALE", BH_FLAG_TEXT, NO_ADAPTERS},
    {"--control-vector --control-vector-scaled", "FILE", BH_FLAG_TEXT,
     BECAUSE("This build loads no control vectors.")},
    {"--override-kv", "KEY=TYPE:VALUE", BH_FLAG_TEXT,
     BECAUSE("Metadata is read as the file has it; see -c, --rope-* and --chat-template.")},
    {"--check-tensors",
     BECAUSE("Loading checks each tensor's type, shape and size, but not its values.")},

    {"-mu --model-url", "URL", BH_FLAG_TEXT, .variables = "LLAMA_ARG_MODEL_URL", ONLY_HUB},
    {"-dr --docker-repo", "NAME", BH_FLAG_TEXT, .variables = "LLAMA_ARG_DOCKER_REPO", ONLY_HUB},
    {"--embd-gemma-default --embd-bge-small-en-default --embd-e5-small-en-default "
     "--embd-gte-small-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default "
     "--fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default "
     "--gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default",
     BECAUSE("No model is built in; name one with -hf OWNER/NAME.")},
    {"-cl --cache-list",
     BECAUSE("Models are kept in the Hugging Face cache, which `hf cache ls` lists.")},
    {"--rpc", "HOST:PORT,...", BH_FLAG_TEXT, .variables = "LLAMA_ARG_RPC",
     BECAUSE("Bulkhead computes on one machine.")},

    {"--yarn-ext-factor", "X", BH_NUMBER(-1, 1e3), .variables = "LLAMA_ARG_YARN_EXT_FACTOR",
     .harmless = "-1 1",
     BECAUSE("YaRN's blend is not adjustable; --rope-scaling linear is what 0 stands for.")},
    {"-gan --grp-attn-n", "N", BH_INTEGER(1, INT32_MAX), .harmless = "1",
     BECAUSE("There is no self-extend; lengthen the context with --rope-scaling yarn.")},
    {"--adaptive-target", "P", BH_NUMBER(-1, 1), .harmless = "-1",
     BECAUSE("There is no adaptive-p sampler.")},
    {"--tfs", "Z", BH_NUMBER(0, 1), .harmless = "1", BECAUSE("There is no tail-free sampler.")},
    {"--no-penalize-nl", BECAUSE("A newline is penalized like any other token.")},
    {"--spm-infill", BECAUSE("An infill prompt always has its prefix first.")},
    {"--reasoning-budget-message", "TEXT", BH_FLAG_TEXT,
     .variables = "LLAMA_ARG_THINK_BUDGET_MESSAGE",
     BECAUSE("Reasoning that runs out of budget is closed with no added text.")},
    {"--skip-chat-parsing", .negations = "--no-skip-chat-parsing",
     .variables = "LLAMA_ARG_SKIP_CHAT_PARSING",
     BECAUSE("Tool calls are always parsed; --reasoning-format none keeps reasoning in place.")},
    {"-spf --system-prompt-file", "FILE", BH_FLAG_TEXT,
     BECAUSE("A system message comes with each request, or from --chat-template-file.")},

    {"--ui-mcp-proxy --webui-mcp-proxy", .negations = "--no-ui-mcp-proxy --no-webui-mcp-proxy",
     .variables = "LLAMA_ARG_UI_MCP_PROXY LLAMA_ARG_WEBUI_MCP_PROXY",
     BECAUSE("The server fetches nothing on behalf of a client.")},
    {"--tools", "NAME,...", BH_FLAG_TEXT, .variables = "LLAMA_ARG_TOOLS",
     BECAUSE("The server runs no tools; it returns tool calls for the client to run.")},
    {"--props", .variables = "LLAMA_ARG_ENDPOINT_PROPS",
     BECAUSE(
         "/props can be read without the flag, but settings change only by `bulkhead reload`.")},
    {"--reuse-port", .variables = "LLAMA_ARG_REUSE_PORT",
     BECAUSE("One server owns a port; use --workers for more processes behind it.")},
};
const struct bh_flag_table bh_refused_flags = {"Refused", refused, BH_COUNT(refused)};
