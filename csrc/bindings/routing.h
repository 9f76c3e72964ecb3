// What the routing operators share with the expert layer.
#pragma once

#include "bindings/tensors.h"
#include "kernels/moe/moe.h"

namespace g8::bindings {

// A call's expert ids and map, as the kernels can read them.
class Picks {
 public:
  Picks(const Tensor& expert_ids, const OptionalTensor& expert_map, int64_t groups);

  // Has no results or scratch yet.
  RouteArgs route_args() const;

  int slots() const { return ids_.numel(); }
  int per_token() const { return ids_.size(1); }

  // The slots that go to other ranks' experts, if every expert is equally likely.
  int likely_dropped() const;

 private:
  Tensor ids_;
  OptionalTensor map_;
  int groups_;
};

// A call's tokens, plain or quantized, as the kernels can read them.
class Tokens {
 public:
  Tokens(const Tensor& x, const OptionalTensor& x_scale, const OptionalTensor& slot_weights,
         const Name& recipe, const MaybeName& rounding, bool fold);

  // The format of their rows once they are dispatched.
  const Format& format() const { return format_of(args_.fold ? FormatId::kFp8Row : args_.format); }

  // Has no routing, data or scale yet.
  const DispatchArgs& dispatch_args() const { return args_; }
  // For tokens that are routed already.
  DispatchArgs dispatch_args(const Tensor& row_of_slot) const;

 private:
  Tensor x_;
  OptionalTensor weights_;
  DispatchArgs args_{};
};

// Writes the weighted sums into `out`, which has any strides.
void gather_sum_into(Tensor out, const GatherArgs& args, const OptionalTensor& weights, const CudaCall& call);

}  // namespace g8::bindings
