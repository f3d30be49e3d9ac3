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
    Divisor pixels;     // of one of the source's samples
    Channels channels;  // of the copy; last, since C pads its end and `KernelCall.packed` does not
};

__device__ inline Wide pixel_of(const Copying &s, Wide index) {
    return s.channels.small ? s.inner.quotient(index) : index / s.inner.value;
}

// The place in the source, were that dense. Below zero it is the fill, or ~place in the history.
__device__ inline Wide source_of(const Copying &s, Wide index) {
    if (HISTORY) {
        const Wide frame = Wide(s.axes[1].size) * s.axes[2].size * s.inner.value;
        const Wide sample = s.axes[0].extent.quotient(s.axes[1].extent.quotient(s.axes[2].extent.quotient(pixel_of(s, index))));
        const Wide in_sample = index - sample * s.axes[0].extent.value * frame, earlier = HISTORY * frame;
        return in_sample < earlier ? ~(sample * earlier + in_sample) : index - (sample + 1) * earlier;
    }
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

__device__ inline Value value_at(const Operands &o, const Copying &s, Wide index) {
    const Wide from = source_of(s, index), pixel = pixel_of(s, max(from, Wide(0)));
#if HISTORY
    if (from < 0) return read_value<0>(o.history, ~from);
#endif
    if (from < 0) return fill_of(o);
#ifdef PITCH
    Value value = read_value<IMAGE>(o.in, from + pixel * (PITCH - s.inner.value));
#else
    Value value = read_value<IMAGE>(o.in, from);
#endif
    const int channel = s.channels.from(index)(0), plane = s.pixels.quotient(pixel) * s.inner.value + channel;
    if (o.activate) value.at[0] = with_load_ops(o, value.at[0], channel, from, plane, pixel);
    value.at[0] = with_store_ops(o, value.at[0], channel, from);
    return value;
}

// Without a border or a conversion it may work in place.
KERNEL pointwise(Operands o, Copying s) {
    const Wide first = Wide(blockIdx.x) * EACH * THREADS + threadIdx.x, count = s.channels.count;
    Value values[EACH];
#pragma unroll
    for (int e = 0; e < EACH; ++e) values[e] = first + e * THREADS < count ? value_at(o, s, first + e * THREADS) : Value{};
#pragma unroll
    for (int e = 0; e < EACH * PARTS; ++e) {
        const Wide index = first + e / PARTS * THREADS;
        constexpr int KIND = RESULT < COMPLEX64 ? RESULT : RESULT - 4;
        if (index < count) write_as<KIND>(o.out, index * PARTS + e % PARTS, values[e / PARTS].at[e % PARTS]);
    }
}
