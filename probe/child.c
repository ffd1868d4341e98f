/* Forks and watches. What a child prints is passed on to stderr, so that a driver cannot garble a
 * report on stdout. */
#include "probe/child.h"

#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/check.h"
#include "base/clock.h"

enum {
    /* A driver that calls exit(0) must not pass for work that is done. */
    EXIT_FINISHED = 42,
    MOST_LAST_WORDS = 300,
    LOOK_NANOSECONDS = 100 * 1000 * 1000,
};

void *bh_child_share(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    BH_ASSERT(memory != MAP_FAILED);
    return memory;
}

static _Noreturn void become(void (*work)(void *context), void *context, pid_t parent, int output)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(EXIT_FAILURE);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    work(context);
    fflush(NULL);
    _exit(EXIT_FINISHED);
}

/* False if it hangs. */
static bool await(pid_t child, const sigset_t *deaths, const atomic_size_t *progress,
                  double patience, int *status)
{
    size_t seen = 0;
    double moved_at = bh_now();
    while (waitpid(child, status, WNOHANG) == 0) {
        if (progress && *progress != seen) {
            seen = *progress;
            moved_at = bh_now();
        }
        if (bh_now() - moved_at > patience)
            return false;
        sigtimedwait(deaths, NULL, &(struct timespec){.tv_nsec = LOOK_NANOSECONDS});
    }
    return true;
}

/* Leaves the last line that is not blank, in printable ASCII. */
static void pass_on(int output, struct bh_buffer *last_line)
{
    char bytes[4096];
    bool line_has_ended = false;
    ssize_t count = 0;
    for (off_t offset = 0; (count = pread(output, bytes, sizeof bytes, offset)) > 0;
         offset += count) {
        fwrite(bytes, 1, (size_t)count, stderr);
        for (const char *at = bytes; at < bytes + count; at++) {
            line_has_ended |= *at == '\n';
            if (!isprint((unsigned char)*at))
                continue;
            if (line_has_ended)
                bh_buffer_truncate(last_line, 0);
            line_has_ended = false;
            if (last_line->size < MOST_LAST_WORDS)
                bh_buffer_append_byte(last_line, *at);
        }
    }
}

static bool explain(bool has_ended, int status, double patience, int output, struct bh_error *error)
{
    struct bh_buffer words = {0};
    pass_on(output, &words);
    char ending[64];
    if (!has_ended)
        snprintf(ending, sizeof ending, "hung for %g s", patience);
    else if (WIFSIGNALED(status))
        snprintf(ending, sizeof ending, "crashed with SIG%s",
                 sigabbrev_np(WTERMSIG(status)) ?: "RT");
    else
        snprintf(ending, sizeof ending, "exited with status %d", WEXITSTATUS(status));
    bool is_finished = has_ended && WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FINISHED;
    if (!is_finished)
        bh_fail(error, has_ended ? BH_ERROR_SYSTEM : BH_ERROR_DEADLINE,
                words.size ? "%s, after printing \"%s\"" : "%s", ending, words.data);
    bh_buffer_release(&words);
    return is_finished;
}

bool bh_child_run(void (*work)(void *context), void *context, const atomic_size_t *progress,
                  double patience, struct bh_error *error)
{
    int output = memfd_create("bulkhead-output", MFD_CLOEXEC);
    if (output < 0)
        return bh_fail_errno(error, "could not be started");
    sigset_t deaths;
    sigset_t before;
    sigemptyset(&deaths);
    sigaddset(&deaths, SIGCHLD);
    signal(SIGCHLD, SIG_DFL); /* if it came ignored, a child would leave no status */
    sigprocmask(SIG_BLOCK, &deaths, &before);
    fflush(NULL);
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0)
        become(work, context, parent, output);

    bool is_finished = false;
    if (child < 0) {
        bh_fail_errno(error, "could not be started");
    } else {
        int status = 0;
        bool has_ended = await(child, &deaths, progress, patience, &status);
        /* One that is stuck in a driver may never die, so it is not waited for. */
        if (!has_ended)
            kill(child, SIGKILL);
        is_finished = explain(has_ended, status, patience, output, error);
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
    close(output);
    return is_finished;
}
