// The epilogue as a step of its own, on a tensor of any size.

#include "channels.cuh"

// It may work in place.
KERNEL finish(Operands o, Channels s) {
    const Wide index = (Wide(blockIdx.x) * THREADS + threadIdx.x) * VECTOR;
    if (index >= s.count) return;
    store(o.out + index, Blend(o)(load<VECTOR>(o.in + index), o.out + index, s.from(index)));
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
