// One axis of an ndimage filter whose result is an integer. Dropping the fraction makes the last
// bit matter, so this adds in SciPy's order, which pairs the taps of a kernel that is symmetric.

#include "edges.cuh"

struct Line {
    int count, taps, lead, flip;
    Divisor inner, size;
};

KERNEL line(Operands o, Line s) {
    const int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= s.count) return;
    int outer = i;
    const int inner = s.inner.pop(outer), first = s.size.pop(outer) - s.lead, last = s.taps - 1;
    const auto weight = [&](int t) { return read_as<WEIGHTS>(o.other, s.flip ? last - t : t); };
    const auto pixel = [&](int t) {
        const int at = within(first + t, s.size.value);
        return at < 0 ? fill_of(o).at[0] : read_as<IMAGE>(o.in, (outer * s.size.value + at) * s.inner.value + inner);
    };
    bool even = s.taps % 2, odd = even;
    for (int t = 0; t < s.taps / 2; ++t) {
        even &= fabs(weight(t) - weight(last - t)) <= NEGLIGIBLE;
        odd &= fabs(weight(t) + weight(last - t)) <= NEGLIGIBLE;
    }
    const int start = even || odd ? last / 2 : last;
    Real sum = __dmul_rn(pixel(start), weight(start));
    for (int t = 0; t < start; ++t) {
        const Real value = even ? pixel(t) + pixel(last - t) : odd ? pixel(t) - pixel(last - t) : pixel(t);
        sum = add_product(sum, value, weight(t));
    }
    write_as<RESULT>(o.out, i, sum);
}
