/* Cuts an input into lines, or into JSON values, and holds only one of them at a time. It never
 * waits. A line ends with LF, CRLF or CR. */
#pragma once

#include "tools/command/input/input.h"

enum bh_layout {
    BH_LAYOUT_TEXT, /* lines, blank ones too */
    /* JSON, whose start decides which of the next two it is. */
    BH_LAYOUT_JSON,
    BH_LAYOUT_JSON_LINES,
    BH_LAYOUT_JSON_VALUES, /* one array's items, or values that are spread over several lines */
};

struct bh_segment {
    struct bh_slice text; /* until the next is taken */
    uint64_t line;        /* on which it starts, from 1 */
    uint64_t number;      /* among the segments, from 1 */
    struct bh_error flaw; /* if it has a code, the text is not whole */
};

/* Set the first three, after opening the input. */
struct bh_cutter {
    struct bh_input input;
    enum bh_layout layout;
    size_t most_bytes; /* of a segment */

    struct bh_buffer text;
    size_t at;
    uint64_t lines_ended;
    bool follows_return;

    struct bh_buffer segment;
    uint64_t segment_line; /* 0 between segments */
    uint64_t segment_count;
    bool is_too_long;

    bool in_array; /* the one that holds the segments */
    bool in_string;
    bool is_escaped;
    char last_sign;      /* outside strings, and not a space */
    size_t depth;        /* inside the segment */
    uint64_t in_objects; /* a bit for each of the innermost levels */
};

enum bh_cut {
    BH_CUT_SEGMENT,
    BH_CUT_WAIT, /* until the input's descriptor is readable */
    BH_CUT_END,
    BH_CUT_FAILED,
};

BH_MUST_USE enum bh_cut bh_cutter_next(struct bh_cutter *cutter, struct bh_segment *segment,
                                       struct bh_error *error);

/* How much of the input lies behind, from 0 to 1; 0 if its size is unknown. */
double bh_cutter_share(const struct bh_cutter *cutter);

/* Closes the input too. */
void bh_cutter_release(struct bh_cutter *cutter);
