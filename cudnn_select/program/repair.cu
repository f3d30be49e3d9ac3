// Mends a result that faster steps may have spoiled. They only ever make an output non-finite (or
// lose it below float16's range), so each such output is summed again, straight from the inputs.
//
// With FINISHES, `sums` still lacks the epilogue, and every output is written. Without it, `sums`
// is the finished result, and on finite data this kernel only reads it.
//
// NANS, INFS, ZERO and RANGE say which values are doubted. A TEAM of 1 or THREADS sums each output.

#include "channels.cuh"
#include "edges.cuh"

enum Written { X, W, Y };

struct Axis {
    Divisor extent, stride;  // `extent` counts what is summed over: taps, or pixels of dy
    int size, out_size, kernel, dilation, pad;
};

struct Repair {
    Wide x[5], w[5], y[5];  // strides
    Wide shape[5];          // of the result
    double scale, bias_scale;  // that `sums` already has in it
    Axis axis[3];
    int c, k;  // within a group
    int depth, positions;  // a sum has `depth` terms at each position
    int channels_last, mirrored, padded, conjugate_a, conjugate_b;
    Channels channels;
};

constexpr int EACH = 4, BATCH = 8 / PARTS;  // loads in flight: of the result, and of each input

struct Sum {
    double at[PARTS];

    __device__ bool is_finite() const { return at[0] - at[0] == 0 && at[COMPLEX] - at[COMPLEX] == 0; }
    __device__ bool is_nan() const { return at[0] != at[0] && at[COMPLEX] != at[COMPLEX]; }
};

struct Output {
    Wide at[5];

    __device__ Output(const Repair &s, Wide index) {
        if (s.channels.small) locate(s, unsigned(index));  // which divides several times as fast
        else locate(s, index);
    }

    template <typename Index> __device__ void locate(const Repair &s, Index index) {
        const auto pop = [&](int d) { at[d] = index % Index(s.shape[d]), index /= Index(s.shape[d]); };
        if (s.channels_last) pop(1);
        pop(4), pop(3), pop(2);
        if (!s.channels_last) pop(1);
        at[0] = index;
    }
};

struct Walk {
    Wide at, step;
};

// All the loads go out together. A first input that is not `held` is the border's fill.
template <int N>
__device__ inline void add_terms(Value &sum, const Operands &o, const Repair &s, Walk &a, Walk &b, bool held) {
    Value left[N], right[N];
#pragma unroll
    for (int i = 0; i < N; ++i, a.at += a.step, b.at += b.step) {
        left[i] = read_value<IMAGE>(o.in, held ? a.at : 0);
        right[i] = read_value<WEIGHTS>(o.other, b.at);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
        if (!held) left[i] = fill_of(o);
        if (s.conjugate_a) left[i].conjugate();
        if (s.conjugate_b) right[i].conjugate();
        if (!is_negligible(right[i])) add_product(sum, left[i], right[i]);
    }
}

// An output's terms at one position: over its channels, or for a filter gradient over the batch.
__device__ inline Value terms_at(const Operands &o, const Repair &s, const Output &output, int position) {
    const Wide *at = output.at;
    Wide x = 0, w = 0, y = 0;
    bool exists = position < s.positions, held = true;
#pragma unroll
    for (int d = 2; d >= 0; --d) {
        const Axis &axis = s.axis[d];
        const int digit = axis.extent.pop(position), own = at[2 + d], tap = WRITTEN == W ? own : digit;
        const int reach = (s.mirrored ? axis.kernel - 1 - tap : tap) * axis.dilation - axis.pad;
        int out = WRITTEN == W ? digit : own, in = own;
        if (WRITTEN == X) {
            out = own - reach;
            exists &= out >= 0 && axis.stride.pop(out) == 0 && out < axis.out_size;
        } else {
            in = within(out * axis.stride.value + reach, axis.size);
            held &= in >= 0;
        }
        x += in * s.x[2 + d], w += tap * s.w[2 + d], y += out * s.y[2 + d];
    }
    Value sum = {};
    if (!exists || !(held || s.padded)) return sum;

    Walk a, b;
    if (WRITTEN == Y) {
        a = {x + at[0] * s.x[0] + int(at[1]) / s.k * s.c * s.x[1], s.x[1]};
        b = {w + at[1] * s.w[0], s.w[1]};
    } else if (WRITTEN == X) {
        const int first = int(at[1]) / s.c * s.k;
        a = {y + at[0] * s.y[0] + first * s.y[1], s.y[1]};
        b = {w + first * s.w[0] + int(at[1]) % s.c * s.w[1], s.w[0]};
    } else {
        a = {x + (int(at[0]) / s.k * s.c + at[1]) * s.x[1], s.x[0]};
        b = {y + at[0] * s.y[1], s.y[0]};
    }
    int left = s.depth;
    for (; left >= BATCH && !sum.is_nan(); left -= BATCH) add_terms<BATCH>(sum, o, s, a, b, held);
    for (; left && !sum.is_nan(); --left) add_terms<1>(sum, o, s, a, b, held);
    return sum;
}

__device__ inline Sum team_total(Sum sum) {
    __shared__ double sums[TEAM];
    for (int part = 0; part < PARTS * (TEAM > 1); ++part) {
        sum.at[part] = block_sum(sum.at[part], sums);
        __syncthreads();
    }
    return sum;
}

__device__ inline bool team_any(bool own) { return TEAM > 1 ? __syncthreads_or(own) : own; }

// The round in which some output of a filter gradient last met a NaN. One bad pixel spoils them
// all, so teams start at different rounds, and all try the one that is named here. It only ever
// saves time: any value, from any launch, gives the same result.
__device__ int hint;

