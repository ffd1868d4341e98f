/* Starting the broker's children. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <sys/types.h>

#include <jansson.h>

#include "base/error.h"

/* Sets up what children inherit. Call once, after the launch is read and before anything else is
 * opened. */
BH_MUST_USE bool bh_spawn_prepare(struct bh_error *error);

/* Starts one of our programs, which inherits the descriptors under the same numbers. Unless
 * `cpus` is NULL, it runs on those. Gives 0 on failure. */
BH_MUST_USE pid_t bh_spawn(const char *program, const json_t *launch, const int *descriptors,
                           size_t count, const cpu_set_t *cpus, struct bh_error *error);
