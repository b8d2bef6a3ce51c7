// These routines choose a kernel for a product of matrices, and the size of its tiles.

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

// About as many workgroups as keep a large GPU busy.
constexpr Index kEnoughWorkgroups = 256;
// No thread adds more terms than this in a row, which bounds rounding errors and a workgroup's
// time.
constexpr Index kMostDepth = 16384;
constexpr Index kLeastPartDepth = 512;

constexpr int kStripRows = 8;
constexpr int kStripColumns = 4;

// What one workgroup takes of the result.
struct Tiling {
  const char* kernel;
  Index rows;
  Index columns;
  int threads;
};

std::optional<Tiling> tiling_for(const Plan& plan, const Product& product) {
  const Index results = product.rows * product.columns;
  if (widened(plan.dtype()) != DType::kF32 || product.rows < 8 || product.columns < 16 ||
      product.origins.count * results * product.depth < 32768)
    return std::nullopt;
  if (plan.traits().is_tuned_for_software)
    return Tiling{"multiply_strips", kStripRows, Index{8} * kStripColumns, 8};
  const bool is_large = std::min(product.rows, product.columns) >= 128 &&
                        product.origins.count * results >= kEnoughWorkgroups * 64 * 64;
  const Index side = is_large ? 128 : 64;
  return Tiling{"multiply_tiles", side, side, 256};
}

// A multiple of 16, which is the depth of a slice.
Index part_length_for(const Plan& plan, Index depth, Index workgroups, int team) {
  const Index wanted = plan.traits().is_tuned_for_software ? 8 : kEnoughWorkgroups;
  const Index even = divide_up(depth, divide_up(wanted, workgroups));
  return divide_up(std::clamp(even, kLeastPartDepth, kMostDepth * team), 16) * 16;
}

}  // namespace

void multiply(Plan& plan, const Product& product) {
  const Array y = plan.output();
  const std::optional<Tiling> tiling = tiling_for(plan, product);
  const int team = !tiling && product.is_right_along_depth
                       ? std::min(team_for(plan.traits(), product.depth), 32)
                       : 1;
  const Index down = tiling ? divide_up(product.rows, tiling->rows) : product.rows;
  const Index across = tiling ? divide_up(product.columns, tiling->columns) : product.columns;
  const Index tasks = product.origins.count * down * across;
  const Index part_length =
      part_length_for(plan, product.depth, tiling ? tasks : divide_up(tasks * team, 256), team);
  const Index parts = std::max<Index>(divide_up(product.depth, part_length), 1);
  const Array results = parts == 1 ? y : plan.scratch(widened(y.dtype), {parts, y.count()});
  const Index steps = std::min(part_length, product.depth);
  const bool is_unrolled = tiling || y.count() * product.depth >= 32768;

  Dispatch& dispatch = plan.add(tiling ? tiling->kernel : "multiply_dots", y.dtype);
  product.bind_right(dispatch, is_unrolled);
  dispatch.read("a", product.left)
      .read("bias", product.bias.place ? product.bias : Array{y.dtype})
      .write("y", results)
      .walk("origins", product.origins, false)
      .walk("depths", product.left_depths, is_unrolled)
      .integer("batches", product.origins.count)
      .integer("rows", product.rows)
      .integer("columns", product.columns)
      .integer("depth", product.depth)
      .integer("part_length", part_length)
      .integer("results", y.count())
      .integer("a_row", product.left_row)
      .integer("bias_step", product.bias.step())
      .integer("run", product.run)
      .integer("run_step", product.run_step);
  if (tiling) {
    dispatch.integer("down", down)
        .integer("across", across)
        .choose("SPAN", int(tiling->rows / 64))
        .choose("STRIP_ROWS", kStripRows)
        .choose("STRIP_COLUMNS", kStripColumns)
        .choose("LEFT_ALONG_DEPTH", product.left_row != 1)
        .choose("RIGHT_ALONG_DEPTH", product.is_right_along_depth)
        .in_workgroups(parts * tasks, tiling->threads,
                       steps * tiling->rows * tiling->columns / tiling->threads);
  } else {
    in_teams(plan.traits(), dispatch.choose("JOIN", "summed_item"), parts * tasks, team,
             steps / team);
  }
  if (parts > 1) add_parts(plan, y, results);
}

Product product_of(const Array& left, const Array& result) {
  return {.rows = result.size_back(2),
          .columns = result.size_back(1),
          .depth = left.size_back(1),
          .left = left,
          .left_row = left.stride_back(2),
          .left_depths = walk_of(Shape{left.size_back(1)}, {{left.stride_back(1)}}),
          .run = result.size_back(1)};
}

void plan_op(ops::Matmul /*op*/, Plan& plan) {
  const Array a = plan.input(0);
  const Array b = plan.input(1);
  const Array y = plan.output();
  Product product = product_of(a, y);
  product.origins = walk_of(ops::batch_of(y.sizes), {a.strides, b.strides, y.strides});
  product.is_right_along_depth = b.stride_back(2) == 1;
  product.bind_right = [&](Dispatch& dispatch, bool /*is_unrolled*/) {
    dispatch.choose("RIGHT", "matrix_right")
        .read("b", b)
        .integer("b_row", b.stride_back(2))
        .integer("b_column", b.stride_back(1));
  };
  multiply(plan, product);
}

}  // namespace teletensor::wgpu
