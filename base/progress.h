/* Long work calls `report` many times a second, so that it is not taken for a hang. */
#pragma once

struct bh_progress {
    void (*report)(void *context);
    void *context;
};
