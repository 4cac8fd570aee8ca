// The weight formats in VRAM: how each is packed at load, and unpacked into the a of mma().
//
// A unit is 16 rows by 64 columns. A matrix is [expert][band of 256 rows][64 columns][16 rows], so that a band's
// units for some columns are one copy; the last band may be lower.
// Lane (g, t) of a warp holds what it needs of a unit for four
// steps of 16 columns: in step s, register r is row 2g + r % 2, columns 16s + 8 (r / 2) + 2t and the next. Adjacent
// rows thus end in one lane, which lets it store both at once, or join a gate with its up. A unit is the lanes' codes,
// in runs of up to four words so that a warp's loads are dense, then the scales of each g. Codes are the file's own.
// Scales are multiplied out to halves.
#pragma once

#include "engine/cuda/device.cuh"

constexpr int BAND_UNITS = BAND_ROWS / (int)UNIT_ROWS;

// A row of units: where one is, and how far on the next one is.
struct UnitRow {
    uint8_t *first;
    int stride;

    __device__ static UnitRow find(const Matrix &matrix, int expert, int down, int across) {
        int above = down & -BAND_UNITS, height = min(divide_up(matrix.rows, UNIT_ROWS) - above, BAND_UNITS);
        size_t index = above * (matrix.columns / UNIT_COLUMNS) + across * height + down - above;
        return {matrix.units + expert * matrix.expert_bytes + index * matrix.unit_bytes, height * matrix.unit_bytes};
    }
};

// Rows 2g and 2g + 1 of a unit, on their way in.
struct RowPair {
    QuantGroup groups[2][2]; // [row][column / 32], for quantised tensors
    float weights[2][UNIT_COLUMNS];

    __device__ static int column(int t, int step, int r, int element) {
        return 16 * step + r / 2 * 8 + 2 * t + element;
    }

    __device__ int code(int t, int step, int r, int element) const {
        return groups[r % 2][step / 2].codes[column(t, step, r, element) % QUANT_GROUP];
    }

    __device__ uint32_t scales(int step) const {
        return pack_pair(groups[0][step / 2].scales[step % 2], groups[1][step / 2].scales[step % 2]);
    }

    // The weights that the code `centre` stands for.
    __device__ uint32_t offsets(int step, int centre) const {
        const QuantGroup &upper = groups[0][step / 2], &lower = groups[1][step / 2];
        return pack_pair((float)centre * upper.scales[0] - upper.minimum,
                         (float)centre * lower.scales[0] - lower.minimum);
    }

    // The code's place among a step's two words of bytes.
    __device__ uint32_t byte(int t, int step, int r, int element) const {
        return (uint32_t)(code(t, step, r, element) + 128) << (r % 2 * 16 + element * 8);
    }
};

template <int CODE_WORDS, int SCALE_WORDS>
struct Unit {
    static constexpr int WORDS = CODE_WORDS + SCALE_WORDS, BYTES = (CODE_WORDS * WARP + SCALE_WORDS * 8) * 4;
    static constexpr int PLANES = 1;        // the weight is the sum of this many halves
    static constexpr float LARGEST = 65504; // weight
    uint32_t codes[CODE_WORDS], scales[SCALE_WORDS + !SCALE_WORDS];

    // Calls move(vector, offset in the unit) for each run of this lane's words.
    template <class Move>
    __device__ void for_each_run(int lane, Move move) {
#pragma unroll
        for (int word = 0; word + 4 <= CODE_WORDS; word += 4)
            run<4>(codes + word, (word * WARP + lane * 4) * 4, move);
        constexpr int REST = CODE_WORDS % 4, DONE = CODE_WORDS - REST;
        run<REST>(codes + DONE, (DONE * WARP + lane * REST) * 4, move);
        constexpr int SECOND = SCALE_WORDS > 4 ? SCALE_WORDS - 4 : 0, FIRST = SCALE_WORDS - SECOND;
        run<FIRST>(scales, (CODE_WORDS * WARP + lane / 4 * FIRST) * 4, move);
        run<SECOND>(scales + FIRST, (CODE_WORDS * WARP + 8 * FIRST + lane / 4 * SECOND) * 4, move);
    }

