// Prints this machine's limits as JSON, for limits.py. It is built with -march=native.
#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#define VECTOR_REGISTER "+v"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define VECTOR_REGISTER "+w"
#else
#error "The limits are measured only on x86-64 and AArch64."
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kChains = 20;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kChains = 12;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kChains = 20;
#else
constexpr int kBytes = 16, kChains = 12;
#endif
constexpr int kLanes = kBytes / 4;
constexpr int kTrials = 7;

using Floats = float __attribute__((vector_size(kBytes)));
using Ints = int32_t __attribute__((vector_size(kBytes)));

// Makes the compiler compute the value, and forget what it is.
template <class Vector>
void opaque(Vector& value) {
  asm volatile("" : VECTOR_REGISTER(value));
}

// The shortest of several runs of `work(thread)` on all threads at once: a disturbance only ever adds time.
template <class Work>
double best_seconds(int threads, Work work) {
  std::vector<std::chrono::steady_clock::time_point> marks;
  std::barrier together(threads, [&]() noexcept { marks.push_back(std::chrono::steady_clock::now()); });
  {
    std::vector<std::jthread> workers;
    for (int thread = 0; thread < threads; ++thread) {
      workers.emplace_back([&, thread] {
        together.arrive_and_wait();
        for (int trial = 0; trial < kTrials; ++trial) {
          work(thread);
          together.arrive_and_wait();
        }
      });
    }
  }
  auto best = marks[1] - marks[0];
  for (int trial = 1; trial < kTrials; ++trial) best = std::min(best, marks[trial + 1] - marks[trial]);
  return std::chrono::duration<double>(best).count();
}

template <int kStreams, int kPrefetchBytes>
void read(const char* begin, size_t bytes) {
  const size_t stride = bytes / kStreams / 64 * 64;
  Ints seen[kStreams] = {};
  for (const char* line = begin; line < begin + stride; line += 64) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      const char* at = line + stream * stride;
      if (kPrefetchBytes) __builtin_prefetch(at + kPrefetchBytes);
      for (int part = 0; part < 64; part += kBytes) seen[stream] |= *reinterpret_cast<const Ints*>(at + part);
    }
  }
  for (Ints value : seen) opaque(value);
}

// Processors differ in the pattern that they read fastest, so the limit is the best of several.
double read_gb_per_s(int threads, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const size_t share = (bytes / threads / kHugePage + 1) * kHugePage;
  char* memory = static_cast<char*>(std::aligned_alloc(kHugePage, share * threads));
  if (!memory) {
    std::fprintf(stderr, "There is no memory for a buffer of %zu bytes.\n", bytes);
    std::exit(1);
  }
#ifdef MADV_HUGEPAGE
  madvise(memory, share * threads, MADV_HUGEPAGE);
#endif
  best_seconds(threads, [&](int thread) { std::memset(memory + thread * share, 1, share); });
  double best = 0;
  for (auto pattern : {read<1, 0>, read<1, 4096>, read<3, 0>, read<3, 1024>, read<7, 0>, read<7, 1024>}) {
    const double seconds = best_seconds(threads, [&](int thread) { pattern(memory + thread * share, share); });
    best = std::max(best, share * threads / seconds / 1e9);
  }
  std::free(memory);
  return best;
}

// `step` adds `products` products to each lane. Independent chains of it hide its latency.
template <class Vector, class Step>
void print_peak(const char* name, int threads, int products, Step step) {
  constexpr int kRounds = 4'000'000;
  const double seconds = best_seconds(threads, [&](int) {
    Vector sums[kChains] = {}, a = {}, b = {};
    a += 1;
    b += 3;
    opaque(b);
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 32
      for (int chain = 0; chain < kChains; ++chain) {
        opaque(a);
        sums[chain] = step(sums[chain], a, b);
      }
    }
#pragma GCC unroll 32
    for (int chain = 0; chain < kChains; ++chain) opaque(sums[chain]);
  });
  std::printf(", \"%s\": %.1f", name, 2.0 * products * kLanes * kChains * kRounds * threads / seconds / 1e9);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return std::fprintf(stderr, "usage: limits THREADS BYTES\n"), 2;
  const int threads = std::atoi(arguments[1]);
  std::printf("{\"read_gb_per_s\": %.1f", read_gb_per_s(threads, std::strtoull(arguments[2], nullptr, 10)));
  print_peak<Floats>("float32_gflops", threads, 1, [](Floats sums, Floats a, Floats b) { return sums + a * b; });
#if defined(__AVX512BF16__)
  print_peak<Floats>("bf16_gflops", threads, 2,
                     [](Floats sums, Floats a, Floats b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); });
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  print_peak<Floats>("bf16_gflops", threads, 2, [](Floats sums, Floats a, Floats b) {
    return (Floats)vbfdotq_f32((float32x4_t)sums, (bfloat16x8_t)a, (bfloat16x8_t)b);
  });
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) && !defined(__AVX512F__)
  // Given the intrinsic, GCC copies the sums between registers.
  print_peak<Ints>("int8_gops", threads, 4, [](Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
    return sums;
  });
#elif defined(__ARM_FEATURE_DOTPROD)
  print_peak<Ints>("int8_gops", threads, 4, [](Ints sums, Ints a, Ints b) {
    return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
  });
#endif
  std::printf("}\n");
}
