// The epilogue as a step of its own, on a tensor of any size.

#include "channels.cuh"

// It may work in place.
KERNEL finish(Operands o, Channels s) {
    const Wide index = (Wide(blockIdx.x) * THREADS + threadIdx.x) * VECTOR;
    if (index >= s.count) return;
    T *to = o.out + index;
#ifdef OUTPUT_PITCH
    to += (s.small ? s.channels.quotient(index) : index / s.channels.value) * (OUTPUT_PITCH - s.channels.value);
#endif
    const Pack<VECTOR> sums = load<VECTOR>(o.in + index);
#ifdef GAIN
    const Blend blend(o);
    auto channel_of = s.from(index);
    Real values[VECTOR], shifts[VECTOR];
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) {
        const int channel = channel_of(e);
        values[e] = sums[e] * o.gain[channel], shifts[e] = blend.shift(channel);
    }
    blend.mix(values, shifts, to);
    store(to, narrow(values));
#else
    store(to, Blend(o)(sums, to, s.from(index)));
#endif
}

struct Repeats {
    int count, period, words;  // of 16 bits in an element
};

// A bias, once for each pixel of a block.
KERNEL repeat(Operands o, Repeats s) {
    const int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < s.count * s.words)
        ((unsigned short *)o.out)[i] = ((const unsigned short *)o.in)[i % (s.period * s.words)];
}
