// Classifies a frame with the exported ResNet-18. The frame is a file of 224 x 224 x 3 bytes, in RGB.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <openvino/openvino.hpp>
#include <stdexcept>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: classify FOLDER FRAME");
  const std::string folder = argv[1];

  ov::Core core;
  const auto devices = core.get_available_devices();
  const std::string device = std::count(devices.begin(), devices.end(), "NPU") ? "NPU" : "CPU";
  const auto setting = device == "NPU" ? ov::cache_dir(folder + "/cache") : ov::hint::inference_precision("f32");
  auto request = core.compile_model(folder + "/resnet18.xml", device, {setting}).create_infer_request();

  ov::Tensor frame = request.get_tensor("frame");
  std::ifstream pixels(argv[2], std::ios::binary);
  pixels.read(static_cast<char*>(frame.data()), frame.get_byte_size());
  if (!pixels || pixels.peek() != EOF) throw std::runtime_error("FRAME must be a file of 224 x 224 x 3 bytes");
  request.infer();

  std::vector<std::string> labels;
  std::ifstream lines(folder + "/labels.txt");
  for (std::string line; std::getline(lines, line);) labels.push_back(line);

  ov::Tensor classes = request.get_tensor("classes"), probabilities = request.get_tensor("probabilities");
  std::printf("ResNet-18 on the %s, from C++:\n", device.c_str());
  for (size_t i = 0; i < classes.get_size(); ++i) {
    std::printf("%6.1f%%  %s\n", 100 * probabilities.data<float>()[i], labels.at(classes.data<int32_t>()[i]).c_str());
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
