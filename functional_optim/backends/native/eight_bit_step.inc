// Applies a rule to slots that are stored in 8 bits. Included once for each instruction set, after eight_bit.inc.
//
// Arithmetic, not memory, limits this step. A chunk is decoded, stepped and encoded in loops of their own, each of
// which is short enough for the processor to overlap its iterations. A chunk that is not whole, or that has marks
// or scales of format 2, takes slower code.

// `ahead` holds the addresses of the next chunk's gradient and parameter, which are prefetched.
template <typename Arithmetic, bool kFast>
FO_INLINE void StepBlocks(const Operands<float> x, const double* c, Decoder<Arithmetic::kSlots>& decoder,
                          Encoder<Arithmetic::kSlots>& encoder, const Array* ahead) {
  constexpr int kSlots = Arithmetic::kSlots;
  const Arithmetic rule(c);
  const char *next_grad = ahead[0].At(0), *next_param = ahead[1].At(0);
  const int grad_size = SizeOf(ahead[0].type), param_size = SizeOf(ahead[1].type);
  for (int64_t block = 0; block < x.count / kBlock; ++block) {
    for (int k = 0; k < kSlots; ++k) __builtin_prefetch(x.slots[k] + block * kBlock + 2 * kChunk);
    if (kFast) decoder.FindHeights(x.slots, block);
  }
  for (int64_t block = 0; block < x.count / kBlock; ++block) {
#pragma GCC unroll 8
    for (int i = 0; i < kPerBlock; ++i) {
      const int64_t at = block * kBlock + i * kWidth;
      if (i * kWidth % 16 == 0) {  // once for each cache line
        __builtin_prefetch(next_grad + at * grad_size), __builtin_prefetch(next_param + at * param_size);
      }
      F32 slots[kMostSlots];
      decoder.template Decode<kFast>(x.slots, block, at, slots);
      Write(x.param + at, rule.Step(Read<F32>(x.grad + at), Read<F32>(x.param + at), slots));
      encoder.Put(at, slots);
    }
  }
}

// Steps up to kChunk elements that start with a block.
template <typename Arithmetic>
__attribute__((noinline)) void ApplyInBlocks(const Operands<float> x, const double* c, void* const* scales,
                                             const Array* ahead) {
  constexpr int kSlots = Arithmetic::kSlots;
  const int blocks = x.count / kBlock;
  Decoder<kSlots> decoder(scales, blocks);
  Encoder<kSlots> encoder(x.slots, scales, blocks, x.first_index);
  if (blocks == kBlocks && decoder.AllSplit() && !decoder.HasMarks(x.slots)) {
    StepBlocks<Arithmetic, true>(x, c, decoder, encoder, ahead);
  } else {
    StepBlocks<Arithmetic, false>(x, c, decoder, encoder, ahead);
  }
  if (encoder.StoreScales()) encoder.StoreCodes();
  else encoder.StoreWithMarks();
}
