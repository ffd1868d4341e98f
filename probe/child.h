/* Runs a function that may crash or hang in a process of its own. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "base/error.h"

/* Zeroed memory that children share with this process, for good. */
void *bh_child_share(size_t bytes);

/* Returns whether work() came to its end. If not, the error completes "The process ...", with the
 * last that it printed. It hangs (BH_ERROR_DEADLINE) if `progress`, in shared memory or NULL,
 * stands still for `patience` seconds. This process must have one thread, and no driver loaded. */
BH_MUST_USE bool bh_child_run(void (*work)(void *context), void *context,
                              const atomic_size_t *progress, double patience,
                              struct bh_error *error);
