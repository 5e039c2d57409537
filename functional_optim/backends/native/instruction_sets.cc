// Compiles the loops for each instruction set, and picks one at run time.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#include "leaf.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FO_INLINE inline __attribute__((always_inline))
// Bytes and Halves fill a vector. U8 and U16 have as many lanes as F32, and HalfBytes as many as Halves.
#define FO_VECTOR_TYPES(bytes)                                       \
  typedef float F32 __attribute__((vector_size(bytes)));             \
  typedef double F64 __attribute__((vector_size(bytes)));            \
  typedef uint32_t U32 __attribute__((vector_size(bytes)));          \
  typedef int32_t I32 __attribute__((vector_size(bytes)));           \
  typedef uint8_t Bytes __attribute__((vector_size(bytes)));         \
  typedef uint16_t Halves __attribute__((vector_size(bytes)));       \
  typedef int16_t SignedHalves __attribute__((vector_size(bytes)));  \
  typedef uint8_t HalfBytes __attribute__((vector_size(bytes / 2))); \
  typedef uint8_t U8 __attribute__((vector_size(bytes / 4)));        \
  typedef uint16_t U16 __attribute__((vector_size(bytes / 2)))
#define FO_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FO_BEGIN_TARGET(name) FO_PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define FO_END_TARGET FO_PRAGMA(clang attribute pop)
#else
#define FO_BEGIN_TARGET(name) FO_PRAGMA(GCC push_options) FO_PRAGMA(GCC target(name))
#define FO_END_TARGET FO_PRAGMA(GCC pop_options)
#endif

