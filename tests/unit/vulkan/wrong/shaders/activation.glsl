// Deliberately wrong.
float silu(float x)
{
    return x;
}
