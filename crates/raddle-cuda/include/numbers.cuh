// Number types, their conversions, and vectors of them. Kernels use no toolkit headers.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define DEVICE __device__ __forceinline__

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

template <bool FIRST, class A, class B> struct PickType { using Type = A; };
template <class A, class B> struct PickType<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using pick_type = typename PickType<FIRST, A, B>::Type;

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

__host__ __device__ constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

// 2^x to two units in the last place. It flushes subnormals, and maps -inf to 0.
DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// The sine and cosine of an angle of up to 2^24 radians, to about 1e-6.
DEVICE float2 sine_and_cosine(float angle) {
    // 2 pi in two parts, so that taking whole turns away loses nothing.
    constexpr float TURN = 6.2831854820251465f, TURN_REST = -1.7484556000744883e-7f;
    float turns = rintf(angle * (1 / TURN));
    float rest = fmaf(-turns, TURN_REST, fmaf(-turns, TURN, angle));
    return {__sinf(rest), __cosf(rest)};
}

// Element `counter` of the SplitMix64 sequence, as the host's `mix_bits` gives it.
DEVICE u64 mix_bits(u64 counter) {
    u64 bits = (counter + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

DEVICE float widen(float value) { return value; }
DEVICE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float widen(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

// Rounds to the nearest T, ties to even.
template <class T> DEVICE T narrow(float value) {
    T rounded;
    if constexpr (same_type<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    else if constexpr (same_type<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    else rounded = value;
    return rounded;
}

// Rounds two values into one register of a 16-bit type; `low` comes first in memory.
template <class T> DEVICE u32 pack(float low, float high) {
    static_assert(sizeof(T) == 2, "only 16-bit types are packed");
    u32 packed;
    if constexpr (same_type<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}

// N elements that move in as few instructions as possible.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T at[N];
};

template <class To, class From, int N> DEVICE Vector<To, N> convert(Vector<From, N> from) {
    Vector<To, N> to;
#pragma unroll
    for (int i = 0; i < N; ++i) to.at[i] = narrow<To>(widen(from.at[i]));
    return to;
}

// Reads N elements, of which only the first `valid` exist; the others come back as zero.
// WHOLE promises an aligned address, and that `valid` is not between 0 and N.
template <int N, bool WHOLE, class T> DEVICE Vector<T, N> load_vector(const T* source, int valid) {
    Vector<T, N> vector = {};
    if constexpr (WHOLE) {
        if (valid > 0) vector = *reinterpret_cast<const Vector<T, N>*>(source);
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (i < valid) vector.at[i] = source[i];
    }
    return vector;
}

// The counterpart of `load_vector`.
template <bool WHOLE, class T, int N> DEVICE void store_vector(T* destination, Vector<T, N> vector, int valid) {
    if constexpr (WHOLE) {
        if (valid > 0) *reinterpret_cast<Vector<T, N>*>(destination) = vector;
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (i < valid) destination[i] = vector.at[i];
    }
}

// A store to global memory that is skipped with no branch. Behind a branch, each one's address would wait for the store before it.
template <class T> DEVICE void store_if(bool wanted, T* destination, T value) {
    pick_type<sizeof(T) == 2, u16, pick_type<sizeof(T) == 4, u32, u64>> bits;
    static_assert(sizeof(bits) == sizeof(T), "it must fit one register");
    memcpy(&bits, &value, sizeof(T));
#define STORE(type, kind)                                                                                   \
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global." type " [%1], %2;\n}" \
                 ::"r"(int(wanted)), "l"(destination), kind(bits) : "memory")
    if constexpr (sizeof(T) == 2) STORE("b16", "h");
    else if constexpr (sizeof(T) == 4) STORE("b32", "r");
    else STORE("b64", "l");
#undef STORE
}

// Its counterpart, which gives 0 for a load that is not wanted.
DEVICE float load_if(bool wanted, const float* source) {
    float value = 0;
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %1, 0;\n@wanted ld.global.f32 %0, [%2];\n}" : "+f"(value) : "r"(int(wanted)), "l"(source) : "memory");
    return value;
}
