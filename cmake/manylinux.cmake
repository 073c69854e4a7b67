# The compilers that `make wheel` installs: glibc 2.28, and CUDA 12.9, whose code runs on 12.8 drivers.

cmake_path(SET prefix NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../build/toolchain)
set(CMAKE_CXX_COMPILER ${prefix}/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_CUDA_COMPILER ${prefix}/bin/nvcc)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_FLAGS_INIT --compress-mode=size)
# The C++ library of a system with that glibc is too old for this compiler.
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-static-libstdc++ -static-libgcc")
set(CMAKE_INSTALL_RPATH $ORIGIN/../torch/lib)  # for OpenMP
