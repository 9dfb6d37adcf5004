// A second device, in the host's memory. `simulation.py` compiles and registers it.
//
// As on a GPU, autograd gives it a thread, it has a generator and an autocast of its own, and its tensors do not mix
// with the CPU's. It counts memory as CUDA does. It has streams and events, but the CPU's kernels do its arithmetic, at
// once.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <utility>

using namespace at;
using std::optional;

namespace {

constexpr auto kKind = DeviceType::PrivateUse1;
constexpr DispatchKeySet kKeys(DispatchKey::PrivateUse1);
const Device kDevice(kKind, 0);
const Stream kStream(Stream::DEFAULT, kDevice);

// Memory

std::mutex counting;

struct Count {
  int64_t now = 0, peak = 0;

  void add(int64_t bytes) { peak = std::max(peak, now += bytes); }
} requested, allocated;

void count(int64_t bytes) {
  std::lock_guard guard(counting);
  requested.add(bytes);
  allocated.add((bytes + (bytes < 0 ? -511 : 511)) / 512 * 512);
}

struct Block {
  void* data;
  int64_t bytes;

  explicit Block(int64_t size) : data(c10::alloc_cpu(size)), bytes(size) { count(bytes); }
  ~Block() {
    c10::free_cpu(data);
    count(-bytes);
  }
};

struct CountingAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    auto* block = new Block(bytes);
    return {block->data, block, [](void* block) { delete static_cast<Block*>(block); }, kDevice};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} allocator;

void resize_storage(const Storage& storage, size_t bytes) {
  auto data = allocator.allocate(bytes);
  if (auto kept = std::min(bytes, storage.nbytes())) memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

// What PyTorch asks of any backend

thread_local Stream current_stream = kStream;
std::atomic<StreamId> last_stream;

struct Guard : c10::impl::NoOpDeviceGuardImpl<kKind> {
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return current_stream; }
  Stream getNewStream(Device, int) const override { return Stream(Stream::UNSAFE, kDevice, ++last_stream); }
  Stream getDefaultStream(Device) const override { return kStream; }
  Stream exchangeStream(Stream next) const noexcept override { return std::exchange(current_stream, next); }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct Hooks : PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return getCPUAllocator(); }
  bool isPinnedPtr(const void*) const override { return false; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override { resize_storage(storage, bytes); }
};

// The operators that touch storage

