// The 8-bit moments of engine/eight_bit.py, which explains them. Slot 0 is a first moment, and any others are
// second moments. Included once for each instruction set, after storage.inc.

constexpr int kBlocks = kChunk / kBlock, kWidth = kLanes<float>;
constexpr uint32_t kTooLarge = 0x7E800000u, kInfinity = 0x7F800000u, kLeastScale = 0x0D80u, kLevel = 260;

FO_INLINE U32 Size(F32 value) { return (U32)value & 0x7FFFFFFFu; }
FO_INLINE U32 Larger(U32 a, U32 b) { return a > b ? a : b; }
FO_INLINE F32 RoughRoot(U32 size) { return (F32)((size >> 1) + 0x1FC00000u); }
FO_INLINE F32 ToFloat(U32 value) { return __builtin_convertvector((I32)value, F32); }
FO_INLINE I32 Rounded(F32 position, U32 noise) { return (__builtin_convertvector(position, I32) + (I32)noise) >> 16; }

// The larger of each two neighbours in `a` and then `b`.
template <size_t... kLane>
FO_INLINE U32 PairwiseLarger(U32 a, U32 b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return Larger(__builtin_shufflevector(a, b, (2 * kLane)...), __builtin_shufflevector(a, b, (2 * kLane + 1)...));
#else
  return Larger(__builtin_shuffle(a, b, U32{(2 * kLane)...}), __builtin_shuffle(a, b, U32{(2 * kLane + 1)...}));
#endif
}

// Takes a vector for each block, and leaves the largest lane of each in the first kBlocks lanes. Reducing all
// blocks together takes a fraction of the shuffles that reducing each would.
FO_INLINE void LargestOfEach(U32* blocks) {
#pragma GCC unroll 4
  for (int count = kBlocks; count > kBlocks / kWidth; count /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < count / 2; ++i) {
      blocks[i] = PairwiseLarger(blocks[2 * i], blocks[2 * i + 1], std::make_index_sequence<kWidth>());
    }
  }
}

// Up to kChunk elements of each of a leaf's slots. They start with a block.
class CodeChunk {
 public:
  FO_INLINE void Load(const Leaf& leaf, const Run& run, int64_t count, float** slots) {
    for (int k = kMostSlots - 1; k >= 0; --k) {
      if (!leaf.slots[k].data) continue;
      const char* codes = padding_.Readable(leaf.slots[k], run.in_leaf, count);
      const int blocks = Padded(count) / kBlock;
      if (k > 0) {
        DecodeSecond(codes, static_cast<uint32_t*>(leaf.scales[k]) + run.block, blocks, wide_[k]);
      } else {
        const uint16_t* scales = static_cast<uint16_t*>(leaf.scales[0]) + run.block;
        leaf.slots[1].data ? DecodeFirst<true>(codes, scales, blocks) : DecodeFirst<false>(codes, scales, blocks);
      }
      slots[k] = wide_[k];
    }
  }

  FO_INLINE void Store(const Leaf& leaf, const Run& run, int64_t count, uint32_t seed) {
    const int blocks = Padded(count) / kBlock;
    for (int k = 0; k < kMostSlots && leaf.slots[k].data; ++k) {
      std::fill(wide_[k] + count, wide_[k] + Padded(count), 0.0f);
    }
    for (int k = 0; k < kMostSlots && leaf.slots[k].data; ++k) {
      // The rule itself takes a small part of the time, too little to fetch its operands in.
      const Array& next = k == 0 ? leaf.grad : leaf.master.data ? leaf.master : leaf.param;
      ahead_ = next.At((k == 0 ? run.in_grad : run.in_leaf) + kChunk), stride_ = kBlock * SizeOf(next.type);
      if (k % 2 == 0) FillNoise(noise_, seed + run.in_leaf, k, count);
      char* codes = padding_.Writable(leaf.slots[k], run.in_leaf, count);
      if (k > 0) {
        EncodeSecond(wide_[k], k % 2 * 16, blocks, codes, static_cast<uint32_t*>(leaf.scales[k]) + run.block);
      } else {
        uint16_t* scales = static_cast<uint16_t*>(leaf.scales[0]) + run.block;
        leaf.slots[1].data ? EncodeFirst<true>(blocks, codes, scales) : EncodeFirst<false>(blocks, codes, scales);
      }
      padding_.Flush(leaf.slots[k], run.in_leaf, count);
    }
  }

 private:
  FO_INLINE void PrefetchNext(int block) const {
    __builtin_prefetch(ahead_ + block * stride_), __builtin_prefetch(ahead_ + block * stride_ + 64);
  }

  static FO_INLINE void DecodeSecond(const char* codes, const uint32_t* scales, int blocks, float* values) {
    for (int block = 0; block < blocks; ++block) {
      PrefetchPast(codes + block * kBlock);
      const uint32_t step = (scales[block] >> 16) * kLevel, start = (scales[block] << 16) - step;
      for (int i = block * kBlock; i < (block + 1) * kBlock; i += kWidth) {
        const U32 code = Widen(Read<U8>(codes + i)), bits = code == 255 ? U32{} + kInfinity : start + code * step;
        Write(values + i, code == 0 ? U32{} : bits);
      }
    }
  }

