/* Fork and exec. ZeroMQ has threads of its own, so between the two a child makes only calls that
 * are safe in a signal handler. */
#include "broker/spawn.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/check.h"
#include "ipc/launch.h"

enum {
    EXIT_NOT_RUN = 127, /* as a shell has it */
    MOST_DESCRIPTORS = 1 << 20,
    DUMP_SHARED_ANONYMOUS = 1 << 1, /* core(5) */
};

/* Each stream is a descriptor, and the usual soft limit is 1,024. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < MOST_DESCRIPTORS) {
        limit.rlim_cur = BH_MIN(limit.rlim_max, MOST_DESCRIPTORS);
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

/* A worker is reaped only once its core is written, and every stream waits for that. So a core
 * leaves out the cache, which can be many gigabytes. */
static void leave_cache_out_of_cores(void)
{
    int descriptor = open("/proc/self/coredump_filter", O_RDWR | O_CLOEXEC);
    if (descriptor < 0)
        return;
    char text[32] = {0};
    if (read(descriptor, text, sizeof text - 1) > 0)
        dprintf(descriptor, "%#lx", strtoul(text, NULL, 16) & ~DUMP_SHARED_ANONYMOUS);
    close(descriptor);
}

bool bh_spawn_prepare(struct bh_error *error)
{
    /* Nothing that a child inherits may come to lie on a standard stream, or where its launch
     * goes. These stay open for good. */
    int descriptor = -1;
    while (descriptor < BH_LAUNCH_DESCRIPTOR)
        if ((descriptor = open("/dev/null", O_RDWR)) < 0)
            return bh_fail_errno(error, "cannot open /dev/null");
    raise_descriptor_limit();
    leave_cache_out_of_cores();
    return true;
}

static _Noreturn void become(char *path, pid_t parent, int launch, const int *descriptors,
                             size_t count)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(EXIT_NOT_RUN);

    /* A terminal signals the whole process group, but the broker decides when children end. */
    signal(SIGINT, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);

    for (size_t at = 0; at < count; at++)
        fcntl(descriptors[at], F_SETFD, 0);
    if (dup2(launch, BH_LAUNCH_DESCRIPTOR) >= 0)
        execv(path, (char *[]){path, NULL});
    _exit(EXIT_NOT_RUN);
}

pid_t bh_spawn(const char *program, const json_t *launch, const int *descriptors, size_t count,
               const cpu_set_t *cpus, struct bh_error *error)
{
    char *path = bh_launch_find(program, error);
    int written = path ? bh_launch_write(launch, error) : -1;
    pid_t child = 0;
    if (written >= 0) {
        pid_t parent = getpid();
        child = fork();
        if (child == 0 && cpus)
            sched_setaffinity(0, sizeof *cpus, cpus);
        if (child == 0)
            become(path, parent, written, descriptors, count);
        if (child < 0)
            bh_fail_errno(error, "cannot start %s", path);
        close(written);
    }
    free(path);
    return BH_MAX(child, 0);
}
