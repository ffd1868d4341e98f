// Subgroups of any size, made of shared memory, since lavapipe has none wider than 16.

shared uvec4 exchanged[THREADS];

uint thread_number()
{
    return gl_LocalInvocationID.x;
}

// A thread outside the subgroup gives a NaN, as hardware gives anything.
uvec4 exchange(uvec4 value, uint bit)
{
    barrier();
    exchanged[thread_number()] = value;
    barrier();
    return bit < SUBGROUP ? exchanged[thread_number() ^ bit] : uvec4(0x7FC00000u);
}
