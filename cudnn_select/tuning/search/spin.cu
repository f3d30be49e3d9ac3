// Keeps the GPU busy for a while, so that the host can queue work behind it.

#include "element.cuh"

struct Wait {
    Wide nanoseconds;
};

__device__ inline Wide now() {
    Wide time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

KERNEL spin(Operands, Wait wait) {
    const Wide start = now();
    while (now() - start < wait.nanoseconds) {}
}

// Sums the gaps in its own run, during which another process had the GPU.
KERNEL watch(Operands o, Wait wait) {
    constexpr Wide GAP = 50000;  // above the timer's step on any GPU
    const Wide start = now();
    Wide last = start, lost = 0;
    while (last - start < wait.nanoseconds) {
        const Wide time = now();
        if (time - last > GAP) lost += time - last;
        last = time;
    }
    *(Wide *)o.out = lost;
}
