#include "helpers.h"

PYBIND11_MODULE(_helpers, module) {
  module.doc() = "megalite's data helper: alignment parsing, sample building and sample order.";
  bind_alignments(module);
  bind_thinning(module);
  bind_msa_samples(module);
  bind_order(module);
  bind_text_samples(module);
}
