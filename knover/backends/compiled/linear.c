// Linear: residual + activation(norm(rows) @ matrix + bias), where all but the product is optional.
// Lookup: columns of the same matrix, for an embedding that is tied to the output layer.
//
// The matrix is read in place from the mapped file. packing.py describes its panels, each of two vectors of columns.
// A panel meets the rows one tile at a time, and a tile's sums stay in registers. A sum is always formed in the same
// order, so a row's result does not depend on the other rows or on the threads.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "operators.h"
#include "vectors.h"

#define PANEL (2 * LANES)
// As many rows as leave each of their sums a register: AVX-512 has 32, and AVX2 has 16.
#define FLOAT_TILE (LANES == 16 ? 12 : 6)
#define INT_TILE (LANES == 16 ? 8 : 4)
// A word is one float32 input, or four 8-bit ones. A tile's inputs lie as [chunks, rows, CHUNK words].
#define CHUNK 8
#define ROWS_AT_ONCE 240  // so that their inputs stay in the CPU's cache
#define LARGEST_BLOCK 128
#define BYTES_AHEAD 4096
#define ZERO_POINT 128  // of 8-bit weights; with 4 bits, each block has its own

enum Norm { NO_NORM, LAYER_NORM, RMS_NORM };
enum Activation { NO_ACTIVATION, RELU, GELU, GELU_TANH, SILU };

typedef struct {
    int64_t inputs, outputs;
    int64_t bits, block_size;
    int64_t is_gated;  // a panel's first vector is then the gate of its second
    enum Norm norm;
    enum Activation activation;
    float epsilon;
    int64_t blocks, block_bytes, panel_bytes, row_bytes;
} Matrix;

static void read_matrix(const Node *node, void *settings) {
    Matrix *m = settings;
    m->inputs = int_attribute(node, "num_inputs");
    m->outputs = int_attribute(node, "num_outputs");
    m->bits = int_attribute(node, "bits");
    m->block_size = int_attribute(node, "block_size");
    m->is_gated = int_attribute(node, "is_gated");
    m->norm = int_attribute(node, "norm");
    m->activation = int_attribute(node, "activation");
    m->epsilon = float_attribute(node, "epsilon");
    m->blocks = divide_up(m->inputs, m->block_size);
    m->block_bytes = PANEL * m->block_size * m->bits / 8 + (m->bits == 32 ? 0 : PANEL * sizeof(uint16_t));
    m->panel_bytes = m->blocks * m->block_bytes;
    m->row_bytes = m->blocks * m->block_size * (m->bits == 32 ? sizeof(float) : 1);
}

// A block's 16-bit header has the exponent and the first four fraction bits of its scale, and then its zero point.
INLINE Floats scales_in(Ints headers) { return (Floats)((headers >> 4) << 19); }
INLINE Ints zero_points_in(Ints headers) { return headers & 15; }

// Without VNNI, an unsigned factor must be below 128, which 8-bit weights are not. So the input's magnitude is that
// factor, and its sign moves to the weight: XOR with 0x80 turns a stored weight into w, and XOR with 0x7f into -w - 1.
// The row's offset makes up for the -1, so the sums are exactly those of a CPU with VNNI.
INLINE int moves_signs(int64_t bits) { return bits == 8 && !HAS_VNNI; }

// For each block of a row that has been rounded to 8 bits.
typedef struct {
    float scale;
    int32_t offset;  // what a sum of products lacks; with 4-bit weights, it is still to be multiplied by the zero point
} RowBlock;

typedef struct {
    const Matrix *matrix;
    const uint8_t *panels;
    const float *bias, *norm_weight, *norm_bias;
    const float *rows, *residual;
    float *result;
    int64_t num_rows, num_tiles;
    uint8_t *words;        // [tiles][chunks, rows, CHUNK]
    int64_t masks_after;   // if signs move, each byte of `words` has its XOR mask this many bytes later
    RowBlock *row_blocks;  // [tiles][blocks, rows]
} Product;

