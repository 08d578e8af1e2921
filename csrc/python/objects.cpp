#include "objects.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "../tasks.h"

namespace isobatch {
namespace {

size_t matrix_bytes(Format format, int outputs, int inputs) {
  require(outputs > 0 && inputs > 0, "a matrix needs rows and columns");
  require(!traits_of(format).quantised || inputs <= kMaxInt8Inputs, "rows are too long for exact int8 sums");
  const Matrix shape = {nullptr, format, outputs, inputs};
  return sizeof(Line) * shape.line_count();
}

size_t page_bytes(Format format, int heads, int head_dim, int value_dim) {
  require(value_dim > 0 && value_dim <= kMaxHeadDim, "unsupported head size");
  require(heads > 0 && head_dim > 0 && head_dim % 2 == 0 && head_dim <= kMaxHeadDim, "unsupported head size");
  require(!traits_of(format).quantised || format == Format::int8, "no such format of keys and values");
  return sizeof(Line) * heads * KvPages{nullptr, format, 1, heads, head_dim, value_dim}.head_lines;
}

Line* lines_of(const Bytes& memory, size_t bytes) {
  require(memory.size() == bytes, "memory has the wrong size");
  require(reinterpret_cast<uintptr_t>(memory.data()) % sizeof(Line) == 0,
          "memory is not aligned to 64 bytes");
  return reinterpret_cast<Line*>(const_cast<uint8_t*>(memory.data()));
}

void make_matrix(OwnedMatrix* self, Bytes memory, Format format, int outputs, int inputs) {
  Line* lines = lines_of(memory, matrix_bytes(format, outputs, inputs));
  new (self) OwnedMatrix{{lines, format, outputs, inputs}, memory, {}};
}

void set_bias(OwnedMatrix& matrix, Array<const float, 1> bias) {
  require(bias.size() == size_t(matrix.strips()) * kStrip, "a bias must be padded to whole strips");
  matrix.bias_memory = bias;
  matrix.bias = bias.data();
}

void make_pages(OwnedPages* self, Bytes memory, Format format, int pages, int heads, int head_dim,
                int value_dim) {
  Line* lines = lines_of(memory, pages * page_bytes(format, heads, head_dim, value_dim));
  new (self) OwnedPages{{lines, format, pages, heads, head_dim, value_dim}, memory};
}

void make_experts(ExpertSet* self, std::vector<std::pair<OwnedMatrix, OwnedMatrix>> pairs,
                  ActivationKind kind, float slope, float limit) {
  require(
      kind == ActivationKind::silu || kind == ActivationKind::gelu_tanh || kind == ActivationKind::clamped,
      "no such gated unit");
  require(!pairs.empty(), "no experts");
  const Matrix& first = pairs[0].second;
  std::vector<Expert> experts;
  for (const auto& [gate_up, down] : pairs) {
    require(gate_up.format == first.format && down.format == first.format, "experts differ in format");
    require(down.inputs == first.inputs && down.outputs == first.outputs && gate_up.inputs == first.outputs &&
                gate_up.outputs == 2 * round_up(first.inputs, kStrip),
            "experts differ in shape");
    experts.push_back({gate_up, down, {kind, slope, limit}});
  }
  new (self) ExpertSet{std::move(experts), std::move(pairs)};
}

void make_matrices(MatrixSet* self, std::vector<OwnedMatrix> owners) {
  require(!owners.empty(), "no matrices");
  for (const Matrix& matrix : owners) {
    require(matrix.format == owners[0].format && matrix.inputs == owners[0].inputs &&
                matrix.outputs == owners[0].outputs,
            "matrices differ");
  }
  new (self) MatrixSet{{owners.begin(), owners.end()}, std::move(owners)};
}

void make_runs(Runs* self, Array<const int32_t, 2> runs) {
  require(runs.shape(1) == 3, "a run is a count of rows, a source and a target");
  std::vector<Run> listed;
  int64_t rows = 0;
  for (size_t i = 0; i < runs.shape(0); rows += runs(i++, 0)) {
    require(runs(i, 0) >= 0 && rows + runs(i, 0) < INT32_MAX && runs(i, 1) >= -1 && runs(i, 2) >= 0 &&
                std::max(runs(i, 1), runs(i, 2)) < INT32_MAX,
            "a run is out of range");
    listed.push_back({int(rows), runs(i, 0), runs(i, 1), runs(i, 2)});
  }
  new (self) Runs(in_waves(listed.data(), int(listed.size())));
}

void make_batch(Batch* self, Ints positions, Ints starts, Ints pages, Ints page_starts,
                Array<const bool, 1> causal, Array<const int32_t, 2> copies) {
  const size_t count = causal.size();
  require(starts.size() == count + 1 && page_starts.size() == count + 1,
          "offsets do not match the sequences");
  require(starts(0) == 0 && size_t(starts(count)) == positions.size(), "offsets do not cover the tokens");
  require_below(starts, positions.size() + 1, "a token offset is out of range");
  require_below(page_starts, pages.size() + 1, "a page offset is out of range");
  require(copies.shape(1) == 3, "a copy is a source, a target and a count");
  Batch batch;
  batch.rows = int(positions.size());
  for (size_t i = 0; i < count; i++) {
    const int rows = starts(i + 1) - starts(i);
    require(rows > 0, "a sequence has no tokens");
    const int64_t position = positions(starts(i));
    require(position >= 0 && ceil_div(position + rows, kPageTokens) <= page_starts(i + 1) - page_starts(i),
            "a sequence has too few pages");
    batch.spans.push_back({starts(i),
                           rows,
                           int(position),
                           causal(i),
                           {pages.data() + page_starts(i), pages.data() + page_starts(i + 1)}});
  }
  std::sort(batch.spans.begin(), batch.spans.end(),
            [](const Span& a, const Span& b) { return a.pages < b.pages; });
  require_below(pages, INT32_MAX, "a page is out of range");
  for (size_t i = 0; i < pages.size(); i++) batch.page_limit = std::max(batch.page_limit, pages(i) + 1);
  require_below(copies, INT32_MAX, "a copy is out of range");
  for (size_t i = 0; i < copies.shape(0); i++) {
    require(copies(i, 2) <= kPageTokens && copies(i, 0) != copies(i, 1), "a copy is out of range");
    batch.copies.push_back({copies(i, 0), copies(i, 1), copies(i, 2)});
    batch.page_limit = std::max({batch.page_limit, copies(i, 0) + 1, copies(i, 1) + 1});
  }
  new (self) Batch(std::move(batch));
}

}  // namespace

void bind_objects(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("bf16", Format::bf16)
      .value("bf16_blocked", Format::bf16_blocked)
      .value("int8", Format::int8)
      .value("int8_bounded", Format::int8_bounded)
      .value("int4", Format::int4);
  nb::enum_<Source>(module, "Source")
      .value("f32", Source::f32)
      .value("bf16", Source::bf16)
      .value("f16", Source::f16);
  nb::enum_<Part>(module, "Part").value("whole", Part::whole).value("gate", Part::gate).value("up", Part::up);
  nb::enum_<ActivationKind>(module, "ActivationKind")
      .value("identity", ActivationKind::identity)
      .value("sigmoid", ActivationKind::sigmoid)
      .value("silu", ActivationKind::silu)
      .value("gelu", ActivationKind::gelu)
      .value("gelu_tanh", ActivationKind::gelu_tanh)
      .value("clamped", ActivationKind::clamped);
  module.def("matrix_bytes", matrix_bytes).def("page_bytes", page_bytes);
  nb::class_<OwnedMatrix>(module, "Matrix").def("__init__", make_matrix).def("set_bias", set_bias);
  nb::class_<OwnedPages>(module, "Pages").def("__init__", make_pages);
  nb::class_<ExpertSet>(module, "ExpertSet").def("__init__", make_experts);
  nb::class_<MatrixSet>(module, "MatrixSet").def("__init__", make_matrices);
  nb::class_<Runs>(module, "Runs").def("__init__", make_runs);
  nb::class_<Batch>(module, "Batch").def("__init__", make_batch);
}

}  // namespace isobatch
