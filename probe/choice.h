/* Chooses a model's workers, by asking the engine what would fit. This loads the drivers of the
 * GPUs in question, but takes none of their memory. */
#pragma once

#include <jansson.h>

#include "probe/survey.h"

/* Does the task "choose" (ipc/launch.h), and returns {layout, needs_room, summary}. The last is for
 * people, and is absent for the CPU alone and for a layout that was given. */
BH_MUST_USE json_t *bh_choose_layout(struct bh_survey *survey, json_t *launch,
                                     struct bh_error *error);

/* What a worker of the group would get for a launch. Release it before `launch` and `group`. */
json_t *bh_choice_launch(json_t *launch, json_t *group);
