// Alignment files to token ids. docs/data.md states the rules; the format is told from the content.
#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>

#include "helpers.h"

namespace {

using Text = std::string_view;

// What a byte of a row is. A3M drops the insertions.
enum Kind : uint8_t { kOther, kPlain, kRareGap, kInsertion, kBlank };
constexpr auto kKinds = [] {
  std::array<Kind, 256> kinds{};
  for (int letter = 0; letter < 26; ++letter) kinds['A' + letter] = kPlain, kinds['a' + letter] = kInsertion;
  kinds['-'] = kPlain;
  kinds['_'] = kinds['~'] = kRareGap;
  kinds['.'] = kInsertion;
  kinds[' '] = kinds['\t'] = kBlank;
  return kinds;
}();

// Rows are read 16 bytes at a time, in the vector type that GCC and Clang have for every processor.
constexpr int kLanes = 16;
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// The first lane that holds neither a capital nor '-', or kLanes. Nearly all of a row is such.
size_t first_unusual(Bytes bytes) {
  const auto unusual = (bytes - 'A' > 25) & (bytes != '-');
  uint64_t halves[2];
  std::memcpy(halves, &unusual, kLanes);
  if (!(halves[0] | halves[1])) return kLanes;
  return (halves[0] ? __builtin_ctzll(halves[0]) : 64 + __builtin_ctzll(halves[1])) / 8;
}

// protein::id of each capital, and the gap's id for any other byte.
Bytes to_ids(Bytes bytes) {
  constexpr uint8_t kFirst = protein::kFirstLetter, kX = protein::id('X'), kGap = protein::kGap;
  const Bytes letter = bytes - 'A';
  const Bytes after_j = Bytes(letter > 9), is_j = Bytes(letter == 9), is_gap = Bytes(letter > 25);  // 0 or 255
  return ((letter + kFirst + after_j) & ~(is_j | is_gap)) | (is_j & kX) | (is_gap & kGap);
}

[[noreturn]] void refuse(int64_t line, const std::string& why) {
  throw std::invalid_argument("line " + std::to_string(line) + ": " + why);
}

bool is_blank(char c) { return c == ' ' || c == '\t'; }
bool starts_with(Text text, Text prefix) { return text.substr(0, prefix.size()) == prefix; }
bool is_annotation(Text name) { return starts_with(name, "ss_") || starts_with(name, "sa_"); }

Text trim(Text text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

struct Alignment {
  int64_t rows, columns;
  std::unique_ptr<uint8_t[]> tokens;
};

// The rows of one alignment. Each line is read at once as A3M, and again at the end if that proves wrong.
class Rows {
 public:
  explicit Rows(Text whole)
      : end_(whole.data() + whole.size()), tokens_(new uint8_t[whole.size() + kLanes]), out_(tokens_.get()) {
    rows_.reserve(whole.size() / 128), pieces_.reserve(whole.size() / 64);  // a guess, which spares most regrowth
  }

  size_t size() const { return rows_.size(); }
  size_t open(int64_t line) {
    rows_.push_back({line});
    return rows_.size() - 1;
  }

  void extend(size_t index, Text letters, int64_t line) {
    Row& row = rows_[index];
    const bool stops = !letters.empty() && letters.back() == '*';
    if (stops) letters.remove_suffix(1);
    if (row.stopped && !letters.empty()) refuse(line, "the row goes on after a '*'. Remove it, or the row");
    row.stopped |= stops;
    pieces_.push_back({index, letters});
    const uint8_t* const before = out_;
    row.insertions += write(letters, line, false);
    row.columns += out_ - before;
  }

  Alignment finish() {
    const Row& query = rows_[0];
    const auto length_of = [](const Row& row) { return row.columns + row.insertions; };
    const auto is_unlike = [&](const Row& row) { return length_of(row) != length_of(query); };
    const bool a3m = std::any_of(rows_.begin(), rows_.end(), is_unlike);
    const int64_t width = a3m ? query.columns : length_of(query), depth = rows_.size();
    for (const Row& row : rows_)
      if (a3m && row.columns != width)
        refuse(row.line, "this row has " + std::to_string(row.columns) + " columns, but the first has " +
                             std::to_string(width) + ", so the rows are not aligned. Align them, or remove the row");

    uint8_t* const tokens = tokens_.get();
    const auto by_row = [](const Piece& a, const Piece& b) { return a.row < b.row; };
    if (out_ - tokens != depth * width || !std::is_sorted(pieces_.begin(), pieces_.end(), by_row)) {
      std::stable_sort(pieces_.begin(), pieces_.end(), by_row);
      out_ = tokens;
      for (const Piece& piece : pieces_) write(piece.letters, 0, !a3m);
    }

    std::vector<int64_t> kept;
    for (int64_t c = 0; c < width; ++c)
      if (tokens[c] != protein::kGap) kept.push_back(c);
    const int64_t columns = kept.size();
    if (columns == 0) refuse(query.line, "the first row, the query, has no residue. Put the query first");
    for (int64_t r = 0; r < depth && columns < width; ++r)
      for (int64_t c = 0; c < columns; ++c) tokens[r * columns + c] = tokens[r * width + kept[c]];
    return {depth, columns, std::move(tokens_)};
  }

 private:
  // Appends the letters' ids, and gives the number of insertions. It reads and writes up to kLanes past its own bytes.
  int64_t write(Text letters, int64_t line, bool with_insertions) {
    const char *at = letters.data(), *const stop = at + letters.size();
    uint8_t* out = out_;
    int64_t insertions = 0;
    while (at < stop) {
      Bytes bytes{};
      end_ - at >= kLanes ? std::memcpy(&bytes, at, kLanes) : std::memcpy(&bytes, at, end_ - at);
      const Bytes ids = to_ids(bytes);
      std::memcpy(out, &ids, kLanes);
      size_t plain = first_unusual(bytes);
      if (plain == kLanes && stop - at >= kLanes) {
        at += kLanes, out += kLanes;
        continue;
      }
      plain = std::min<size_t>(plain, stop - at);
      for (at += plain, out += plain; at < stop; ++at) {
        const uint8_t c = *at;
        const Kind kind = kKinds[c];
        if (kind == kPlain) break;
        if (kind == kOther)
          refuse(line, (c > ' ' && c < 127 ? "'" + std::string(1, c) + "'" : "the byte " + std::to_string(c)) +
                           " is neither a residue nor a gap. Remove it, or the row");
        insertions += kind == kInsertion;
        if (kind == kRareGap || (kind == kInsertion && with_insertions))
          *out++ = c >= 'a' && c <= 'z' ? protein::id(c - 'a' + 'A') : protein::kGap;
      }
    }
    out_ = out;
    return insertions;
  }

  struct Row {
    int64_t line, columns = 0, insertions = 0;
    bool stopped = false;
  };
  struct Piece {
    size_t row;
    Text letters;
  };
  const char* const end_;  // of the whole text
  std::unique_ptr<uint8_t[]> tokens_;
  uint8_t* out_;
  std::vector<Row> rows_;
  std::vector<Piece> pieces_;
};

// Takes an alignment's lines in order.
class Reader {
 public:
  explicit Reader(Text whole) : rows_(whole) {}

  void take(Text raw, int64_t line) {
    const Text text = trim(raw);
    if (text.empty()) return seen_in_block_.clear();
    if (text[0] == '#') {
      if (format_ == kUnknown && text.find("STOCKHOLM") != Text::npos) format_ = kStockholm;
      return;
    }
    if (format_ == kUnknown) {
      if (text[0] != '>' && (starts_with(text, "CLUSTAL") || text.find("sequence alignment") != Text::npos)) {
        format_ = kClustal;
        return;
      }
      format_ = text[0] == '>' ? kFasta : kBareRows;
    }
    if (format_ == kFasta) take_fasta(text, line);
    if (format_ == kStockholm || (format_ == kClustal && !is_blank(raw[0]))) take_named(text, line);
    if (format_ == kBareRows) {
      if (std::any_of(text.begin(), text.end(), is_blank))
        refuse(line, "this is no FASTA, A3M, Stockholm or Clustal line, and no bare row. Give an alignment file");
      rows_.extend(rows_.open(line), text, line);
    }
  }

  std::optional<Alignment> finish() { return rows_.size() ? std::optional(rows_.finish()) : std::nullopt; }

 private:
  void take_fasta(Text text, int64_t line) {
    if (text[0] == '>') {
      in_annotation_ = is_annotation(text.substr(1));
      if (!in_annotation_) rows_.open(line);
    } else if (!in_annotation_) {
      rows_.extend(rows_.size() - 1, text, line);
    }
  }

  // "NAME LETTERS". A name's lines in later blocks continue its row; within one block, each line is a row.
  void take_named(Text text, int64_t line) {
    const size_t gap = text.find_first_of(" \t");
    if (gap == Text::npos) refuse(line, "a name and a row were expected here. Mend the line, or remove it");
    const Text name = text.substr(0, gap);
    Text letters = text.substr(gap);
    if (is_annotation(name)) return;
    if (format_ == kClustal) letters = letters.substr(0, letters.find_last_not_of("0123456789") + 1);
    std::vector<size_t>& namesakes = by_name_[name];
    const size_t nth = seen_in_block_[name]++;
    if (nth == namesakes.size()) namesakes.push_back(rows_.open(line));
    rows_.extend(namesakes[nth], trim(letters), line);
  }

  enum { kUnknown, kFasta, kStockholm, kClustal, kBareRows } format_ = kUnknown;
  bool in_annotation_ = false;
  Rows rows_;
  std::unordered_map<Text, std::vector<size_t>> by_name_;
  std::unordered_map<Text, size_t> seen_in_block_;
};

// One alignment's text, which starts at `line` of its file, as uint8 [rows, columns]; None if it has no row.
py::object parse_alignment(const py::bytes& data, int64_t line) {
  Text rest = data;
  std::optional<Alignment> result;
  {
    py::gil_scoped_release released;
    Reader reader(rest);
    for (; !rest.empty(); ++line) {
      const size_t end = std::min(rest.find('\n'), rest.size());
      reader.take(rest.substr(0, end), line);
      rest.remove_prefix(std::min(end + 1, rest.size()));
    }
    result = reader.finish();
  }
  if (!result) return py::none();
  uint8_t* const tokens = result->tokens.release();
  const py::capsule owner(tokens, [](void* owned) { delete[] static_cast<uint8_t*>(owned); });
  return Array<uint8_t>({result->rows, result->columns}, tokens, owner);
}

// Where each run of NUL bytes and each "//" line starts and stops, in order. They end an alignment.
std::vector<std::pair<size_t, size_t>> find_ends(const py::bytes& data) {
  const Text text = data;
  std::vector<std::pair<size_t, size_t>> ends;
  for (size_t at = 0; (at = text.find('\0', at)) != Text::npos; at = ends.back().second)
    ends.push_back({at, std::min(text.find_first_not_of('\0', at), text.size())});
  for (size_t at = 0; (at = text.find("//", at)) != Text::npos;) {
    const size_t start = text.rfind('\n', at) + 1;
    if ((at = text.find('\n', at)) != Text::npos && trim(text.substr(start, at - start)) == "//")
      ends.push_back({start, at});
  }
  std::sort(ends.begin(), ends.end());
  return ends;
}

}  // namespace

void bind_alignments(py::module_& module) {
  module.def("parse_alignment", &parse_alignment, py::arg("data"), py::arg("line"));
  module.def("find_ends", &find_ends, py::arg("data"));
}
