// Keys and values in their pages (gpu_step.h), in octets of eight elements.

struct Format {
    uint type;
    uint token_bytes;
    uint codes;
    uint scales;
};

#define KEYS Format(KEY_TYPE, KEY_BYTES, KEY_CODES, KEY_SCALES)
#define VALUES Format(VALUE_TYPE, VALUE_BYTES, VALUE_CODES, VALUE_SCALES)

const uint KEY_OCTETS = (KEY_WIDTH + 7) / 8;
const uint VALUE_OCTETS = (VALUE_WIDTH + 7) / 8;

// `table` is the sequence's first entry in op.pages.
uint64_t find_head(uint table, uint token, uint head)
{
    return Addresses(op.pages).at[table + token / BH_PAGE_TOKENS] + op.slot_offset +
           head * HEAD_BYTES;
}

uint64_t find_codes(Format format, uint64_t head, uint token)
{
    return head + (format.codes + token % BH_PAGE_TOKENS * format.token_bytes);
}

// In halves from the format's `scales`.
uint scale_index(Format format, uint token, uint octet)
{
    uint blocks = format.token_bytes / (format.type == BH_TYPE_Q8_0 ? 32 : 16);
    return token % BH_PAGE_TOKENS * blocks + octet / 4;
}

mat2x4 read_octet(Format format, uint64_t head, uint token, uint octet)
{
    uint64_t codes = find_codes(format, head, token);
    if (format.type == BH_TYPE_F16) {
        uvec4 halves = Words4(codes).at[octet];
        return mat2x4(unpack_halves(halves.xy), unpack_halves(halves.zw));
    }
    float scale =
        unpackHalf2x16(uint(Shorts(head + format.scales).at[scale_index(format, token, octet)])).x;
    if (format.type == BH_TYPE_Q8_0) {
        uvec2 bytes = Words2(codes).at[octet];
        return mat2x4(signed_bytes(bytes.x), signed_bytes(bytes.y)) * scale;
    }
    uvec4 nibbles = uvec4(Words(codes).at[octet]) >> uvec4(0, 4, 8, 12);
    return mat2x4(vec4(nibbles & 15) - 8, vec4(nibbles >> 16 & 15) - 8) * scale;
}

// `extreme` is the element of the largest magnitude in the octet's block of 32.
void write_octet(Format format, uint64_t head, uint token, uint octet, mat2x4 values, float extreme)
{
    uint64_t codes = find_codes(format, head, token);
    if (format.type == BH_TYPE_F16) {
        OutWords4(codes).at[octet] = uvec4(pack_halves(values[0]), pack_halves(values[1]));
        return;
    }
    float scale = format.type == BH_TYPE_Q8_0 ? abs(extreme) / 127 : extreme / -8;
    if (octet % 4 == 0)
        OutShorts(head + format.scales).at[scale_index(format, token, octet)] =
            uint16_t(pack_halves(vec4(scale)).x & 0xFFFFu);
    ivec4 low = ivec4(roundEven(values[0] * inverse_of_scale(scale)));
    ivec4 high = ivec4(roundEven(values[1] * inverse_of_scale(scale)));
    if (format.type == BH_TYPE_Q8_0) {
        OutWords2(codes).at[octet] = uvec2(pack_bytes(low), pack_bytes(high));
        return;
    }
    ivec4 nibbles = (clamp(low + 8, 0, 15) | clamp(high + 8, 0, 15) << 16) << ivec4(0, 4, 8, 12);
    OutWords(codes).at[octet] = uint(nibbles.x | nibbles.y | nibbles.z | nibbles.w);
}
