#include "train/step/gradient_sum.h"

#include "data/io/stable_hash.h"

namespace dlm {

GradientSum::GradientSum(Parameters& parameters, const TrainConfig& config, Ranks& ranks)
    : parameters_(parameters), ranks_(ranks) {
  expect_work_for(ranks.count(), config);
  Device& device = parameters.values().device();
  // The schedule descends a squared loss, whose gradient grows as exp(-2·γ0). Its group is the last.
  static_assert(static_cast<int>(Group::kSchedule) == kGroupCount - 1);
  if (config.exact_sum && config.micro_batches() > 1)
    exact_.emplace(device, parameters.values().cols(), config.micro_batches(),
                   parameters.span(Group::kSchedule).count);
  if (ranks.count() > 1) reducer_ = open_reducer(device, ranks);
}

void GradientSum::over(int64_t count, const std::function<void(int64_t)>& backward) {
  const Tensor& gradients = parameters_.gradients();
  for (int64_t i = 0; i < count; ++i) {
    if (exact_ || i == 0) parameters_.forget_gradients();
    // In the last backward pass, each part of the gradient leaves as soon as it is complete.
    const bool sends = reducer_ && i + 1 == count;
    if (sends) parameters_.on_gradient_complete([this](Parameters::Span bucket) { send(bucket); });
    backward(i);
    if (!sends) parameters_.settle_gradients({0, gradients.cols()});
    if (exact_ && i + 1 < count) exact_->add(gradients);
  }
  if (reducer_) {
    parameters_.on_gradient_complete(nullptr);
    send_the_rest();
    if (exact_) reducer_->start(exact_->overflowed());
    expect_same_buckets();
    reducer_->finish();
  }
  if (exact_) exact_->take(gradients, reducer_ ? Tensor() : gradients);  // alone, the last term joins here
}

void GradientSum::send(Parameters::Span bucket) {
  parameters_.settle_gradients(bucket);
  const Tensor part = parameters_.gradients().col_range(bucket.first, bucket.count);
  reducer_->start(exact_ ? exact_->add_at(bucket.first, part) : part);
  sent_[bucket.first] = bucket.first + bucket.count;
  order_ = scramble(scramble(order_ + bucket.first) + bucket.count);
}

// Each rank takes its buckets from its own tape. If they differ, the sums that are queued would mix them up
// or never end, and an exception would wait for those.
void GradientSum::expect_same_buckets() const {
  if (std::ranges::count(ranks_.gather(order_), order_) < ranks_.count())
    ranks_.abandon(1,
                   "the ranks' backward passes differ: a method must use the same parameters, in the same "
                   "order, whatever its data");
}

void GradientSum::send_the_rest() {
  const int64_t size = parameters_.gradients().cols();
  sent_[size] = size;
  int64_t done = 0;
  for (const auto& [first, end] : std::map(sent_)) {
    if (first > done) send({done, first - done});
    done = end;
  }
  sent_.clear();
}

void expect_work_for(int ranks, const TrainConfig& config) {
  if (config.micro_batches() >= ranks) return;
  const std::string remedy =
      config.batch >= ranks ? concat("train.micro_batch=", config.batch / ranks) : "a larger train.batch";
  throw InputError(concat(ranks, " ranks need a micro-batch each, and a step of this recipe has ",
                          config.micro_batches(), "; use fewer ranks, or start a run with ", remedy));
}

}  // namespace dlm
