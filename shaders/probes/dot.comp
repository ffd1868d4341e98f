// Compiles where the variants with the integer dot product do.
#version 460
#include "shaders/dot.glsl"

shared uint word;

void main()
{
    word = dot_of_bytes(word, word);
}
