// One LSTM layer, forward and backward. It works through the time steps in chunks that stay in the cache.
//
// Each number is summed by one thread in one order, so the results do not depend on the number of threads.

#include "vectors.h"

enum { CHUNK = 384 };

// For LANES units of one row. The gates hold their inputs' share until their step comes.
typedef struct { vec gates[4], cell_before, bounded; } kept;
enum { IN, KEEP, FRESH, OUT };

// Step t has rows starts[t] to starts[t + 1], and never more than the step before. The last start is there twice.
// A row's gates are table[id] + weight_ih @ values[row] + weight_hh @ hidden[row]. With no ids, the table is a bias.
typedef struct {
    size threads, steps, width, inputs;
    const size *starts, *ids;
    const float *table, *values, *weight_ih, *weight_hh;
    float *hidden;  // what each row starts from, given for the first step
    kept *memory;
} layer;

typedef struct { float *table, *values, *weight_ih, *weight_hh; } gradients;

INLINE size streams_at(layer l, size t) { return l.starts[t + 1] - l.starts[t]; }
INLINE size table_row(layer l, size row) { return l.ids ? l.ids[row] * 4 * l.width : 0; }
INLINE kept *kept_at(layer l, size group, size row) { return l.memory + group * l.starts[l.steps] + row; }
INLINE size most_rows(layer l) { return CHUNK + streams_at(l, 0); }

size memory_floats(const layer *l) { return l->starts[l->steps] * pieces(l->width, LANES) * sizeof(kept) / 4; }

size scratch_floats(const layer *l) {
    size wide = (pieces(l->width, PANEL) + pieces(l->inputs, PANEL)) * PANEL, gates = 4 * (l->width + LANES);
    return wide * gates + most_rows(*l) * (wide + 3 * gates);
}

// The four gates of LANES units, as a panel.
static void pack_gates(vec *panel, const float *weight, size width, size depth, size group) {
    for (size k = 0; k < depth; k++) {
        for (int v = 0; v < 4; v++) {
            float *to = (float *)panel++;
            for (size unit = group * LANES; unit < (group + 1) * LANES; unit++)
                *to++ = unit < width ? weight[(v * width + unit) * depth + k] : 0;
        }
    }
}

static void project(layer l, const vec *panel, size group, size first, size count) {
    fetch(kept_at(l, group, first), count * sizeof(kept));
    tile sums;
    multiply(count, l.inputs, l.values + first * l.inputs, l.inputs, 1, panel, sums);
    for (size i = 0; i < count; i++) memcpy(kept_at(l, group, first + i)->gates, sums[i], sizeof sums[i]);
}

INLINE void step_forward(layer l, const vec *panel, size group, size t, span own, float *cells, float *outputs) {
    size width = l.width, at = group * LANES, left = width - at, first = l.starts[t] + own.first;
    kept *now = kept_at(l, group, first);
    fetch(now, own.count * sizeof(kept));
    tile sums;
    multiply(own.count, width, l.hidden + first * width, width, 1, panel, sums);
    for (size i = 0; i < own.count; i++) {
        _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) {
            vec sum = sums[i][v] + load(l.table + table_row(l, first + i) + v * width + at, left);
            if (l.inputs) sum += now[i].gates[v];
            now[i].gates[v] = v == FRESH ? hyperbolic(sum) : sigmoid(sum);
        }
    }
    for (size stream = own.first; stream < own.first + own.count; stream++, now++) {
        now->cell_before = load(cells + stream * width + at, left);
        vec cell = flushed(now->gates[KEEP] * now->cell_before + now->gates[IN] * now->gates[FRESH]);
        now->bounded = hyperbolic(cell);
        vec output = flushed(now->gates[OUT] * now->bounded);
        store(cells + stream * width + at, cell, left);
        store(outputs + (l.starts[t] + stream) * width + at, output, left);
        if (stream < streams_at(l, t + 1)) store(l.hidden + (l.starts[t + 1] + stream) * width + at, output, left);
    }
}

