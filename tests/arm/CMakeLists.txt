cmake_minimum_required(VERSION 3.26)
project(fusenorm_on_arm LANGUAGES CXX)

add_subdirectory(../.. fusenorm)
add_executable(replay replay.cpp)
target_include_directories(replay PRIVATE ../../src)
target_link_libraries(replay PRIVATE fusenorm::fusenorm)
