// The GPU backend's arithmetic of grids, layouts and staging.

#include <gtest/gtest.h>

#include <random>

#include "shared/backends/cuda/plan/architectures.h"
#include "shared/backends/cuda/plan/layouts.h"
#include "shared/backends/gpu/plan/ring.h"

namespace teletensor::gpu {
namespace {

using kernels::walk;

constexpr Index kPast32Bits = (Index{1} << 32) + 5;

// Owns what an Array points to.
struct Strided {
  operator Array() const { return {nullptr, dtype, sizes, strides}; }

  Shape sizes, strides;
  DType dtype = DType::kF16;
};

TEST(Grid, GivesEachItemToOneWholeTeam) {
  for (const int team : {1, 32, 64, kBlock}) {
    for (const Index items : {Index{1}, Index{255}, Index{257}, (Grid::kMaxBlocks * 2) + 3}) {
      const Grid grid(items, team);
      std::vector<int> threads(items);
      for (unsigned block = 0; block < grid.blocks; ++block) {
        for (unsigned thread = 0; thread < kBlock; ++thread) {
          for (Index i = grid.first(block, thread); i < items; i += grid.stride) ++threads[i];
        }
      }
      EXPECT_EQ(std::ranges::count(threads, team), items) << items << " in teams of " << team;
    }
  }
}

TEST(Grid, CoversAnyCountWithinCudasLimits) {
  for (const Index items : {Index{1} << 31, kPast32Bits, std::numeric_limits<Index>::max()}) {
    for (const int team : {1, 32, 64, kBlock}) {
      const Grid grid(items, team);
      EXPECT_LE(Index{grid.blocks} * kBlock, std::numeric_limits<std::int32_t>::max());
      EXPECT_EQ(grid.first(grid.blocks - 1, kBlock - 1), grid.stride - 1);
    }
  }
}

TEST(Walk, FindsPointsAndOffsetsPast32Bits) {
  // Few points, far apart.
  EXPECT_EQ(walk(Shape{3, 2}, Shape{kPast32Bits, 7}).at(5)[0], (2 * kPast32Bits) + 7);
  // Counts on both sides of the switch to 64-bit division.
  for (const Index rows : {Index{32768}, Index{65535}, Index{65536}, Index{1} << 20}) {
    constexpr Index kColumns = 65537;
    const auto transposed = walk(Shape{rows, kColumns}, Shape{kColumns, 1}, Shape{1, rows});
    for (const Index point : {(Index{1} << 31) - 1, Index{1} << 31, transposed.count - 1}) {
      EXPECT_EQ(transposed.at(point)[0], point);
      EXPECT_EQ(transposed.at(point)[1], (point / kColumns) + (point % kColumns * rows));
    }
  }
  EXPECT_EQ(kernels::counting(kPast32Bits).at(kPast32Bits - 1)[0], kPast32Bits - 1);
}

TEST(FiberParts, CoverAFiberWithNoneEmpty) {
  for (const int warp_size : {32, 64}) {
    for (const Index fibers : {Index{1}, Index{31}, Index{1000}, kPast32Bits}) {
      for (const Index length : {Index{1}, Index{17}, Index{4097}, Index{999983}, kPast32Bits}) {
        for (const bool adjacent : {false, true}) {
          const FiberParts parts(fibers, length, adjacent, warp_size);
          EXPECT_LT((parts.count - 1) * parts.span, length);
          EXPECT_GE(parts.count * parts.span, length);
          EXPECT_LE(parts.count, FiberParts::kMaxParts);
        }
      }
    }
    const FiberParts one_long_sum(1, kPast32Bits, true, warp_size);
    EXPECT_EQ(one_long_sum.count * one_long_sum.team, kManyThreads);
  }
}

TEST(Packs, AreTakenOnlyWhereEveryTensorIsAdjacentOrRepeated) {
  const auto packs = [](const Shape& sizes, const Shape& strides) {
    return in_packs(walk(sizes, contiguous_strides(sizes), strides), 8);
  };
  const Walk<2> none = walk(Shape{0}, Shape{0}, Shape{0});
  EXPECT_EQ(packs({kPast32Bits}, {1}).value_or(none).count, Index{1} << 29);
  const Offsets<2> in_bias = packs({3, 16}, {0, 1}).value_or(none).at(5);
  EXPECT_EQ(in_bias[0], 40);
  EXPECT_EQ(in_bias[1], 8);
  EXPECT_EQ(packs({3, 16}, {1, 0}).value_or(none).at(5)[1], 2);
  EXPECT_FALSE(packs({3, 16}, {20, 1}));
  EXPECT_FALSE(packs({3, 12}, {16, 1}));
  EXPECT_FALSE(packs({16}, {2}));
  EXPECT_FALSE(packs({1}, {1}));
}

TEST(Architectures, RunOnLaterGpusOfTheirFamilyAndThroughTheNewestsPtx) {
  const std::array built = {80, 90};
  for (const int gpu : {80, 86, 89, 90, 120}) EXPECT_TRUE(can_run(gpu, built)) << gpu;
  EXPECT_FALSE(can_run(75, built));
  EXPECT_FALSE(can_run(80, std::array{86, 90}));
}

TEST(BlasLayout, PutsEachElementWhereTheStridesDo) {
  int found = 0;
  for (Index code = 0; code < 3 * 3 * 6 * 6; ++code) {
    const Strided matrix{{1 + (code % 3), 1 + (code / 3 % 3)}, {code / 9 % 6, code / 54}};
    const std::optional<BlasMatrix> blas = blas_transpose_of(matrix);
    if (!blas) continue;
    ++found;
    EXPECT_GE(blas->leading, blas->rows);
    EXPECT_EQ(blas->rows, matrix.sizes[blas->transposed ? 0 : 1]);
    EXPECT_EQ(blas->columns, matrix.sizes[blas->transposed ? 1 : 0]);
    for (Index row = 0; row < matrix.sizes[0]; ++row) {
      for (Index column = 0; column < matrix.sizes[1]; ++column) {
        EXPECT_EQ(
            blas->transposed ? row + (column * blas->leading) : column + (row * blas->leading),
            (row * matrix.strides[0]) + (column * matrix.strides[1]));
      }
    }
  }
  // Of one element, 36. Of one row or column, 4 * 30. Of more, 2 * (4 + 4 + 3 + 3).
  EXPECT_EQ(found, 184);
}

TEST(BlasLayout, RefusesWhatDoesNotFit32BitsAndPacksBatchesThatNeedManyCalls) {
  EXPECT_FALSE(blas_transpose_of(Strided{{2, 2}, {kPast32Bits, 1}}));
  EXPECT_FALSE(blas_transpose_of(Strided{{kPast32Bits, 2}, {2, 1}}));
  EXPECT_TRUE(blas_transpose_of(Strided{{1 << 20, 1 << 20}, {1 << 20, 1}}));
  for (const Index batch : {2, 8}) {
    const Strided result{{batch, 3, 5, 4}, {60, 20, 4, 1}};
    const Strided heads_inside{result.sizes, {60, 4, 12, 1}};
    EXPECT_EQ(needs_packing(heads_inside, result), batch == 8);
    EXPECT_FALSE(needs_packing(Strided{result.sizes, {0, 0, 1, 5}}, result));
  }
}

TEST(BlasLayout, AlignmentIsThatOfTheWorstColumn) {
  alignas(1024) static const std::array<char, 1024> kMemory{};
  EXPECT_EQ(blas_alignment(kMemory.data(), DType::kF32, 1024, 0), 256U);
  EXPECT_EQ(blas_alignment(&kMemory[2], DType::kF16, 1024, 0), 2U);
  EXPECT_EQ(blas_alignment(kMemory.data(), DType::kF16, 12, 0), 8U);
  EXPECT_EQ(blas_alignment(kMemory.data(), DType::kF32, 64, 65), 4U);
}

TEST(DnnLayout, AConvolutionAlongOneAxisGetsASecond) {
  ops::Convolution geometry{.x = {2, 4, 9}, .w = {6, 2, 3}, .y = {2, 6, 4}};
  geometry.windows.axes[2] = {.stride = 2, .padding = 1, .dilation = 2};
  const DnnConvolution lifted(geometry);
  EXPECT_EQ(lifted.x, (DnnLayout{{2, 4, 1, 9}, {36, 9, 9, 1}}));
  EXPECT_EQ(lifted.w.sizes, (Shape{6, 2, 1, 3}));
  EXPECT_EQ(lifted.stride, (Shape{1, 2}));
  EXPECT_EQ(lifted.padding, (Shape{0, 1}));
  EXPECT_EQ(lifted.dilation, (Shape{1, 2}));
}

TEST(DnnLayout, AttentionTakesRowsThatAreAlignedAndNotShared) {
  EXPECT_EQ(attention_layout(Strided{{2, 3, 5, 8}, {120, 8, 24, 1}}),
            (DnnLayout{{2, 3, 5, 8}, {120, 8, 24, 1}}));
  EXPECT_EQ(attention_layout(Strided{{5, 8}, {8, 1}}), (DnnLayout{{1, 1, 5, 8}, {40, 40, 8, 1}}));
  EXPECT_EQ(attention_layout(Strided{{2, 3, 4, 5, 8}, {480, 160, 40, 8, 1}}),
            (DnnLayout{{6, 4, 5, 8}, {160, 40, 8, 1}}));
  EXPECT_FALSE(attention_layout(Strided{{2, 3, 5, 8}, {40, 0, 8, 1}}));
  EXPECT_FALSE(attention_layout(Strided{{5, 8}, {12, 1}}));
  EXPECT_FALSE(attention_layout(Strided{{5, 4}, {8, 1}}));
  EXPECT_FALSE(attention_layout(Strided{{8, 8}, {1, 8}}));
  EXPECT_FALSE(attention_layout(Strided{{70000, 5, 8}, {40, 8, 1}}));
}

TEST(Ring, NeverGivesOutBytesThatAreInUseAndHasRoomForTwoPieces) {
  constexpr std::size_t kUnits = 16;
  std::mt19937_64 random(kUnits);  // NOLINT(bugprone-random-generator-seed)
  Ring ring(kUnits * Ring::kUnitBytes);
  std::deque<std::pair<std::size_t, std::size_t>> held;
  for (int i = 0; i < 20000; ++i) {
    const std::size_t size = 1 + (random() % (kUnits / 4 * Ring::kUnitBytes));
    std::optional<std::size_t> start = ring.take(size);
    for (; !start; start = ring.take(size)) {
      ASSERT_GE(held.size(), 2U);
      ring.release_oldest();
      held.pop_front();
    }
    ASSERT_LE(*start + size, kUnits * Ring::kUnitBytes);
    for (const auto& [begin, end] : held) ASSERT_TRUE(*start >= end || *start + size <= begin);
    held.emplace_back(*start, *start + size);
  }
}

}  // namespace
}  // namespace teletensor::gpu