// `cells` goes from each stream's first state to its last.
void forward(const layer *given, float *cells, float *outputs, vec *scratch) {
    const layer l = *given;
    size groups = pieces(l.width, LANES);
    vec *packed_hh = scratch, *packed_ih = packed_hh + groups * l.width * 4;
#pragma omp parallel num_threads(l.threads)
    {
#pragma omp for schedule(static)
        for (size g = 0; g < groups; g++) {
            pack_gates(packed_hh + g * l.width * 4, l.weight_hh, l.width, l.width, g);
            pack_gates(packed_ih + g * l.inputs * 4, l.weight_ih, l.width, l.inputs, g);
        }
        for (size t = 0, end = 0; t < l.steps; t++) {
            if (t == end && l.inputs) {
                while (end < l.steps && l.starts[end] - l.starts[t] < CHUNK) end++;
                size rows = l.starts[end] - l.starts[t];
#pragma omp for schedule(static) collapse(2)
                for (size g = 0; g < groups; g++) {
                    for (size number = 0; number < pieces(rows, ROWS); number++) {
                        span own = tile_of(rows, number);
                        project(l, packed_ih + g * l.inputs * 4, g, l.starts[t] + own.first, own.count);
                    }
                }
            }
            size streams = streams_at(l, t);
#pragma omp for schedule(static) collapse(2)
            for (size g = 0; g < groups; g++) {
                for (size number = 0; number < pieces(streams, ROWS); number++)
                    step_forward(l, packed_hh + g * l.width * 4, g, t, tile_of(streams, number), cells, outputs);
            }
        }
    }
}

// The gradient of a chunk's gates, laid out once for the products with the weights and once for those with the inputs.
typedef struct {
    size first, rows;
    float *by_row;
    vec *by_column;
} chunk;

INLINE vec *column_of(chunk c, size group, size gate) { return c.by_column + (4 * group + gate) * c.rows; }

// `later` has the gradient of the next step's gates.
INLINE void step_back(layer l, chunk c, const float *later, const vec *panel, size p, size t, span own,
                      const float *by_outputs, float *by_cells) {
    size width = l.width, depth = 4 * width;
    for (size group = 4 * p; group < least(4 * p + 4, pieces(width, LANES)); group++)
        fetch(kept_at(l, group, l.starts[t] + own.first), own.count * sizeof(kept));
    for (size i = 0; i < own.count; i++)
        fetch(by_outputs + (l.starts[t] + own.first + i) * width + p * PANEL, 4 * PANEL);
    tile sums = {0};
    size going_on = least(own.count, streams_at(l, t + 1) - own.first);
    multiply(going_on, depth, later + own.first * depth, depth, 1, panel, sums);
    for (size v = 0, at = p * PANEL; v < 4 && at < width; v++, at += LANES) {
        for (size stream = own.first; stream < own.first + own.count; stream++) {
            size row = l.starts[t] + stream, left = width - at;
            const kept *was = kept_at(l, 4 * p + v, row);
            vec in = was->gates[IN], keep = was->gates[KEEP], fresh = was->gates[FRESH], out = was->gates[OUT];
            float *carried = by_cells + stream * width + at;
            vec by_output = load(by_outputs + row * width + at, left) + sums[stream - own.first][v];
            vec by_cell = load(carried, left) + by_output * out * (1.0f - was->bounded * was->bounded);
            vec by_gates[4] = {
                [IN] = by_cell * in * fresh * (1.0f - in),
                [KEEP] = by_cell * keep * was->cell_before * (1.0f - keep),
                [FRESH] = by_cell * in * (1.0f - fresh * fresh),
                [OUT] = by_output * was->bounded * out * (1.0f - out),
            };
            store(carried, flushed(by_cell * keep), left);
            _Pragma("GCC unroll 4") for (int gate = 0; gate < 4; gate++) {
                vec value = column_of(c, 4 * p + v, gate)[row - c.first] = flushed(by_gates[gate]);
                store(c.by_row + (row - c.first) * depth + gate * width + at, value, left);
            }
        }
    }
}

static void add_tile(float *matrix, size columns, size first, size count, tile sums, int onto) {
    for (size i = 0; i < count; i++, matrix += columns) {
        for (size v = 0, at = first; v < 4; v++, at += LANES)
            store(matrix + at, sums[i][v] + load(matrix + at, onto ? columns - at : 0), columns - at);
    }
}

