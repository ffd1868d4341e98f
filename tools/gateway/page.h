/* The web page's files: those of tools/gateway/page/, which are part of the program, or those of
 * the folder that --path names. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

struct bh_page {
    bool is_served;
    char *folder; /* a real path that ends with "/", or NULL */
};

struct bh_page_file {
    const char *type;   /* NULL: there is no such file */
    const char *policy; /* its Content-Security-Policy, or NULL */
    const void *data;   /* of an embedded one; any other is open as `descriptor` */
    int descriptor;     /* the caller's to close; -1 if there is none */
    uint64_t size;
    bool lacks_slash; /* it is a folder's index, and relative links need the path to end with "/" */
};

/* `folder` may be empty. Release with free(page->folder). */
BH_MUST_USE bool bh_page_open(struct bh_page *page, bool is_served, const char *folder,
                              struct bh_error *error);

/* `path` is decoded, and has lost the API's prefix. Nothing outside the folder is ever found, and
 * nothing whose name starts with a dot. */
struct bh_page_file bh_page_find(const struct bh_page *page, const char *path);
