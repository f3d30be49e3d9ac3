// Follows window.cuh, and prints what that computes for one tile and one band of taps.

int main(int, char **given) {
    const unsigned fields[] = {FIELDS};
    const Tiling &tiling = *(const Tiling *)fields;
    const Corner tile = tiling.corner(atoi(given[1]));
    printf("tile %d %d %d %d\n", tile.x, tile.y, tile.z, tile.n);
    load_window(TensorMap(), 0, Barrier(), tiling.window(tile, atoi(given[2])), 0);
    unrolled<LINES>([&](auto n) {
        for_readers<n.value>([&](int row, int tap) {
            for (int place = 0; place < PLACES; ++place)
                printf("read %d %d %d\n", in_tile(place, row), tap, in_window(place) + nth_line(n.value) * LINE_PITCH);
        });
    });
}