namespace functional_optim {
namespace {

constexpr int kPrefetchBytes = 512;

// Keeps a comparison's result in a register. The compiler would repeat it in a loop, on the vector units.
FO_INLINE bool Decided(bool condition) {
  asm("" : "+r"(condition));
  return condition;
}

// SSE2 and NEON, which every x86-64 and every 64-bit Arm processor has.
namespace baseline {
FO_VECTOR_TYPES(16);
#if defined(__x86_64__)
FO_INLINE F32 Sqrt(F32 x) { return _mm_sqrt_ps(x); }
FO_INLINE F64 Sqrt(F64 x) { return _mm_sqrt_pd(x); }
#elif defined(__aarch64__)
FO_INLINE F32 Sqrt(F32 x) { return (F32)vsqrtq_f32((float32x4_t)x); }
FO_INLINE F64 Sqrt(F64 x) { return (F64)vsqrtq_f64((float64x2_t)x); }
#else
#error "The kernel is for x86-64 and 64-bit Arm; other processors use XLA."
#endif
FO_INLINE U32 Widen(U16 x) { return __builtin_convertvector(x, U32); }
FO_INLINE U16 Narrow(U32 x) { return __builtin_convertvector(x, U16); }
FO_INLINE U32 Widen(U8 x) { return __builtin_convertvector(x, U32); }
FO_INLINE Halves WidenToHalves(HalfBytes x) { return __builtin_convertvector(x, Halves); }
FO_INLINE U32 WidenSigned(U8 x) { return (U32)((I32)(Widen(x) << 24) >> 24); }
// Writes bits 16 to 23 of each lane of `a`, and then of `b`.
FO_INLINE void WriteThirdBytes(char* to, U32 a, U32 b) {
  const U8 bytes[] = {__builtin_convertvector(a >> 16, U8), __builtin_convertvector(b >> 16, U8)};
  std::memcpy(to, bytes, sizeof(bytes));
}
FO_INLINE bool Any(I32 x) { return x[0] | x[1] | x[2] | x[3]; }
#include "vectors.inc"
#include "rules.inc"
#include "storage.inc"
#include "eight_bit.inc"
#include "eight_bit_step.inc"
#include "loops.inc"
}  // namespace baseline

#if defined(__x86_64__)
FO_BEGIN_TARGET("avx2")
namespace avx2 {
FO_VECTOR_TYPES(32);
FO_INLINE F32 Sqrt(F32 x) { return _mm256_sqrt_ps(x); }
FO_INLINE F64 Sqrt(F64 x) { return _mm256_sqrt_pd(x); }
FO_INLINE U32 Widen(U16 x) { return (U32)_mm256_cvtepu16_epi32((__m128i)x); }
FO_INLINE U16 Narrow(U32 x) {
  return (U16)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
FO_INLINE U32 Widen(U8 x) { return (U32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
FO_INLINE Halves WidenToHalves(HalfBytes x) { return (Halves)_mm256_cvtepu8_epi16((__m128i)x); }
FO_INLINE U32 WidenSigned(U8 x) { return (U32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
FO_INLINE void WriteThirdBytes(char* to, U32 a, U32 b) {
  const __m256i thirds = _mm256_set1_epi32(0x0E0A0602);
  const __m256i mixed = _mm256_unpacklo_epi32(_mm256_shuffle_epi8((__m256i)a, thirds), _mm256_shuffle_epi8((__m256i)b, thirds));
  _mm_storeu_si128((__m128i*)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(mixed), _mm256_extracti128_si256(mixed, 1)));
}
FO_INLINE bool Any(I32 x) { return _mm256_movemask_ps((__m256)x); }
#include "vectors.inc"
#include "rules.inc"
#include "storage.inc"
#include "eight_bit.inc"
#include "eight_bit_step.inc"
#include "loops.inc"
}  // namespace avx2
FO_END_TARGET

FO_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl")
namespace avx512 {
FO_VECTOR_TYPES(64);
FO_INLINE F32 Sqrt(F32 x) { return _mm512_sqrt_ps(x); }
FO_INLINE F64 Sqrt(F64 x) { return _mm512_sqrt_pd(x); }
FO_INLINE U32 Widen(U16 x) { return (U32)_mm512_cvtepu16_epi32((__m256i)x); }
FO_INLINE U16 Narrow(U32 x) { return (U16)_mm512_cvtepi32_epi16((__m512i)x); }
FO_INLINE U32 Widen(U8 x) { return (U32)_mm512_cvtepu8_epi32((__m128i)x); }
FO_INLINE Halves WidenToHalves(HalfBytes x) { return (Halves)_mm512_cvtepu8_epi16((__m256i)x); }
FO_INLINE U32 WidenSigned(U8 x) { return (U32)_mm512_cvtepi8_epi32((__m128i)x); }
FO_INLINE void WriteThirdBytes(char* to, U32 a, U32 b) {
  const U32 odd = U32{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004u + 0x30001u;
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi16_epi8(_mm512_permutex2var_epi16((__m512i)a, (__m512i)odd, (__m512i)b)));
}
FO_INLINE bool Any(I32 x) { return _mm512_movepi32_mask((__m512i)x); }
#include "vectors.inc"
#include "rules.inc"
#include "storage.inc"
#include "eight_bit.inc"
#include "eight_bit_step.inc"
#include "loops.inc"
}  // namespace avx512
FO_END_TARGET
#endif

Loops Choose() {
#if defined(__x86_64__)
  const char* ceiling = std::getenv("FUNCTIONAL_OPTIM_ISA");
  const bool up_to_baseline = ceiling && !std::strcmp(ceiling, "baseline");
  const bool up_to_avx2 = ceiling && !std::strcmp(ceiling, "avx2");
  if (!up_to_baseline && !up_to_avx2 && __builtin_cpu_supports("avx512f") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return {"avx512", avx512::UpdateLoop, avx512::NormLoop};
  }
  if (!up_to_baseline && __builtin_cpu_supports("avx2")) return {"avx2", avx2::UpdateLoop, avx2::NormLoop};
#endif
  return {"baseline", baseline::UpdateLoop, baseline::NormLoop};
}

}  // namespace

const Loops& BestLoops() {
  static const Loops loops = Choose();
  return loops;
}

}  // namespace functional_optim
