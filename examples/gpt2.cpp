// Continues a text with GPT-2. It reads and prints token ids.
//
//   gpt2 cpu model.safetensors 32 464 1266 1517

#include "gpt2.h"

#include <charconv>
#include <chrono>
#include <iostream>

#include "choose_device.h"

namespace tt = teletensor;

namespace {

int parse_count(std::string_view text) {
  int count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  if (error == std::errc() && end == text.end() && count >= 0) return count;
  throw tt::Error(tt::ErrorKind::kValue, "the count and the tokens must be whole numbers, from 0");
}

void run(const std::vector<std::string_view>& arguments) {
  const int count = parse_count(arguments[2]);
  std::vector<std::int64_t> prompt;
  for (std::size_t i = 3; i < arguments.size(); ++i) prompt.push_back(parse_count(arguments[i]));

  const tt::Device device = example::choose_device(arguments[0]);
  const example::Gpt2 model(tt::load_safetensors(arguments[1], device));
  device.synchronize();

  const std::uint64_t round_trips = device.stats().round_trips;
  const auto start = std::chrono::steady_clock::now();
  model.generate(prompt, count,
                 [](std::int64_t token) { std::cout << token << ' ' << std::flush; });
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  std::cout << '\n'
            << count << " tokens on " << device << " in " << time.count() << " s and "
            << device.stats().round_trips - round_trips << " round trips\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 5) {
    std::cerr << "usage: gpt2 DEVICE MODEL.safetensors COUNT TOKEN...\n" << example::kDeviceHelp;
    return 2;
  }
  try {
    run({argv + 1, argv + argc});
  } catch (const tt::Error& error) {
    std::cerr << "gpt2: " << error.what() << '\n';
    return 1;
  }
}