INLINE int64_t first_row_of(const Product *p, int64_t tile) { return p->num_rows * tile / p->num_tiles; }

// Preparing the rows

// The norm of a row is (row - mean) * factor, before its weight and bias.
static void measure_row(const Matrix *m, const float *row, float *mean, float *factor) {
    Floats sum = splat(0), squares = splat(0);
    if (m->norm == LAYER_NORM) {
        for (int64_t at = 0; at < m->inputs; at += LANES) sum += load_some(row + at, m->inputs - at);
    }
    *mean = sum_of_lanes(sum) / m->inputs;
    for (int64_t at = 0; at < m->inputs; at += LANES) {
        Ints is_in_row = lane_numbers() < (int32_t)(m->inputs - at);
        Floats centred = where(is_in_row, load_some(row + at, m->inputs - at) - *mean, splat(0));
        squares = multiply_add(centred, centred, squares);
    }
    *factor = 1 / sqrtf(sum_of_lanes(squares) / m->inputs + m->epsilon);
}

INLINE RowBlock round_block(const Matrix *m, const Floats *values, int8_t *rounded, int8_t *masks) {
    int count = m->block_size / LANES;
    Floats largest = splat(0), sum = splat(0);
    for (int index = 0; index < count; index++) largest = maximum(largest, absolute(values[index]));
    float limit = largest_lane(largest), inverse = limit > 1e-30f ? 127 / limit : 0;
    for (int index = 0; index < count; index++) {
        Ints nearest = to_nearest_ints(values[index] * inverse);
        if (moves_signs(m->bits)) {
            Ints is_negative = nearest < 0;
            store_int8(rounded + index * LANES, (nearest ^ is_negative) - is_negative);
            store_int8(masks + index * LANES, is_negative ^ INT8_MIN);
            sum += to_floats(nearest & is_negative);
        } else {
            store_int8(rounded + index * LANES, nearest);
            sum += to_floats(nearest);
        }
    }
    return (RowBlock){limit / 127, -(int32_t)sum_of_lanes(sum) * (m->bits == 8 && HAS_VNNI ? ZERO_POINT : 1)};
}

static void prepare_tile(const void *work, int64_t tile, int worker) {
    const Product *p = work;
    const Matrix *m = p->matrix;
    int64_t first = first_row_of(p, tile), num_rows = first_row_of(p, tile + 1) - first;
    int64_t chunks_per_block = m->row_bytes / m->blocks / (4 * CHUNK);
    for (int64_t r = 0; r < num_rows; r++) {
        const float *row = p->rows + (first + r) * m->inputs;
        uint8_t *target = p->words + first * m->row_bytes + r * 4 * CHUNK;
        float mean = 0, factor = 1;
        if (m->norm) measure_row(m, row, &mean, &factor);
        for (int64_t block = 0; block < m->blocks; block++) {
            Floats values[LARGEST_BLOCK / LANES];
            for (int64_t index = 0; index < m->block_size / LANES; index++) {
                int64_t at = block * m->block_size + index * LANES, left = m->inputs - at;
                Floats x = load_some(row + at, left);
                if (m->norm) x = (x - mean) * factor * load_some(p->norm_weight + at, left);
                if (p->norm_bias) x += load_some(p->norm_bias + at, left);
                values[index] = x;
            }
            int8_t rounded[LARGEST_BLOCK], masks[LARGEST_BLOCK];
            const uint8_t *source = (const uint8_t *)values;
            if (m->bits != 32) {
                p->row_blocks[first * m->blocks + block * num_rows + r] = round_block(m, values, rounded, masks);
                source = (const uint8_t *)rounded;
            }
            for (int64_t chunk = 0; chunk < chunks_per_block; chunk++, target += num_rows * 4 * CHUNK) {
                memcpy(target, source + chunk * 4 * CHUNK, 4 * CHUNK);
                if (moves_signs(m->bits)) memcpy(target + p->masks_after, masks + chunk * 4 * CHUNK, 4 * CHUNK);
            }
        }
    }
}