    __device__ void load_shared(const uint8_t *unit, int lane = lane_index()) {
        for_each_run(lane, [=](auto vector, int offset) { return at<decltype(vector)>(unit + offset); });
    }

    __device__ void store(uint8_t *unit, int lane) {
        for_each_run(lane, [=](auto vector, int offset) { return at<decltype(vector)>(unit + offset) = vector; });
    }

  private:
    template <int COUNT, class Move>
    __device__ static void run(uint32_t *words, int offset, Move move) {
        if constexpr (COUNT == 4) {
            uint4 moved = move(uint4{words[0], words[1], words[2], words[3]}, offset);
            words[0] = moved.x, words[1] = moved.y, words[2] = moved.z, words[3] = moved.w;
        } else if constexpr (COUNT == 2) {
            uint2 moved = move(uint2{words[0], words[1]}, offset);
            words[0] = moved.x, words[1] = moved.y;
        } else if constexpr (COUNT == 1) {
            words[0] = move(words[0], offset);
        }
    }
};

// Each format has pack(), which adds one weight to a zeroed unit, and unpack(), which gives one step's registers.

struct UnitQ8 : Unit<8, 2> {
    __device__ void pack(const RowPair &rows, int t, int step, int r, int element) {
        codes[2 * step + r / 2] |= rows.byte(t, step, r, element);
        scales[step / 2] = rows.scales(step);
    }

    __device__ void unpack(uint32_t (&a)[4], int step, int) const {
#pragma unroll
        for (int r = 0; r < 4; r++)
            a[r] = pair_mul(bytes_to_pair(codes[2 * step + r / 2], r % 2), pair_spread(scales[step / 2], r % 2));
    }
};

// Holds any quantised type, for a gate and an up whose types have no narrower format in common.
struct UnitMixed : Unit<8, 6> {
    __device__ void pack(const RowPair &rows, int t, int step, int r, int element) {
        codes[2 * step + r / 2] |= rows.byte(t, step, r, element);
        scales[step] = rows.scales(step);
        scales[4 + step / 2] = rows.offsets(step, 0);
    }

    __device__ void unpack(uint32_t (&a)[4], int step, int) const {
#pragma unroll
        for (int r = 0; r < 4; r++)
            a[r] = pair_fma(bytes_to_pair(codes[2 * step + r / 2], r % 2), pair_spread(scales[step], r % 2),
                            pair_spread(scales[4 + step / 2], r % 2));
    }
};

// Nibbles that index IQ4's codes, which are held in four registers.
struct UnitIq4 : Unit<4, 2> {
    __device__ void pack(const RowPair &rows, int t, int step, int r, int element) {
        int code = rows.code(t, step, r, element), nibble = 0;
        while (quant_iq4_code(nibble) < code)
            nibble++;
        codes[step] |= (uint32_t)nibble << (8 * r + 4 * element);
        scales[step / 2] = rows.scales(step);
    }

    // The sizes of the first 8 codes, which are the negative ones, or of the others; 0 for a nibble from 8 on.
    __device__ static uint32_t sizes(bool is_negative, uint32_t nibbles) {
        uint64_t table = is_negative ? ~quant_iq4_codes(0) + 0x0101010101010101u : quant_iq4_codes(1);
        // Adding a zero that the compiler does not know keeps it from loading the constant again for each use.
        return bytes_or_signs((uint32_t)table + threadIdx.z, (uint32_t)(table >> 32), nibbles);
    }

    __device__ void unpack(uint32_t (&a)[4], int step, int) const {
#pragma unroll
        for (int r = 0; r < 4; r++) {
            int shift = r / 2 * 16;
            uint32_t bytes =
                0x80808080 + sizes(false, (codes[step] ^ 0x88888888) >> shift) - sizes(true, codes[step] >> shift);
            a[r] = pair_mul(bytes_to_pair(bytes, r % 2), pair_spread(scales[step / 2], r % 2));
        }
    }
};

