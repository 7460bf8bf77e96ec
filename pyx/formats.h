/* The formats of values, and conversions of one value, without branches, so that loops over them vectorise. */
#ifndef ROWTENSOR_FORMATS_H
#define ROWTENSOR_FORMATS_H

#include <stdint.h>
#include <string.h>

typedef enum { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT32, INT64, OTHER } Format;

#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
INLINE float float_of(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }

enum { F32_INFINITY = 0x7f800000, F16_LEAST_NORMAL = 113 << 23, F16_REBIAS = 112 << 23 };

INLINE float widen_f16(uint16_t half) {
    uint32_t size = (uint32_t)(half & 0x7fff) << 13;
    uint32_t normal = size + (size >= 0x7c00 << 13 ? 2 * F16_REBIAS : F16_REBIAS);
    uint32_t subnormal = bits_of((float)(half & 0x3ff) * 0x1p-24f);
    return float_of((size < 1 << 23 ? subnormal : normal) | (uint32_t)(half & 0x8000) << 16);
}

/* Narrowing adds `carry` to the bits that are dropped, then cuts them off. */
INLINE uint16_t cut_to_bf16(uint32_t bits, uint32_t carry) {
    return ((bits & 0x7fffffff) > F32_INFINITY ? bits | 0x400000 : bits + carry) >> 16;
}

INLINE uint16_t cut_to_f16(uint32_t bits, uint32_t carry, uint32_t subnormal) {
    uint32_t size = bits & 0x7fffffff, normal = (size + carry - F16_REBIAS) >> 13;
    uint32_t number = size < F16_LEAST_NORMAL ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    return (size > F32_INFINITY ? 0x7e00 : number) | (bits >> 16 & 0x8000);
}

INLINE uint16_t nearest_bf16(float x) { return cut_to_bf16(bits_of(x), 0x7fff + (bits_of(x) >> 16 & 1)); }

INLINE uint16_t nearest_f16(float x) {
    /* Floats near 0.5 are spaced as float16's subnormals are, so the addition does the rounding. */
    uint32_t subnormal = bits_of(__builtin_fabsf(x) + 0.5f) - bits_of(0.5f);
    return cut_to_f16(bits_of(x), 0xfff + (bits_of(x) >> 13 & 1), subnormal);
}

/* A uniform carry rounds away from zero with a probability equal to the dropped fraction. */
INLINE uint16_t stochastic_bf16(float x, uint32_t noise) { return cut_to_bf16(bits_of(x), noise >> 16); }

INLINE uint16_t stochastic_f16(float x, uint32_t noise) {
    uint32_t carry = noise >> 19, size = bits_of(x) & 0x7fffffff;
    float small = float_of(size < F16_LEAST_NORMAL ? size : 0);
    return cut_to_f16(bits_of(x), carry, ((int32_t)(small * 0x1p37f) + carry) >> 13);
}

/* A keyed hash of a counter, with the constants of MurmurHash3's finaliser. */
INLINE uint32_t noise_at(uint64_t key, uint32_t counter) {
    uint32_t x = (counter + (uint32_t)key) * 0x9e3779b1u;
    x = (x ^ x >> 16 ^ (uint32_t)(key >> 32)) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

#endif
