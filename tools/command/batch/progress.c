/* Speed and time left go by this run's own lines, since those of an earlier run take no time. */
#include "tools/command/batch/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/check.h"
#include "base/clock.h"
#include "base/log.h"

enum {
    USUAL_COLUMNS = 80
};

static const double terminal_interval = 0.25;
static const double log_interval = 10;

void bh_batch_progress_start(struct bh_batch_progress *progress, double interval)
{
    progress->is_terminal = isatty(STDERR_FILENO);
    progress->interval = interval >= 0           ? interval
                         : progress->is_terminal ? terminal_interval
                                                 : log_interval;
    progress->started = progress->last_shown = bh_now();
}

static void put_time(struct bh_buffer *text, double seconds)
{
    long whole = (long)BH_MIN(seconds + 0.5, 1e9);
    if (whole >= 3600)
        bh_buffer_format(text, "%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60, whole % 60);
    else
        bh_buffer_format(text, "%ld:%02ld", whole / 60, whole % 60);
}

/* Returns the lines a second. */
static double put_speed(struct bh_buffer *text, const struct bh_batch_progress *progress)
{
    double seconds = BH_MAX(bh_now() - progress->started, 1e-6);
    double speed = (double)(progress->answered + progress->failed - progress->earlier) / seconds;
    bh_buffer_format(text, "%.*f lines/s, %.0f tokens/s", speed < 100 ? 2 : 0, speed,
                     (double)progress->tokens / seconds);
    return speed;
}

void bh_batch_progress_show(struct bh_batch_progress *progress, double total, bool is_estimate)
{
    if (progress->interval == 0 || bh_now() - progress->last_shown < progress->interval)
        return;
    progress->last_shown = bh_now();
    double done = (double)(progress->answered + progress->failed);
    struct bh_buffer text = {0};
    bh_buffer_format(&text, "%.0f", done);
    if (total > 0)
        bh_buffer_format(&text, "/%s%.0f (%d%%)", is_estimate ? "~" : "", total,
                         (int)(100 * done / total));
    bh_buffer_format(&text, ", %" PRIu64 " failed, ", progress->failed);
    double speed = put_speed(&text, progress);
    if (total > 0 && speed > 0) {
        bh_buffer_append_string(&text, ", ");
        put_time(&text, BH_MAX(total - done, 0) / speed);
        bh_buffer_append_string(&text, " left");
    }

    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    if (progress->is_terminal)
        fprintf(stderr, "\r%.*s\033[K", (window.ws_col ? window.ws_col : USUAL_COLUMNS) - 1,
                text.data);
    else
        bh_log(BH_LOG_INFO, "%s", text.data);
    progress->is_drawn = progress->is_terminal;
    bh_buffer_release(&text);
}

void bh_batch_progress_hide(struct bh_batch_progress *progress)
{
    if (progress->is_drawn)
        fputs("\r\033[K", stderr);
    progress->is_drawn = false;
}

void bh_batch_progress_summarize(struct bh_batch_progress *progress)
{
    struct bh_buffer text = {0};
    bh_buffer_format(&text, "%" PRIu64 " answered, %" PRIu64 " failed", progress->answered,
                     progress->failed);
    if (progress->earlier)
        bh_buffer_format(&text, " (%" PRIu64 " of these by an earlier run)", progress->earlier);
    bh_buffer_append_string(&text, " in ");
    put_time(&text, bh_now() - progress->started);
    bh_buffer_append_string(&text, "; ");
    put_speed(&text, progress);
    bh_batch_progress_hide(progress);
    bh_log(BH_LOG_INFO, "%s", text.data);
    bh_buffer_release(&text);
}
