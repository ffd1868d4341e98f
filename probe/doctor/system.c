/* What a bug report needs to know of the build and the machine, and the checks that need no GPU. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/check.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/topology.h"
#include "engine/cpu/kernels.h"
#include "ipc/launch.h"
#include "probe/doctor/doctor.h"

/* Each adds to its line, and returns false for what would keep a server from running. */
typedef bool describer(struct bh_buffer *line);

/* What follows the key and any colon on the first line that starts with it. Release with free(). */
static char *read_line(const char *path, const char *key)
{
    FILE *file = fopen(path, "re");
    char *line = NULL;
    char *found = NULL;
    for (size_t size = 0; file && !found && getline(&line, &size, file) > 0;) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        const char *value = line + strlen(key);
        value += strspn(value, "\t :");
        found = bh_format("%.*s", (int)strcspn(value, "\n"), value);
    }
    free(line);
    if (file)
        fclose(file);
    return found;
}

static bool describe_build(struct bh_buffer *line)
{
#ifdef __clang__
    bh_buffer_append_string(line, BH_VERSION ", clang " __clang_version__ ", " BH_BUILD_OPTIONS);
#else
    bh_buffer_append_string(line, BH_VERSION ", gcc " __VERSION__ ", " BH_BUILD_OPTIONS);
#endif
    return true;
}

static bool describe_programs(struct bh_buffer *line)
{
    static const char *const programs[] = {"bulkhead-broker", "bulkhead-worker",
                                           "bulkhead-gateway"};
    for (size_t at = 0; at < BH_COUNT(programs); at++) {
        struct bh_error error;
        char *path = bh_launch_find(programs[at], &error);
        if (!path) {
            bh_buffer_append_string(line, error.message);
            return false;
        }
        if (at + 1 == BH_COUNT(programs))
            bh_buffer_format(line, "all in %.*s", (int)(strrchr(path, '/') - path), path);
        free(path);
    }
    return true;
}

static bool describe_kernel(struct bh_buffer *line)
{
    struct utsname name;
    if (uname(&name) == 0)
        bh_buffer_format(line, "%s %s on %s", name.sysname, name.release, name.machine);
    return true;
}

static bool describe_cpu(struct bh_buffer *line)
{
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    sched_getaffinity(0, sizeof allowed, &allowed);
    struct bh_topology topology = bh_topology_read("", &allowed);
    char *name = read_line("/proc/cpuinfo", "model name");
    bh_buffer_format(line, "%s; allowed CPUs %d, cores %zu, NUMA nodes %d; threads %d",
                     name ?: "unnamed", CPU_COUNT(&allowed), topology.cores.count,
                     __builtin_popcountll(bh_topology_seat(&topology, 0, 1).nodes),
                     bh_machine_threads());
    free(name);
    free(topology.cores.items);
    return true;
}

static bool describe_features(struct bh_buffer *line)
{
    static const char notable[] =
        " avx avx2 fma f16c avx_vnni avx512f avx512bw avx512vl avx512_vnni "
        "avx512_bf16 amx_int8 asimd asimddp asimdhp i8mm sve ";
    char *flags = read_line("/proc/cpuinfo", "flags") ?: read_line("/proc/cpuinfo", "Features");
    char *rest = flags;
    for (const char *flag = NULL; (flag = strsep(&rest, " "));) {
        char *word = bh_format(" %s ", flag);
        if (strstr(notable, word))
            bh_buffer_format(line, "%s%s", line->size ? " " : "", flag);
        free(word);
    }
    free(flags);
    struct bh_kernels kernels;
    bh_kernels_fill_best(&kernels);
    bh_buffer_format(line, "%s%s kernels", line->size ? "; " : "", kernels.name);
    return true;
}

static bool describe_memory(struct bh_buffer *line)
{
    size_t total = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    bh_buffer_format(line, "%s for models, of %s", bh_size_text(bh_machine_memory()).text,
                     bh_size_text(total).text);
    return true;
}

static bool describe_cgroup(struct bh_buffer *line)
{
    struct bh_cgroup_limits limits = bh_machine_cgroup_limits();
    if (limits.cpus < 0)
        bh_buffer_append_string(line, "no CPU quota");
    else
        bh_buffer_format(line, "a quota of %g CPUs", limits.cpus);
    if (limits.memory_left < 0)
        bh_buffer_append_string(line, ", no memory limit");
    else
        bh_buffer_format(line, ", %s of memory left",
                         bh_size_text((size_t)limits.memory_left).text);
    return true;
}

static bool describe_shared_memory(struct bh_buffer *line)
{
    int descriptor = memfd_create("bulkhead-doctor", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bool works = descriptor >= 0 && fallocate(descriptor, 0, 0, 1 << 21) == 0 &&
                 fcntl(descriptor, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW) == 0;
    if (works)
        bh_buffer_append_string(line, "works, and can be sealed");
    else
        bh_buffer_format(line,
                         "a sealed memfd cannot be made (%s); allow memfd_create, and raise "
                         "`ulimit -f`",
                         strerror(errno));
    if (descriptor >= 0)
        close(descriptor);
    char *huge = read_line("/sys/kernel/mm/transparent_hugepage/shmem_enabled", "");
    const char *chosen = huge ? strchr(huge, '[') : NULL;
    if (chosen)
        bh_buffer_format(line, "; huge pages: %.*s", (int)strcspn(chosen + 1, "]"), chosen + 1);
    free(huge);
    return works;
}

static bool describe_limits(struct bh_buffer *line)
{
    static const struct {
        const char *name;
        int resource;
    } sizes[] = {{"locked memory", RLIMIT_MEMLOCK},
                 {"address space", RLIMIT_AS},
                 {"file size", RLIMIT_FSIZE}};
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    bh_buffer_format(line, "open files %llu", (unsigned long long)limit.rlim_max);
    for (size_t at = 0; at < BH_COUNT(sizes); at++)
        if (getrlimit(sizes[at].resource, &limit) == 0)
            bh_buffer_format(line, ", %s %s", sizes[at].name,
                             limit.rlim_cur == RLIM_INFINITY ? "unlimited"
                                                             : bh_size_text(limit.rlim_cur).text);
    return true;
}

json_t *bh_doctor_describe_system(void)
{
    static const struct {
        const char *name;
        describer *describe;
    } rows[] = {
        {"build", describe_build},           {"programs", describe_programs},
        {"system", describe_kernel},         {"CPU", describe_cpu},
        {"CPU features", describe_features}, {"memory", describe_memory},
        {"cgroup", describe_cgroup},         {"shared memory", describe_shared_memory},
        {"limits", describe_limits},
    };
    json_t *facts = json_array();
    for (size_t at = 0; at < BH_COUNT(rows); at++) {
        struct bh_buffer line = {0};
        bool passed = rows[at].describe(&line);
        json_array_append_new(facts,
                              json_pack("{ss sb so}", "name", rows[at].name, "passed", passed,
                                        "text", bh_doctor_text(bh_buffer_slice(&line).data)));
        bh_buffer_release(&line);
    }
    return facts;
}
