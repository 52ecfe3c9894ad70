// Runs and times programs through `Module`, as an app does, on requests from standard input.
// `own_runner.py` is the other end. Numbers are little-endian 64-bit, and bytes follow their count.
//
// usage: runner THREADS [LIBRARY ...]      0 threads means the device's fast cores

#include <dlfcn.h>
#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include <executorch/devtools/etdump/etdump_flatcc.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor_ptr.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/runtime.h>

// The wheel exports these, and ships no header for them.
namespace executorch::extension {
namespace threadpool {
struct ThreadPool {
  bool _unsafe_reset_threadpool(uint32_t threads);
};
ThreadPool* get_threadpool();
}  // namespace threadpool
namespace cpuinfo {
uint32_t get_num_performant_cores();
}
}  // namespace executorch::extension

namespace {

namespace runtime = executorch::runtime;
namespace extension = executorch::extension;
using runtime::Error;
using runtime::EValue;
using Clock = std::chrono::steady_clock;

enum Request : int64_t { kRegistered, kLoad, kCall, kSetCycle, kTime, kDump, kPeakMemory };
enum Tag : int64_t { kNone, kTensor, kInt, kDouble, kBool };

// The runtime refused a step. The reply is then its error code and this text.
struct Refused {
  Error code;
  std::string step;
};

void require(Error code, const char* verb, const std::string& method) {
  if (code != Error::Ok) throw Refused{code, verb + (" " + method)};
}

int64_t nanoseconds_since(Clock::time_point start) {
  return std::chrono::nanoseconds(Clock::now() - start).count();
}

void read_exactly(void* into, size_t size) {
  // The other end has gone, which is the usual way to stop.
  if (size && fread(into, size, 1, stdin) != 1) _exit(0);
}

template <typename Number = int64_t>
Number read_number() {
  Number value;
  read_exactly(&value, sizeof value);
  return value;
}

template <typename Bytes = std::string>
Bytes read_bytes() {
  Bytes bytes(read_number(), 0);
  read_exactly(bytes.data(), bytes.size());
  return bytes;
}

template <typename Item>
std::vector<Item> read_numbers() {
  std::vector<Item> items(read_number());
  for (auto& item : items) item = read_number();
  return items;
}

std::vector<std::string> read_texts() {
  std::vector<std::string> texts(read_number());
  for (auto& text : texts) text = read_bytes();
  return texts;
}

struct Reply {
  std::string data;

  template <typename Number = int64_t>
  void number(std::common_type_t<Number> value) {
    data.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  template <typename Items>
  void numbers(const Items& items) {
    number(items.size());
    for (auto item : items) number(item);
  }

  void bytes(const void* start, size_t size) {
    number(size);
    if (size) data.append(static_cast<const char*>(start), size);
  }

  void text(const std::string& words) { bytes(words.data(), words.size()); }

  void value(const EValue& value) {
    if (value.isTensor()) {
      const auto& tensor = value.toTensor();
      number(kTensor);
      number(static_cast<int64_t>(tensor.scalar_type()));
      numbers(tensor.sizes());
      numbers(tensor.dim_order());
      bytes(tensor.const_data_ptr(), tensor.nbytes());
    } else if (value.isInt()) {
      number(kInt), number(value.toInt());
    } else if (value.isDouble()) {
      number(kDouble), number<double>(value.toDouble());
    } else if (value.isBool()) {
      number(kBool), number(value.toBool());
    } else {
      number(kNone);
    }
  }
};

struct Call {
  std::string method;
  std::vector<EValue> inputs;
  std::vector<extension::TensorPtr> tensors;
};

Call read_call() {
  Call call{read_bytes(), {}, {}};
  for (auto count = read_number(); count > 0; --count) {
    const auto tag = read_number();
    if (tag == kTensor) {
      const auto dtype = static_cast<executorch::aten::ScalarType>(read_number());
      const auto sizes = read_numbers<executorch::aten::SizesType>();
      const auto order = read_numbers<executorch::aten::DimOrderType>();
      auto data = read_bytes<std::vector<uint8_t>>();
      call.tensors.push_back(extension::make_tensor_ptr(sizes, std::move(data), order, {}, dtype));
      call.inputs.emplace_back(*call.tensors.back());
    } else if (tag == kInt) {
      call.inputs.emplace_back(read_number());
    } else if (tag == kDouble) {
      call.inputs.emplace_back(read_number<double>());
    } else if (tag == kBool) {
      call.inputs.emplace_back(read_number() != 0);
    } else {
      call.inputs.emplace_back();
    }
  }
  return call;
}

// One program, with the cycle of calls that is timed on it.
struct Program {
  std::string path;
  std::vector<std::string> data_files, methods_to_load;
  bool shares_state = false, traced = false;
  std::vector<Call> cycle;
  int64_t cycles_on_this_load = 0, most_on_one_load = 0;
  std::vector<extension::TensorPtr> output_buffers;
  std::unique_ptr<extension::Module> module;

  void load() {
    module.reset();
    output_buffers.clear();
    cycles_on_this_load = 0;
    auto tracer = traced ? std::make_unique<executorch::etdump::ETDumpGen>() : nullptr;
    module = std::make_unique<extension::Module>(
        path, data_files, extension::Module::LoadMode::File, std::move(tracer), nullptr, nullptr,
        shares_state);
    for (const auto& method : methods_to_load) load_method(method);
  }

