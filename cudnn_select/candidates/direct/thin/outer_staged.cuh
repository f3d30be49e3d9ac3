// For outer.cu: a broad tensor of 16 bits, channels last, is copied to shared memory a tile ahead.
// The warps that share its pixels then cost no further load, and `load_transposed` does the turning.

constexpr int CHUNKS = CHANNELS / 8, STAGE = PIXELS * CHUNKS;  // of 16 bytes, in a pixel and in a tile

// The same chunk of any eight neighbouring pixels lies in different banks.
__device__ inline unsigned swizzled(unsigned chunk) { return chunk ^ chunk / 8 % CHUNKS; }

__device__ inline void stage(const T *broad, const Sizes &s, Tile tile, uint4 *to) {
    const unsigned thread = threadIdx.x;
    const int k = blockIdx.y * CHANNELS + thread % CHUNKS * 8;
    const Point own = tile[spot(thread / CHUNKS)];
#pragma unroll
    for (int i = 0; i < STAGE; i += THREADS) {
        const Point more = spot(i / CHUNKS), p = {own.d + more.d, own.h + more.h, own.w + more.w};
        const bool there = (BROAD % CHANNELS == 0 || k < BROAD) & (p.d < s.broad.d) & (p.h < s.broad.h) & (p.w < s.broad.w);
        begin_copy(there, broad + (there ? element_at<BROAD>(s.broad, tile.n, k, p) : 0), to + (swizzled(thread) ^ swizzled(i)));
    }
}

__device__ inline void accumulate(Sums &sums, const T *thin, const T *broad, const Sizes &s, unsigned char *bytes, int first, const Offsets &offsets) {
    uint4 *const stages = (uint4 *)bytes;
    unsigned *const window = (unsigned *)(stages + 2 * STAGE);
    // The pixel that this lane names, such that each lane gets those of `pixel_of`.
    const unsigned lane = threadIdx.x % 32, named = first / 16 * 16 + lane / 16 * 8 + lane % 8 / 2 + lane % 2 * 4;
    Window next;
    next.fetch(thin, s, Tile(s, blockIdx.x));
    stage(broad, s, Tile(s, blockIdx.x), stages);
    end_copy_group();
    Window::clear(window);
#pragma unroll 1
    for (int index = blockIdx.x, now = 0; index < s.tiles; index += gridDim.x, now ^= STAGE) {
        const bool goes_on = index + gridDim.x < s.tiles;
        __syncthreads();
        if (goes_on) stage(broad, s, Tile(s, index + gridDim.x), stages + (now ^ STAGE));
        end_copy_group();
        next.put(window);
        if (goes_on) next.fetch(thin, s, Tile(s, index + gridDim.x));
        wait_for_copies<1>();
        __syncthreads();
        constexpr int UNROLLED = BATCHES;
#pragma unroll UNROLLED
        for (int done = 0; done < TEAM_PIXELS; done += 16) {
            unsigned left[OWN_CHANNELS / 2][4];
#pragma unroll
            for (int m = 0; m < OWN_CHANNELS / 2; ++m)
                load_transposed(left[m], stages + now + done * CHUNKS + swizzled(named * CHUNKS + 2 * m + lane / 8 % 2));
            add_products(sums, left, window + start_of(done), offsets);
        }
    }
}
