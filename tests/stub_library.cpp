// A backend whose delegates negate their input, and a kernel that doubles its own.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <cstdio>
#include <cstdlib>

using namespace executorch::runtime;

static void scale(Span<EValue*> args, float factor) {
  const auto given = args[0]->toTensor(), result = args[1]->toTensor();
  for (ssize_t at = 0; at < given.numel(); ++at) {
    result.mutable_data_ptr<float>()[at] = factor * given.const_data_ptr<float>()[at];
  }
}

// It stands in for Vulkan's runtime. STUB_DRIVER names the driver, which it logs as the loader does.
struct Stub : BackendInterface {
  bool is_available() const override {
    const char* driver = getenv("STUB_DRIVER");
    if (driver && getenv("VK_LOADER_DEBUG")) {
      fprintf(stderr, "DRIVER: Using \"%s\" with driver: \"libstub.so\"\n", driver);
    }
    return driver;
  }
  Result<DelegateHandle*> init(
      BackendInitContext&, FreeableBuffer*, ArrayRef<CompileSpec>) const override {
    if (const char* words = getenv("STUB_ABORTS_WITH")) ET_CHECK_MSG(false, "%s", words);
    return static_cast<DelegateHandle*>(nullptr);
  }
  Error execute(BackendExecutionContext&, DelegateHandle*, Span<EValue*> args) const override {
    scale(args, -1);
    return Error::Ok;
  }
};

static Stub stub;
static auto backend = register_backend({"VulkanBackend", &stub});
static auto kernel = register_kernel(
    Kernel("stub::twice.out", [](KernelRuntimeContext&, Span<EValue*> args) { scale(args, 2); }));
