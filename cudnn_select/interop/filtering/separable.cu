// A sum of up to three terms, each filtered down the columns of a plane and then along its rows.
//
// Only the dtypes are compiled in, so a new size, border or number of taps costs no compiling.
// A row has `inner` values at each position, as a colour picture has. A block takes a tile: it
// filters the columns into shared memory, and then the rows from there.

#include "edges.cuh"

constexpr int DOWN = 8, ALONG = 7;  // outputs of a thread; an odd stride has no bank conflicts

struct Taps {
    double divisor;
    int first, count, lead, border;  // with a count of 0 the axis is left as it is
};

struct Term {
    Taps y, x;
    Divisor columns;  // of a tile with its halo
    int reads_second;
};

struct Separable {
    double fill;
    Term terms[3];
    Divisor tiles_x, tiles_y, inner, segments, width;
    int term_count, height, size, rows, positions, pitch, most_taps;
    int has_single_weights, flips, squares, adds_to_out, takes_root;
};

struct Half {
    unsigned short bits;
    __device__ explicit Half(float value) : bits(float_to_half(value)) {}
    __device__ explicit operator Real() const { return half_to_float<false>(bits); }
};

typedef IN In;
typedef OUT Out;

// SciPy stores each pass in the result's dtype, so an integer drops its fraction and wraps around.
#if WHOLE
typedef Wide Total;
__device__ inline Total stored(Real value) { return Out(Wide(value)); }
__device__ inline Real rounded_product(Real a, Real b) { return __dmul_rn(a, b); }
__device__ inline Real plus_product(Real sum, Real a, Real b) { return __dadd_rn(sum, __dmul_rn(a, b)); }
__device__ inline Total root(Total value) {
    const Real wrapped = Out(value);
    return wrapped < 0 ? Wide(~0ull << (sizeof(Out) < 8 ? 31 : 63)) : Wide(sqrt(wrapped));
}
#else
typedef Real Total;
__device__ inline Total stored(Real value) { return value; }
__device__ inline Real rounded_product(Real a, Real b) { return a * b; }
__device__ inline Real plus_product(Real sum, Real a, Real b) { return sum + a * b; }
__device__ inline Total root(Total value) { return sqrt(value); }
#endif

// 1 if the weights are even, -1 if they are odd, and else 0. Only integers need SciPy's pairs.
__device__ inline int parity_of(const Real *weights, int count) {
    bool even = WHOLE && count % 2, odd = even;
    for (int t = 0; WHOLE && t < count / 2; ++t) {
        even &= fabs(weights[t] - weights[count - 1 - t]) <= NEGLIGIBLE;
        odd &= fabs(weights[t] + weights[count - 1 - t]) <= NEGLIGIBLE;
    }
    return even ? 1 : -int(odd);
}

// N neighbouring outputs, in SciPy's order of adding. Each value that it reads serves N taps.
template <int N, typename Read>
__device__ inline void correlate(Real (&sums)[N], const Taps &taps, const Real *weights, int parity, Read read) {
    const int last = taps.count - 1, count = !WHOLE ? taps.count : parity ? last / 2 : last;
    Real near[2 * N - 1], far[2 * N - 1];
#pragma unroll
    for (int r = 0; r < N; ++r) sums[r] = WHOLE ? rounded_product(read(count + r), weights[count]) : 0;
#pragma unroll
    for (int i = 0; i < N - 1; ++i) near[N + i] = read(i), far[i] = WHOLE && parity ? read(last + 1 + i) : 0;
#pragma unroll 1
    for (int first = 0; first < count; first += N) {
        const int left = count - first;
#pragma unroll
        for (int i = 0; i < N - 1; ++i) near[i] = near[N + i], far[N + i] = far[i];
#pragma unroll
        for (int t = 0; t < N; ++t) {
            near[N - 1 + t] = t < left ? read(first + N - 1 + t) : 0;
            far[N - 1 - t] = WHOLE && parity && t < left ? read(last - first - t) : 0;
        }
#pragma unroll
        for (int t = 0; t < N; ++t) {
            if (t >= left) break;
            const Real weight = weights[first + t];
#pragma unroll
            for (int r = 0; r < N; ++r)
                sums[r] = plus_product(sums[r], WHOLE ? near[t + r] + parity * far[N - 1 - t + r] : near[t + r], weight);
        }
    }
    if (taps.divisor != 1) {
#pragma unroll
        for (int r = 0; r < N; ++r) sums[r] /= Real(taps.divisor);
    }
}

// Where a block's tile lies, and its shared memory.
struct Tile {
    int plane, top, left, rows, positions;
    Total *totals;
    Real *middle, *down, *along;  // the last two are weights
    int *offsets;                 // of the rows that it reads; below zero is the fill

