/* Looks at each byte once. It checks no JSON: it only finds where a value ends, in such a way that
 * a broken one takes as few of the others with it as can be. */
#include "tools/command/input/cutter.h"

#include "base/check.h"
#include "base/log.h"

enum {
    MOST_LOOK_AHEAD = 64 << 10
};

enum verdict {
    SKIP,
    KEEP,
    KEEP_AND_END,
    SKIP_AND_END,
    END_BEFORE, /* the byte is to be judged again */
};

static bool is_line_end(char byte)
{
    return byte == '\n' || byte == '\r';
}

/* Files that were joined have byte order marks in the middle. */
static bool is_filler(char byte)
{
    return (unsigned char)byte <= ' ' || byte == '\xEF' || byte == '\xBB' || byte == '\xBF';
}

static void choose_layout(struct bh_cutter *cutter)
{
    struct bh_slice text = bh_buffer_slice(&cutter->text);
    size_t first = 0;
    while (first < text.size && is_filler(text.data[first]))
        first++;
    size_t second = first + 1;
    bool spans_lines = false;
    for (; second < text.size && is_filler(text.data[second]); second++)
        spans_lines |= is_line_end(text.data[second]);
    if (second >= text.size) {
        if (cutter->input.has_ended || text.size > MOST_LOOK_AHEAD)
            cutter->layout = BH_LAYOUT_JSON_LINES;
        return;
    }
    char next = text.data[second];
    bool is_array = text.data[first] == '[' && (next == '{' || next == ']');
    bool is_spread = text.data[first] == '{' && spans_lines && next == '"';
    cutter->layout = is_array || is_spread ? BH_LAYOUT_JSON_VALUES : BH_LAYOUT_JSON_LINES;
}

static enum verdict judge_line(const struct bh_cutter *cutter, char byte)
{
    if (byte == '\n' && cutter->follows_return)
        return SKIP;
    if (cutter->layout != BH_LAYOUT_TEXT && !cutter->segment_line && is_filler(byte))
        return SKIP;
    return is_line_end(byte) ? SKIP_AND_END : KEEP;
}

static bool is_between_values(struct bh_cutter *cutter, char byte)
{
    if (byte != (cutter->in_array ? ']' : '['))
        return is_filler(byte) || byte == ',';
    cutter->in_array = !cutter->in_array;
    return true;
}

static enum verdict judge_value(struct bh_cutter *cutter, char byte)
{
    if (!cutter->segment_line && is_between_values(cutter, byte))
        return SKIP;
    /* No string goes on over a line's end. */
    if (cutter->in_string && !is_line_end(byte)) {
        cutter->in_string = cutter->is_escaped || byte != '"';
        cutter->is_escaped = !cutter->is_escaped && byte == '\\';
        return KEEP;
    }
    cutter->in_string = byte == '"';
    cutter->is_escaped = false;
    if (cutter->segment_line && !cutter->depth &&
        (is_line_end(byte) || byte == ',' || byte == ']' || byte == '{'))
        return END_BEFORE;
    /* An object cannot stand where a key should, so the segment lacks a closing brace. */
    if (byte == '{' && cutter->depth && (cutter->in_objects & 1) && cutter->last_sign != ':')
        return END_BEFORE;
    if (!is_filler(byte))
        cutter->last_sign = byte;
    if (byte == '{' || byte == '[') {
        cutter->in_objects = cutter->in_objects << 1 | (byte == '{');
        cutter->depth++;
    } else if ((byte == '}' || byte == ']') && cutter->depth) {
        cutter->in_objects >>= 1;
        return --cutter->depth ? KEEP : KEEP_AND_END;
    }
    return KEEP;
}

/* Returns whether a segment has ended. */
static bool scan(struct bh_cutter *cutter)
{
    while (cutter->at < cutter->text.size) {
        char byte = cutter->text.data[cutter->at];
        enum verdict verdict = cutter->layout == BH_LAYOUT_JSON_VALUES ? judge_value(cutter, byte)
                                                                       : judge_line(cutter, byte);
        if (verdict == END_BEFORE)
            return true;
        if (verdict != SKIP && !cutter->segment_line) {
            cutter->segment_line = cutter->lines_ended + 1;
            bh_buffer_truncate(&cutter->segment, 0);
        }
        if (verdict == KEEP || verdict == KEEP_AND_END) {
            cutter->is_too_long = cutter->segment.size == cutter->most_bytes;
            if (!cutter->is_too_long)
                bh_buffer_append_byte(&cutter->segment, byte);
        }
        cutter->lines_ended += byte == '\r' || (byte == '\n' && !cutter->follows_return);
        cutter->follows_return = byte == '\r';
        cutter->at++;
        if (verdict == KEEP_AND_END || verdict == SKIP_AND_END)
            return true;
    }
    return false;
}

static enum bh_cut hand_out(struct bh_cutter *cutter, struct bh_segment *segment)
{
    segment->text = bh_buffer_slice(&cutter->segment);
    segment->line = cutter->segment_line;
    segment->number = ++cutter->segment_count;
    if (cutter->is_too_long)
        bh_fail(&segment->flaw, BH_ERROR_TOO_LARGE, "it is longer than the limit of %s",
                bh_size_text(cutter->most_bytes).text);
    cutter->segment_line = 0;
    cutter->depth = 0;
    cutter->in_string = cutter->is_too_long = false;
    return BH_CUT_SEGMENT;
}

/* An array that stays open is how a file shows that it was cut off between two items. */
static enum bh_cut conclude(struct bh_cutter *cutter, struct bh_segment *segment)
{
    if (!cutter->segment_line && !cutter->in_array)
        return BH_CUT_END;
    cutter->in_array = false;
    if (!cutter->segment_line) {
        cutter->segment_line = cutter->lines_ended + 1;
        bh_buffer_truncate(&cutter->segment, 0);
        bh_fail(&segment->flaw, BH_ERROR_INVALID,
                "the input ends before its array's closing ]; was it cut off?");
    }
    return hand_out(cutter, segment);
}

enum bh_cut bh_cutter_next(struct bh_cutter *cutter, struct bh_segment *segment,
                           struct bh_error *error)
{
    segment->flaw.code = BH_OK;
    for (;;) {
        if (cutter->layout == BH_LAYOUT_JSON)
            choose_layout(cutter);
        if (cutter->layout != BH_LAYOUT_JSON && scan(cutter))
            return hand_out(cutter, segment);
        if (cutter->input.has_ended)
            return conclude(cutter, segment);
        if (!bh_input_is_ready(&cutter->input))
            return BH_CUT_WAIT;
        bh_buffer_truncate(&cutter->text, cutter->text.size - cutter->at);
        cutter->at = 0;
        if (!bh_input_read(&cutter->input, &cutter->text, error))
            return BH_CUT_FAILED;
    }
}

double bh_cutter_share(const struct bh_cutter *cutter)
{
    const struct bh_input *input = &cutter->input;
    double unread = (double)((cutter->text.size - cutter->at) * input->unit);
    double share = input->size ? ((double)input->bytes_read - unread) / (double)input->size : 0;
    return BH_MIN(BH_MAX(share, 0), 1);
}

void bh_cutter_release(struct bh_cutter *cutter)
{
    bh_input_close(&cutter->input);
    bh_buffer_release(&cutter->text);
    bh_buffer_release(&cutter->segment);
}
