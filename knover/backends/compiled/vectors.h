// Vectors of 16 lanes with AVX-512 and of 8 with AVX2. Only this file knows the instructions.
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __AVX512F__
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i Register;
#else
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i Register;
#endif

// GCC and Clang give these types C's operators. A comparison sets all of a lane's bits where it holds.
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Floats splat(float value) { return X86(set1_ps)(value); }
INLINE Ints splat_int(int32_t value) { return (Ints)X86(set1_epi32)(value); }
INLINE Floats load(const void *source) { return X86(loadu_ps)(source); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Floats absolute(Floats a) { return (Floats)((Ints)a & INT32_MAX); }
INLINE Floats to_floats(Ints a) { return X86(cvtepi32_ps)((Register)a); }
INLINE Ints to_nearest_ints(Floats a) { return (Ints)X86(cvtps_epi32)(a); }
INLINE Floats where(Ints holds, Floats a, Floats b) { return (Floats)((holds & (Ints)a) | (~holds & (Ints)b)); }
INLINE Ints multiply_int16(Ints a, Ints b) { return (Ints)X86(madd_epi16)((Register)a, (Register)b); }

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(numbers);
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

// Adds to each lane the products of its four unsigned bytes with its four signed bytes.
INLINE Ints add_byte_products(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((Register)sums, (Register)unsigned_bytes, (Register)signed_bytes);
#elif defined(__AVXVNNI__)
    return (Ints)_mm256_dpbusd_avx_epi32((Register)sums, (Register)unsigned_bytes, (Register)signed_bytes);
#else
    // Two products must fit into 16 bits, so the unsigned bytes must be below 128.
    Ints pairs = (Ints)X86(maddubs_epi16)((Register)unsigned_bytes, (Register)signed_bytes);
    return sums + multiply_int16(pairs, splat_int(0x00010001));
#endif
}

// The same sums in two steps, for up to eight words whose unsigned bytes are below 16. Without VNNI, their partial
// sums fit into 16 bits, which saves every second multiplication.
#if HAS_VNNI
INLINE Ints add_nibble_products(Ints partial, Ints nibbles, Ints bytes) {
    return add_byte_products(partial, nibbles, bytes);
}
INLINE Ints finish_nibble_products(Ints partial) { return partial; }
#else
INLINE Ints add_nibble_products(Ints partial, Ints nibbles, Ints bytes) {
    return (Ints)X86(add_epi16)((Register)partial, X86(maddubs_epi16)((Register)nibbles, (Register)bytes));
}
INLINE Ints finish_nibble_products(Ints partial) { return multiply_int16(partial, splat_int(0x00010001)); }
#endif

// The functions that end in _some touch only the first `count` floats. `count` may be negative, or above LANES.
#if LANES == 16
INLINE __mmask16 first_lanes(int64_t count) { return count <= 0 ? 0 : (1u << smaller(count, LANES)) - 1; }
INLINE Floats load_some(const float *source, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), source); }
INLINE void store_some(float *target, Floats a, int64_t count) { _mm512_mask_storeu_ps(target, first_lanes(count), a); }
INLINE Ints load_uint8(const void *source) { return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(source)); }
INLINE Ints load_uint16(const void *source) { return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)); }
INLINE void store_int8(void *target, Ints a) { _mm_storeu_si128(target, _mm512_cvtsepi32_epi8((Register)a)); }
INLINE float sum_of_lanes(Floats a) { return _mm512_reduce_add_ps(a); }
INLINE float largest_lane(Floats a) { return _mm512_reduce_max_ps(a); }
#else
INLINE Register first_lanes(int64_t count) { return (Register)(lane_numbers() < (int32_t)smaller(count, LANES)); }
INLINE Floats load_some(const float *source, int64_t count) { return _mm256_maskload_ps(source, first_lanes(count)); }
INLINE Ints load_uint8(const void *source) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)); }
INLINE Ints load_uint16(const void *source) { return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)); }

INLINE void store_some(float *target, Floats a, int64_t count) {
    if (count >= LANES) {
        _mm256_storeu_ps(target, a);  // AMD's masked stores are slow
    } else {
        _mm256_maskstore_ps(target, first_lanes(count), a);
    }
}

INLINE void store_int8(void *target, Ints a) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((Register)a), _mm256_extracti128_si256((Register)a, 1));
    _mm_storel_epi64(target, _mm_packs_epi16(halves, halves));
}

INLINE float sum_of_lanes(Floats a) {
    a = _mm256_hadd_ps(a, a);
    a = _mm256_hadd_ps(a, a);
    return a[0] + a[4];
}

INLINE float largest_lane(Floats a) {
    a = maximum(a, _mm256_permute2f128_ps(a, a, 1));
    a = maximum(a, _mm256_permute_ps(a, 0x4e));
    return maximum(a, _mm256_permute_ps(a, 0xb1))[0];
}
#endif

// Correct to 2 parts in 10 million from -60 to 60. Below that it is 0, because subnormal numbers are slow.
INLINE Floats exponential(Floats x) {
    Floats bounded = maximum(splat(-60), minimum(splat(60), x));  // in this order, a NaN stays a NaN
    Ints twos = to_nearest_ints(bounded * 1.44269504f);
    // ln 2 is taken in two parts, of which the first multiplies exactly.
    Floats rest = multiply_add(to_floats(twos), splat(-0.693359375f), bounded);
    rest = multiply_add(to_floats(twos), splat(2.12194440e-4f), rest);
    static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Floats series = splat(1 / 5040.f);
    UNROLLED for (int term = 0; term < 7; term++) series = multiply_add(series, rest, splat(taylor[term]));
    return where(x < -60.f, splat(0), series * (Floats)((twos + 127) << 23));
}

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(-x)); }

// Abramowitz and Stegun's formula 7.1.26 for erf, which is correct to 1.5e-7.
INLINE Floats normal_cdf(Floats x) {
    static const float factors[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    Floats t = 1.f / multiply_add(absolute(x), splat(0.3275911f * 0.707106781f), splat(1));
    Floats series = splat(1.061405429f);
    UNROLLED for (int term = 0; term < 5; term++) series = multiply_add(series, t, splat(factors[term]));
    Floats tail = 0.5f * series * exponential(-0.5f * x * x);
    return where(x < 0.f, tail, 1.f - tail);
}