static void add_to_weight(layer l, chunk c, const float *inputs, size columns, float *by_weight, vec *packed) {
    size panels = pieces(columns, PANEL), groups = pieces(l.width, LANES);
#pragma omp for schedule(static)
    for (size p = 0; p < panels; p++)
        pack(packed + p * c.rows * 4, inputs + c.first * columns, c.rows, columns, p * PANEL);
#pragma omp for schedule(dynamic) collapse(2)
    for (size p = 0; p < panels; p++) {
        for (size g = 0; g < groups; g++) {
            size units = least(LANES, l.width - g * LANES);
            for (size gate = 0; gate < 4; gate++) {
                for (size number = 0; number < pieces(units, ROWS); number++) {
                    span own = tile_of(units, number);
                    float *to = by_weight + (gate * l.width + g * LANES + own.first) * columns;
                    for (size i = 0; i < own.count; i++) fetch(to + i * columns + p * PANEL, 4 * PANEL);
                    tile sums;
                    const float *columns_of_gate = (float *)column_of(c, g, gate) + own.first;
                    multiply(own.count, c.rows, columns_of_gate, 1, LANES, packed + p * c.rows * 4, sums);
                    add_tile(to, columns, p * PANEL, own.count, sums, c.first + c.rows < l.starts[l.steps]);
                }
            }
        }
    }
}

static void add_to_table(layer l, chunk c, float *by_table) {
#pragma omp for schedule(static) nowait
    for (size g = 0; g < pieces(l.width, LANES); g++) {
        for (size gate = 0, left = l.width - g * LANES; gate < 4; gate++) {
            for (size i = 0; i < c.rows; i++) {
                float *to = by_table + table_row(l, c.first + i) + gate * l.width + g * LANES;
                store(to, load(to, left) + column_of(c, g, gate)[i], left);
            }
        }
    }
}

// `by_cells`, with a row for each stream, and `by.table` start at zero.
void backward(const layer *given, const gradients *by, const float *by_outputs, float *by_cells, vec *scratch) {
    const layer l = *given;
    size depth = 4 * l.width, panels = pieces(l.width, PANEL), input_panels = pieces(l.inputs, PANEL);
    vec *packed_hh = scratch, *packed_ih = packed_hh + panels * depth * 4;
    vec *packed_rows = packed_ih + input_panels * depth * 4;
    vec *by_column = packed_rows + (panels + input_panels) * most_rows(l) * 4;
    float *by_row = (float *)(by_column + pieces(l.width, LANES) * 4 * most_rows(l));
#pragma omp parallel num_threads(l.threads)
    {
#pragma omp for schedule(static) nowait
        for (size p = 0; p < panels; p++) pack(packed_hh + p * depth * 4, l.weight_hh, depth, l.width, p * PANEL);
#pragma omp for schedule(static)
        for (size p = 0; p < input_panels; p++)
            pack(packed_ih + p * depth * 4, l.weight_ih, depth, l.inputs, p * PANEL);
        const float *later = by_row;
        // Chunks take turns in two buffers, since a chunk's last step reads the first of the chunk after it.
        for (size end = l.steps, begin = end, turn = 0; end > 0; end = begin, turn ^= 1) {
            while (begin > 0 && l.starts[end] - l.starts[begin] < CHUNK) begin--;
            size rows = l.starts[end] - l.starts[begin];
            chunk c = {l.starts[begin], rows, by_row + turn * most_rows(l) * depth, by_column};
            for (size t = end - 1; t >= begin; t--) {
                size streams = streams_at(l, t);
#pragma omp for schedule(static) collapse(2)
                for (size p = 0; p < panels; p++) {
                    for (size number = 0; number < pieces(streams, ROWS); number++) {
                        span own = tile_of(streams, number);
                        step_back(l, c, later, packed_hh + p * depth * 4, p, t, own, by_outputs, by_cells);
                    }
                }
                later = c.by_row + (l.starts[t] - c.first) * depth;
            }
            add_to_table(l, c, by->table);
#pragma omp for schedule(static) collapse(2) nowait
            for (size p = 0; p < input_panels; p++) {
                for (size number = 0; number < pieces(c.rows, ROWS); number++) {
                    span own = tile_of(c.rows, number);
                    tile sums;
                    multiply(own.count, depth, c.by_row + own.first * depth, depth, 1, packed_ih + p * depth * 4, sums);
                    add_tile(by->values + (c.first + own.first) * l.inputs, l.inputs, p * PANEL, own.count, sums, 0);
                }
            }
            add_to_weight(l, c, l.hidden, l.width, by->weight_hh, packed_rows);
            if (l.inputs) add_to_weight(l, c, l.values, l.inputs, by->weight_ih, packed_rows);
        }
    }
}
