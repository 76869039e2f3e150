// Attention: rotates the queries and keys, stores the keys and values in the cache, and attends.
//
// The queries of one slot that share a key head are taken in tiles, with one query in each lane. A tile reads only
// the positions that one of its queries sees, and only one tile's scores exist in each thread. Sums run over the
// positions in order, and a hidden position adds exactly 0, so a query's result does not depend on the other queries.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "operators.h"
#include "vectors.h"

#define KEYS_AT_ONCE 8
#define QUERIES_AT_ONCE 4
#define VECTORS_AT_ONCE (LANES == 16 ? 4 : 2)
#define TOKENS_TO_STORE_AT_ONCE 16

typedef struct {
    int64_t heads, is_interleaved;
    float softcap;
} Settings;

static void read_settings(const Node *node, void *settings) {
    *(Settings *)settings = (Settings){
        int_attribute(node, "heads"), int_attribute(node, "is_interleaved"), float_attribute(node, "softcap")};
}

// A slot's queries for one key head are numbered by token, and then by head within the group that shares the key head.
typedef struct {
    int64_t slot, first_query, num_queries;
} Tile;

typedef struct {
    Settings settings;
    int64_t num_tokens, width, num_slots, kv_heads, group, key_size, value_size, pairs;
    const float *projected;  // [tokens, queries + keys + values]
    int64_t projected_size;
    const float *cosines, *sines;  // [tokens, pairs], or NULL
    const int64_t *slots, *positions;
    const int64_t *wanted;  // the token of each row of `visible` and `result`; NULL means all tokens
    const uint8_t *visible;  // [wanted, width]
    float *keys, *values;    // [width, slots, kv_heads, size]
    float *result;           // [wanted, heads * value_size]
    int64_t *rows_by_slot;
    Tile *tiles;
    int64_t num_tiles;
    uint8_t *scratch;  // [threads, scratch_bytes]
    int64_t scratch_bytes;
} Pass;

INLINE int64_t token_of(const Pass *p, int64_t row) { return p->wanted ? p->wanted[row] : row; }

INLINE int64_t cache_index(const Pass *p, int64_t position, int64_t slot, int64_t kv_head) {
    return (position * p->num_slots + slot) * p->kv_heads + kv_head;
}

// Copies one head's query or key, turned by the token's angles.
static void rotate(const Pass *p, int64_t token, const float *restrict source, float *restrict target) {
    const int64_t pairs = p->pairs;
    memcpy(target + 2 * pairs, source + 2 * pairs, (p->key_size - 2 * pairs) * sizeof(float));
    if (!pairs) return;
    const float *cosines = p->cosines + token * pairs, *sines = p->sines + token * pairs;
    if (p->settings.is_interleaved) {
        for (int64_t pair = 0; pair < pairs; pair++) {
            target[2 * pair] = source[2 * pair] * cosines[pair] - source[2 * pair + 1] * sines[pair];
            target[2 * pair + 1] = source[2 * pair + 1] * cosines[pair] + source[2 * pair] * sines[pair];
        }
        return;
    }
    for (int64_t pair = 0; pair < pairs; pair += LANES) {
        int64_t left = pairs - pair;
        Floats x = load_some(source + pair, left), y = load_some(source + pairs + pair, left);
        Floats cosine = load_some(cosines + pair, left), sine = load_some(sines + pair, left);
        store_some(target + pair, x * cosine - y * sine, left);
        store_some(target + pairs + pair, y * cosine + x * sine, left);
    }
}

static void store_tokens(const void *work, int64_t part, int worker) {
    const Pass *p = work;
    int64_t end = smaller((part + 1) * TOKENS_TO_STORE_AT_ONCE, p->num_tokens);
    for (int64_t token = part * TOKENS_TO_STORE_AT_ONCE; token < end; token++) {
        const float *keys = p->projected + token * p->projected_size + p->settings.heads * p->key_size;
        const float *values = keys + p->kv_heads * p->key_size;
        int64_t index = cache_index(p, p->positions[token], p->slots[token], 0);
        for (int64_t head = 0; head < p->kv_heads; head++) {
            rotate(p, token, keys + head * p->key_size, p->keys + (index + head) * p->key_size);
        }
        memcpy(p->values + index * p->value_size, values, p->kv_heads * p->value_size * sizeof(float));
    }
}

