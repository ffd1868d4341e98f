/* A file that tools/setup/embed.py has put into a program. A list of them ends with a NULL name. */
#pragma once

#include <stddef.h>

struct bh_embedded {
    const char *name; /* without its folder */
    const unsigned char *data;
    size_t size;
};
