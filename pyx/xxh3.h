// XXH3 with 64 bits of output, seed 0 and the default secret, as its specification defines it.
#pragma once
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "words are read as little-endian"
#endif

static const uint8_t SECRET[192] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
};

static const uint64_t PRIME32[3] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
static const uint64_t PRIME64[5] = {
    0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5,
};
static const uint64_t PRIME_MX1 = 0x165667919E3779F9, PRIME_MX2 = 0x9FB21C651E98DF25;

static inline uint64_t word32(const uint8_t* at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

static inline uint64_t word64(const uint8_t* at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

static inline uint64_t rotated(uint64_t bits, int left) { return bits << left | bits >> (64 - left); }

static inline uint64_t folded_product(uint64_t a, uint64_t b) {
    unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t avalanche(uint64_t bits) {
    bits = (bits ^ bits >> 37) * PRIME_MX1;
    return bits ^ bits >> 32;
}

static inline uint64_t mixed16(const uint8_t* text, const uint8_t* secret) {
    return folded_product(word64(text) ^ word64(secret), word64(text + 8) ^ word64(secret + 8));
}

static inline uint64_t hash_0_to_3(const uint8_t* text, uint64_t length) {
    uint64_t bits = word64(SECRET + 56) ^ word64(SECRET + 64);
    if (length) {
        bits = text[length - 1] | length << 8 | (uint64_t)text[0] << 16 | (uint64_t)text[length / 2] << 24;
        bits ^= word32(SECRET) ^ word32(SECRET + 4);
    }
    bits = (bits ^ bits >> 33) * PRIME64[1];
    bits = (bits ^ bits >> 29) * PRIME64[2];
    return bits ^ bits >> 32;
}

static inline uint64_t hash_4_to_8(const uint8_t* text, uint64_t length) {
    uint64_t bits = (word32(text) << 32 | word32(text + length - 4)) ^ word64(SECRET + 8) ^ word64(SECRET + 16);
    bits = (bits ^ rotated(bits, 49) ^ rotated(bits, 24)) * PRIME_MX2;
    bits = (bits ^ ((bits >> 35) + length)) * PRIME_MX2;
    return bits ^ bits >> 28;
}

static inline uint64_t hash_9_to_16(const uint8_t* text, uint64_t length) {
    uint64_t low = word64(text) ^ word64(SECRET + 24) ^ word64(SECRET + 32);
    uint64_t high = word64(text + length - 8) ^ word64(SECRET + 40) ^ word64(SECRET + 48);
    return avalanche(length + __builtin_bswap64(low) + high + folded_product(low, high));
}

static uint64_t hash_17_to_128(const uint8_t* text, uint64_t length) {
    uint64_t sum = length * PRIME64[0];
    for (uint64_t i = 0; 32 * i < length; i++) {  // from both ends inwards
        sum += mixed16(text + 16 * i, SECRET + 32 * i);
        sum += mixed16(text + length - 16 * (i + 1), SECRET + 32 * i + 16);
    }
    return avalanche(sum);
}

static uint64_t hash_129_to_240(const uint8_t* text, uint64_t length) {
    uint64_t sum = length * PRIME64[0];
    for (uint64_t at = 0; at < 128; at += 16) sum += mixed16(text + at, SECRET + at);
    sum = avalanche(sum);
    for (uint64_t at = 128; at + 16 <= length; at += 16) sum += mixed16(text + at, SECRET + at - 128 + 3);
    return avalanche(sum + mixed16(text + length - 16, SECRET + 119));
}

static inline void add_stripe(uint64_t lanes[8], const uint8_t* stripe, const uint8_t* secret) {
    for (int i = 0; i < 8; i++) {
        uint64_t keyed = word64(stripe + 8 * i) ^ word64(secret + 8 * i);
        lanes[i] += word64(stripe + 8 * (i ^ 1)) + (keyed & 0xFFFFFFFF) * (keyed >> 32);
    }
}

static uint64_t hash_from_241(const uint8_t* text, uint64_t length) {
    uint64_t lanes[8] = {
        PRIME32[2], PRIME64[0], PRIME64[1], PRIME64[2], PRIME64[3], PRIME32[1], PRIME64[4], PRIME32[0],
    };
    // Stripes have 64 bytes, and the lanes are scrambled after each 16. The last may overlap the one before.
    for (uint64_t stripe = 0; stripe < (length - 1) / 64; stripe++) {
        add_stripe(lanes, text + 64 * stripe, SECRET + 8 * (stripe % 16));
        if (stripe % 16 == 15)
            for (int i = 0; i < 8; i++)
                lanes[i] = (lanes[i] ^ lanes[i] >> 47 ^ word64(SECRET + 128 + 8 * i)) * PRIME32[0];
    }
    add_stripe(lanes, text + length - 64, SECRET + 121);
    uint64_t sum = length * PRIME64[0];
    for (int i = 0; i < 8; i += 2) sum += mixed16((const uint8_t*)(lanes + i), SECRET + 11 + 8 * i);
    return avalanche(sum);
}

static inline int64_t xxh3(const void* text, uint64_t length) {
    if (length <= 3) return hash_0_to_3(text, length);
    if (length <= 8) return hash_4_to_8(text, length);
    if (length <= 16) return hash_9_to_16(text, length);
    if (length <= 128) return hash_17_to_128(text, length);
    return length <= 240 ? hash_129_to_240(text, length) : hash_from_241(text, length);
}