    __device__ Tile(const Separable &s, void *shared) : plane(blockIdx.x) {
        left = s.tiles_x.pop(plane) * s.positions, top = s.tiles_y.pop(plane) * s.rows;
        rows = min(s.rows, s.height - top), positions = min(s.positions, s.size - left);
        totals = (Total *)shared, middle = (Real *)(totals + s.rows * s.width.value);
        down = middle + s.rows * s.pitch, along = down + s.most_taps, offsets = (int *)(along + s.most_taps);
    }
};

__device__ inline void load_weights(Real *to, const Operands &o, const Separable &s, const Taps &taps) {
    for (int t = threadIdx.x; t < taps.count; t += THREADS) {
        const int at = taps.first + (s.flips ? taps.count - 1 - t : t);
        to[t] = s.has_single_weights ? Real(((const float *)o.other)[at]) : Real(((const double *)o.other)[at]);
    }
}

__device__ inline void filter_columns(const In *plane, const Separable &s, const Term &term, const Tile &tile) {
    const int parity = parity_of(tile.down, term.y.count), groups = (tile.rows + DOWN - 1) / DOWN;
    const Real fill = s.fill;
    for (int item = threadIdx.x; item < groups * term.columns.value; item += THREADS) {
        int group = item;
        const int column = term.columns.pop(group), row = group * DOWN;
        int position = column;
        const int channel = s.inner.pop(position);
        if (position >= tile.positions + max(0, term.x.count - 1)) continue;
        const int x = within(tile.left + position - term.x.lead, s.size, term.x.border);
        const In *top = plane + max(0, x) * s.inner.value + channel;
        const auto read = [&](int i) {
            const int offset = tile.offsets[row + i];
            return offset < 0 ? fill : Real(top[offset]);
        };
        Real sums[DOWN];
        if (term.y.count) {
            correlate(sums, term.y, tile.down, parity, read);
        } else {
#pragma unroll
            for (int r = 0; r < DOWN; ++r) sums[r] = read(r);
        }
#pragma unroll
        for (int r = 0; r < DOWN; ++r) {
            const Real value = x < 0 ? fill : term.y.count ? Real(stored(sums[r])) : sums[r];
            if (row + r < tile.rows) tile.middle[(row + r) * s.pitch + column] = value;
        }
    }
}

__device__ inline void filter_rows(const Separable &s, const Term &term, const Tile &tile, bool is_first) {
    const int parity = parity_of(tile.along, term.x.count), step = s.inner.value;
    for (int item = threadIdx.x; item < tile.rows * s.segments.value; item += THREADS) {
        int row = item, segment = s.segments.pop(row);
        const int channel = s.inner.pop(segment), column = segment * ALONG * step + channel;
        if (segment * ALONG >= tile.positions) continue;
        const Real *first = tile.middle + row * s.pitch + column;
        const auto read = [&](int i) { return first[i * step]; };
        Real sums[ALONG];
        if (term.x.count) {
            correlate(sums, term.x, tile.along, parity, read);
        } else {
#pragma unroll
            for (int r = 0; r < ALONG; ++r) sums[r] = read(r);
        }
        Total *totals = tile.totals + row * s.width.value + column;
#pragma unroll
        for (int r = 0; r < ALONG; ++r) {
            const Total value = stored(sums[r]), added = s.squares ? value * value : value;
            totals[r * step] = is_first ? added : totals[r * step] + added;
        }
    }
}

// `other` has the weights, and `sums` a second input.
KERNEL separable(Operands o, Separable s) {
    DYNAMIC_SHARED(shared);
    const Tile tile(s, shared);
    const int length = s.size * s.inner.value;
    const Wide start = Wide(tile.plane) * s.height * length;
#pragma unroll 1
    for (int number = 0; number < s.term_count; ++number) {
        const Term term = s.terms[number];
        load_weights(tile.down, o, s, term.y), load_weights(tile.along, o, s, term.x);
        for (int i = threadIdx.x; i < s.rows + term.y.count + DOWN; i += THREADS) {
            const bool is_read = i < tile.rows + max(0, term.y.count - 1);
            tile.offsets[i] = is_read ? within(tile.top + i - term.y.lead, s.height, term.y.border) * length : -1;
        }
        __syncthreads();
        filter_columns((const In *)(term.reads_second ? o.sums : o.in) + start, s, term, tile);
        __syncthreads();
        filter_rows(s, term, tile, number == 0);
        __syncthreads();
    }
    Out *const corner = (Out *)o.out + start + tile.top * length + tile.left * s.inner.value;
#pragma unroll 2
    for (int item = threadIdx.x; item < tile.rows * s.width.value; item += THREADS) {
        int row = item;
        const int column = s.width.pop(row);
        if (column >= tile.positions * s.inner.value) continue;
        Out *const to = corner + row * length + column;
        const Total total = s.adds_to_out ? Total(*to) + tile.totals[item] : tile.totals[item];
        *to = Out(s.takes_root ? root(total) : total);
    }
}
