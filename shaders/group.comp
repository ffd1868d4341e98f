// One workgroup sorts pairs into jobs for GEMM, each of one expert. Their order is left to chance,
// but no result depends on it.
#version 460
#define ARGUMENTS bh_group_arguments
#include "shaders/common.glsl"

shared uint counts[BH_MOST_EXPERTS];
shared uint first_jobs[BH_MOST_EXPERTS];
shared uint jobs_taken;

uint expert_of(uint pair)
{
    uint used = op.route.width / 2;
    return uint(load(op.route, pair / used, pair % used));
}

void write(uint job, uint word, uint value)
{
    OutWords(op.jobs).at[job * (2 + op.tile) + word] = value;
}

void main()
{
    uint thread = gl_LocalInvocationID.x;
    for (uint expert = thread; expert < op.experts; expert += THREADS)
        counts[expert] = 0;
    if (thread == 0)
        jobs_taken = 0;
    barrier();
    for (uint pair = thread; pair < op.pairs; pair += THREADS)
        atomicAdd(counts[expert_of(pair)], 1);
    barrier();

    for (uint expert = thread; expert < op.experts; expert += THREADS) {
        uint count = counts[expert];
        uint job = atomicAdd(jobs_taken, divide_up(count, op.tile));
        first_jobs[expert] = job;
        counts[expert] = 0;
        for (uint first = 0; first < count; first += op.tile, job++) {
            write(job, 0, expert);
            write(job, 1, min(op.tile, count - first));
        }
    }
    barrier();

    for (uint job = jobs_taken + thread; job < op.job_count; job += THREADS)
        write(job, 1, 0);
    for (uint pair = thread; pair < op.pairs; pair += THREADS) {
        uint expert = expert_of(pair);
        uint place = atomicAdd(counts[expert], 1);
        write(first_jobs[expert] + place / op.tile, 2 + place % op.tile, pair);
    }
}
