/* `bulkhead doctor`. Each part returns its section of the report, in the shape that docs/devices.md
 * gives for --json. A section that has `passed` decides the exit status. */
#pragma once

#include <jansson.h>

#include "probe/survey.h"

/* The launch has: devices (none: all), json, patience, only, and models as in a configuration or
 * else model_error, why there are none. Returns the exit status. */
int bh_doctor_run(struct bh_survey *survey, json_t *launch);

json_t *bh_doctor_describe_system(void);
/* `info` is NULL for the CPU. Unless `only` is NULL, just the ops with it in their names run. */
json_t *bh_doctor_examine(const char *device, const struct bh_gpu_info *info, const char *only,
                          double patience);
json_t *bh_doctor_try_model(struct bh_survey *survey, json_t *model);

/* Bytes that are not UTF-8, as a driver's may be, are mended. */
json_t *bh_doctor_text(const char *text);
