/* The flags that say where a model runs. Only their syntax is checked here: which devices exist is
 * the probe's business, when the model loads. */
#include <stdint.h>
#include <strings.h>

#include "base/check.h"
#include "engine/gpu/devices.h"
#include "tools/command/flags/convert.h"
#include "tools/command/flags/tables.h"

static json_t *reject(const char *found, const char *expected, json_t *unfinished,
                      struct bh_error *error)
{
    bh_fail(error, BH_ERROR_INVALID, "got \"%.80s\", but expected %s", found, expected);
    json_decref(unfinished);
    return NULL;
}

/* In the one spelling that the other programs compare. */
static json_t *device_name(struct bh_slice word, struct bh_error *error)
{
    char name[96];
    snprintf(name, sizeof name, "%.*s", (int)BH_MIN(word.size, 80), word.data);
    if (strcasecmp(name, "CPU") == 0 || strcasecmp(name, "none") == 0)
        return json_string("CPU");
    enum bh_gpu_api api = BH_API_CUDA;
    int index = 0;
    if (bh_gpu_parse_name(name, &api, &index))
        return json_sprintf("%s%d", bh_gpu_api_names[api], index);
    bh_fail(error, BH_ERROR_UNSUPPORTED,
            "the device %s does not exist; devices are called CPU, CUDA0, Vulkan0 and so on, and "
            "--list-devices shows them",
            name);
    return NULL;
}

static json_t *convert_devices(json_t *value, struct bh_error *error)
{
    const char *list = json_string_value(value);
    json_t *names = json_array();
    if (strcasecmp(list, "auto") == 0)
        return names;
    for (struct bh_slice word; bh_next_word(&list, ", ", &word);) {
        json_t *name = device_name(word, error);
        if (!name) {
            json_decref(names);
            return NULL;
        }
        bool is_new = true;
        for (size_t at = 0; at < json_array_size(names); at++)
            is_new &= !json_equal(json_array_get(names, at), name);
        if (is_new)
            json_array_append(names, name);
        json_decref(name);
    }
    return names;
}

/* A comma ends an override only after its device, so a pattern may hold one, as in {1,2}. */
static json_t *convert_overrides(json_t *value, struct bh_error *error)
{
    json_t *overrides = json_array();
    for (const char *text = json_string_value(value); *(text += strspn(text, ", "));) {
        const char *equals = strchr(text, '=');
        if (!equals)
            return reject(text, "PATTERN=DEVICE", overrides, error);
        const char *end = strchrnul(equals, ',');
        equals = memrchr(text, '=', (size_t)(end - text));
        json_t *device =
            device_name((struct bh_slice){equals + 1, strcspn(equals + 1, ", ")}, error);
        if (!device) {
            json_decref(overrides);
            return NULL;
        }
        json_array_append_new(overrides, json_pack("{ss% so}", "pattern", text,
                                                   (size_t)(equals - text), "device", device));
        text = end;
    }
    return overrides;
}

static json_t *convert_numbers(json_t *value, struct bh_error *error)
{
    static const char expected[] = "a number for each GPU, such as 3,1";
    const char *list = json_string_value(value);
    json_t *numbers = json_array();
    for (struct bh_slice word; bh_next_word(&list, ",/ ", &word);) {
        char *end = NULL;
        double number = strtod(word.data, &end);
        if (end != word.data + word.size || !(number >= 0 && number <= 1e12))
            return reject(json_string_value(value), expected, numbers, error);
        json_array_append_new(numbers, json_real(number));
    }
    return json_array_size(numbers) ? numbers
                                    : reject(json_string_value(value), expected, numbers, error);
}

