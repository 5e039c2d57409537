// Applies a rule to slots that are stored in 8 bits. Included once for each instruction set, after eight_bit.inc.
//
// Arithmetic, not memory, limits this step. A chunk can be encoded only when all its new moments are known, so
// the loop that steps one chunk encodes the chunk before. That integer work runs while the rule waits for its
// square root and its quotient. The loop also assumes finite values: a chunk with others takes slower code.

// `ahead` holds the addresses of the next chunk's gradient and parameter, which are prefetched.
template <typename Arithmetic, bool kFast>
FO_INLINE void StepBlocks(const Operands<float> x, const double* c, const Decoder<Arithmetic::kSlots>& decoder,
                          Encoder& encoder, const Array* ahead) {
  constexpr int kSlots = Arithmetic::kSlots;
  const Arithmetic rule(c);
  const char *next_grad = ahead[0].At(0), *next_param = ahead[1].At(0);
  const int grad_size = SizeOf(ahead[0].type), param_size = SizeOf(ahead[1].type);
  char* const earlier_codes[] = {encoder.codes[0], encoder.codes[1], encoder.codes[2]};
  Dither<kSlots> dither(encoder.first_index);
  for (int64_t block = 0; block < x.count / kBlock; ++block) {
    if (kFast) encoder.EncodeBlock(earlier_codes, block, dither);
    for (int k = 0; k < kSlots; ++k) __builtin_prefetch(x.slots[k] + block * kBlock + 2 * kChunk);
#pragma GCC unroll 8
    for (int i = 0; i < kPerBlock; ++i) {
      const int64_t at = block * kBlock + i * kWidth;
      if (i * kWidth % 16 == 0) {  // once for each cache line
        __builtin_prefetch(next_grad + at * grad_size), __builtin_prefetch(next_param + at * param_size);
      }
      F32 slots[kMostSlots];
      decoder.template Decode<!kFast>(x.slots, block, at, slots);
      Write(x.param + at, rule.Step(Read<F32>(x.grad + at), Read<F32>(x.param + at), slots));
      encoder.Put<kSlots>(at, slots);
    }
  }
}

// Steps up to kChunk elements that start with a block. Unless they are the last of their run, their codes may be
// left in `encoder` for the next call to write.
template <typename Arithmetic>
__attribute__((noinline)) void ApplyInBlocks(const Operands<float> x, const double* c, void* const* scales,
                                             Encoder& encoder, const Array* ahead, bool is_last) {
  constexpr int kSlots = Arithmetic::kSlots;
  const int blocks = x.count / kBlock;
  const Decoder<kSlots> decoder(scales, blocks);
  if (encoder.blocks == kBlocks && blocks == kBlocks && !decoder.HasMarks(x.slots)) {
    StepBlocks<Arithmetic, true>(x, c, decoder, encoder, ahead);
  } else {
    if (encoder.blocks) encoder.Finish<kSlots>();
    StepBlocks<Arithmetic, false>(x, c, decoder, encoder, ahead);
  }
  encoder.blocks = blocks, encoder.first_index = x.first_index;
  for (int k = 0; k < kMostSlots; ++k) encoder.codes[k] = x.slots[k], encoder.scales[k] = scales[k];
  if (!encoder.StoreScales<kSlots>()) return encoder.FinishWithMarks<kSlots>();
  if (is_last) encoder.Finish<kSlots>();
}