__device__ inline int read_hint() {
    __shared__ int agreed;
    if (TEAM == 1) return *(volatile int *)&hint;
    __syncthreads();
    if (threadIdx.x == 0) agreed = *(volatile int *)&hint;
    __syncthreads();
    return agreed;
}

// It stops at the first NaN, so that a tensor full of them costs little.
__device__ inline Sum direct_sum(const Operands &o, const Repair &s, const Output &output) {
    const int rounds = (s.positions + TEAM - 1) / TEAM, lane = threadIdx.x % TEAM;
    int next = WRITTEN == W ? Wide(blockIdx.x) * rounds / gridDim.x : 0, tried = -1;
    Sum sum = {};
    for (int left = rounds; left;) {
        const int hinted = WRITTEN == W ? read_hint() : tried;
        const bool follows_hint = hinted != tried && inside(hinted, rounds);
        const int round = follows_hint ? hinted : next;
        const Value terms = terms_at(o, s, output, round * TEAM + lane);
        Sum more = sum;
        for (int part = 0; part < PARTS; ++part) more.at[part] += terms.at[part];
        if (team_any(!more.is_finite())) {
            const Sum total = team_total(more);
            if (total.is_nan()) {
                if (WRITTEN == W && !follows_hint) *(volatile int *)&hint = round;
                return total;
            }
        }
        tried = hinted;
        if (!follows_hint) sum = more, next = next + 1 == rounds ? 0 : next + 1, --left;
    }
    return team_total(sum);
}

// With RANGE the sums were rounded to float16 before the last factor, which may bring them back.
__device__ inline bool is_doubted(Real value, const Blend &blend) {
    const Real size = fabs(value), factor = fabs(blend.alpha);
    if (!blend.o.mend) return false;
    if (ZERO && value == 0) return true;
    if (RANGE && factor > 16 && size < Real(0x1p-14)) return true;
    if (INFS || (RANGE && factor < 1)) return !(size - size == 0);
    return NANS && value != value;
}

__device__ inline bool is_doubted_at(const Operands &o, const Blend &blend, Wide index) {
    const T *parts = o.sums + index * PARTS;
    return is_doubted(widen(parts[0]), blend) || is_doubted(widen(parts[COMPLEX]), blend);
}

__device__ inline void write_one(const Operands &o, const Repair &s, const Blend &blend, Wide index, bool doubted) {
    const Output output(s, index);
    const Sum sum = doubted ? direct_sum(o, s, output) : Sum{};
    if (doubted && threadIdx.x % TEAM) return;
    Real values[PARTS], shifts[PARTS];
    for (int part = 0; part < PARTS; ++part) {
        const int channel = output.at[1] * PARTS + part;
        values[part] = doubted ? Real(s.scale * sum.at[part]) : widen(o.sums[index * PARTS + part]);
        if (doubted && s.bias_scale) values[part] += Real(s.bias_scale) * blend.bias(channel);
        shifts[part] = blend.shift(channel);
    }
    blend.mix(values, shifts, o.out + index * PARTS);
    store(o.out + index * PARTS, narrow(values));
}

// A thread has one output at most, and the block's team takes the doubted ones in turn.
__device__ inline void by_teams(const Operands &o, const Repair &s, const Blend &blend) {
    __shared__ bool doubted[THREADS];
    const Wide own = Wide(threadIdx.x) * gridDim.x + blockIdx.x;
    const bool exists = own < s.channels.count;
    const bool mine = doubted[threadIdx.x] = exists && is_doubted_at(o, blend, own);
    if (FINISHES && exists && !mine) write_one(o, s, blend, own, false);
    if (!__syncthreads_or(mine)) return;
    for (int t = 0; t < THREADS; ++t)
        if (doubted[t]) write_one(o, s, blend, Wide(t) * gridDim.x + blockIdx.x, true);
}

// The last blocks go first, since what was written last is likeliest to be in L2.
__device__ inline void by_threads(const Operands &o, const Repair &s, const Blend &blend) {
    constexpr int RUN = VECTOR * PARTS, PACKS = WRITTEN == W ? 1 : EACH;
    const Wide first = Wide(gridDim.x - 1 - blockIdx.x) * (PACKS * THREADS * VECTOR), count = s.channels.count;
    const auto index_of = [&](int i) { return first + (i * THREADS + threadIdx.x) * VECTOR; };
    Pack<RUN> packs[PACKS];
#pragma unroll
    for (int i = 0; i < PACKS; ++i) packs[i] = load<RUN>(o.sums + min(index_of(i), count - VECTOR) * PARTS);
    bool any = false;
#pragma unroll
    for (int e = 0; e < PACKS * RUN; ++e) any |= is_doubted(packs[e / RUN][e % RUN], blend);
    if (__syncthreads_or(any) || (FINISHES && COMPLEX)) {
        const Wide end = min(count, first + PACKS * THREADS * VECTOR);
#pragma unroll 1
        for (Wide index = first + threadIdx.x; index < end; index += THREADS) {
            const bool doubted = is_doubted_at(o, blend, index);
            if (FINISHES || doubted) write_one(o, s, blend, index, doubted);
        }
    } else if (FINISHES) {
#pragma unroll
        for (int i = 0; i < PACKS; ++i) {
            const Wide index = index_of(i);
            if (index < count) store(o.out + index, blend(packs[i], o.out + index, s.channels.from(index)));
        }
    }
}

#undef KERNEL
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 4) void

KERNEL repair(Operands o, Repair s) {
    const Blend blend(o);
    if constexpr (TEAM > 1) by_teams(o, s, blend);
    else by_threads(o, s, blend);
}
