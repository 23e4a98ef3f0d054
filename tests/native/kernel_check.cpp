// Checks the vector kernels against scalar loops. It needs no Python, so it runs under sanitizers and emulators.
#include <cstdio>
#include <utility>

#include "harness.h"

int main() {
  using namespace surefoot::check;
  const std::pair<const char*, void (*)(const surefoot::KernelSet&)> checks[] = {
      {"embed", check_embed},
      {"linear", check_linear},
      {"add_norm", check_add_norm},
      {"gated_silu", check_gated_silu},
      {"gather", check_gather},
      {"rope_cache", check_rope_cache},
      {"attention", check_attention},
      {"sample", check_sample},
      {"head_norm", check_head_norm},
      {"block_conv", check_block_conv},
      {"soft_cap", check_soft_cap},
      {"gate", check_gate},
      {"route", check_route},
      {"grouped_linear", check_grouped_linear},
      {"mix", check_mix},
      {"rope_latent", check_rope_latent},
      {"latent_attention", check_latent_attention},
      {"causal_conv", check_causal_conv},
      {"delta_rule", check_delta_rule},
      {"weigh_streams", check_weigh_streams},
      {"hyper_connection", check_hyper_connection},
      {"summarize", check_summarize},
      {"sparse_attention", check_sparse_attention},
  };
  bool failed = false;
  for (const surefoot::KernelSet* kernels : surefoot::supported_kernel_sets()) {
    for (const auto& [name, check] : checks) {
      std::printf("%-12s %-16s ", kernels->name, name);
      std::fflush(stdout);
      try {
        check(*kernels);
        std::puts("ok");
      } catch (const std::exception& error) {
        std::printf("FAILED: %s\n", error.what());
        failed = true;
      }
    }
  }
  return failed;
}
