# cmake -B build -DLLAMA_CPP=<the llama.cpp folder of llama-cpp-sys-2> && cmake --build build -j --target cuda-peer
cmake_minimum_required(VERSION 3.24)
project(cuda-peer CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "")
set(BUILD_SHARED_LIBS OFF CACHE BOOL "")
set(GGML_CUDA ON CACHE BOOL "")
# The other types of KV cache are not measured, and take long to compile.
set(GGML_CUDA_FA_QUANTS f16-f16 CACHE STRING "")
add_subdirectory(${LLAMA_CPP} llama.cpp EXCLUDE_FROM_ALL)

find_package(CUDAToolkit REQUIRED)
add_executable(cuda-peer peer.cpp)
target_compile_features(cuda-peer PRIVATE cxx_std_17)
target_link_libraries(cuda-peer llama CUDA::cudart)
