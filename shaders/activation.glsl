// The activations of plan.h. All rest on exp(): Vulkan asks little precision of log() near 1, and
// some drivers' tanh() overflows.
#ifndef ACTIVATION_GLSL
#define ACTIVATION_GLSL

float sigmoid(float x)
{
    return 1 / (1 + exp(-x));
}

float silu(float x)
{
    return x * sigmoid(x);
}

float safe_tanh(float x)
{
    return 2 * sigmoid(2 * x) - 1;
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1.
float softplus(float x)
{
    float e = exp(-abs(x));
    float z = e / (2 + e);
    float series = 0;
    [[unroll]] for (int power = 13; power > 0; power -= 2)
        series = series * z * z + 2.0 / power;
    return max(x, 0) + z * series;
}

// Abramowitz and Stegun's formula 7.1.26 for erf, good to 1.5e-7.
float normal_distribution(float x)
{
    float t = 1 / (1 + 0.3275911 * sqrt(0.5) * abs(x));
    float series =
        0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    float tail = 0.5 * t * series * exp(-0.5 * x * x);
    return x < 0 ? tail : 1 - tail;
}

// activation(x) * up. Comparisons keep a NaN, where min() need not.
float activate(uint activation, float x, float up)
{
    if (activation == BH_IDENTITY)
        return x * up;
    if (activation == BH_EXACT_GELU)
        return x * normal_distribution(x) * up;
    if (activation == BH_SOFTPLUS)
        return softplus(x) * up;
    if (activation == BH_TANH)
        return safe_tanh(x) * up;
    if (activation == BH_CLAMPED_SILU) {
        x = x > 7 ? 7 : x;
        up = (abs(up) > 7 ? 7 * sign(up) : up) + 1;
    }
    float steepness = activation == BH_SILU || activation == BH_SIGMOID ? 1
                      : activation == BH_GELU ? 1.5957691216 * (1 + 0.044715 * x * x)
                                              : 1.702;
    return (activation == BH_SIGMOID ? 1 : x) * sigmoid(steepness * x) * up;
}

#endif
