cmake_minimum_required(VERSION 3.26)
project(fusenorm_c_example LANGUAGES C)

find_package(fusenorm REQUIRED)
add_executable(normalise normalise.c)
target_link_libraries(normalise PRIVATE fusenorm::fusenorm_c m)
