#include "runtime/one_token.h"

#include <bitset>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "kernels/common/cuda_error.h"

namespace g8 {
namespace {

// Launches that may share an exchange, because they run one after another: those on one stream, or those
// captured from one stream into one graph. A graph's may be replayed on any stream, so they share with no
// others.
struct Sequence {
  int device;
  bool is_captured;
  unsigned long long id;  // of the stream, or of the capture
  cudaStream_t captured_stream;

  bool operator<(const Sequence& other) const {
    return std::tie(device, is_captured, id, captured_stream) <
           std::tie(other.device, other.is_captured, other.id, other.captured_stream);
  }
};

// A stream keeps its exchange for good. A graph gives its own back once it and its last replay are gone.
class Exchanges {
 public:
  static Exchanges& all() {
    static Exchanges* const exchanges =
        new Exchanges;  // never destroyed, since CUDA may call back after exit()
    return *exchanges;
  }

  std::optional<int> of(int device, cudaStream_t stream) {
    Sequence sequence{device};
    cudaStreamCaptureStatus status;
    cudaGraph_t graph;
    check_cuda(cudaStreamGetCaptureInfo(stream, &status, &sequence.id, &graph),
               "asking whether a stream is captured");
    if (status == cudaStreamCaptureStatusInvalidated) return std::nullopt;
    sequence.is_captured = status == cudaStreamCaptureStatusActive;
    if (sequence.is_captured) sequence.captured_stream = stream;
    if (!sequence.is_captured) check_cuda(cudaStreamGetId(stream, &sequence.id), "identifying a stream");

    std::unique_lock lock(mutex_);
    if (const auto found = owned_.find(sequence); found != owned_.end()) return found->second;
    int exchange = 0;
    while (exchange < one_token::kExchanges && taken_[device][exchange]) ++exchange;
    if (exchange == one_token::kExchanges) return std::nullopt;
    taken_[device][exchange] = true;
    owned_[sequence] = exchange;
    lock.unlock();
    if (sequence.is_captured) give_back_with(graph, sequence);
    return exchange;
  }

 private:
  static void give_back_with(cudaGraph_t graph, const Sequence& sequence) {
    cudaUserObject_t object;
    check_cuda(
        cudaUserObjectCreate(&object, new Sequence(sequence), give_back, 1, cudaUserObjectNoDestructorSync),
        "tying an exchange to a graph");
    check_cuda(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
               "tying an exchange to a graph");
  }

  static void give_back(void* owner) {
    const std::unique_ptr<Sequence> sequence(static_cast<Sequence*>(owner));
    Exchanges& exchanges = all();
    const std::lock_guard lock(exchanges.mutex_);
    exchanges.taken_[sequence->device][exchanges.owned_.extract(*sequence).mapped()] = false;
  }

  std::mutex mutex_;
  std::map<Sequence, int> owned_;
  std::bitset<one_token::kExchanges> taken_[kMaxDevices];
};

}  // namespace

std::optional<OneTokenLayer> OneTokenLayer::plan(const decode::Layer& layer, const Gpu& gpu, int device,
                                                 cudaStream_t stream) {
#ifdef G8_HAS_SM90
  const std::optional<one_token::Layout> layout =
      gpu.architecture == Architecture::kSm90 ? one_token::lay_out(layer, gpu) : std::nullopt;
#else
  const std::optional<one_token::Layout> layout;
#endif
  const std::optional<int> exchange = layout ? Exchanges::all().of(device, stream) : std::nullopt;
  if (!exchange) return std::nullopt;
  return OneTokenLayer(*layout, *exchange);
}

void OneTokenLayer::run(const decode::Layer& layer, void* out, Dtype out_dtype, cudaStream_t stream) const {
#ifdef G8_HAS_SM90
  one_token::launch_layer(layer, layout_, exchange_, out, out_dtype, stream);
#endif
}

}  // namespace g8
