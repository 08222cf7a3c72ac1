// Samples of text: BERT's spans of sentences and its masks, and windows of packed documents.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

#include "helpers.h"

namespace {

// int64 [spans, 4]: a span's first item, the item after its last, and which of how many pieces of them it is.
// `bounds` are those of the documents to use. Sentences are gathered while they fit in `room` tokens. A span for
// `pairs` has two sentences or more, however long; any other that is too long is cut into equal pieces.
Array<int64_t> build_mapping(const Array<int64_t>& bounds, const Array<int32_t>& lengths, int64_t room, bool pairs) {
  const int64_t* const bound = bounds.data();
  const int32_t* const length = lengths.data();
  const int64_t count = bounds.size();
  if (room < 1 || count < 1 || bound[0] < 0 || bound[count - 1] > lengths.size() ||
      !std::is_sorted(bound, bound + count))
    throw std::invalid_argument("the bounds do not fit the items");
  std::vector<int64_t> spans;
  {
    py::gil_scoped_release released;
    const int64_t fewest = pairs ? 2 : 1;
    for (int64_t d = 0; d + 1 < count; ++d) {
      for (int64_t first = bound[d], stop; first < bound[d + 1]; first = stop) {
        if (first + fewest > bound[d + 1]) {
          if (first == bound[d]) break;
          --first;  // a last sentence that is left over pairs with the one before
        }
        int64_t tokens = 0;
        for (stop = first; stop < bound[d + 1] && (stop - first < fewest || tokens + length[stop] <= room); ++stop)
          tokens += length[stop];
        const int64_t pieces = pairs ? tokens > 0 : (tokens + room - 1) / room;
        for (int64_t piece = 0; piece < pieces; ++piece) spans.insert(spans.end(), {first, stop, piece, pieces});
      }
    }
  }
  const py::ssize_t rows = spans.size() / 4;
  return to_array(std::move(spans), {rows, 4});
}

void check_id(int64_t id, int64_t vocab_size) {
  if (id < 0 || id >= vocab_size)
    throw std::invalid_argument("the id " + std::to_string(id) + " is outside the vocabulary of " +
                                std::to_string(vocab_size));
}

// The masked tokens and the labels (-1 where not scored). `kinds` has, for each id, 0 if it is never masked, 1 if it
// starts a word and 2 if it continues one. A word is masked whole, with [MASK], one of `ordinary`, or itself.
py::tuple mask_tokens(const Array<int64_t>& given, const Array<uint8_t>& kinds, const Array<int64_t>& ordinary,
                      uint64_t key, double mask_prob, int64_t mask_id) {
  if (ordinary.size() == 0 || !(mask_prob >= 0 && mask_prob <= 1)) throw std::invalid_argument("nothing can be masked");
  const py::ssize_t size = given.size();
  std::vector<int64_t> tokens(given.data(), given.data() + size), labels(size, -1);
  const uint8_t* const kind = kinds.data();
  const int64_t* const others = ordinary.data();
  const int64_t vocab_size = kinds.size(), choices = ordinary.size();
  {
    py::gil_scoped_release released;
    std::vector<std::pair<int64_t, int64_t>> words;
    int64_t maskable = 0;
    for (int64_t i = 0; i < size; ++i) {
      check_id(tokens[i], vocab_size);
      if (kind[tokens[i]] == 0) continue;
      if (kind[tokens[i]] == 1 || words.empty() || words.back().second != i) words.push_back({i, i});
      ++words.back().second;
      ++maskable;
    }
    Random random(key);
    random.choose(words, words.size());
    const int64_t wanted = mask_prob > 0 ? std::max<int64_t>(1, std::llround(mask_prob * maskable)) : 0;
    int64_t scored = 0;
    for (const auto& [start, stop] : words) {
      if (scored >= wanted) break;
      if (scored > 0 && scored + stop - start > wanted) continue;
      scored += stop - start;
      const int64_t tenth = random.below(10);
      for (int64_t i = start; i < stop; ++i) {
        labels[i] = tokens[i];
        if (tenth <= 8) tokens[i] = tenth < 8 ? mask_id : others[random.below(choices)];
      }
    }
  }
  return py::make_tuple(to_array(std::move(tokens), {size}), to_array(std::move(labels), {size}));
}

// `count` tokens of documents that lie end to end in `stream`, from `start` on, going round at its end. Documents are
// stored in that order, so unlike Megatron's build_sample_idx this needs no index, however large the corpus.
template <class T>
Array<int64_t> pack_documents(const Array<T>& stream, int64_t start, int64_t count, int64_t vocab_size) {
  const int64_t size = stream.size();
  if (size == 0 || start < 0 || count < 0) throw std::invalid_argument("the window is outside the documents");
  const T* const stored = stream.data();
  std::vector<int64_t> tokens(count);
  {
    py::gil_scoped_release released;
    int64_t at = start % size;
    for (int64_t& token : tokens) {
      check_id(token = stored[at], vocab_size);
      if (++at == size) at = 0;
    }
  }
  return to_array(std::move(tokens), {count});
}

template <class... T>
void bind_packing(py::module_& module) {
  (module.def("pack_documents", &pack_documents<T>, py::arg("stream"), py::arg("start"), py::arg("count"),
              py::arg("vocab_size")),
   ...);
}

}  // namespace

void bind_text_samples(py::module_& module) {
  module.def("build_mapping", &build_mapping, py::arg("bounds"), py::arg("lengths"), py::arg("room"), py::arg("pairs"));
  module.def("mask_tokens", &mask_tokens, py::arg("tokens"), py::arg("kinds"), py::arg("ordinary"), py::arg("key"),
             py::arg("mask_prob"), py::arg("mask_id"));
  bind_packing<uint8_t, int8_t, uint16_t, int16_t, int32_t, int64_t>(module);
}
