// Arithmetic on whole registers, in GCC's vector extensions.

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 6 };
#else
enum { LANES = 8, ROWS = 3 };
#endif
enum { PANEL = 4 * LANES };

typedef int64_t size;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t bits __attribute__((vector_size(4 * LANES)));
typedef vec tile[ROWS][4];
#define INLINE static inline __attribute__((always_inline))

INLINE size least(size a, size b) { return a < b ? a : b; }
INLINE size pieces(size count, size each) { return (count + each - 1) / each; }

INLINE vec load(const float *from, size count) {
    vec value = {0};
    if (count >= LANES) return *(const vec *)from;
    if (count > 0) memcpy(&value, from, 4 * count);
    return value;
}

INLINE void store(float *to, vec value, size count) {
    if (count >= LANES) *(vec *)to = value;
    else if (count > 0) memcpy(to, &value, 4 * count);
}

// Asks for memory that will be needed after the next product.
INLINE void fetch(const void *start, size bytes) {
    for (size line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)start + line, 0, 2);
}

INLINE vec choose(bits where, vec yes, vec no) { return (vec)((where & (bits)yes) | (~where & (bits)no)); }

// e^x - 1 for |x| <= 30, past which both activations are flat. A NaN stays one.
INLINE vec exp_less_one(vec x) {
    const vec zero = {0}, rounding = zero + 0x1.8p23f;
    x = choose(x > 30.0f, zero + 30.0f, choose(x < -30.0f, zero - 30.0f, x));
    vec shifted = x * 1.44269504f + rounding, power = shifted - rounding;
    vec r = x - power * 0.693359375f + power * 2.12194440e-4f;
    vec series = ((((r * (1.0f / 5040) + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    vec scale = (vec)(((bits)shifted - (bits)rounding + 127) << 23);
    return scale * (series * r * r + r) + (scale - 1.0f);
}

INLINE vec sigmoid(vec x) { return 1.0f / (2.0f + exp_less_one(-x)); }

INLINE vec hyperbolic(vec x) {
    vec e = exp_less_one(x + x);
    return e / (e + 2.0f);
}

// Denormals, which a fading gradient is full of, cost a hundred cycles each on some processors.
INLINE vec flushed(vec x) { return choose((x < 1e-30f) & (x > -1e-30f), (vec){0}, x); }

INLINE void multiply_rows(int rows, size depth, const float *a, size down, size across, const vec *panel, tile out) {
    tile sums = {0};
    for (size k = 0; k < depth; k++, panel += 4, a += across) {
        _Pragma("GCC unroll 6") for (int row = 0; row < rows; row++) {
            _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) sums[row][v] += a[row * down] * panel[v];
        }
    }
    _Pragma("GCC unroll 6") for (int row = 0; row < rows; row++) {
        _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) out[row][v] = sums[row][v];
    }
}

// A few rows of `a` times a panel that is four vectors wide. Only a constant count keeps the sums in registers.
static void multiply(size rows, size depth, const float *a, size down, size across, const vec *panel, tile out) {
#define CASE(n) if (n <= ROWS && rows == n) multiply_rows(least(n, ROWS), depth, a, down, across, panel, out);
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
}

// Some columns of a matrix, as a panel.
static void pack(vec *panel, const float *matrix, size depth, size columns, size first) {
    for (size k = 0; k < depth; k++, matrix += columns) {
        for (size v = 0, at = first; v < 4; v++, at += LANES) *panel++ = load(matrix + at, columns - at);
    }
}

// Rows are shared out evenly between tiles, since a tile of one row is slow.
typedef struct { size first, count; } span;

INLINE span tile_of(size rows, size number) {
    size tiles = pieces(rows, ROWS), first = rows * number / tiles;
    return (span){first, rows * (number + 1) / tiles - first};
}
