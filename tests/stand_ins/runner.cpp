// Stands in for upstream's `executor_runner`: the same flags, files and log lines, on `Module`.
// A script on the Python runtime would take seconds to start, and the explorer starts many.

#include <chrono>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

#include <executorch/devtools/etdump/etdump_flatcc.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor_ptr.h>
#include <executorch/runtime/platform/runtime.h>

using namespace executorch::extension;
using namespace executorch::runtime;
using Clock = std::chrono::steady_clock;

std::map<std::string, std::string> flags = {
    {"cpu_threads", "-1"},    {"data_path", ""},           {"etdump_path", "model.etdump"},
    {"input_shapes", ""},     {"inputs", ""},              {"method_name", "forward"},
    {"model_path", ""},       {"num_executions", "1"},     {"output_file", ""},
    {"server_mode", "false"}, {"print_output", "summary"},
};
uint8_t method_pool[4 << 20], temp_pool[1 << 20];

std::vector<std::string> split(const std::string& text, char at) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, at);) parts.push_back(part);
  return parts;
}

double ms_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

void require(Error code, const std::string& words) {
  if (code == Error::Ok) return;
  ET_LOG(Fatal, "In function main(), assert failed (ok): %s 0x%x", words.c_str(), unsigned(code));
  abort();
}

void set_inputs(Method& method, std::vector<TensorPtr>& kept) {
  const auto files = split(flags["inputs"], ','), shapes = split(flags["input_shapes"], ',');
  const auto meta = method.method_meta();
  for (size_t at = 0; at < meta.num_inputs(); ++at) {
    std::ifstream file(files.at(at), std::ios::binary);
    std::vector<uint8_t> data(std::istreambuf_iterator<char>(file), {});
    const Tag tag = meta.input_tag(at).get();
    EValue value;
    if (tag == Tag::Int) value = EValue(*reinterpret_cast<int64_t*>(data.data()));
    if (tag == Tag::Double) value = EValue(*reinterpret_cast<double*>(data.data()));
    if (tag == Tag::Bool) value = EValue(data.at(0) != 0);
    if (tag == Tag::Tensor) {
      const auto spec = meta.input_tensor_meta(at).get();
      if (data.size() != spec.nbytes()) require(Error::InvalidArgument, "Could not prepare inputs:");
      std::vector<int32_t> sizes(spec.sizes().begin(), spec.sizes().end());
      if (!shapes.empty()) {
        sizes.clear();
        for (const auto& size : split(shapes.at(at), 'x')) sizes.push_back(std::stoi(size));
      }
      size_t size = elementSize(spec.scalar_type());
      for (auto each : sizes) size *= each;
      data.resize(size);
      const std::vector<uint8_t> order(spec.dim_order().begin(), spec.dim_order().end());
      kept.push_back(make_tensor_ptr(sizes, std::move(data), order, {}, spec.scalar_type()));
      value = EValue(*kept.back());
    }
    require(method.set_input(value, at), "Could not prepare inputs:");
  }
}

void give_outputs(Method& method, bool prints) {
  for (size_t at = 0; at < method.outputs_size(); ++at) {
    const EValue& value = method.get_output(at);
    std::string shown = value.isInt() ? std::to_string(value.toInt()) : "None";
    if (value.isTensor()) {
      const auto& tensor = value.toTensor();
      if (!flags["output_file"].empty()) {
        std::ofstream(flags["output_file"] + "-" + std::to_string(at) + ".bin", std::ios::binary)
            .write(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
      }
      shown.clear();
      for (auto size : tensor.sizes()) shown += (shown.empty() ? "" : ", ") + std::to_string(size);
      shown = "tensor(sizes=[" + shown + "], [...])";
    }
    if (prints) std::cout << "OutputX " << at << ": " << shown << std::endl;
  }
}

int main(int argc, char** argv) {
  runtime_init();
  for (int at = 1; at < argc; ++at) {
    const std::string word = argv[at];
    if (word == "--help") {
      for (const auto& flag : flags) std::cout << "    -" << flag.first << " (...) type: string\n";
      return 1;
    }
    flags.at(word.substr(2, word.find('=') - 2)) = word.substr(word.find('=') + 1);
  }
  const int threads = std::stoi(flags["cpu_threads"]), count = std::stoi(flags["num_executions"]);
  ET_LOG(Info, "Resetting threadpool with num threads = %d", threads < 0 ? 1 : threads);

  const auto name = flags["method_name"];
  Module module(
      flags["model_path"], split(flags["data_path"], '\0'), Module::LoadMode::File,
      std::make_unique<executorch::etdump::ETDumpGen>(),
      std::make_unique<MemoryAllocator>(sizeof method_pool, method_pool),
      std::make_unique<MemoryAllocator>(sizeof temp_pool, temp_pool));
  const auto start = Clock::now();
  require(module.load_method(name), "Loading of method " + name + " failed with status");
  ET_LOG(Info, "Model loaded in %f ms.", ms_since(start));

  Method& method = *module.method(name).get();
  std::vector<TensorPtr> kept;
  const auto call = [&] {
    set_inputs(method, kept);
    const auto start = Clock::now();
    require(method.execute(), "Execution of method " + name + " failed with status");
    return ms_since(start);
  };
  if (flags["server_mode"] == "true") {
    for (std::string line; std::getline(std::cin, line);) call(), give_outputs(method, false);
    return 0;
  }
  for (int at = 1; at <= count; ++at) ET_LOG(Info, "Iteration %d of %d: %f ms", at, count, call());
  give_outputs(method, flags["print_output"] == "summary");
  auto* tracer = static_cast<executorch::etdump::ETDumpGen*>(module.event_tracer());
  const auto dump = tracer->get_etdump_data();
  std::ofstream(flags["etdump_path"], std::ios::binary)
      .write(static_cast<const char*>(dump.buf), dump.size);
}
