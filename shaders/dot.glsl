// OpSDot of four packed bytes, spelled in SPIR-V because older compilers have no name for it.
#extension GL_EXT_spirv_intrinsics : require

spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019],
                  id = 4450)
int packed_signed_dot(int one, int other, spirv_literal int format);

int dot_of_bytes(uint one, uint other)
{
    return packed_signed_dot(int(one), int(other), 0);
}