  void load_method(const std::string& method) {
    if (module->is_method_loaded(method)) return;
    require(module->load_method(method), "load", method);
    const auto meta = module->method_meta(method);
    for (size_t at = 0; at < meta->num_outputs(); ++at) {
      if (meta->output_tag(at).get() != runtime::Tag::Tensor) continue;
      const auto output = meta->output_tensor_meta(at);
      if (output->is_memory_planned()) continue;
      output_buffers.push_back(extension::make_tensor_ptr(
          {output->sizes().begin(), output->sizes().end()}, std::vector<uint8_t>(output->nbytes()),
          {}, {}, output->scalar_type()));
      // A constant is not planned either, and refuses a buffer.
      (void)module->set_output(method, *output_buffers.back(), at);
    }
  }

  std::vector<EValue> run(const Call& call) {
    load_method(call.method);
    auto outputs = module->execute(call.method, call.inputs);
    require(outputs.error(), "execute", call.method);
    return std::move(*outputs);
  }

  std::vector<int64_t> time_cycle() {
    std::vector<int64_t> times;
    for (const auto& call : cycle) {
      const auto start = Clock::now();
      run(call);
      times.push_back(nanoseconds_since(start));
    }
    most_on_one_load = std::max(most_on_one_load, ++cycles_on_this_load);
    return times;
  }

  // A model with state may take only so many calls, as one whose cache fills up does.
  std::vector<int64_t> time_cycle_or_reload() {
    try {
      return time_cycle();
    } catch (const Refused&) {
      load();
      return time_cycle();
    }
  }
};

void list_registered(Reply& reply) {
  std::string backends, kernels, unavailable;
  for (size_t at = 0; at < runtime::get_num_registered_backends(); ++at) {
    const char* name = runtime::get_backend_name(at).get();
    const bool is_available = runtime::get_backend_class(name)->is_available();
    (is_available ? backends : unavailable).append(name).append("\n");
  }
  for (const auto& kernel : runtime::get_registered_kernels()) {
    kernels.append(kernel.name_).append("\n");
  }
  reply.text(backends);
  reply.text(kernels);
  reply.text(unavailable);
}

void time_cycles(Program& program, Reply& reply) {
  const auto budget = read_number(), most = read_number(), may_reload = read_number();
  const auto start = Clock::now();
  std::vector<int64_t> times;
  for (int64_t done = 0; done < most && (!done || nanoseconds_since(start) < budget); ++done) {
    const auto own = may_reload ? program.time_cycle_or_reload() : program.time_cycle();
    times.insert(times.end(), own.begin(), own.end());
  }
  reply.numbers(times);
  reply.number(program.most_on_one_load);
}

// Each request is read whole before anything can be refused, so the stream stays in step.
void answer(int64_t request, Program& program, Reply& reply) {
  switch (request) {
    case kRegistered:
      return list_registered(reply);
    case kLoad: {
      program.path = read_bytes();
      program.data_files = read_texts();
      program.methods_to_load = read_texts();
      program.shares_state = read_number();
      program.traced = read_number();
      program.module.reset();
      const auto start = Clock::now();
      program.load();
      return reply.number(nanoseconds_since(start));
    }
    case kCall: {
      const auto call = read_call();
      const auto outputs = program.run(call);
      reply.number(outputs.size());
      for (const auto& output : outputs) reply.value(output);
      return;
    }
    case kSetCycle:
      program.cycle.resize(read_number());
      for (auto& call : program.cycle) call = read_call();
      program.most_on_one_load = 0;
      return;
    case kTime:
      return time_cycles(program, reply);
    case kDump: {
      auto* tracer = static_cast<executorch::etdump::ETDumpGen*>(program.module->event_tracer());
      const auto dump = tracer->get_etdump_data();
      reply.bytes(dump.buf, dump.size);
      return free(dump.buf);
    }
    case kPeakMemory: {
      rusage usage;
      getrusage(RUSAGE_SELF, &usage);
      return reply.number(usage.ru_maxrss * 1024);
    }
  }
}

void send(FILE* replies, int64_t code, const std::string& data) {
  Reply head;
  head.number(code);
  head.number(data.size());
  fwrite(head.data.data(), 1, head.data.size(), replies);
  fwrite(data.data(), 1, data.size(), replies);
  fflush(replies);
}

}  // namespace

int main(int argc, char** argv) {
  // Whatever a kernel or a driver prints goes to the log, and not among the replies.
  FILE* replies = fdopen(dup(STDOUT_FILENO), "wb");
  dup2(STDERR_FILENO, STDOUT_FILENO);
  runtime::runtime_init();
  for (int at = 2; at < argc; ++at) {
    if (!dlopen(argv[at], RTLD_NOW | RTLD_GLOBAL)) {
      fprintf(stderr, "%s\n", dlerror());
      return 1;
    }
  }
  uint32_t threads = atoi(argv[1]);
  if (!threads) threads = std::max(1u, extension::cpuinfo::get_num_performant_cores());
  extension::threadpool::get_threadpool()->_unsafe_reset_threadpool(threads);
  Reply ready;
  ready.number(threads);
  send(replies, 0, ready.data);

  std::map<int64_t, Program> programs;
  while (true) {
    const auto request = read_number(), slot = read_number();
    Reply reply;
    try {
      answer(request, programs[slot], reply);
      send(replies, 0, reply.data);
    } catch (const Refused& refused) {
      send(replies, static_cast<int64_t>(refused.code), refused.step);
    }
  }
}