// One thread's memory for a tile.
typedef struct {
    Floats *queries;  // [key_size]
    Floats *scores;   // [seen]
    int64_t *seen;    // the cache index of each position that some query sees
    int32_t *lanes;   // [seen]: a bit for each query that sees it
    float *rotated;   // [key_size]
    int64_t num_seen;
    float *results[LANES];
} Scratch;

static int64_t scratch_bytes(const Pass *p) {
    int64_t vectors = p->key_size + p->width + KEYS_AT_ONCE;
    return (vectors + divide_up(3 * p->width + p->key_size, LANES)) * sizeof(Floats);
}

static Scratch scratch_of(const Pass *p, int worker) {
    Scratch s = {(Floats *)(p->scratch + worker * p->scratch_bytes)};
    s.scores = s.queries + p->key_size;
    s.seen = (int64_t *)(s.scores + p->width + KEYS_AT_ONCE);
    s.lanes = (int32_t *)(s.seen + p->width);
    s.rotated = (float *)(s.lanes + p->width);
    return s;
}

static void mark_visible(int32_t *restrict lanes, const uint8_t *restrict visible, int64_t width, int32_t bits) {
    int64_t position = 0;
    for (; position + LANES <= width; position += LANES) {
        Ints marked = (Ints)load(lanes + position) | ((load_uint8(visible + position) != 0) & bits);
        memcpy(lanes + position, &marked, sizeof marked);
    }
    for (; position < width; position++) lanes[position] |= visible[position] ? bits : 0;
}

static void gather_tile(const Pass *p, Tile tile, int64_t kv_head, Scratch *s) {
    memset(s->queries, 0, p->key_size * sizeof(Floats));
    memset(s->lanes, 0, p->width * sizeof(int32_t));
    for (int lane = 0; lane < tile.num_queries; lane++) {
        int64_t query = tile.first_query + lane, row = p->rows_by_slot[query / p->group];
        int64_t head = kv_head * p->group + query % p->group, token = token_of(p, row);
        rotate(p, token, p->projected + token * p->projected_size + head * p->key_size, s->rotated);
        for (int64_t at = 0; at < p->key_size; at++) ((float *)s->queries)[at * LANES + lane] = s->rotated[at];
        mark_visible(s->lanes, p->visible + row * p->width, p->width, 1 << lane);
        s->results[lane] = p->result + (row * p->settings.heads + head) * p->value_size;
    }
    int64_t count = 0, index = cache_index(p, 0, tile.slot, kv_head), stride = cache_index(p, 1, 0, 0);
    for (int64_t position = 0; position < p->width; position++, index += stride) {
        int32_t lanes = s->lanes[position];
        s->seen[count] = index;
        s->lanes[count] = lanes;
        count += lanes != 0;
    }
    s->num_seen = count;
}

// A head's entries lie far apart in the cache, so the CPU would not fetch them ahead by itself.
INLINE void fetch(const float *entry, int64_t size) {
    for (int64_t at = 0; at < size; at += 16) __builtin_prefetch(entry + at, 0, 2);
}

static void score(const Pass *p, const Scratch *s) {
    const int64_t size = p->key_size, last = s->num_seen - 1;
    for (int64_t first = 0; first <= last; first += KEYS_AT_ONCE) {
        const float *keys[KEYS_AT_ONCE];
        Floats sums[KEYS_AT_ONCE];
        UNROLLED for (int k = 0; k < KEYS_AT_ONCE; k++) {
            int64_t index = s->seen[smaller(first + k, last)];
            keys[k] = p->keys + index * size;
            sums[k] = splat(0);
            fetch(p->keys + s->seen[smaller(first + k + 2 * KEYS_AT_ONCE, last)] * size, size);
            fetch(p->values + index * p->value_size, p->value_size);
        }
        for (int64_t at = 0; at < size; at++) {
            UNROLLED for (int k = 0; k < KEYS_AT_ONCE; k++) {
                sums[k] = multiply_add(s->queries[at], splat(keys[k][at]), sums[k]);
            }
        }
        UNROLLED for (int k = 0; k < KEYS_AT_ONCE; k++) s->scores[first + k] = sums[k];
    }
}

