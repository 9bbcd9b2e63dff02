// Registers the simulated device with torch, and offers Python what it needs of it.

#include <torch/library.h>

#include "operators.h"

namespace at {
using simulated_gpu::CUDAHooks;
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

namespace simulated_gpu {

// For work that Python does on the device's behalf. The view does not keep the memory alive.
at::Tensor host_view(const at::Tensor& tensor) { return HostViews().to_host(tensor); }

void note_work(std::string name, at::TensorList read, at::TensorList written) {
  static auto& names = *new std::set<std::string>;  // uses point into it
  static std::mutex mutex;
  const char* kept = (std::lock_guard(mutex), names.insert(name).first->c_str());
  std::vector<Touch> touches;
  for (const at::Tensor& each : read) add_touch(touches, each, false);
  for (const at::Tensor& each : written) add_touch(touches, each, true);
  c10::Device device = (read.empty() ? written : read).at(0).device();
  timeline.run(device.is_cuda() ? current_key(device) : HOST, kept, touches);
}

void resize_storage(c10::Storage storage, int64_t bytes) {
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = device_memory.allocate(bytes);
  if (size_t kept = std::min<size_t>(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("host_view(Tensor tensor) -> Tensor", host_view);
  library.def("note_work(str name, Tensor[] read, Tensor[] written) -> ()", note_work);
  library.def("resize_storage(Storage storage, int bytes) -> ()", resize_storage);
  library.def("default_generator(Device device) -> Generator?",
              [](c10::Device device) { return default_generator(device); });
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("copy_", copy);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
  library.impl("set_", clear);
}

extern "C" {

void start(int devices, int64_t capacity) {
  device_count = devices;
  device_memory.capacity = capacity;
  c10::SetAllocator(c10::kCUDA, &device_memory);
  at::setHostAllocator(c10::kCUDA, &pinned_memory);
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  at::addGlobalCallback(at::RecordFunctionCallback(watch_host).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

// Gives a CUDA kernel to each operator of a namespace that lacks one. In aten, the composite ones need none.
void give_kernels(const char* space) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<Operator> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != space || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    bool composite = op->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && (!composite || name.getNamespace() == "aten")) continue;
    auto kernel = only_describes(*op) ? c10::KernelFunction::makeFromBoxedFunction<describe>()
                                      : c10::KernelFunction::makeFromBoxedFunction<run_on_host>();
    new auto(dispatcher.registerImpl(name, c10::DispatchKey::CUDA, kernel, {}, nullptr, "simulated GPU"));  // for good
  }
}

void set_listener(const Listener* given) { listener = given ? *given : Listener(); }
int64_t operations() { return timeline.operations(); }
int64_t peak_bytes() { return device_memory.highest(); }
void set_pinned_limit(size_t bytes) { pinned_memory.limit = bytes; }
}

}  // namespace simulated_gpu