// Four bits of each code in a word for each step, and the rest in further words. Signed codes have a scale for each
// step; the others have a scale and an offset for two steps. Codes are centred before scaling.
template <int BITS, bool IS_SIGNED>
struct UnitNarrow : Unit<BITS, 4> {
    using Unit<BITS, 4>::codes, Unit<BITS, 4>::scales;
    static constexpr int EXTRA = BITS - 4, CENTRE = 1 << (BITS - 1);

    // Where the extra bits of registers r and r + 1 lie, 4 bits apart, counted in 16-bit halves of the further words.
    __device__ static constexpr int extra_bit(int step, int r) {
        int index = (2 * step + r / 2) * EXTRA;
        return index / 4 * 8 + index % 4;
    }

    __device__ void pack(const RowPair &rows, int t, int step, int r, int element) {
        uint32_t code = rows.code(t, step, r, element) + (IS_SIGNED ? CENTRE : 0);
        codes[step] |= (code & 15) << (4 * r + 16 * element);
        if constexpr (EXTRA > 0)
            codes[4 + extra_bit(step, r) / 16] |= code >> 4 << (extra_bit(step, r) % 16 + r % 2 * 4 + 16 * element);
        scales[step] = IS_SIGNED || step % 2 == 0 ? rows.scales(step) : rows.offsets(step, CENTRE);
    }

    __device__ void unpack(uint32_t (&a)[4], int step, int) const {
#pragma unroll
        for (int r = 0; r < 4; r++) {
            // A code in the lowest bits of the half 1024, or 4 bits up in the half 64, is added to it exactly.
            int place = r % 2 * 4;
            uint32_t base = r % 2 ? 0x54005400 : 0x64006400;
            uint32_t pair = mask_or(codes[step] >> (r / 2 * 8), 0x000f000f << place, base);
            if constexpr (EXTRA > 0) {
                uint32_t word = codes[4 + extra_bit(step, r) / 16];
                int bit = extra_bit(step, r) % 16;
                pair = mask_or(bit < 4 ? word << (4 - bit) : word >> (bit - 4),
                               ((1 << EXTRA) - 1) * 0x00100010 << place, pair);
            }
            pair = pair_sub(pair, base | CENTRE * 0x00010001 << place);
            a[r] = IS_SIGNED
                       ? pair_mul(pair, pair_spread(scales[step], r % 2))
                       : pair_fma(pair, pair_spread(scales[step & 2], r % 2), pair_spread(scales[step | 1], r % 2));
        }
    }
};

// E2M1's three bits, put at bit 9 of a half, give its value over 2^14. A scale is the upper byte of a half and holds
// 2^10 of that factor, so weights from 2^-20 to 192 are exact.
struct UnitFp4 : Unit<4, 1> {
    static constexpr float GAIN = 16, LARGEST = 192;

    __device__ static constexpr int sign_shift(int r) { return r == 0 ? 0 : r == 1 ? 3 : r - 1; }

    __device__ void pack(const RowPair &rows, int t, int step, int r, int element) {
        int code = rows.code(t, step, r, element), size = abs(code);
        uint32_t bits = size <= 4 ? size : size == 6 ? 5 : size == 8 ? 6 : 7;
        codes[step] |= (bits << (9 - 3 * r) | (code < 0 ? 0x8000u >> sign_shift(r) : 0)) << 16 * element;
        uint32_t scale = pack_pair(rows.groups[r % 2][step / 2].scales[0] * (2 << 14) / GAIN, 0);
        scales[0] |= scale >> 8 << (step / 2 * 16 + r % 2 * 8);
    }

    __device__ void unpack(uint32_t (&a)[4], int step, int) const {
        uint32_t word = codes[step], both = __byte_perm(scales[0], 0, step / 2 ? 0x3424 : 0x1404);
#pragma unroll
        for (int r = 0; r < 4; r++) {
            // One product shifts a sign and a size by different amounts. Its other terms fall outside the mask.
            uint32_t own = word & (0x0e000e00u >> 3 * r | 0x80008000u >> sign_shift(r));
            uint32_t moved = r < 2 ? word << 3 * r : own * (1 << 3 * r | 1 << sign_shift(r));
            a[r] = pair_mul(moved & 0x8e008e00, pair_spread(both, r % 2));
        }
    }
};

