// Ops that no other kernel has absorbed: a copy that converts, closes gaps, writes out a border,
// and runs their code.

#include "channels.cuh"
#include "edges.cuh"

constexpr int EACH = 4;

struct Axis {
    Divisor extent;  // with the border
    int size, lead;
};

struct Copying {
    Axis axes[3];
    Divisor inner;      // the channels, if they lie last
    Channels channels;  // of the copy; last, since C pads its end and `KernelCall.packed` does not
};

// The place in the source, or -1 for the fill.
__device__ inline Wide source_of(const Copying &s, Wide index) {
#ifdef PITCH
    const Wide pixel = s.channels.small ? s.inner.quotient(index) : index / s.inner.value;
    return index + pixel * (PITCH - s.inner.value);
#endif
    if (BORDER == ZEROS) return index;
    int rest = index, at = s.inner.pop(rest), step = s.inner.value;
    for (int d = 2; d >= 0; --d) {
        const Axis &axis = s.axes[d];
        const int place = within(axis.extent.pop(rest) - axis.lead, axis.size);
        if (place < 0) return -1;
        at += place * step, step *= axis.size;
    }
    return at + rest * step;
}

// Without a border or a conversion it may work in place.
KERNEL pointwise(Operands o, Copying s) {
    const Wide first = Wide(blockIdx.x) * EACH * THREADS + threadIdx.x, count = s.channels.count;
    Value values[EACH];
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const Wide index = first + e * THREADS, from = index < count ? source_of(s, index) : -1;
        values[e] = from < 0 ? fill_of(o) : read_value<IMAGE>(o.in, from);
        if (from >= 0) values[e].at[0] = with_ops(o, values[e].at[0], s.channels.from(index)(0), from);
    }
#pragma unroll
    for (int e = 0; e < EACH * PARTS; ++e) {
        const Wide index = first + e / PARTS * THREADS;
        constexpr int KIND = RESULT < COMPLEX64 ? RESULT : RESULT - 4;
        if (index < count) write_as<KIND>(o.out, index * PARTS + e % PARTS, values[e / PARTS].at[e % PARTS]);
    }
}