// Turns the scores into the numerators of the softmax, and returns its denominators.
static Floats exponentiate(const Pass *p, const Scratch *s) {
    const float cap = p->settings.softcap;
    const Ints own_bit = splat_int(1) << lane_numbers();
    Floats largest = splat(-3e38f), total = splat(0);
    for (int64_t index = 0; index < s->num_seen; index++) {
        Floats scores = s->scores[index];
        if (cap) scores = cap * (2.f * sigmoid(scores * (2 / cap)) - 1.f);  // cap * tanh(scores / cap)
        s->scores[index] = where((own_bit & s->lanes[index]) != 0, scores, splat(-INFINITY));
        largest = maximum(largest, s->scores[index]);
    }
    for (int64_t index = 0; index < s->num_seen; index++) {
        s->scores[index] = exponential(s->scores[index] - largest);
        total += s->scores[index];
    }
    return total;
}

// The weighted means of the values, for a few queries and a few vectors of coordinates.
static void mix_values(const Pass *p, const Scratch *s, Floats totals, int first_lane, int num_lanes, int64_t start) {
    const int64_t size = p->value_size;
    Floats sums[QUERIES_AT_ONCE][VECTORS_AT_ONCE];
    UNROLLED for (int q = 0; q < QUERIES_AT_ONCE; q++) {
        UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) sums[q][v] = splat(0);
    }
    for (int64_t index = 0; index < s->num_seen; index++) {
        const float *entry = p->values + s->seen[index] * size + start;
        const float *weights = (const float *)&s->scores[index] + first_lane;
        UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) {
            Floats values = load_some(entry + v * LANES, size - start - v * LANES);
            UNROLLED for (int q = 0; q < QUERIES_AT_ONCE; q++) {
                sums[q][v] = multiply_add(values, splat(weights[q]), sums[q][v]);
            }
        }
    }
    UNROLLED for (int q = 0; q < QUERIES_AT_ONCE; q++) {
        if (q >= num_lanes) break;
        UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) {
            int64_t at = start + v * LANES;
            store_some(s->results[first_lane + q] + at, sums[q][v] / totals[first_lane + q], size - at);
        }
    }
}

static void attend(const void *work, int64_t task, int worker) {
    const Pass *p = work;
    Tile tile = p->tiles[task % p->num_tiles];
    Scratch s = scratch_of(p, worker);
    gather_tile(p, tile, task / p->num_tiles, &s);
    score(p, &s);
    Floats totals = exponentiate(p, &s);
    for (int64_t start = 0; start < p->value_size; start += VECTORS_AT_ONCE * LANES) {
        for (int lane = 0; lane < tile.num_queries; lane += QUERIES_AT_ONCE) {
            mix_values(p, &s, totals, lane, tile.num_queries - lane, start);
        }
    }
}

// Sorts the rows by slot, by counting, and cuts each slot's queries into tiles. `ends` is [slots + 1], all 0.
static void plan_tiles(Pass *p, int64_t num_rows, int64_t *ends) {
    for (int64_t row = 0; row < num_rows; row++) ends[p->slots[token_of(p, row)] + 1]++;
    for (int64_t slot = 0; slot < p->num_slots; slot++) {
        ends[slot + 1] += ends[slot];
        int64_t end = ends[slot + 1] * p->group;
        for (int64_t query = ends[slot] * p->group; query < end; query += LANES) {
            p->tiles[p->num_tiles++] = (Tile){slot, query, smaller(LANES, end - query)};
        }
    }
    for (int64_t row = 0; row < num_rows; row++) p->rows_by_slot[ends[p->slots[token_of(p, row)]]++] = row;
}

