// Quantizes plain weights for pack.cu. Each group tries several scales, and keeps the one with the
// least squared error. The scale of round-to-nearest is among them.
#include "record/source.cuh"

constexpr bool E2M1 = CODE_TYPE == TYPE_E2M1, BY_ROW = SCALE_TYPE == TYPE_NONE && BITS == 8;
constexpr int GROUP_LANES = BY_ROW ? 32 : 4;

// The scales tried are 1 + STEP * i times the one that just holds the group. Integers gain by
// clipping, and floats by a grid that fits better.
constexpr int FIRST_TRY = INTEGER ? 0 : -2, TRIES = 16;
constexpr float STEP = !INTEGER ? 1.f / 16 : BITS == 8 ? -1.f / 128 : -1.f / 48;

// NVFP4's factor gives the row's largest group this scale, which leaves room for the larger tries.
constexpr float LARGEST_E4M3_SCALE = 256;

struct Rounded {
    u32 code;
    float value;
};

struct Grid {
    float scale, inverse, zero;

    // `low` and `high` bound the group, and include 0.
    DEVICE Grid(float low, float high, float stretch)
    {
        constexpr float STEPS = E2M1        ? 6
                                : !INTEGER  ? 448
                                : ZERO_BITS ? (1 << BITS) - 1
                                            : FIXED_ZERO - 1;
        scale = (ZERO_BITS ? high - low : fmaxf(high, -low)) / STEPS * stretch;
        if constexpr (E2M1)
            scale = e4m3_magnitude(e4m3_pair(scale, 0) % 256);
        else if constexpr (SCALE_TYPE != TYPE_NONE)
            scale = rounded<SCALE_TYPE>(scale);
        inverse = scale >= 0x1p-126f ? 1 / scale : 0;
        // Clipping takes from both ends.
        zero = ZERO_BITS ? fminf(rintf(-low * stretch * inverse), STEPS) : FIXED_ZERO;
    }

    DEVICE Rounded round(float weight) const
    {
        const float steps = weight * inverse;
        if constexpr (INTEGER) {
            const float code = fminf(fmaxf(rintf(steps) + zero, 0), (1 << BITS) - 1);
            return {(u32)code, (code - zero) * scale};
        } else if constexpr (E2M1) {
            const float size = fabsf(steps);
            // The levels lie 0.5 apart up to 2, then 1 up to 4, then 2.
            const float binade = size < 2 ? 0 : size < 4 ? 1 : 2, apart = fmaxf(binade, 0.5f);
            const float count = rintf(fminf(size, 6) / apart);
            return {(u32)(count + 2 * binade) | (steps < 0) * 8,
                    copysignf(count * apart * scale, steps)};
        } else {
            const u32 code = e4m3_pair(steps, 0) % 256;
            return {code, copysignf(e4m3_magnitude(code) * scale, steps)};
        }
    }
};

// Columns `begin` to `end` of a row, over `factor`, as LANES neighbouring lanes share them.
template <int LANES>
struct Span {
    const pack_field &weights;
    int row, begin, end;
    float factor;

    template <class Visit>
    DEVICE void for_each(Visit visit) const
    {
        for (int column = begin + threadIdx.x % LANES; column < end; column += LANES)
            visit(column, E2M1 ? read_float(weights, row, column) / factor
                               : read_float(weights, row, column));
    }

    // With all lanes of the warp.
    template <class Term, class Join>
    DEVICE float reduce(Term term, Join join) const
    {
        float result = 0;
        for_each([&](int, float weight) { result = join(result, term(weight)); });
        UNROLL
        for (int distance = 1; distance < LANES; distance *= 2)
            result = join(result, __shfl_xor_sync(~0u, result, distance));
        return result;
    }

    template <class Term>
    DEVICE float largest(Term term) const
    {
        return reduce(term, [](float a, float b) { return fmaxf(a, b); });
    }

    template <class Term>
    DEVICE float sum(Term term) const
    {
        return reduce(term, [](float a, float b) { return a + b; });
    }
};

// A group with a weight that is not finite gets NaN as its scale.
DEVICE Grid search(const Span<GROUP_LANES> &group)
{
    const float low = -group.largest([](float weight) { return -weight; });
    const float high = group.largest([](float weight) { return weight; });
    // Errors are relative, so that their squares neither overflow nor vanish.
    const float unit = 1 / fmaxf(fmaxf(high, -low), 0x1p-126f);
    Grid best(low, high, 1);
    float least = not_a_number();
    NO_UNROLL
    for (int i = FIRST_TRY; i < FIRST_TRY + TRIES; i++) {
        const Grid grid(low, high, 1 + STEP * (float)i);
        const float error = group.sum([&](float weight) {
            const float difference = (grid.round(weight).value - weight) * unit;
            return difference * difference;
        });
        if (isfinite(error) && !(error >= least))
            least = error, best = grid;
    }
    if (isnan(least))
        best.scale = least;
    return best;
}

extern "C" __global__ void __launch_bounds__(QUANTIZE_THREADS) quantize(quantize_args args)
{
    const int index = (int)(blockIdx.x * (QUANTIZE_THREADS / 32) + threadIdx.x / 32);
    if (index >= args.rows)
        return;
    const int lane = threadIdx.x % 32, row = args.first_row + index * args.row_step;
    float factor = 1;
    if constexpr (E2M1) {
        const float largest = Span<32>{args.weights, row, 0, args.inputs, 1}.largest(
            [](float weight) { return isfinite(weight) ? fabsf(weight) : 0; });
        factor = fmaxf(largest / (6 * LARGEST_E4M3_SCALE), 0x1p-126f);
        args.factors[row] = factor;
    }
    NO_UNROLL
    for (int first = 0; first < args.groups; first += 32 / GROUP_LANES) {
        const int group = first + lane / GROUP_LANES,
                  begin = min(group, args.groups) * args.group_size;
        const Span<GROUP_LANES> span = {args.weights, row, begin,
                                        min(begin + args.group_size, args.inputs), factor};
        const Grid grid = search(span);
        span.for_each([&](int column, float weight) {
            args.codes[(i64)row * args.inputs + column] = grid.round(weight).code;
        });
        if (group >= args.groups || lane % GROUP_LANES)
            continue;
        args.scales[(i64)row * args.groups + group] = grid.scale;
        if constexpr (ZERO_BITS)
            args.zeros[(i64)row * args.groups + group] = (u8)grid.zero;
    }
}
