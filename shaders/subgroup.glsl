// All that shaders use of subgroups. Pipelines are made with whole subgroups of SUBGROUP threads.

uint thread_number()
{
    return gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
}

// The value of the thread whose number differs in `bit`, which is below SUBGROUP. The whole
// workgroup calls it together.
uvec4 exchange(uvec4 value, uint bit)
{
    return subgroupShuffleXor(value, bit);
}
