// What the parts of the data helper share. Python checks the user's input; these functions still never read
// outside the arrays that they are given, and they work with the GIL released.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <vector>

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// The MSA vocabulary, as in megalite/formats/proteins.py.
namespace protein {
constexpr int kMask = 1, kCls = 2, kFirstLetter = 5, kGap = 30, kEndOfQuery = 31;
constexpr int id(char upper) { return upper == 'J' ? id('X') : kFirstLetter + (upper - 'A') - (upper > 'J'); }
}  // namespace protein

// SplitMix64. Its stream depends on the key alone, on every platform and with every compiler.
class Random {
 public:
  explicit Random(uint64_t key) : state_(key) {}
  uint64_t next() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15ull;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
    return z ^ (z >> 31);
  }
  int64_t below(int64_t bound) { return static_cast<int64_t>(next() % static_cast<uint64_t>(bound)); }

  // Moves a random `count` of the values to the front, in random order.
  template <class T>
  void choose(std::vector<T>& values, int64_t count) {
    const int64_t size = values.size();
    for (int64_t i = 0; i < count; ++i) std::swap(values[i], values[i + below(size - i)]);
  }

 private:
  uint64_t state_;
};

// Hands a vector to NumPy without a copy. Needs the GIL.
template <class T>
Array<T> to_array(std::vector<T>&& values, std::vector<py::ssize_t> shape) {
  auto* owned = new std::vector<T>(std::move(values));
  py::capsule owner(owned, [](void* p) { delete static_cast<std::vector<T>*>(p); });
  return Array<T>(std::move(shape), owned->data(), owner);
}

void bind_alignments(py::module_& module);
void bind_thinning(py::module_& module);
void bind_msa_samples(py::module_& module);
void bind_order(py::module_& module);
void bind_text_samples(py::module_& module);
