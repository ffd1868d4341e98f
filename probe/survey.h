/* The GPUs that each API sees. Each driver is asked in a child, so one that crashes or hangs spoils
 * no other. */
#pragma once

#include "base/gpu_signs.h"
#include "engine/gpu/devices.h"

struct bh_api_survey {
    bool was_asked;
    bool has_died; /* the child */
    int count;
    struct bh_error error; /* its code is BH_OK if the driver answered */
    struct bh_gpu_info devices[BH_MOST_GPUS];
};

struct bh_survey {
    struct bh_gpu_signs signs;
    double patience;
    struct bh_api_survey apis[BH_GPU_APIS];
};

/* It lasts as long as the process, and has asked nothing yet. */
struct bh_survey *bh_survey_create(double patience);
/* Asks the driver, the first time. */
const struct bh_api_survey *bh_survey_ask(struct bh_survey *survey, enum bh_gpu_api api);

/* Whether the machine looks as if the API should find a GPU. */
bool bh_survey_expects(const struct bh_survey *survey, enum bh_gpu_api api);

/* Whether a driver that has been asked is there, and does not work. */
bool bh_survey_is_broken(const struct bh_survey *survey, enum bh_gpu_api api);

/* Fails, with the reason, unless the device exists and can be used. */
BH_MUST_USE const struct bh_gpu_info *bh_survey_find(struct bh_survey *survey, const char *name,
                                                     struct bh_error *error);

/* Asks every API, and prints a line for each device. */
void bh_survey_print(struct bh_survey *survey);