// F32 is a half and the half nearest to what that leaves, which together keep 22 bits.
template <int HALVES>
struct UnitFloat : Unit<16 * HALVES, 0> {
    using Unit<16 * HALVES, 0>::codes;
    static constexpr int PLANES = HALVES;

    __device__ void pack(const RowPair &rows, int t, int step, int r, int element) {
        float weight = rows.weights[r % 2][RowPair::column(t, step, r, element)];
#pragma unroll
        for (int plane = 0; plane < PLANES; plane++) {
            uint32_t half = pack_pair(weight, 0);
            codes[16 * plane + 4 * step + r] |= half << 16 * element;
            weight -= unpack_pair(half).x;
        }
    }

    __device__ void unpack(uint32_t (&a)[4], int step, int plane) const {
#pragma unroll
        for (int r = 0; r < 4; r++)
            a[r] = codes[16 * plane + 4 * step + r];
    }
};

// For 8 tokens, laid out as the c of mma(). Steps alternate between the two, so that they need not wait for each other.
struct UnitSums {
    float of_steps[2][4];

    __device__ float4 total() const {
        const auto &[even, odd] = of_steps;
        return {even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]};
    }
};

// Adds a unit in shared memory, times some eights of tokens, to their sums. `input` is this lane's row for
// load_matrices(): its token is lane % 8, and it starts 8 * (lane / 8) columns into the unit.
template <class U, int EIGHTS = 1, int EIGHT_BYTES = 0>
__device__ __forceinline__ void multiply_unit(UnitSums *sums, const uint8_t *bytes, const uint8_t *input, int lane) {
    uint32_t a[4], b[EIGHTS][2][4];
    U unit = {};
    unit.load_shared(bytes, lane);
#pragma unroll
    for (int i = 0; i < 2 * EIGHTS; i++)
        load_matrices(b[i / 2][i % 2], input + i / 2 * EIGHT_BYTES + i % 2 * UNIT_COLUMNS);
#pragma unroll
    for (int i = 0; i < 4 * U::PLANES; i++) {
        unit.unpack(a, i % 4, i / 4);
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++)
            mma(sums[eight].of_steps[i % 2], a, b[eight][i / 2 % 2][i % 2 * 2], b[eight][i / 2 % 2][i % 2 * 2 + 1]);
    }
}

template <class UnitType>
struct FormatTag {
    using Type = UnitType;
};

// Calls visit(FormatTag<the format's unit>).
#pragma nv_exec_check_disable
template <class Visit>
__host__ __device__ __forceinline__ void with_format(Format format, Visit visit) {
    switch (format) {
    case FORMAT_FP4:
        return visit(FormatTag<UnitFp4>());
    case FORMAT_IQ4:
        return visit(FormatTag<UnitIq4>());
    case FORMAT_Q4:
        return visit(FormatTag<UnitNarrow<4, false>>());
    case FORMAT_Q5:
        return visit(FormatTag<UnitNarrow<5, false>>());
    case FORMAT_Q3:
        return visit(FormatTag<UnitNarrow<4, true>>());
    case FORMAT_Q6:
        return visit(FormatTag<UnitNarrow<6, true>>());
    case FORMAT_Q8:
        return visit(FormatTag<UnitQ8>());
    case FORMAT_MIXED:
        return visit(FormatTag<UnitMixed>());
    case FORMAT_F16:
        return visit(FormatTag<UnitFloat<1>>());
    case FORMAT_F32:
        return visit(FormatTag<UnitFloat<2>>());
    }
    __builtin_unreachable();
}

// What sums of unpacked weights are to be multiplied by.
__device__ inline float format_gain(Format format) {
    return format == FORMAT_FP4 ? UnitFp4::GAIN : 1;
}
