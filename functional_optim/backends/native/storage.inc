// Converts between the stored arrays and the reals that a rule works on, as engine/storage.py does. It works on
// chunks that stay in the first-level cache, so a rule needs no loop for each dtype. Included once for each
// instruction set.

constexpr int64_t kChunk = 256;
// A multiple of the lanes of every instruction set, and twice the widest.
constexpr int64_t kWhole = 32;

constexpr int64_t Padded(int64_t count) { return (count + kWhole - 1) / kWhole * kWhole; }

// Up to kChunk elements of an array, as reals, padded with zeros to whole vectors.
template <typename Real>
class Chunk {
 public:
  // Returns the elements. Those that need neither converting nor padding stay where they are.
  FO_INLINE Real* Load(const Array& array, int64_t at, int64_t count) {
    if (!array.data) return nullptr;
    const char* stored = array.At(at);
    if (count % kWhole) {
      std::memset(padded_, 0, Padded(count) * SizeOf(array.type));
      stored = static_cast<char*>(std::memcpy(padded_, stored, count * SizeOf(array.type)));
    }
    if (SizeOf(array.type) == sizeof(Real)) return reinterpret_cast<Real*>(const_cast<char*>(stored));
    array.type == Type::kBF16 ? WidenAll<Type::kBF16>(stored, count) : WidenAll<Type::kF16>(stored, count);
    return wide_;
  }

  // Rounds to the nearest, and ties to even. With `noise`, rounds bfloat16 stochastically by 16 of its bits.
  FO_INLINE void Store(const Real* values, const Array& array, int64_t at, int64_t count,
                       const uint32_t* noise = nullptr, int shift = 0) {
    if (!array.data) return;
    char* const stored = count % kWhole ? padded_ : array.At(at);
    if (array.type == Type::kF16) NarrowAll<Type::kF16, false>(values, stored, count, noise, shift);
    if (array.type == Type::kBF16 && noise) NarrowAll<Type::kBF16, true>(values, stored, count, noise, shift);
    if (array.type == Type::kBF16 && !noise) NarrowAll<Type::kBF16, false>(values, stored, count, noise, shift);
    if (count % kWhole) std::memcpy(array.At(at), padded_, count * SizeOf(array.type));
  }

 private:
  template <Type kType>
  FO_INLINE void WidenAll(const char* stored, int64_t count) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < Padded(count); i += kLanes<float>) {
      PrefetchPast(stored + 2 * i);
      const U32 bits = Widen(Read<U16>(stored + 2 * i));
      Write(reinterpret_cast<float*>(wide_) + i, kType == Type::kBF16 ? (F32)(bits << 16) : FromHalf(bits));
    }
  }

  template <Type kType, bool kStochastic>
  static FO_INLINE void NarrowAll(const Real* values, char* stored, int64_t count, const uint32_t* noise, int shift) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < Padded(count); i += kLanes<float>) {
      PrefetchPast(stored + 2 * i);
      const F32 value = Read<F32>(reinterpret_cast<const float*>(values) + i);
      const U32 carry = kStochastic ? Read<U32>(noise + i) >> shift & 0xFFFFu : 0x7FFFu + ((U32)value >> 16 & 1u);
      Write(stored + 2 * i, Narrow(kType == Type::kBF16 ? ToBrain(value, carry) : ToHalf(value)));
    }
  }

  alignas(64) Real wide_[kChunk];
  alignas(64) char padded_[kChunk * sizeof(Real)];
};

// Two slots share one hash, and each takes half of its bits.
FO_INLINE void FillNoise(uint32_t* noise, uint32_t first, int slot, int64_t count) {
  U32 index = Indices(first + slot / 2 * 0x9E3779B9u);
  for (int64_t i = 0; i < Padded(count); i += kLanes<float>, index += kLanes<float>) Write(noise + i, Noise(index));
}
