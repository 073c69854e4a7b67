// A row on its way through a kernel. Kernels are written once against this interface:
//
//   then(step)         the row after step(tile, state) has changed each tile's state
//   reduce<Op>(terms)  the pairwise reduction over the row of the Values that terms(state) gives
//   sum_both(a, b)     two such sums, of Partials
//   finish(step)       the last pass: step(tile, state) for each tile
//
// A held row is loaded once and stays in registers. A streamed row, too wide for that, runs its
// load and steps again in every pass.
#pragma once

#include "cuda/team.cuh"

namespace fusenorm::cuda {

template <class Variant, class State>
struct HeldRow {
  Team<Variant>& team;
  Tile tile;
  State state;

  [[nodiscard]] FUSENORM_DEVICE int64_t index() const { return tile.row; }

  template <class Step>
  FUSENORM_DEVICE HeldRow then(Step step) const {
    HeldRow next = *this;
    step(tile, next.state);
    return next;
  }

  template <class Operation, class Terms>
  FUSENORM_DEVICE float reduce(Terms terms) const {
    return team.template reduce<Operation>(tile, terms(state));
  }

  template <class First, class Second>
  FUSENORM_DEVICE TwoSums sum_both(First first, Second second) const {
    return team.sum_both(first(state), second(state));
  }

  template <class Step>
  FUSENORM_DEVICE void finish(Step step) const {
    State last = state;
    step(tile, last);
  }
};

template <class Variant, class Load>
struct StreamedRow {
  Team<Variant>& team;
  int64_t row;
  Load load;

  [[nodiscard]] FUSENORM_DEVICE int64_t index() const { return row; }

  template <class Step>
  FUSENORM_DEVICE auto then(Step step) const {
    const auto both = [load = load, step](const Tile& tile) {
      auto state = load(tile);
      step(tile, state);
      return state;
    };
    return StreamedRow<Variant, decltype(both)>{team, row, both};
  }

  // The spans' totals are merged as a binary counter carries, which is the pairwise tree.
  template <class Operation, class Terms>
  FUSENORM_DEVICE float reduce(Terms terms) const {
    float pending[48];
    int depth = 0;
    for (int64_t index = 0; index * team.span() < team.extent.width; ++index) {
      const Tile tile = team.tile(row, index * team.span(), false);
      float total = team.template reduce<Operation>(tile, terms(load(tile)));
      for (int64_t carry = index; (carry & 1) != 0; carry >>= 1) {
        total = Operation::of(pending[--depth], total);
      }
      pending[depth++] = total;
    }
    float total = Operation::identity;
    while (depth > 0) total = Operation::of(pending[--depth], total);
    return total;
  }

  template <class First, class Second>
  FUSENORM_DEVICE TwoSums sum_both(First first, Second second) const {
    return {reduce<Sum>(first), reduce<Sum>(second)};
  }

  template <class Step>
  FUSENORM_DEVICE void finish(Step step) const {
    for (int64_t offset = 0; offset < team.extent.width; offset += team.span()) {
      const Tile tile = team.tile(row, offset);
      auto state = load(tile);
      step(tile, state);
    }
  }
};

// `load` takes a Tile to its first state.
template <class Variant, class Load>
FUSENORM_DEVICE auto load_row(Team<Variant>& team, int64_t row, Load load) {
  if constexpr (Variant::streamed) {
    return StreamedRow<Variant, Load>{team, row, load};
  } else {
    const Tile tile = team.tile(row);
    return HeldRow<Variant, decltype(load(tile))>{team, tile, load(tile)};
  }
}

}  // namespace fusenorm::cuda
