/* Reports a failed assert and ends the process. */
#include "base/check.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"

static char *report;
static size_t report_size;

void bh_assert_report_to(char *text, size_t size)
{
    report = text;
    report_size = size;
}

void bh_assert_failed(const char *condition, const char *file, int line)
{
    if (report)
        snprintf(report, report_size, "%s at %s:%d", condition, file, line);
    else
        bh_log(BH_LOG_ERROR, "assert failed: %s at %s:%d", condition, file, line);
    abort();
}
