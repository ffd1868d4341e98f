/* What a launch object (ipc/launch.h) asks of the engine's placement. */
#pragma once

#include <jansson.h>

#include "engine/plan/placement.h"

/* The result borrows the launch's strings. A launch without `gpus` gives the CPU alone. */
struct bh_placement_request bh_placement_from_launch(const json_t *launch);
/* Only for a request that was made by the above. */
void bh_placement_release_request(struct bh_placement_request *request);