Tensor make_empty(IntArrayRef shape, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>,
                  optional<MemoryFormat> format) {
  return at::detail::empty_generic(shape, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor make_strided(IntArrayRef shape, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                    optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

// A CPU tensor in the same memory
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto options = TensorOptions(kCPU).dtype(tensor.dtype());
  auto alias = from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  if (target.numel()) on_host(target).copy_(on_host(source));
  return target;
}

const Tensor& resize_tensor(const Tensor& tensor, IntArrayRef shape, optional<MemoryFormat>) {
  if (tensor.sizes() == shape) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  size_t bytes = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return tensor;
}

Tensor resize_and_copy(const Tensor& source, const Tensor& target) {
  return copy_from(source, resize_tensor(target, source.sizes(), {}), false);
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef shape, IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(storage);
  inner->set_sizes_contiguous(shape);
  inner->set_sizes_and_strides(shape, strides.data() ? strides.vec() : inner->strides().vec(), offset);
  return tensor;
}

// All other operators

Generator generator = at::detail::createCPUGenerator(1);

void swap_generators() {
  Generator cpu = at::detail::getDefaultCPUGenerator();
  auto state = cpu.get_state();
  cpu.set_state(generator.get_state());
  generator.set_state(state);
}

// As on a GPU, only scalars and indices may be on the CPU.
void refuse_cpu_tensors(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  if (schema.name() == "aten::index" || schema.name().find("index_put") != std::string::npos) return;
  for (const auto& value : torch::jit::last(stack, schema.arguments().size())) {
    auto tensors = value.isTensorList() ? value.toTensorVector() : std::vector<Tensor>();
    if (value.isTensor()) tensors.push_back(value.toTensor());
    for (const auto& tensor : tensors) {
      bool is_mixed = tensor.defined() && tensor.is_cpu() && tensor.dim();
      TORCH_CHECK(!is_mixed, "Expected all tensors to be on the same device in ", schema.name());
    }
  }
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_cpu_tensors(op.schema(), *stack);
  c10::impl::ExcludeDispatchKeyGuard no_autocast(DispatchKey::AutocastCPU);
  bool draws = op.hasTag(Tag::nondeterministic_seeded);
  if (draws) swap_generators();
  native::cpu_fallback(op, stack);
  if (draws) swap_generators();
}

Tensor moved(const Tensor& tensor, Device device) { return tensor.defined() ? tensor.to(device) : tensor; }

Tensor convolve(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias, IntArrayRef stride,
                IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef extra, int64_t groups) {
  auto offset = moved(bias.value_or(Tensor()), kCPU);
  return convolution(input.cpu(), weight.cpu(), offset, stride, padding, dilation, transposed, extra, groups).to(kDevice);
}

std::tuple<Tensor, Tensor, Tensor> convolve_backward(const Tensor& gradient, const Tensor& input, const Tensor& weight,
                                                     IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                                                     bool transposed, IntArrayRef extra, int64_t groups,
                                                     std::array<bool, 3> wanted) {
  auto [of_input, of_weight, of_bias] =
      convolution_backward(gradient.cpu(), input.cpu(), weight.cpu(), IntArrayRef{gradient.size(1)}, stride, padding,
                           dilation, transposed, extra, groups, wanted);
  return {moved(of_input, kDevice), moved(of_weight, kDevice), moved(of_bias, kDevice)};
}

// Its schema does not say that it writes to the statistics, so `run_on_cpu` would update only copies of them.
std::tuple<Tensor, Tensor, Tensor> normalise(const Tensor& input, const optional<Tensor>& weight,
                                             const optional<Tensor>& bias, const optional<Tensor>& mean,
                                             const optional<Tensor>& variance, bool training, double momentum,
                                             double epsilon) {
  auto alias = [](const optional<Tensor>& each) { return each && each->defined() ? on_host(*each) : Tensor(); };
  auto [output, batch_mean, batch_scale] = native_batch_norm(on_host(input), alias(weight), alias(bias), alias(mean),
                                                             alias(variance), training, momentum, epsilon);
  return {output.to(kDevice), batch_mean.to(kDevice), batch_scale.to(kDevice)};
}

}  // namespace

REGISTER_ALLOCATOR(kKind, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// For the device's Python module
TORCH_LIBRARY(simulation, library) {
  RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("get_rng_state", [] { return generator.get_state(); });
  library.def("set_rng_state", [](const Tensor& state) { generator.set_state(state); });
  library.def("allocated", [](bool rounded) { return (rounded ? allocated : requested).now; });
  library.def("peak", [](bool rounded) { return (rounded ? allocated : requested).peak; });
  library.def("reset_peak", [] {
    for (auto* each : {&requested, &allocated}) each->peak = each->now;
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("resize_", resize_tensor);
  library.impl("set_.source_Storage", [](Tensor& x, Storage storage) -> Tensor& { return native::set_(x, storage); });
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("record_stream", [](Tensor&, Stream stream) { TORCH_CHECK(stream.device() == kDevice); });
  library.impl("is_set_to", native::is_set_to);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
  library.impl("convolution_overrideable", convolve);
  library.impl("convolution_backward_overrideable", convolve_backward);
  library.impl("native_batch_norm", normalise);
}

// `copy_from` resolves these lazy views itself. PyTorch would do so with a copy, and never come to an end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// PyTorch allows `tensor.data = other` between the CPU and the devices that it knows, and this is not one of those.
TORCH_LIBRARY_IMPL(aten, CompositeImplicitAutograd, library) {
  library.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
}

// Autocast, by CUDA's lists. The macros call the library `m`.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define IN_16_BITS(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define IN_32_BITS(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define SUMS_IN_32_BITS(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define IN_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(IN_16_BITS)
  AT_FORALL_FP32(IN_32_BITS)
  AT_FORALL_FP32_SET_OPT_DTYPE(SUMS_IN_32_BITS)
  AT_FORALL_PROMOTE(IN_WIDEST)
}
