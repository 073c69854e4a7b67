// The causal convolution. A block takes one chunk of a sequence. Each of its warps walks one run of
// that, and a warp's lanes lie side by side along the channels.
#include "cuda/packet.cuh"
#include "ops/conv/plan.hpp"
#include "ops/conv/window.hpp"

namespace fusenorm::cuda {
namespace {

constexpr int warps = Conv::chunk / Conv::run, threads = warps * warp_lanes;

template <int kWidth>
struct Channels {
  using Math = cuda::Math;
  static constexpr int width = kWidth;
  struct Values {
    float at[kWidth];
  };

  int first;

  // The dtype is tested once, so that all the loads are in flight together.
  template <int kTaps>
  FUSENORM_DEVICE void parameters(const Array& array, int taps, Values (&values)[kTaps]) const {
    const auto read_all = [&](auto type) {
      FUSENORM_EACH(back, kTaps) {
        const char* column = array.at(first, larger(taps - 1 - back, 0));
        FUSENORM_EACH(i, kWidth) {
          values[back].at[i] = read_number(type, column + i * array.strides[0]);
        }
      }
    };
    if (array.dtype == DType::bfloat16) return read_all(BFloat16{});
    array.dtype == DType::float16 ? read_all(Float16{}) : read_all(Float32{});
  }
};

template <class Type>
struct Packed : Channels<ConvPlan::packet> {
  using Fetched = Packet<Type, width>;

  FUSENORM_DEVICE Fetched fetch(const Array& /*array*/, const char* row, bool wanted) const {
    Fetched packet;
    if (wanted) packet.load(row + int64_t{first} * Fetched::size, 0);
    return packet;
  }
  FUSENORM_DEVICE void prefetch(const char* row) const {
    prefetch_to_l2(row + int64_t{first} * Fetched::size);
  }
  static FUSENORM_DEVICE Values unpack(const Fetched& packet) {
    return {{packet.at(0), packet.at(1), packet.at(2), packet.at(3)}};
  }
  FUSENORM_DEVICE void put(const Array& /*array*/, char* row, const Values& values) const {
    Fetched packet;
    packet.set_pair(0, values.at[0], values.at[1]);
    packet.set_pair(2, values.at[2], values.at[3]);
    packet.store(row + int64_t{first} * Fetched::size, 0);
  }
};

struct Single : Channels<1> {
  using Fetched = float;

  FUSENORM_DEVICE float fetch(const Array& array, const char* row, bool wanted) const {
    return wanted ? array.read(row + first * array.strides[2]) : 0.0F;
  }
  FUSENORM_DEVICE void prefetch(const char* /*row*/) const {}
  static FUSENORM_DEVICE Values unpack(float value) { return {{value}}; }
  FUSENORM_DEVICE void put(const Array& array, char* row, const Values& values) const {
    array.write(row + first * array.strides[2], values.at[0]);
  }
};

// What this thread walks.
struct Share {
  int slot, channel, first;
  Sequence sequence;
  bool exists;
};

FUSENORM_DEVICE Share share_of(const Conv& conv, unsigned blocks_across, int width) {
  let_next_kernel_start();
  const int slot = static_cast<int>(block_x() / blocks_across);
  const int channel = (block_x() % blocks_across * warp_lanes + thread_x() % warp_lanes) * width;
  wait_for_previous_kernel();
  const Sequences::Place place = conv.sequences.place_of(slot, Conv::chunk);
  const int first = place.first + thread_x() / warp_lanes * Conv::run;
  return {slot, channel, first, place.sequence,
          channel < conv.extent.width && has_run_at(place.sequence, first)};
}

template <class Lanes, int kTaps>
FUSENORM_KERNEL(threads)
void conv_kernel(FUSENORM_PARAMETER ConvForward problem, FUSENORM_PARAMETER ConvPlan plan) {
  const Share share = share_of(problem, plan.blocks_across, Lanes::width);
  if (!share.exists) return;
  Window<Lanes, kTaps>(problem, {{share.channel}}, share.sequence).forward(problem, share.first);
}

// In 16 bits, the bound leaves registers for three blocks on a multiprocessor.
template <class Lanes, int kTaps>
FUSENORM_KERNEL((sizeof(typename Lanes::Fetched) > 8 ? 2 : 3) * threads)
void conv_kernel(FUSENORM_PARAMETER ConvBackward problem, FUSENORM_PARAMETER ConvPlan plan) {
  using Values = typename Lanes::Values;
  const Share share = share_of(problem, plan.blocks_across, Lanes::width);
  Values dweights[kTaps] = {}, dbias = {};
  if (share.exists) {
    Window<Lanes, kTaps>(problem, {{share.channel}}, share.sequence)
        .backward(problem, share.first, dweights, dbias);
  }

  struct Sums {
    Values at[kTaps + 1][warps][warp_lanes];
  };
  auto& sums = shared<Sums>().at;
  const int warp = thread_x() / warp_lanes, lane = thread_x() % warp_lanes;
  FUSENORM_EACH(back, kTaps) sums[back][warp][lane] = dweights[back];
  sums[problem.taps][warp][lane] = dbias;
  sync_block();
  for (int back = warp; back <= problem.taps; back += warps) {
    float* partial = problem.partial(share.slot, back);
    if (partial == nullptr || share.channel >= problem.extent.width) continue;
    FUSENORM_EACH(i, Lanes::width) {
      float total = 0;
      FUSENORM_EACH(other, warps) total += sums[back][other][lane].at[i];
      partial[share.channel + i] = total;
    }
  }
}

template <class Problem>
void launch_conv(const Problem& problem, const ConvPlan& plan, const DeviceScope& device) {
  void (*kernel)(Problem, ConvPlan) = conv_kernel<Single, Conv::most_taps>;
  if (plan.usual) {
    kernel = conv_kernel<Packed<Float32>, Conv::usual_taps>;
    if (problem.x.dtype == DType::float16) kernel = conv_kernel<Packed<Float16>, Conv::usual_taps>;
    if (problem.x.dtype == DType::bfloat16)
      kernel = conv_kernel<Packed<BFloat16>, Conv::usual_taps>;
  }
  const unsigned blocks = problem.sequences.slots(Conv::chunk) * plan.blocks_across;
  launch(kernel, {.grid_x = blocks, .block_x = threads}, device, problem, plan);
}

}  // namespace

void launch_planned(const ConvForward& problem, const ConvPlan& plan, const DeviceScope& device) {
  launch_conv(problem, plan, device);
}

void launch_planned(const ConvBackward& problem, const ConvPlan& plan, const DeviceScope& device) {
  launch_conv(problem, plan, device);
}

}  // namespace fusenorm::cuda
