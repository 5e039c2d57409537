// Loading and storing vectors of each element type. Included once for each instruction set, after
// kBytes, the width of a register, is defined.

typedef float F32 __attribute__((vector_size(kBytes)));
typedef double F64 __attribute__((vector_size(kBytes)));
typedef uint32_t U32 __attribute__((vector_size(kBytes)));
typedef uint16_t U16 __attribute__((vector_size(kBytes / 2)));

// `count` is a constant everywhere but at a leaf's end, so these become single moves.
template <typename Vector, typename Element>
FO_INLINE Vector Read(const void* data, int64_t at, int count) {
  Vector vector = {};
  std::memcpy(&vector, static_cast<const Element*>(data) + at, count * sizeof(Element));
  return vector;
}

template <typename Element, typename Vector>
FO_INLINE void Write(void* data, int64_t at, int count, Vector vector) {
  std::memcpy(static_cast<Element*>(data) + at, &vector, count * sizeof(Element));
}

FO_INLINE F32 FromHalf(U32 half) {
  U32 shifted = (half & 0x7FFFu) << 13;
  U32 normal = shifted + (112u << 23);  // the exponents' biases are 15 and 127
  U32 subnormal = (U32)((F32)(normal + (1u << 23)) - 0x1p-14f);
  U32 size = shifted >= (31u << 23) ? normal + (112u << 23) : shifted < (1u << 23) ? subnormal : normal;
  return (F32)(size | (half & 0x8000u) << 16);
}

FO_INLINE U32 ToHalf(F32 value) {
  U32 size = (U32)value & 0x7FFFFFFFu;
  U32 normal = (size - (112u << 23) + 0xFFFu + (size >> 13 & 1u)) >> 13;
  U32 subnormal = (U32)((F32)size + 0.5f) - (126u << 23);  // the addition rounds at 2^-24
  U32 beyond = size > 0x7F800000u ? U32{} + 0x7E00u : U32{} + 0x7C00u;
  U32 half = size >= (143u << 23) ? beyond : size < (113u << 23) ? subnormal : normal;
  return half | ((U32)value >> 16 & 0x8000u);
}

// Adds `carry`, which is below 2^16, to the bits that bfloat16 drops.
FO_INLINE U32 ToBrain(F32 value, U32 carry) {
  U32 bits = (U32)value;
  return ((bits & 0x7FFFFFFFu) > 0x7F800000u ? bits | 0x400000u : bits + carry) >> 16;
}

FO_INLINE void Load(F64& out, Array array, int64_t at, int count) {
  out = Read<F64, double>(array.data, at, count);
}

FO_INLINE void Load(F32& out, Array array, int64_t at, int count) {
  if (array.type == Type::kF32) {
    out = Read<F32, float>(array.data, at, count);
    return;
  }
  U32 bits = __builtin_convertvector((Read<U16, uint16_t>(array.data, at, count)), U32);
  out = array.type == Type::kBF16 ? (F32)(bits << 16) : FromHalf(bits);
}

FO_INLINE void Store(F64 value, Array array, int64_t at, int count) {
  Write<double>(array.data, at, count, value);
}

// Rounds to the nearest, and ties to even.
FO_INLINE void Store(F32 value, Array array, int64_t at, int count) {
  if (array.type == Type::kF32) return Write<float>(array.data, at, count, value);
  U32 bits = array.type == Type::kBF16 ? ToBrain(value, 0x7FFFu + ((U32)value >> 16 & 1u)) : ToHalf(value);
  Write<uint16_t>(array.data, at, count, __builtin_convertvector(bits, U16));
}

// The hash of rounding.py, for the elements from `first` on.
FO_INLINE U32 Noise(uint32_t first) {
  static constexpr uint32_t kLanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  U32 bits = Read<U32, uint32_t>(kLanes, 0, kBytes / 4) + first;
  bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
  return bits ^ bits >> 16;
}

FO_INLINE void StoreStochastically(F32 value, U32 noise, Array array, int64_t at, int count) {
  Write<uint16_t>(array.data, at, count, __builtin_convertvector(ToBrain(value, noise & 0xFFFFu), U16));
}

FO_INLINE void Prefetch(Array array, int64_t at) {
  int shift = array.type == Type::kF64 ? 3 : array.type == Type::kF32 ? 2 : 1;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array.data) + (at << shift)));
}