// Multiplying. These functions are compiled once for each number of rows, so that their loops unroll.

typedef struct {
    const uint8_t *panel, *words;
    int64_t masks_after;
    const RowBlock *row_blocks;
    // Weights that are needed later are fetched during the arithmetic: from `ahead` on, `pace` bytes for each vector.
    const uint8_t *ahead;
    int64_t pace;
} Tile;

INLINE void fetch_ahead(Tile *t) {
    __builtin_prefetch(t->ahead, 0, 2);
    t->ahead += t->pace;
}

INLINE void multiply_floats(const int rows, const Matrix *m, Tile t, Floats result[][2]) {
    Floats sums[FLOAT_TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    const float *words = (const float *)t.words;
    for (const uint8_t *end = t.panel + m->panel_bytes; t.panel < end; words += rows * CHUNK) {
        _Pragma("GCC unroll 2") for (int word = 0; word < CHUNK; word++, t.panel += 2 * sizeof(Floats)) {
            fetch_ahead(&t);
            fetch_ahead(&t);
            Floats left = load(t.panel), right = load(t.panel + sizeof(Floats));
            UNROLLED for (int r = 0; r < rows; r++) {
                Floats x = splat(words[r * CHUNK + word]);
                sums[r][0] = multiply_add(left, x, sums[r][0]);
                sums[r][1] = multiply_add(right, x, sums[r][1]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

// Keeps a sum in its register. GCC would otherwise regroup a whole chunk's additions, and run out of registers.
#define IN_REGISTER(sum) __asm__("" : "+v"(sum))

// The weights are unsigned, so each row's offset takes their zero point off again.
INLINE void multiply_ints(const int rows, const int bits, const Matrix *m, Tile t, Floats result[][2]) {
    UNROLLED for (int r = 0; r < rows; r++) result[r][0] = result[r][1] = splat(0);
    const int32_t *words = (const int32_t *)t.words, *masks = (const int32_t *)(t.words + t.masks_after);
    const int64_t blocks = m->blocks, block_bytes = m->block_bytes;
    for (int64_t block = 0; block < blocks; block++, t.row_blocks += rows) {
        const uint8_t *headers = t.panel, *end = t.panel + block_bytes;
        t.panel += sizeof(Ints);
        fetch_ahead(&t);
        Ints sums[INT_TILE][2];
        UNROLLED for (int r = 0; r < rows; r++) {
            sums[r][0] = sums[r][1] = splat_int(bits == 4 ? 0 : t.row_blocks[r].offset);
        }
        do {  // a block of 4-bit weights is one chunk
            _Pragma("GCC unroll 8") for (int word = 0; word < CHUNK; word++, t.panel += bits / 4 * sizeof(Ints)) {
                fetch_ahead(&t);
                Ints weights[2] = {(Ints)load(t.panel)};
                if (bits == 4) {
                    weights[1] = (weights[0] >> 4) & 0x0f0f0f0f;
                    weights[0] &= 0x0f0f0f0f;
                } else {
                    fetch_ahead(&t);
                    weights[1] = (Ints)load(t.panel + sizeof(Ints));
                }
                UNROLLED for (int r = 0; r < rows; r++) {
                    Ints x = splat_int(words[r * CHUNK + word]);
                    UNROLLED for (int side = 0; side < 2; side++) {
                        Ints sum = sums[r][side];
                        if (bits == 4) {
                            sum = add_nibble_products(sum, weights[side], x);
                        } else if (moves_signs(bits)) {
                            sum = add_byte_products(sum, x, weights[side] ^ splat_int(masks[r * CHUNK + word]));
                        } else {
                            sum = add_byte_products(sum, weights[side], x);
                        }
                        IN_REGISTER(sum);
                        sums[r][side] = sum;
                    }
                }
            }
            words += rows * CHUNK;
            masks += rows * CHUNK;
        } while (bits == 8 && t.panel < end);
        UNROLLED for (int side = 0; side < 2; side++) {
            Ints header = load_uint16(headers + side * LANES * sizeof(uint16_t));
            UNROLLED for (int r = 0; r < rows; r++) {
                Ints sum = sums[r][side];
                if (bits == 4) {
                    sum = finish_nibble_products(sum);
                    sum += multiply_int16(zero_points_in(header), splat_int(t.row_blocks[r].offset));
                }
                Floats both_scales = scales_in(header) * t.row_blocks[r].scale;
                result[r][side] = multiply_add(to_floats(sum), both_scales, result[r][side]);
            }
        }
    }
}

#define WITH_ROWS(rows)                                                                \
    case rows:                                                                         \
        if (rows <= FLOAT_TILE && m->bits == 32) multiply_floats(rows, m, t, result);  \
        if (rows <= INT_TILE && m->bits == 8) multiply_ints(rows, 8, m, t, result);    \
        if (rows <= INT_TILE && m->bits == 4) multiply_ints(rows, 4, m, t, result);    \
        break;

static __attribute__((noinline)) void multiply_tile(int rows, const Matrix *m, Tile t, Floats (*restrict result)[2]) {
    switch (rows) {
        WITH_ROWS(1) WITH_ROWS(2) WITH_ROWS(3) WITH_ROWS(4) WITH_ROWS(5) WITH_ROWS(6)
        WITH_ROWS(7) WITH_ROWS(8) WITH_ROWS(9) WITH_ROWS(10) WITH_ROWS(11) WITH_ROWS(12)
    }
}

INLINE Floats activate(Floats x, enum Activation activation) {
    switch (activation) {
        case RELU: return maximum(splat(0), x);
        case GELU: return x * normal_cdf(x);
        case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
        case SILU: return x * sigmoid(x);
        default: return x;
    }
}

INLINE void write_result(const Product *p, int64_t row, int64_t column, Floats values) {
    int64_t at = row * p->matrix->outputs + column, left = p->matrix->outputs - column;
    if (p->residual) values += load_some(p->residual + at, left);
    store_some(p->result + at, values, left);
}

static void multiply_panel(const void *work, int64_t panel, int worker) {
    const Product *p = work;
    const Matrix *m = p->matrix;
    const uint8_t *weights = p->panels + panel * m->panel_bytes;
    Floats bias[2] = {splat(0), splat(0)};
    if (p->bias) memcpy(bias, p->bias + panel * PANEL, sizeof bias);
    for (int64_t tile = 0; tile < p->num_tiles; tile++) {
        int64_t first = first_row_of(p, tile), rows = first_row_of(p, tile + 1) - first;
        Tile t = {weights, p->words + first * m->row_bytes, p->masks_after, p->row_blocks + first * m->blocks};
        // One tile only reads a little ahead. Several tiles each fetch their part of the next panel.
        t.pace = divide_up(sizeof(Floats), p->num_tiles);
        t.ahead = weights + (p->num_tiles == 1 ? BYTES_AHEAD : m->panel_bytes + m->panel_bytes * tile / p->num_tiles);
        Floats sums[FLOAT_TILE][2];
        multiply_tile(rows, m, t, sums);
        for (int64_t r = 0; r < rows; r++) {
            Floats left = activate(sums[r][0] + bias[0], m->activation), right = sums[r][1] + bias[1];
            if (m->is_gated) {
                write_result(p, first + r, panel * LANES, left * right);
            } else {
                write_result(p, first + r, panel * PANEL, left);
                write_result(p, first + r, panel * PANEL + LANES, activate(right, m->activation));
            }
        }
    }
}

// Inputs: rows [..., inputs], panels, bias, the norm's weight and bias, and the residual [..., outputs].
static const char *run_linear(const void *settings, Call *call) {
    const Matrix *m = settings;
    Shape shape;
    Product p = {m, input(call, 1, NULL), input(call, 2, NULL), input(call, 3, NULL), input(call, 4, NULL)};
    p.rows = input(call, 0, &shape);
    p.residual = input(call, 5, NULL);
    int64_t rows_left = 1;
    for (size_t axis = 0; axis + 1 < shape.rank; axis++) rows_left *= shape.sizes[axis];
    shape.sizes[shape.rank - 1] = m->outputs;
    p.result = output(call, 0, shape);
    if (!rows_left) return NULL;  // an expert that no token chose

    int64_t most_rows = divide_up(rows_left, divide_up(rows_left, ROWS_AT_ONCE));
    p.masks_after = moves_signs(m->bits) ? most_rows * m->row_bytes : 0;
    p.words = allocate(p.masks_after + most_rows * (m->row_bytes + m->blocks * sizeof(RowBlock)));
    if (!p.result || !p.words) {
        free(p.words);
        return NO_MEMORY;
    }
    p.row_blocks = (RowBlock *)(p.words + p.masks_after + most_rows * m->row_bytes);
    for (; rows_left; rows_left -= p.num_rows) {
        p.num_rows = smaller(rows_left, most_rows);
        p.num_tiles = divide_up(p.num_rows, m->bits == 32 ? FLOAT_TILE : INT_TILE);
        in_parallel(call, prepare_tile, &p, p.num_tiles);
        in_parallel(call, multiply_panel, &p, divide_up(m->outputs, m->is_gated ? LANES : PANEL));
        p.rows += p.num_rows * m->inputs;
        p.result += p.num_rows * m->outputs;
        if (p.residual) p.residual += p.num_rows * m->outputs;
    }
    free(p.words);
    return NULL;
}

static const enum Type linear_inputs[] = {FLOAT, UINT8, FLOAT, FLOAT, FLOAT, FLOAT};
const Operator linear_operator = {"Linear", 6, 1, linear_inputs, sizeof(Matrix), read_matrix, run_linear};

// Looking up. A tied matrix has 32 or 8 bits.

static void read_column(const Matrix *m, const uint8_t *panel, int column, float *result) {
    if (m->bits == 32) {
        for (int64_t at = 0; at < m->inputs; at++) result[at] = ((const float *)panel)[at * PANEL + column];
        return;
    }
    for (int64_t start = 0; start < m->inputs; start += m->block_size, panel += m->block_bytes) {
        float scale = scales_in(splat_int(((const uint16_t *)panel)[column]))[0];
        const uint8_t *values = panel + PANEL * sizeof(uint16_t) + 4 * column;
        for (int64_t at = 0; at < smaller(m->block_size, m->inputs - start); at++) {
            result[start + at] = scale * (values[at / 4 * 4 * PANEL + at % 4] - ZERO_POINT);
        }
    }
}

// Inputs: ids [tokens] and panels. Output: [tokens, inputs].
static const char *run_lookup(const void *settings, Call *call) {
    const Matrix *m = settings;
    Shape shape;
    const int64_t *ids = input(call, 0, &shape);
    const uint8_t *panels = input(call, 1, NULL);
    float *result = output(call, 0, (Shape){2, {shape.sizes[0], m->inputs}});
    for (int64_t token = 0; token < shape.sizes[0]; token++) {
        if (!result) return NO_MEMORY;
        if (ids[token] < 0 || ids[token] >= m->outputs) return "A token's id is outside the vocabulary.";
        read_column(m, panels + ids[token] / PANEL * m->panel_bytes, ids[token] % PANEL, result + token * m->inputs);
    }
    return NULL;
}

static const enum Type lookup_inputs[] = {INT64, UINT8};
const Operator lookup_operator = {"Lookup", 2, 1, lookup_inputs, sizeof(Matrix), read_matrix, run_lookup};