  template <bool kRelative>
  FO_INLINE void DecodeFirst(const char* codes, const uint16_t* scales, int blocks) {
    for (int block = 0; block < blocks; ++block) {
      PrefetchPast(codes + block * kBlock);
      const uint32_t scale = uint32_t{scales[block]} << 16;
      const float unit = Read<float>(&scale) * static_cast<float>(1.0 / 127);
      for (int i = block * kBlock; i < (block + 1) * kBlock; i += kWidth) {
        const I32 code = (I32)(Widen(Read<U8>(codes + i)) << 24) >> 24;
        F32 value = ToFloat((U32)code) * unit;
        if (kRelative) value *= RoughRoot(Read<U32>(wide_[1] + i));
        Write(wide_[0] + i, code == -128 ? U32{} + 0x7FC00000u : (U32)value);
      }
    }
  }

  FO_INLINE void EncodeSecond(const float* values, int shift, int blocks, char* codes, uint32_t* scales) {
    U32 tops[kBlocks], bottoms[kBlocks];  // the bottoms are negated, which also leaves zeros out
    for (int block = 0; block < kBlocks; ++block) {
      U32 top = {}, bottom = {};
      for (int i = block * kBlock; block < blocks && i < (block + 1) * kBlock; i += kWidth) {
        const U32 size = Size(Read<F32>(values + i));
        top = size < kTooLarge ? Larger(top, size) : top, bottom = Larger(bottom, -size);
      }
      tops[block] = top, bottoms[block] = bottom;
    }
    LargestOfEach(tops), LargestOfEach(bottoms);
    alignas(64) uint32_t packed[kBlocks];
    alignas(64) float rates[kBlocks];
    for (int i = 0; i < kBlocks / kWidth; ++i) {
      const U32 top = tops[i] >> 16, least = -bottoms[i] >> 16, floor = least < top ? least : top;
      Write(packed + i * kWidth, floor | (top + 1 - floor) << 16);
      Write(rates + i * kWidth, static_cast<float>(65536.0 / kLevel) / ToFloat(top + 1 - floor));
    }
    for (int block = 0; block < blocks; ++block) {
      PrefetchNext(block);
      const uint32_t floor = (scales[block] = packed[block]) << 16;
      const float rate = rates[block];
      for (int i = block * kBlock; i < (block + 1) * kBlock; i += kWidth) {
        const U32 size = Size(Read<F32>(values + i)), noise = Read<U32>(noise_ + i) >> shift & 0xFFFFu;
        const U32 code = size < kTooLarge ? (U32)Rounded(ToFloat(size - floor) * rate, noise) + 1 : U32{} + 255;
        Write(codes + i, LowBytes(size == 0 ? U32{} : code));
      }
    }
  }

  template <bool kRelative>
  FO_INLINE void EncodeFirst(int blocks, char* codes, uint16_t* scales) {
    U32 tops[kBlocks];
    for (int block = 0; block < kBlocks; ++block) {
      U32 top = {};
      for (int i = block * kBlock; block < blocks && i < (block + 1) * kBlock; i += kWidth) {
        F32 value = Read<F32>(wide_[0] + i);
        if (kRelative) {
          const U32 second = Size(Read<F32>(wide_[1] + i));
          Write(wide_[0] + i, value /= second < kTooLarge ? RoughRoot(second) : (F32)(U32{} + kInfinity));
        }
        top = Size(value) < kTooLarge ? Larger(top, Size(value)) : top;
      }
      tops[block] = top;
    }
    LargestOfEach(tops);
    alignas(64) uint32_t upper[kBlocks];
    alignas(64) float rates[kBlocks];
    for (int i = 0; i < kBlocks / kWidth; ++i) {
      const U32 top = Larger((tops[i] >> 16) + 1, U32{} + kLeastScale);
      Write(upper + i * kWidth, top);
      Write(rates + i * kWidth, 127.0f * 65536 / (F32)(top << 16));
    }
    for (int block = 0; block < blocks; ++block) {
      PrefetchNext(block);
      scales[block] = upper[block];
      const float rate = rates[block];
      for (int i = block * kBlock; i < (block + 1) * kBlock; i += kWidth) {
        const F32 value = Read<F32>(wide_[0] + i);
        const I32 code = Rounded(value * rate, Read<U32>(noise_ + i) & 0xFFFFu), most = I32{} + 127;
        Write(codes + i, LowBytes(Size(value) < kTooLarge ? (U32)(code < most ? code : most) : U32{} + 128));
      }
    }
  }

  alignas(64) float wide_[kMostSlots][kChunk];
  alignas(64) uint32_t noise_[kChunk];
  Padding<1> padding_;
  const char* ahead_;
  int64_t stride_;
};