static const struct bh_flag devices[] = {
    {"-dev --device", "NAME,...", BH_FLAG_TEXT, .target = "model.devices", .initial = "auto",
     .variables = "LLAMA_ARG_DEVICE", .convert = convert_devices,
     .help =
         "The devices to compute on, such as CUDA0,Vulkan1. `none` is the CPU alone, and `auto` "
         "is every GPU. Each gets a worker if the model fits it; otherwise they share one."},
    {"--workers", "N", BH_INTEGER(1, 256), .target = "model.workers", .initial = "1",
     .help = "Worker processes for each device. On the CPU they share the weights, and each has "
             "cores of its own."},
    {"-ngl --gpu-layers --n-gpu-layers", "N|auto|all", BH_FLAG_TEXT,
     .target = "settings.gpu_layers", .initial = "auto", .variables = "LLAMA_ARG_N_GPU_LAYERS",
     .convert = bh_convert_layers,
     .help = "How many layers go to the GPUs; the output counts as one. `auto` moves experts, and "
             "then layers, to the CPU until the rest fits."},
    {"-sm --split-mode", "none|layer|row|tensor", BH_FLAG_CHOICE, .target = "settings.split_mode",
     .variables = "LLAMA_ARG_SPLIT_MODE",
     .help = "`none` uses only the GPU of -mg, and `layer`, the default, may use all. The other "
             "two are refused where there are several GPUs."},
    {"-ts --tensor-split", "SHARE,...", BH_FLAG_TEXT, .target = "settings.tensor_split",
     .variables = "LLAMA_ARG_TENSOR_SPLIT", .convert = convert_numbers,
     .help = "One worker, whose layers are divided among the GPUs in these proportions. A share of "
             "0 leaves a GPU out."},
    {"-mg --main-gpu", "INDEX", BH_INTEGER(-1, INT32_MAX), .target = "settings.main_gpu",
     .variables = "LLAMA_ARG_MAIN_GPU",
     .help = "The GPU, counted from 0, that encodes pictures and runs streamed weights. With -sm "
             "none, the only one."},
    {"-ot --override-tensor", "PATTERN=DEVICE,...", BH_FLAG_TEXT, .adds = true,
     .target = "settings.tensor_overrides", .variables = "LLAMA_ARG_OVERRIDE_TENSOR",
     .convert = convert_overrides,
     .help = "Puts the weights whose names match a regular expression on a device. The first match "
             "wins."},
    {"-cmoe --cpu-moe", .target = "settings.cpu_experts", .variables = "LLAMA_ARG_CPU_MOE",
     .help = "Keeps all experts on the CPU."},
    {"-ncmoe --n-cpu-moe", "N", BH_INTEGER(-1, INT32_MAX), .target = "settings.cpu_expert_layers",
     .variables = "LLAMA_ARG_N_CPU_MOE",
     .help = "Keeps the experts of the first N layers on the CPU."},
    {"-kvo --kv-offload", .negations = "-nkvo --no-kv-offload", .target = "settings.offload_cache",
     .variables = "LLAMA_ARG_KV_OFFLOAD",
     .help = "Turned off, the cache stays in the host's memory, and attention runs on the CPU."},
    {"--op-offload", .negations = "--no-op-offload", .target = "settings.stream_weights",
     .help = "Turned off, weights on the CPU are not streamed to a GPU for long prompts."},
    {"--mmproj-offload", .negations = "--no-mmproj-offload", .target = "settings.offload_projector",
     .variables = "LLAMA_ARG_MMPROJ_OFFLOAD", .help = "Turned off, the CPU encodes pictures."},
    {"-fit --fit", .kind = BH_FLAG_TRISTATE, .target = "settings.fit", .variables = "LLAMA_ARG_FIT",
     .help = "Turned off, -ngl auto means all, so a model that does not fit is refused."},
    {"-fitt --fit-target", "MIB,...", BH_FLAG_TEXT, .target = "settings.margins",
     .variables = "LLAMA_ARG_FIT_TARGET", .convert = convert_numbers,
     .help = "What each worker leaves of each GPU's memory, for the driver and other programs. The "
             "last number serves the remaining GPUs. Without it, 1 GiB or an eighth, whichever is "
             "less."},

    {"--spec-draft-device -devd --device-draft", "NAME,...", BH_FLAG_TEXT,
     .target = "settings.draft_devices", .convert = convert_devices,
     .help = "The GPUs of the draft model, which the model itself need not use, or `none`. Without "
             "it, each worker's main GPU."},
    {"--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft", "N|auto|all", BH_FLAG_TEXT,
     .target = "settings.draft_gpu_layers", .variables = "LLAMA_ARG_N_GPU_LAYERS_DRAFT",
     .convert = bh_convert_layers, .help = "As -ngl, for the draft model."},
    {"--spec-draft-override-tensor -otd --override-tensor-draft", "PATTERN=DEVICE,...",
     BH_FLAG_TEXT, .adds = true, .target = "settings.draft_tensor_overrides",
     .convert = convert_overrides, .help = "As -ot, for the draft model and its devices."},
    {"--spec-draft-cpu-moe -cmoed --cpu-moe-draft", .target = "settings.draft_cpu_experts",
     .variables = "LLAMA_ARG_SPEC_DRAFT_CPU_MOE LLAMA_ARG_CPU_MOE_DRAFT",
     .help = "As --cpu-moe, for the draft model."},
    {"--spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft", "N",
     BH_INTEGER(-1, INT32_MAX), .target = "settings.draft_cpu_expert_layers",
     .variables = "LLAMA_ARG_SPEC_DRAFT_N_CPU_MOE LLAMA_ARG_N_CPU_MOE_DRAFT",
     .help = "As --n-cpu-moe, for the draft model."},
};
const struct bh_flag_table bh_device_flags = {"Devices", devices, BH_COUNT(devices)};
