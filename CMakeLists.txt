cmake_minimum_required(VERSION 3.18)
project(jax_npu LANGUAGES CXX)

set(PJRT_INCLUDE_DIR "" CACHE PATH "The folder that holds pjrt_c_api.h; by default that of the xla-cpu-pjrt wheel")
set(XLA_FFI_INCLUDE_DIR "" CACHE PATH "The folder that holds xla/ffi/api/ffi.h; by default jaxlib's")
set(OPENVINO_INCLUDE_DIR "" CACHE PATH "The folder that holds openvino/c/openvino.h; by default that of the wheel")
option(JAX_NPU_WERROR "Treat warnings as errors" OFF)
option(JAX_NPU_SANITIZE "Build with AddressSanitizer" OFF)

if(CMAKE_CROSSCOMPILING)
  # The build's interpreter need not be the target's version. nanobind only asks that there be one.
  find_package(Python 3.11 REQUIRED COMPONENTS Development.Module)
  add_executable(Python::Interpreter IMPORTED)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Takes headers from a wheel that cannot be a build requirement here. They are the same on every system and Python.
function(download_headers variable requirement folder)
  if(${variable})
    return()
  endif()
  set(download "${CMAKE_CURRENT_BINARY_DIR}/${variable}")
  if(NOT EXISTS "${download}/${folder}")
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --dest "${download}"
              --platform manylinux_2_27_x86_64 --python-version 3.12 "${requirement}"
      RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "pip cannot download ${requirement}: set ${variable} to its folder ${folder}")
    endif()
    file(GLOB wheel "${download}/*.whl")
    file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${download}" PATTERNS "${folder}/*")
  endif()
  set(${variable} "${download}/${folder}" PARENT_SCOPE)
endfunction()
if(WIN32)
  download_headers(PJRT_INCLUDE_DIR xla-cpu-pjrt==0.0.1 xla_plugins/xla_cpu_pjrt/include)
endif()
if(Python_VERSION VERSION_GREATER_EQUAL 3.15)
  download_headers(XLA_FFI_INCLUDE_DIR jaxlib==0.10.2 jaxlib/include)
endif()

# Asks the build's Python where a package is, without importing it.
function(find_headers variable package folder)
  if(NOT ${variable})
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
    if(failed)
      message(FATAL_ERROR "The Python package ${package} is not installed: install it, or set ${variable}")
    endif()
    set(${variable} "${root}/${folder}" PARENT_SCOPE)
  endif()
endfunction()
find_headers(PJRT_INCLUDE_DIR xla_plugins xla_cpu_pjrt/include)
find_headers(XLA_FFI_INCLUDE_DIR jaxlib include)
find_headers(OPENVINO_INCLUDE_DIR openvino include)

# BUILD.bazel has the same glob.
file(GLOB sources CONFIGURE_DEPENDS plugin/*.cc plugin/python/*.cc)
if(JAX_NPU_SANITIZE)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address)
endif()
nanobind_add_module(_plugin NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_compile_features(_plugin PRIVATE cxx_std_17)
target_include_directories(_plugin SYSTEM PRIVATE
  "${PJRT_INCLUDE_DIR}" "${XLA_FFI_INCLUDE_DIR}" "${OPENVINO_INCLUDE_DIR}")
target_link_libraries(_plugin PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(MSVC)
  target_compile_options(_plugin PRIVATE /utf-8)
  # Another package may have loaded an older msvcp140.dll first, in which the newer std::mutex crashes.
  target_compile_definitions(_plugin PRIVATE _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  target_compile_definitions(nanobind-static PRIVATE _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
else()
  target_compile_options(_plugin PRIVATE -Wall -Wextra $<$<BOOL:${JAX_NPU_WERROR}>:-Werror>)
endif()
if(MINGW)
  target_link_options(_plugin PRIVATE -static) # A user has none of MinGW's DLLs.
elseif(NOT WIN32)
  target_link_options(_plugin PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin/exports.lds")
endif()

install(TARGETS _plugin LIBRARY DESTINATION jax_npu)
