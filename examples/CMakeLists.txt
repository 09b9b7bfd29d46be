add_executable(demo demo.c clicks.c flags.c report.c)
target_link_libraries(demo PRIVATE embtier m)
