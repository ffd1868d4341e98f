/* Asks the drivers, and words their answers. */
#include "probe/survey.h"

#include <stdio.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/utf8.h"
#include "probe/child.h"

struct question {
    enum bh_gpu_api api;
    struct bh_api_survey *answer;
};

struct bh_survey *bh_survey_create(double patience)
{
    struct bh_survey *survey = bh_child_share(sizeof *survey);
    survey->signs = bh_gpu_signs_read("");
    survey->patience = patience;
    return survey;
}

static void list_devices(void *context)
{
    const struct question *question = context;
    struct bh_error error = {0};
    int count = bh_gpu_list(question->api, question->answer->devices, &error);
    if (count < 0)
        question->answer->error = error;
    else
        question->answer->count = count;
    /* A description that was cut to fit may end inside a character, and it goes into JSON. */
    for (int at = 0; at < count; at++) {
        char *text = question->answer->devices[at].description;
        text[bh_utf8_valid_prefix(text, strlen(text))] = '\0';
    }
}

const struct bh_api_survey *bh_survey_ask(struct bh_survey *survey, enum bh_gpu_api api)
{
    struct bh_api_survey *answer = &survey->apis[api];
    if (answer->was_asked)
        return answer;
    struct bh_error death;
    if (!bh_child_run(list_devices, &(struct question){api, answer}, NULL, survey->patience,
                      &death)) {
        *answer = (struct bh_api_survey){.has_died = true};
        bh_fail(&answer->error, BH_ERROR_SYSTEM,
                "asked for its devices, the %s driver %s; restart the machine, or install the "
                "driver again",
                bh_gpu_api_names[api], death.message);
    }
    answer->was_asked = true;
    return answer;
}

bool bh_survey_expects(const struct bh_survey *survey, enum bh_gpu_api api)
{
    const struct bh_gpu_signs *signs = &survey->signs;
    return signs->has_nvidia_card ||
           (api == BH_API_CUDA ? signs->has_cuda_driver
                               : signs->has_vulkan_driver || signs->has_amd_card);
}

/* Vulkan's signs are those of any display, which need not have a driver for Vulkan. */
bool bh_survey_is_broken(const struct bh_survey *survey, enum bh_gpu_api api)
{
    const struct bh_api_survey *found = &survey->apis[api];
    return found->has_died || (api == BH_API_CUDA && survey->signs.has_cuda_driver &&
                               found->error.code && found->error.code != BH_ERROR_UNSUPPORTED);
}

const struct bh_gpu_info *bh_survey_find(struct bh_survey *survey, const char *name,
                                         struct bh_error *error)
{
    enum bh_gpu_api api = BH_API_CUDA;
    int index = 0;
    if (!bh_gpu_parse_name(name, &api, &index)) {
        bh_fail(error, BH_ERROR_NOT_FOUND, "the device %.80s does not exist", name);
        return NULL;
    }
    const struct bh_api_survey *found = bh_survey_ask(survey, api);
    if (found->error.code) {
        bh_fail(error, found->error.code, "the device %s cannot be used: %s", name,
                found->error.message);
    } else if (index >= found->count) {
        struct bh_buffer others = {0};
        for (int at = 0; at < found->count; at++)
            bh_buffer_format(&others, "%s%s%d (%s)", at ? ", " : "", bh_gpu_api_names[api], at,
                             found->devices[at].description);
        bh_fail(error, BH_ERROR_NOT_FOUND, "the device %s does not exist: %s finds %s", name,
                bh_gpu_api_names[api], others.size ? others.data : "no GPU");
        bh_buffer_release(&others);
    } else if (*found->devices[index].obstacle) {
        bh_fail(error, BH_ERROR_UNSUPPORTED, "the device %s (%s) cannot be used: %s", name,
                found->devices[index].description, found->devices[index].obstacle);
    } else {
        return &found->devices[index];
    }
    return NULL;
}

void bh_survey_print(struct bh_survey *survey)
{
    printf("CPU: %d threads, %s free\n", bh_machine_threads(),
           bh_size_text(bh_machine_memory()).text);
    for (enum bh_gpu_api api = 0; api < BH_GPU_APIS; api++) {
        const struct bh_api_survey *found = bh_survey_ask(survey, api);
        for (int at = 0; at < found->count; at++) {
            const struct bh_gpu_info *info = &found->devices[at];
            const char *remark = *info->obstacle       ? "; cannot be used: "
                                 : info->is_software   ? "; software, used only when named"
                                 : info->is_integrated ? "; integrated"
                                                       : "";
            printf("%s%d: %s (%llu MiB, %llu MiB free)%s%s\n", bh_gpu_api_names[api], at,
                   info->description, (unsigned long long)info->total_bytes >> 20,
                   (unsigned long long)info->free_bytes >> 20, remark, info->obstacle);
        }
        fflush(stdout);
        if (found->error.code)
            bh_log(bh_survey_expects(survey, api) ? BH_LOG_WARNING : BH_LOG_INFO, "%s: %s",
                   bh_gpu_api_names[api], found->error.message);
    }
}
