cmake_minimum_required(VERSION 3.18)
project(classify CXX)

# OpenVINO_DIR is the folder `openvino/cmake` of OpenVINO's pip wheel, or `runtime/cmake` of its archive.
# The package knows the library's versioned name, and the C++ ABI that it was built with.
find_package(OpenVINO REQUIRED COMPONENTS Runtime)

add_executable(classify classify.cc)
target_compile_features(classify PRIVATE cxx_std_17)
target_link_libraries(classify PRIVATE openvino::runtime)
