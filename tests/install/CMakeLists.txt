# A user's project, which check.sh builds against an installed tree.
cmake_minimum_required(VERSION 3.16)
project(user LANGUAGES C)

find_package(embtier 0.1 REQUIRED)
add_executable(user user.c)
target_link_libraries(user PRIVATE embtier::embtier)