static bool all_below(const int64_t *indices, int64_t count, int64_t limit) {
    for (int64_t at = 0; at < count; at++) {
        if (indices[at] < 0 || indices[at] >= limit) return false;
    }
    return true;
}

// The cache with this pass's tokens still to be stored. Bound to the input's memory, it needs no copy.
static float *cache_output(Call *call, size_t index, Shape *shape) {
    const float *old = input(call, index, shape);
    float *cache = output(call, index, *shape);
    const int64_t *sizes = shape->sizes;
    if (cache && cache != old) memcpy(cache, old, sizes[0] * sizes[1] * sizes[2] * sizes[3] * sizeof(float));
    return cache;
}

// Inputs: projected, keys, values, slots, positions, visible, wanted, cosines, sines. Outputs: result, keys, values.
static const char *run_attention(const void *settings, Call *call) {
    Pass p = {*(const Settings *)settings};
    Shape projected, keys, values, slots, positions, visible, angles;
    p.projected = input(call, 0, &projected);
    p.keys = cache_output(call, 1, &keys);
    p.values = cache_output(call, 2, &values);
    p.slots = input(call, 3, &slots);
    p.positions = input(call, 4, &positions);
    p.visible = input(call, 5, &visible);
    p.wanted = input(call, 6, NULL);
    p.cosines = input(call, 7, &angles);
    p.sines = input(call, 8, NULL);
    p.num_tokens = projected.sizes[1], p.projected_size = projected.sizes[2], p.pairs = angles.sizes[2];
    p.width = keys.sizes[0], p.num_slots = keys.sizes[1], p.kv_heads = keys.sizes[2];
    p.key_size = keys.sizes[3], p.value_size = values.sizes[3], p.group = p.settings.heads / p.kv_heads;
    int64_t num_rows = visible.sizes[0];
    p.result = output(call, 0, (Shape){3, {1, num_rows, p.settings.heads * p.value_size}});
    if (!p.keys || !p.values || (num_rows && !p.result)) return NO_MEMORY;

    if (slots.sizes[0] != p.num_tokens || positions.sizes[0] != p.num_tokens || visible.sizes[1] != p.width ||
        values.sizes[0] != p.width || values.sizes[1] != p.num_slots || (!p.wanted && num_rows > p.num_tokens)) {
        return "The sizes of the tokens, the mask and the cache do not agree.";
    }
    if (!all_below(p.slots, p.num_tokens, p.num_slots) || !all_below(p.positions, p.num_tokens, p.width)) {
        return "A token's place is outside the cache.";
    }
    if (p.wanted && !all_below(p.wanted, num_rows, p.num_tokens)) return "A wanted token is not in the pass.";

    p.scratch_bytes = scratch_bytes(&p);
    p.scratch = allocate(num_threads * p.scratch_bytes);
    p.tiles = malloc((num_rows * p.group / LANES + p.num_slots) * sizeof(Tile));
    p.rows_by_slot = calloc(num_rows + p.num_slots + 1, sizeof(int64_t));
    bool has_memory = p.scratch && p.tiles && p.rows_by_slot;
    if (has_memory) {
        plan_tiles(&p, num_rows, p.rows_by_slot + num_rows);
        in_parallel(call, store_tokens, &p, divide_up(p.num_tokens, TOKENS_TO_STORE_AT_ONCE));
        in_parallel(call, attend, &p, p.kv_heads * p.num_tiles);
    }
    free(p.scratch);
    free(p.tiles);
    free(p.rows_by_slot);
    return has_memory ? NULL : NO_MEMORY;
}

static const enum Type inputs[] = {FLOAT, FLOAT, FLOAT, INT64, INT64, BOOL, INT64, FLOAT, FLOAT};
const Operator attention_operator = {"Attention", 9, 3, inputs, sizeof(Settings), read_settings, run_attention};
